"""The script's unstubbed run, which the check advances one step at a time.

The script's thread and the check's thread run in alternation. The script's `optimizer.step()` is
a no-op: the check replays each step from its tape, including the update.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor, nn

from torch_side._checks.port.calls import ModuleCall
from torch_side._checks.port.containers import iterate_tensors
from torch_side._checks.script.main_run import EpochStart, MainRun, Rendezvous, StepEnd
from torch_side._checks.script.run import ScriptRun
from torch_side._checks.script.tape import SignatureRecorder, Tape, extract_features
from torch_side._checks.script.training import Training

_TIE_MARGIN = 1e-5


class LockstepRun(MainRun):
    """The lockstep run in the script's thread. `TracedScript` controls it from another thread."""

    def __init__(self, rendezvous: Rendezvous, training: Training) -> None:
        super().__init__(rendezvous, training)
        self.around_evaluation: Callable[[ModuleCall], AbstractContextManager[None]] | None = None
        self.first_gradients: dict[Tensor, Tensor] | None = None
        self.signatures = SignatureRecorder()
        self.restore_structure: Callable[[], None] | None = None
        """Undoes what the script did to the model's modules after the training."""
        self._pause = rendezvous.pause_script

    def select_run(self) -> ScriptRun:
        self.rendezvous.runner.begin_training()
        return self.rendezvous.forks.select_run(self.training) or self

    def on_training_begin(self) -> None:
        self._pause(EpochStart())

    def run_backward(self, original: Callable[[], Any]) -> None:
        original()
        if self.first_gradients is None:
            parameters = self.training.trained.parameters
            self.first_gradients = {p: p.grad.clone() for p in parameters if p.grad is not None}

    def on_step_end(self, tape: Tape | None, ends_epoch: bool) -> None:
        assert tape
        features = extract_features(tape, self.training.trained.model)
        self.signatures.record_step(features, ends_epoch)
        self._pause(StepEnd(tape, ends_epoch))

    def on_epoch_begin(self) -> None:
        self._pause(EpochStart())

    def run_evaluation(self, call: ModuleCall) -> Any:
        if self.around_evaluation is None:
            self._pause(call)
        assert self.around_evaluation
        with self.around_evaluation(call):
            output = call.module(*call.args, **call.kwargs)
        if call.module not in self.training.trained.parts[:-1]:
            tie_count = sum(map(_count_near_ties, iterate_tensors(output)))
            self.training.evaluations.current_pass.near_tie_count += tie_count
        return output

    def on_training_end(self) -> None:
        super().on_training_end()
        self.restore_structure = save_structure(self.training.trained.model)


def save_structure(model: nn.Module) -> Callable[[], None]:
    """Return a function that undoes later pruning, conversion, fusion and freezing."""
    modules = [(module, type(module), dict(vars(module))) for module in model.modules()]
    values = (value for _, _, attributes in modules for value in attributes.values())
    contents = [(table, dict(table)) for table in values if isinstance(table, dict)]
    parameters = [(tensor, tensor.data, tensor.requires_grad) for tensor in model.parameters()]

    def restore() -> None:
        for module, cls, attributes in modules:
            module.__class__ = cls
            module.__dict__ = attributes
        for table, content in contents:
            table.clear()
            table.update(content)
        for parameter, data, requires_grad in parameters:
            parameter.grad = None
            parameter.data = data
            parameter.requires_grad_(requires_grad)

    return restore


def _count_near_ties(output: Tensor) -> int:
    if not output.is_floating_point() or not output.ndim:
        return 0
    output = output.detach()
    ties = (output.abs() < _TIE_MARGIN).sum() + ((output - 0.5).abs() < _TIE_MARGIN).sum()
    if output.ndim > 1 and output.shape[-1] > 1:
        first, second = output.topk(2).values.unbind(-1)
        ties += (first - second < _TIE_MARGIN * first.abs().clamp(min=1)).sum()
    return int(ties)
