"""Wrap the user's model, optimizer and functions in the operations that the stages call."""

import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from parity.core.arrays import Array
from parity.core.errors import InputError
from parity.core.patching import patched
from parity.equivalents.descriptions import TorchModule
from parity.equivalents.layers import RULES
from parity.isolation.scratch_files import isolate_files
from parity.protocol.batches import Batch, Data
from parity.protocol.torch_records import (
    ForwardObserver,
    Interrupt,
    ParameterGroup,
    SourceLocation,
    StepOverrides,
    Tensors,
    TorchStep,
)
from parity.protocol.trace import Logs
from torch_side import modules
from torch_side._checks.port import onednn, precision, state
from torch_side._checks.port.arrays import assign_values, list_arrays, to_array
from torch_side._checks.port.batches import LazyBatches, as_tensors
from torch_side._checks.port.optimizers import ScratchOptimizer, describe_group
from torch_side._checks.port.stepping import StepRecorder
from torch_side._checks.port.tracing import ForwardTracer
from torch_side._checks.port.user_code import UserCode

_NO_OVERRIDES = StepOverrides()


@contextmanager
def open_port(
    model: nn.Module, optimizer: Optimizer | None, train_step: Any, validate: Any, example: Batch
) -> Iterator["TorchPort"]:
    """Yield a `TorchPort`, and restore the user's state on exit. A lazy `model` stays built."""
    state.check_model(model)
    if not isinstance(optimizer, Optimizer | None):
        expected, actual = "the torch optimizer that train_step uses", type(optimizer).__name__
        raise InputError(f"optimizer must be {expected}, not a {actual}.")
    code = UserCode(train_step, validate)
    if any(is_lazy(parameter) for parameter in model.parameters()):
        with _open_preserved_port(model, optimizer, code) as port:
            port.forward(example, ForwardObserver())
    with _open_preserved_port(model, optimizer, code) as port:
        yield port


@contextmanager
def _open_preserved_port(
    model: nn.Module, optimizer: Optimizer | None, code: UserCode
) -> Iterator["TorchPort"]:
    with ExitStack() as stack:
        stack.enter_context(state.preserve_random_state(model))
        stack.enter_context(torch.enable_grad())
        if "torch._dynamo" in sys.modules:  # Compiled code would bypass the hooks.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(precision.force_full_float32())
        stack.enter_context(onednn.guard_convolution_backward())
        saved = state.save_state(model, [optimizer, code])
        stack.callback(saved.restore)
        files = stack.enter_context(isolate_files(saved.open_files))
        tracer = ForwardTracer(model)
        stack.enter_context(tracer.install_hook())
        port = TorchPort(model, optimizer, code, tracer, files.active(), saved.restore)
        stack.enter_context(precision.disable_autocast(port.record_autocast))
        if optimizer and state.has_stepped(optimizer):
            state.reset_optimizer(optimizer)
            port.was_trained = True
            port.reset = port.save_state()
        yield port


