"""Access to `Trainer` internals for which Lightning has no public API."""

import json
import math
import tempfile
import traceback
import uuid
import weakref
from pathlib import Path
from typing import Any, cast

from lightning.pytorch import LightningModule, Trainer

from parity.core.files import atomic_write
from parity.stopping.outcome import Outcome


def is_in_fit(trainer: Trainer) -> bool:
    return trainer.state.fn == "fit" and not trainer.sanity_checking


def validates_within_epochs(trainer: Trainer) -> bool:
    """Return whether `val_check_interval` is a batch count, a fraction below 1 or a duration."""
    if _has_time_interval(trainer):
        return True
    interval = trainer.val_check_interval
    return not (isinstance(interval, float) and interval == 1)


def _has_time_interval(trainer: Trainer) -> bool:
    """Return whether `trainer` was created with a duration as its `val_check_interval`."""
    return getattr(trainer, "_val_check_time_interval", None) is not None


def is_spawned(trainer: Trainer) -> bool:
    """Return whether this process is a worker of `ddp_spawn`, `ddp_fork` or `ddp_notebook`."""
    return hasattr(trainer.strategy.launcher, "_start_method")


def is_checkpoint_explicit(trainer: Trainer) -> bool:
    """Return whether the user passed `ckpt_path`, which only the caller's stack frame records."""
    if trainer._checkpoint_connector._user_managed:
        return True
    entry_points = {method.__code__ for method in (Trainer.test, Trainer.validate, Trainer.predict)}
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code in entry_points:
            return frame.f_locals["ckpt_path"] is not None
    # The call is in the process that spawned this one.
    return trainer.ckpt_path != getattr(trainer.checkpoint_callback, "best_model_path", None)


def overwrite_averaged_weights(trainer: Trainer, model: LightningModule) -> None:
    """Copy `model` into `WeightAveraging`'s model, which checkpoints and validations use."""
    for callback in cast(Any, trainer).callbacks:
        average = getattr(callback, "_average_model", None)
        if average:
            getattr(average, "module", average).load_state_dict(model.state_dict())


def is_about_to_validate(trainer: Trainer) -> bool:
    """Return whether `trainer` is in `on_train_batch_end` of the last batch before a validation."""
    loop: Any = trainer.fit_loop.epoch_loop
    batches = loop.batch_progress.total
    if trainer.state.fn != "fit" or batches.completed != batches.processed - 1:
        return False
    return bool(loop._should_check_val_fx(trainer.fit_loop._data_fetcher))


def schedule_validation_on_resume(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    """Make a run that resumes from `checkpoint` start with a complete validation.

    On resume, Lightning skips a due validation and shortens a running validation, unless the
    progress counters show an interruption in the first validation batch.
    """
    can_restart = hasattr(trainer.fit_loop.epoch_loop, "restarted_on_last")  # Lightning 2.5.
    if not can_restart or "loops" not in checkpoint:
        return
    fit_loop = checkpoint["loops"]["fit_loop"]
    for counts in ("total", "current"):
        training = fit_loop["epoch_loop.batch_progress"][counts]
        training["completed"] = training["processed"]
        validation = fit_loop["epoch_loop.val_loop.batch_progress"][counts]
        finished = validation["completed"] if counts == "total" else 0
        validation.update(
            ready=finished + 1, started=finished + 1, processed=finished, completed=finished
        )
    fit_loop["epoch_loop.val_loop.batch_progress"]["is_last_batch"] = False


def expire_timer_for_resumed_validation(trainer: Trainer) -> None:
    """Make an interrupted validation due at once if `val_check_interval` is a duration.

    Lightning restarts the timer on resume, and would train for a whole interval first.
    """
    if (
        _has_time_interval(trainer)
        and trainer.fit_loop.epoch_loop.val_loop.restarted_mid_evaluation
    ):
        cast(Any, trainer)._last_val_time = -math.inf


class SpawnedOutcome:
    """Passes the outcome from spawned workers to their parent through a temporary file."""

    def __init__(self) -> None:
        self._path = Path(tempfile.gettempdir(), f"stop-parity-{uuid.uuid4().hex}.json")
        weakref.finalize(self, self._path.unlink, missing_ok=True)

    def __deepcopy__(self, memo: object) -> "SpawnedOutcome":
        """Return a copy with a separate file, because a copied callback runs independently."""
        copy = SpawnedOutcome()
        outcome = self.read()
        if outcome:
            copy.write(outcome)
        return copy

    def write(self, outcome: Outcome) -> None:
        with atomic_write(self._path) as file:
            file.write(json.dumps(outcome.as_dict()).encode())

    def read(self) -> Outcome | None:
        if not self._path.exists():
            return None
        return Outcome(**json.loads(self._path.read_bytes()))

    def clear(self) -> None:
        self._path.unlink(missing_ok=True)
