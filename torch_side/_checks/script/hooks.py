"""Patch torch to route a script's calls to the tracer, for the rest of the process."""

import shutil
import sys
from functools import partial
from typing import Any

import torch
import torch.distributed
import torch.multiprocessing
from torch import nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import LBFGS, Optimizer, lr_scheduler
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _BaseDataLoaderIter

from parity.core.import_hooks import call_on_import
from parity.core.patching import Interceptor, intercept_calls, wrap_function
from torch_side._checks.port.calls import Args, Kwargs, ModuleCall
from torch_side._checks.script.datasets import DATASET_LOG
from torch_side._checks.script.gpu import emulate_gpu
from torch_side._checks.script.grad_scaler import ScalerHooks
from torch_side._checks.script.loaders import create_iterator, load_batch
from torch_side._checks.script.tracer import ScriptTracer


class Hooks(TorchFunctionMode):
    def __init__(self, tracer: ScriptTracer) -> None:
        super().__init__()
        self._tracer = tracer
        self._switch = tracer.switch
        self._scaler_hooks = ScalerHooks(tracer)

    def install(self) -> None:
        emulate_gpu()  # First, so that its mode is below this one on the mode stack.
        self.__enter__()  # type: ignore[no-untyped-call]
        self._add_hook(nn.Module, "__call__", self._call_module)
        self._add_hook(nn.Module, "load_state_dict", self._load_state)
        self._add_hook(nn.Module, "__setstate__", self._copy_module)
        self._add_hook(nn.Module, "state_dict", self._read_state)
        self._add_hook(Optimizer, "load_state_dict", self._load_optimizer)
        DATASET_LOG.install()
        # These suspend the hooks: what a dataset computes is not part of a step.
        self._add_hook(_BaseDataLoaderIter, "__next__", partial(load_batch, self._tracer))
        self._add_hook(DataLoader, "__iter__", lambda original, loader: original(loader))
        intercept_calls(DataLoader, "_get_iterator", partial(create_iterator, self._tracer))
        self._add_hook(GradScaler, "scale", self._scaler_hooks.scale_outputs)
        self._add_hook(GradScaler, "unscale_", self._scaler_hooks.unscale_gradients)
        self._add_hook(GradScaler, "step", self._scaler_hooks.step_optimizer)
        save = self._save_weights
        self._add_hook(torch, "save", save)
        for scripted in (torch.jit.ScriptModule, torch.jit._script.RecursiveScriptModule):
            self._add_hook(scripted, "save", save)
        self._add_hook(shutil, "copyfile", self._copy_file)
        call_on_import("safetensors.torch", lambda m: self._add_hook(m, "save_file", save))
        for cls in vars(lr_scheduler).values():
            is_scheduler = isinstance(cls, type) and issubclass(cls, lr_scheduler.LRScheduler)
            if is_scheduler and "step" in vars(cls):
                self._add_hook(cls, "step", self._step_scheduler)
        if torch.distributed.is_available():
            self._add_hook(torch.distributed, "init_process_group", self._reject_launch)
        self._add_hook(torch.multiprocessing, "spawn", self._reject_launch)
        intercept_calls(Optimizer, "profile_hook_step", self._wrap_optimizer_step)
        intercept_calls(torch, "compile", _compile_eagerly)

    def __torch_function__(
        self, function: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "")
        if name in ("detach", "__get__") and self._tracer.training.is_setup:
            self._tracer.recorder.record_detach(function, args[0], sys._getframe(1))
        if not self._switch.is_enabled:
            return function(*args, **kwargs)
        self._switch.is_enabled = False
        try:
            if name == "backward":
                return self._tracer.trace_backward(function, args, kwargs)
            return self._tracer.trace_function(function, args, kwargs)
        finally:
            self._switch.is_enabled = True

    def _add_hook(self, owner: Any, name: str, hook: Interceptor) -> None:
        intercept_calls(owner, name, self._create_interceptor(hook))

    def _create_interceptor(self, hook: Interceptor) -> Interceptor:
        """Return an interceptor that calls `hook` if hooks are active, and otherwise `original`."""

        def intercept(original: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not self._switch.is_active():
                return original(*args, **kwargs)
            with self._switch.suspend_hooks():
                return hook(original, *args, **kwargs)

        return intercept

    def _wrap_optimizer_step(self, original: Any, func: Any) -> Any:
        """Add the optimizer hook to `func`, the `step` method that `profile_hook_step` wraps."""
        return wrap_function(original(func), self._create_interceptor(self._step_optimizer))

    def _call_module(self, original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if _is_compiled(module):  # The tracer sees only the wrapped module.
            with self._switch.enable_hooks():
                return original(module, *args, **kwargs)
        return self._tracer.trace_module(ModuleCall(module, args, kwargs, original))

    def _load_state(self, original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        self._tracer.on_load_begin()
        result = original(module, *args, **kwargs)
        self._tracer.run.on_load(module)
        return result

    def _copy_module(self, original: Any, module: nn.Module, state: Any) -> None:
        original(module, state)
        self._tracer.run.on_module_copy(module)

    def _read_state(self, original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        self._tracer.run.on_state_dict(module)
        return original(module, *args, **kwargs)

    def _save_weights(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Pass the content and file arguments of a save function to `run.on_save`, then save."""
        keywords = [kwargs[name] for name in ("obj", "tensors", "f", "filename") if name in kwargs]
        if len(args) + len(keywords) < 2:
            return original(*args, **kwargs)
        content, file = [*args, *keywords][:2]
        self._tracer.run.on_save(content, file)
        return original(*args, **kwargs)

    def _copy_file(self, original: Any, src: Any, dst: Any, **kwargs: Any) -> Any:
        self._tracer.run.on_file_copy(src, dst)
        return original(src, dst, **kwargs)

    def _step_scheduler(self, original: Any, scheduler: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not args and not kwargs:
            self._tracer.run.on_scheduler_step(scheduler)
        return original(scheduler, *args, **kwargs)

    def _step_optimizer(self, original: Any, optimizer: Optimizer, closure: Any = None) -> Any:
        if isinstance(optimizer, LBFGS):
            self._tracer.reject_script("LBFGS runs the model several times for one update")
        with self._switch.enable_hooks(), torch.enable_grad():
            loss = closure() if closure else None
        self._scaler_hooks.on_update()
        self._tracer.trace_update(optimizer)
        if self._tracer.run.applies_updates:
            original(optimizer)
        return loss

    def _load_optimizer(self, original: Any, optimizer: Optimizer, /, *args: Any, **kw: Any) -> Any:
        self._tracer.recorder.loaded_optimizers.add(optimizer)
        return original(optimizer, *args, **kw)

    def _reject_launch(self, original: Any, *_: Any, **__: Any) -> None:
        self._tracer.reject_script("it is a distributed launch")


def _compile_eagerly(original: Any, model: Any = None, **options: Any) -> Any:
    """Wrap a module as `torch.compile` does, but never compile, as that would bypass the hooks."""
    if model is None:
        return partial(_compile_eagerly, original, **options)
    if isinstance(model, nn.Module) and not options.get("disable"):
        # This returns the same `OptimizedModule` class, without importing the compiler.
        return torch.compiler.disable(model)  # type: ignore[no-untyped-call]
    return model


def _is_compiled(module: nn.Module) -> bool:
    return "_orig_mod" in module._modules