class TorchPort:
    exposes_schedule = True

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | None,
        code: UserCode,
        tracer: ForwardTracer,
        file_overlay: AbstractContextManager[None],
        reset: Callable[[], None],
    ) -> None:
        self.reset = reset
        self.was_trained = False
        self.used_autocast = False
        self.defers_hooks = False
        self.preprocess: Callable[[Data], Data] | None = None
        is_double = any(parameter.dtype == torch.float64 for parameter in model.parameters())
        self._dtype = torch.float64 if is_double else torch.float32
        self._model = model
        self._optimizer = optimizer
        self._code = code
        self._tracer = tracer
        self._file_overlay = file_overlay
        self._modules = {info.name: module for module, info in tracer.descriptions.items()}
        self._tensors: dict[str, torch.Tensor] = {}
        for module, description in tracer.descriptions.items():
            for role, tensor in modules.get_module_tensors(module).items():
                if role in description.shapes:
                    self._tensors[description.get_tensor_name(role)] = tensor

    def record_autocast(self) -> None:
        self.used_autocast = True

    def list_modules(self) -> list[TorchModule]:
        return list(self._tracer.descriptions.values())

    def list_parameter_groups(self) -> list[ParameterGroup]:
        assert self._optimizer
        names = {tensor: name for name, tensor in self._tensors.items()}
        groups = self._optimizer.param_groups
        return [describe_group(self._optimizer, group, names) for group in groups]

    def create_scratch_optimizer(self, group: ParameterGroup, size: int) -> ScratchOptimizer:
        return ScratchOptimizer(group, size)

    def locate_function(self, function: str) -> SourceLocation:
        return self._code.locate_definition(function)

    def save_state(self) -> Callable[[], None]:
        return state.save_state(self._model, [self._optimizer, self._code]).restore

    def read_tensors(self) -> Tensors:
        return {name: to_array(tensor) for name, tensor in self._tensors.items()}

    def write_tensors(self, arrays: Mapping[str, Array]) -> None:
        for name, array in arrays.items():
            assign_values(self._tensors[name], array)

    def list_other_tensors(self) -> list[Array]:
        model_pointers = {tensor.data_ptr() for tensor in self._tensors.values()}
        reachable = state.find_reachable_tensors([self._model, self._optimizer, self._code])
        dense = (t for t in reachable if t.layout is torch.strided and not t.is_meta)
        return [to_array(tensor) for tensor in dense if tensor.data_ptr() not in model_pointers]

    @contextmanager
    def limit_threads(self) -> Iterator[None]:
        """Halve torch's thread count, because its idle threads spin on the cores Keras needs."""
        thread_count = torch.get_num_threads()
        torch.set_num_threads(max(thread_count // 2, 1))
        try:
            yield
        finally:
            torch.set_num_threads(thread_count)

    def set_training(self, training: bool) -> None:
        self._model.train(training)

    def zero_gradients(self) -> None:
        self._model.zero_grad()

    def forward(self, batch: Batch, observer: ForwardObserver) -> None:
        with suppress(Interrupt):
            self._run_step(batch, observer, _NO_OVERRIDES, forward_only=True)

    def step(
        self, batch: Batch, observer: ForwardObserver, overrides: StepOverrides = _NO_OVERRIDES
    ) -> TorchStep:
        return self._run_step(batch, observer, overrides, forward_only=False)

    def validate(self, batches: Sequence[Batch], observer: ForwardObserver) -> Logs:
        tensors: Sequence[Batch] = LazyBatches(batches, self._convert_batch)
        if isinstance(batches, list):
            tensors = list(tensors)
        with self._enter_user_code(observer):
            return self._code.validate(tensors)

    def run_module(
        self, name: str, x: Array, attributes: Mapping[str, Any], pad: Sequence[int] = ()
    ) -> list[Array]:
        """Return the outputs of module `name` for `x` with `attributes` patched, or [] on error."""
        module = self._modules[name]
        kind = self._tracer.descriptions[module].kind
        assert kind
        weight = next(iter(modules.get_module_tensors(module).values()))
        inputs = torch.tensor(x).to(weight.device, weight.dtype if x.dtype.kind == "f" else None)
        errors = RuntimeError, TypeError, ValueError, AssertionError, IndexError
        with torch.no_grad(), patched(module, **attributes), suppress(*errors):
            padded = nn.functional.pad(inputs, list(pad)) if pad else inputs
            return list_arrays(module(*[padded] * RULES[kind].inputs))
        return []

    def _run_step(
        self, batch: Batch, observer: ForwardObserver, overrides: StepOverrides, forward_only: bool
    ) -> TorchStep:
        recorder = StepRecorder(
            self._tensors, self._optimizer, overrides, forward_only, self.defers_hooks
        )
        tensors = self._convert_batch(batch)
        with self._enter_user_code(observer), recorder.record_step():
            recorder.step.loss = self._code.train_step(tensors)
        recorder.step.recomputes = self._tracer.ran_during_backward
        return recorder.step

    def _convert_batch(self, batch: Batch) -> Batch:
        if self.preprocess:
            batch = self.preprocess(batch[0]), *batch[1:]
        return as_tensors(batch, self._dtype)

    @contextmanager
    def _enter_user_code(self, observer: ForwardObserver) -> Iterator[None]:
        with warnings.catch_warnings(), self._file_overlay, self._tracer.attach_observer(observer):
            warnings.simplefilter("ignore")  # The findings report the same problems.
            yield
