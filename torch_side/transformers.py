"""Keras's early stopping, with its in-memory restore, as a transformers `Trainer` callback."""

import traceback
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from parity.core.errors import InputError
from parity.stopping.outcome import Outcome
from parity.stopping.settings import Settings
from torch_side.atomic import save
from torch_side.ranks import get_distributed_arguments
from torch_side.stopper import EarlyStopping


class KerasEarlyStopping(TrainerCallback):
    """A `Trainer` callback that stops training and restores the best weights as Keras does.

    The arguments are passed to `stopper`, a `torch_side.EarlyStopping`. Omit `model`. Each
    evaluation counts as an epoch. The state of `stopper` is saved in every checkpoint.
    """

    def __init__(self, monitor: str = "eval_loss", **arguments: Any) -> None:
        self._arguments = {"monitor": monitor, **arguments}
        self.stopper = EarlyStopping(torch.nn.Module(), **self._arguments)  # Fail early.
        self._training = False
        self._judged_step = 0
        self._saved_step = 0
        self._unjudged: dict[str, float] = {}
        """The metrics of the evaluations not yet passed to `stopper.step`."""

    @property
    def outcome(self) -> Outcome:
        return self.stopper.outcome

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        _check_arguments(args, self.stopper.settings)
        arguments = get_distributed_arguments(args.world_size) | self._arguments
        self.stopper = EarlyStopping(kwargs["model"], **arguments)
        if state.global_step:
            self.stopper.load_state_dict(_load_resumed_state(args, state))
        self.stopper.begin()
        self._training = True
        self._judged_step = state.global_step
        self._saved_step = 0
        self._unjudged = {}

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if not self._training or state.global_step == self._judged_step:
            return
        # With several evaluation sets there is a call for each, and one of them has the monitor.
        self._unjudged |= kwargs["metrics"]
        for logs in state.log_history[-8:]:
            if "loss" in logs and logs["step"] == state.global_step:
                self._unjudged["loss"] = logs["loss"]
        if self.stopper.settings.monitor in self._unjudged:
            self._step_stopper(control)
            self._judged_step = state.global_step
            # A checkpoint by steps comes before the evaluation that ends the epoch on that step.
            if self._saved_step == state.global_step or _will_save(args, control):
                self._save_state(args, state)

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        """Save the stopper's state if a checkpoint is due, before the previous one is deleted."""
        if _will_save(args, control) and not control.should_evaluate:
            self._save_state(args, state)

    on_epoch_end = on_step_end

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if self._unjudged or self.stopper.stopped:
            self._step_stopper(control)

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if self._saved_step != state.global_step or not _get_state_path(args, state).exists():
            self._save_state(args, state)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._training = False
        if self._unjudged:
            self._step_stopper(control)
        # The Trainer may have trained since the last evaluation, or have loaded its best model.
        model_step = state.best_global_step if args.load_best_model_at_end else state.global_step
        if model_step != self._judged_step:
            self.stopper.note_loaded_model()
        self.stopper.finish()

    def _save_state(self, args: TrainingArguments, state: TrainerState) -> None:
        save(self.stopper.state_dict(), _get_state_path(args, state))
        self._saved_step = state.global_step

    def _step_stopper(self, control: TrainerControl) -> None:
        logs = self._unjudged
        self._unjudged = {}
        control.should_training_stop |= self.stopper.step(logs)


def _check_arguments(args: TrainingArguments, settings: Settings) -> None:
    if args.eval_strategy == "no":
        raise InputError("eval_strategy='no' prevents early stopping. Set eval_strategy='epoch'.")
    same_interval = args.eval_strategy == "epoch" or args.logging_steps == args.eval_steps
    logs_at_each_evaluation = args.logging_strategy == args.eval_strategy and same_interval
    if settings.monitor == "loss" and not logs_at_each_evaluation:
        raise InputError(
            "monitor='loss' requires equal logging and evaluation intervals. Set "
            "logging_strategy='epoch' and eval_strategy='epoch'."
        )
    if args.load_best_model_at_end and settings.restore_best_weights:
        raise InputError(
            "load_best_model_at_end and restore_best_weights may choose different epochs. "
            "Set load_best_model_at_end=False."
        )


def _will_save(args: TrainingArguments, control: TrainerControl) -> bool:
    """Return whether a checkpoint is due, or `False` if `save_strategy="best"` decides later."""
    return bool(control.should_save) and args.save_strategy != "best"


def _load_resumed_state(args: TrainingArguments, state: TrainerState) -> Any:
    path = _get_state_path(args, state)
    path = Path(_find_resume_directory() or path.parent, path.name)
    if not path.exists():
        raise InputError(
            f"Cannot resume early stopping: {path} is missing. Resume from a checkpoint that was "
            "made with this callback."
        )
    return torch.load(path, map_location="cpu", weights_only=True)


def _find_resume_directory() -> str | None:
    """Return `resume_from_checkpoint` from the call stack, as callbacks do not receive it."""
    for frame, _ in traceback.walk_stack(None):
        directory = frame.f_locals.get("resume_from_checkpoint")
        if isinstance(directory, str | Path):
            return str(directory)
    return None


def _get_state_path(args: TrainingArguments, state: TrainerState) -> Path:
    directory = Path(str(args.output_dir), f"checkpoint-{state.global_step}")
    return directory / f"early_stopping_{args.process_index}.pt"
