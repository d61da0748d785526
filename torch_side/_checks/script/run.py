"""The interface through which the tracer reports events and delegates computations."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

from torch import Tensor, nn

from parity.protocol.scripts import ScriptBatch, ScriptStep, UnsupportedScriptError
from parity.protocol.torch_records import SourceLocation
from torch_side._checks.port.arrays import to_array
from torch_side._checks.port.calls import ModuleCall
from torch_side._checks.port.containers import iterate_leaves
from torch_side._checks.script.tape import Slot, Tape
from torch_side._checks.script.training import Training


class ScriptRun:
    """Event handlers that the tracer calls in the script's thread. The defaults add no behavior."""

    max_epoch_steps: int | None = None
    max_pass_batches: int | None = None  # For each evaluation pass.
    max_loader_workers: int | None = None
    extra_steps: Sequence[int] = ()  # The batch indices that run after `max_epoch_steps`.
    extra_pass_batches: Sequence[int] = ()
    applies_updates = False  # Whether `optimizer.step()` changes the weights.
    records_evaluations = False
    records_weights = True  # Whether a tape stores the weights at the start of its step.

    def __init__(self, training: Training) -> None:
        self.training = training

    @property
    def records_step(self) -> bool:
        return True

    def select_run(self) -> "ScriptRun":
        """Return the run that continues from the first backward pass."""
        return self

    def on_training_begin(self) -> None:
        """Handle the start of the training, which is the first backward pass."""

    def on_training_end(self) -> None:
        pass

    def on_epoch_begin(self) -> None:
        """Handle the start of each epoch except the first."""

    def run_forward(self, call: ModuleCall) -> Any:
        return call.run()

    def run_backward(self, original: Callable[[], Any]) -> None:
        original()

    def on_update(self) -> None:
        """Handle an `optimizer.step()` call."""

    def on_update_skip(self) -> None:
        """Handle the decision of a `GradScaler` to skip the update that `on_update` reported."""

    def on_scheduler_step(self, scheduler: Any) -> None:
        pass

    def on_step_end(self, tape: Tape | None, ends_epoch: bool) -> None:
        pass

    def run_evaluation(self, call: ModuleCall) -> Any:
        return self.run_forward(call)

    def on_late_call(self, module: nn.Module) -> None:
        """Handle a call of `module` after the training has ended."""

    def select_next_run(self) -> "ScriptRun":
        """Return the run that continues from a late call that may start another training."""
        return self

    def on_later_training(self, parameters: Iterable[Tensor]) -> NoReturn:
        """Handle the start of another training, of `parameters`, that has no run of its own."""
        raise NotImplementedError

    def on_load(self, module: nn.Module) -> None:
        """Handle a completed `module.load_state_dict` call."""

    def on_state_dict(self, module: nn.Module) -> None:
        """Handle a `module.state_dict` call, before the state is read."""

    def on_module_copy(self, module: nn.Module) -> None:
        """Handle the creation of `module` by `deepcopy` or unpickling."""

    def on_save(self, content: Any, file: Any) -> None:
        """Handle a pending write of `content` to `file` by torch, TorchScript or safetensors."""

    def on_file_copy(self, source: Any, target: Any) -> None:
        """Handle a pending `shutil` copy of the file `source` to `target`."""

    def on_comparison(self, location: SourceLocation, outcome: bool) -> None:
        pass

    def on_script_end(self, error: BaseException | None) -> NoReturn:
        raise NotImplementedError

    def reject_script(self, error: UnsupportedScriptError) -> NoReturn:
        raise NotImplementedError


def extract_batches(tape: Tape) -> list[ScriptBatch]:
    """Return a batch per forward pass in `tape`: module inputs, and other constants as targets."""
    batches = [ScriptBatch([], {}, tape.sampler)]
    first = tape.calls[0]
    for entry in tape.entries:
        if entry.kind in ("backward", "update"):
            break
        if entry is not first and entry.function is first.function and tape.loss is None:
            batches.append(ScriptBatch([], {}))
        labels = entry.arguments[1].get("labels")
        for position, slot in enumerate(entry.inputs):
            constant = tape.constants.get(slot)
            if constant is None or not constant.ndim:
                continue
            if entry.kind == "module":
                batches[-1].inputs.append(to_array(constant))
            # A model that computes its own loss takes the targets as `labels`.
            if entry.kind != "module" or Slot(slot) in iterate_leaves(labels, Slot):
                targets = batches[-1].targets
                key = f"{entry.location.line} {entry.name or entry.kind} {position}"
                while key in targets:  # One line may make several such calls.
                    key += " again"
                targets[key] = to_array(constant)
    return batches


def summarize_step(tape: Tape, ends_epoch: bool) -> ScriptStep:
    call = tape.calls[0]
    state = call.generator_state
    return ScriptStep(
        extract_batches(tape)[0],
        tape.loss_value,
        ends_epoch,
        generator_state=0 if state is None else hash(to_array(state).tobytes()),
        is_in_eval_mode=not any(training for _, training in call.modes),
        backward_value=tape.backward_value,
    )
