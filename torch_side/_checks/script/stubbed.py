"""Replace the model's computation with cached outputs, so that epochs are fast."""

import copy
import os
from collections.abc import Callable, Hashable
from typing import Any, NoReturn

import torch
from torch import Tensor

from parity.core.heartbeat import heartbeat
from parity.protocol.channel import Channel
from parity.protocol.messages import Heartbeat
from parity.protocol.scripts import UnsupportedScriptError
from parity.runner.script import get_current_location
from torch_side._checks.port.calls import ModuleCall
from torch_side._checks.port.containers import iterate_tensors
from torch_side._checks.port.optimizers import get_learning_rates
from torch_side._checks.script.run import ScriptRun
from torch_side._checks.script.training import Training

_MAX_CONSECUTIVE_CALLS = 200_000
"""Ends a loop that waits for an output, such as an end token, that the stub never returns."""


class ModelStub:
    """The forward and backward passes of `run`, without their computation."""

    def __init__(self, run: ScriptRun) -> None:
        self.outputs: dict[Any, Any] = {}
        self.gradients: dict[Tensor, Tensor] = {}
        self._run = run
        self._consecutive_call_count = 0

    def run_forward(self, call: ModuleCall) -> Any:
        """Return a copy of the cached output of the first call with the input shapes of `call`."""
        heartbeat.record_progress()
        self._consecutive_call_count += 1
        if self._consecutive_call_count > _MAX_CONSECUTIVE_CALLS:
            reason = f"it calls its model over {_MAX_CONSECUTIVE_CALLS:,} times without a step"
            self._run.reject_script(UnsupportedScriptError(reason, get_current_location()))
        key = get_call_key(call)
        if key not in self.outputs:
            with torch.inference_mode(False), torch.no_grad():
                self.outputs[key] = call.run()
        output = self.outputs[key]
        if isinstance(output, Tensor):
            return _clone_output(output)
        memo = {id(tensor): _clone_output(tensor) for tensor in iterate_tensors(output)}
        return copy.deepcopy(output, memo)

    def run_backward(self) -> None:
        """Set nonzero gradients, to detect whether the script clears them."""
        self._consecutive_call_count = 0
        for parameter in self._run.training.trained.parameters:
            if parameter.requires_grad and parameter.numel():
                if parameter not in self.gradients:
                    self.gradients[parameter] = torch.zeros(parameter.shape, dtype=parameter.dtype)
                parameter.grad = self.gradients[parameter]
                parameter.grad.numpy().flat[0] = 1e-3


class StubbedRun(ScriptRun):
    """A script run with a stubbed model, in a fork that exits after sending its result."""

    records_weights = False

    def __init__(self, training: Training, channel: Channel) -> None:
        super().__init__(training)
        self._channel = channel
        self._stub = ModelStub(self)
        heartbeat.set_listener(lambda: channel.send(Heartbeat()))

    def send_result(self, message: object) -> NoReturn:
        self._channel.send(message)
        os._exit(0)

    def reject_script(self, error: UnsupportedScriptError) -> NoReturn:
        self.send_result(error)

    def run_forward(self, call: ModuleCall) -> Any:
        return self._stub.run_forward(call)

    def run_backward(self, original: Callable[[], Any]) -> None:
        self._stub.run_backward()

    def get_rates(self) -> list[float]:
        optimizer = self.training.trained.optimizer
        return get_learning_rates(optimizer) if optimizer else []


def get_call_key(call: ModuleCall) -> Hashable:
    shapes = tuple(tensor.shape for tensor in call.iterate_tensors())
    return call.module, call.module.training, shapes


def _clone_output(tensor: Tensor) -> Tensor:
    if torch.is_grad_enabled() and tensor.is_floating_point():
        return tensor.detach().requires_grad_().clone()
    return tensor.clone()
