"""Adapt a script's model, optimizer and recorded steps to the `TorchPort` interface."""

import copy
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from parity.core.distances import compute_norm_error, compute_relative_error
from parity.protocol.batches import Batch
from parity.protocol.torch_records import ForwardObserver, SourceLocation, Tensors
from parity.protocol.trace import Logs
from parity.runner.script import get_current_location
from torch_side import modules
from torch_side._checks.port.calls import ModuleCall
from torch_side._checks.port.port import TorchPort
from torch_side._checks.port.state import clear_step_state
from torch_side._checks.port.tracing import ForwardTracer
from torch_side._checks.port.user_code import UserCode
from torch_side._checks.script.locations import LocationRecorder
from torch_side._checks.script.tape import Entry, Tape, clone_weights, restore_values

_TOLERANCE = 1e-5


class ScriptPort(TorchPort):
    """A `TorchPort` whose steps replay the script's recorded batch, and ignore `batch`."""

    exposes_schedule = False

    def __init__(
        self, model: nn.Module, optimizer: Optimizer, tapes: list[Tape], recorder: LocationRecorder
    ) -> None:
        """Wrap `model` and `optimizer`. `tapes` are the steps through the first update."""
        self.tracer = ForwardTracer(model, self._locate_modules)
        self._recorder = recorder
        self._tapes = tapes
        self._replay_count = 0
        self._entry_location = SourceLocation(None, None)
        code = UserCode(self._replay_step, None)
        super().__init__(model, optimizer, code, self.tracer, nullcontext(), lambda: None)
        self.reset = self.save_state()

    def get_tensors(self) -> dict[str, Tensor]:
        return self._tensors

    def set_tapes(self, tapes: list[Tape]) -> None:
        self._tapes = tapes

    def is_reproducible(self, loss: float, gradients: Tensors) -> bool:
        """Return whether replaying the first tape reproduces `loss` and `gradients`."""
        state = self._tapes[0].calls[0].generator_state
        assert state is not None
        torch.set_rng_state(state)
        step = self.step((), ForwardObserver())
        self.reset()
        errors = [
            compute_norm_error(gradients[name], gradient)
            for name, gradient in step.gradients.items()
            if name in gradients
        ]
        has_all = gradients.keys() <= step.gradients.keys()
        return has_all and max([compute_relative_error(loss, step.loss), *errors]) <= _TOLERANCE

    def name_gradients(self, gradients: dict[Tensor, Tensor]) -> Tensors:
        named = ((name, gradients.get(tensor)) for name, tensor in self._tensors.items())
        return {name: grad.to_dense().numpy() for name, grad in named if grad is not None}

    def locate_function(self, function: str) -> SourceLocation:
        return self._tapes[0].calls[0].location

    def validate(self, batches: Sequence[Batch], observer: ForwardObserver) -> Logs:
        """Return no logs: a script's validation runs only as part of the script."""
        return {}

    def observe_call(self, call: ModuleCall, observer: ForwardObserver) -> None:
        """Repeat `call` for `observer`, and restore the module's buffers."""
        buffers = [(buffer, buffer.clone()) for buffer in call.module.buffers()]
        with torch.no_grad(), self._enter_user_code(observer):
            call.module(*call.args, **call.kwargs)
        restore_values(buffers)

    def list_other_tensors(self) -> list[Any]:
        return []

    def save_state(self) -> Callable[[], None]:
        """Return a function that restores only the model, the optimizer and the replay position."""
        optimizer = self._optimizer
        assert optimizer
        weights = clone_weights(self._model)
        gradients = {tensor: _clone_gradient(tensor.grad) for tensor in self._model.parameters()}
        requires_grad = {parameter: parameter.requires_grad for parameter in gradients}
        options = [(module, modules.get_module_options(module)) for module in self._model.modules()]
        groups = [dict(group) for group in optimizer.param_groups]
        state = {tensor: copy.deepcopy(slots) for tensor, slots in optimizer.state.items()}
        position = self._tapes, self._replay_count

        def restore() -> None:
            restore_values(weights)
            for parameter, gradient in gradients.items():
                parameter.requires_grad_(requires_grad[parameter])
                parameter.grad = _clone_gradient(gradient)
            for module, saved in options:
                vars(module).update(saved)
            for group, saved in zip(optimizer.param_groups, groups, strict=False):
                clear_step_state(group)
                group.update(saved)
            optimizer.state.clear()
            optimizer.state.update({key: copy.deepcopy(slots) for key, slots in state.items()})
            self._tapes, self._replay_count = position

        return restore

    def _convert_batch(self, batch: Batch) -> Batch:
        return ()

    def _replay_step(self) -> float:
        tape = self._tapes[self._replay_count % len(self._tapes)]
        self._replay_count += 1
        if tape.clears_gradients and self._optimizer:
            self._optimizer.zero_grad()
        return tape.replay(self._run_entry)

    def _run_entry(self, entry: Entry, args: Any, kwargs: Any) -> Any:
        self._entry_location = entry.location
        if entry.kind == "update":
            return entry.function.step()
        if entry.kind == "backward" and isinstance(args[0], Tensor):
            return torch.autograd.backward(args[0], *args[1:2])
        return entry.function(*args, **kwargs)

    def _locate_modules(self, running: list[nn.Module]) -> SourceLocation:
        location = self._recorder.locate_modules(running) or get_current_location()
        return location if location.file else self._entry_location


def _clone_gradient(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else gradient.detach().clone()
