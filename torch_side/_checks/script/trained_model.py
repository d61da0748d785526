"""Find a script's model and optimizer from the tape of its first step."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from parity.protocol.scripts import UnsupportedScriptError
from parity.runner.script import get_call_stack
from torch_side._checks.script.locations import LocationRecorder
from torch_side._checks.script.tape import Entry, Tape

NO_MODULE_CALL = "its loss does not come from calling an nn.Module"
_FOREIGN_PARAMETERS = "its loss has parameters that belong to no module of the model"


@dataclass
class TrainedModel:
    model: nn.Module
    parameters: set[Tensor]
    first_call: Entry
    optimizer: Optimizer | None
    """The optimizer of the first update or, until then, the latest one created for `model`."""
    parts: list[nn.Module]
    """The modules that a step calls, in order. A model may be called in several parts."""
    has_stepped: bool = False
    input_rank: int = 0

    def register_optimizer(self, optimizer: Optimizer) -> bool:
        """Record an update by `optimizer`, and return whether it is the first optimizer to step."""
        if not self.has_stepped:
            self.optimizer = optimizer
            self.has_stepped = True
        return optimizer is self.optimizer

    def is_step_start(self, module: nn.Module) -> bool:
        first = self.first_call
        if module is not first.function or torch.is_grad_enabled() != first.has_gradients:
            return False
        stack = get_call_stack()
        is_same_line = stack[:1] == first.stack[:1] and first.has_gradients
        return stack == first.stack or (is_same_line and module.training)

    def is_trained(self, module: nn.Module) -> bool:
        return not self.parameters.isdisjoint(module.parameters())

    def has_no_gradients(self) -> bool:
        optimized = list_parameters(self.optimizer) if self.optimizer else []
        return all(parameter.grad is None or not parameter.grad.any() for parameter in optimized)


def list_parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def find_trained_model(tape: Tape, recorder: LocationRecorder) -> TrainedModel:
    called = list(dict.fromkeys(entry.function for entry in tape.calls))
    if not called:
        raise UnsupportedScriptError(NO_MODULE_CALL)
    in_modules = {parameter for module in called for parameter in module.parameters()}
    slots = (slot for entry in tape.entries for slot in entry.inputs)
    used = in_modules | {tape.parameters[slot] for slot in slots if slot in tape.parameters}
    owners = [module for module in (*called, *recorder.modules) if used <= set(module.parameters())]
    if not owners and used != in_modules:
        raise UnsupportedScriptError(_FOREIGN_PARAMETERS)
    smallest = min(owners, key=lambda module: len(list(module.parameters())), default=None)
    model = nn.ModuleList(called) if smallest is None else smallest
    parameters: set[Tensor] = set(model.parameters())
    optimizers = reversed(recorder.optimizers)
    matches = (optim for optim in optimizers if not parameters.isdisjoint(list_parameters(optim)))
    return TrainedModel(model, parameters, tape.calls[0], next(matches, None), called)
