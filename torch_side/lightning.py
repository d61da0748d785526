"""Keras's early stopping, with its in-memory restore, as a Lightning callback."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from lightning.pytorch import LightningModule, Trainer, callbacks

from parity.core.errors import InputError
from parity.stopping.outcome import Outcome
from torch_side import lightning_trainer
from torch_side.lightning_trainer import (
    SpawnedOutcome,
    is_in_fit,
    is_spawned,
    validates_within_epochs,
)
from torch_side.ranks import get_distributed_arguments
from torch_side.snapshot import Snapshot
from torch_side.stopper import EarlyStopping
from torch_side.weights import Sample, StateDict


@dataclass
class _Validation:
    metrics_before: dict[str, Any]
    sample: Sample | None = None
    """A sample of the weights that are being validated, taken at the first batch."""
    weights: StateDict | None = None
    """A copy of the weights that are being validated, if `restore_best_weights` is set."""


@dataclass
class _Fit:
    """The callback state that exists only while `fit` runs."""

    snapshot: Snapshot
    """The snapshot whose buffers are reused for each `_Validation.weights`."""
    monitor_source: Literal["unknown", "validation", "training"] = "unknown"
    judged_sample: Sample | None = None
    """A sample of the weights that the last `stopper.step` call evaluated."""
    judged_step: int = 0
    """The value of `trainer.global_step` at the last `stopper.step` call."""


# The Trainer runs `callbacks.EarlyStopping` subclasses after the module logs the epoch's metrics.
class KerasEarlyStopping(callbacks.EarlyStopping):
    """A Lightning callback that stops training and restores the best weights as Keras does.

    It takes the arguments of `torch_side.EarlyStopping` except `model`, and wraps one as `stopper`.
    If `val_check_interval` is a batch count, fraction or duration, each validation is an epoch.
    """

    def __init__(self, monitor: str = "val_loss", **arguments: Any) -> None:
        super().__init__(monitor)
        self._arguments = {"monitor": monitor, **arguments}
        self.stopper = EarlyStopping(LightningModule(), **self._arguments)  # Fail early.
        self._model: LightningModule | None = None
        self._loaded_state: dict[str, Any] | None = None
        self._fit: _Fit | None = None
        self._validation: _Validation | None = None
        self._spawned_outcome = SpawnedOutcome()

    @property
    def outcome(self) -> Outcome:
        return self._spawned_outcome.read() or self.stopper.outcome

    @property
    def state_key(self) -> str:
        return self._generate_state_key(monitor=self.monitor)

    def state_dict(self) -> dict[str, Any]:
        return self.stopper.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load `state_dict` into `stopper`, deferring until `fit` has wrapped the model."""
        if self._fit:
            self.stopper.load_state_dict(state_dict)
        else:
            self._loaded_state = state_dict

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._loaded_state = None
        self._fit = None
        self._validation = None

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._spawned_outcome.clear()
        self._make_stopper(trainer, pl_module)
        self._fit = _Fit(self.stopper._create_snapshot())
        self.stopper.begin()
        trainer.should_stop |= self.stopper.stopped

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        lightning_trainer.expire_timer_for_resumed_validation(trainer)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if is_in_fit(trainer):
            self._validation = _Validation(dict(trainer.callback_metrics))
        elif trainer.state.fn != "fit":
            self._handle_loaded_checkpoint(trainer, pl_module)

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any
    ) -> None:
        """Capture the weights at the first validation batch, while averaged weights are loaded."""
        fit = self._fit
        validation = self._validation
        if not fit or not validation or validation.sample is not None:
            return
        if fit.monitor_source == "training" and self.monitor in validation.metrics_before:
            return
        validation.sample = self.stopper._weights.sample_parameters()
        if self.stopper.settings.restore_best_weights:
            fit.snapshot.take(self.stopper._weights.read())
            validation.weights = fit.snapshot.view()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        fit = self._fit
        validation = self._validation
        if not fit or not validation:
            return
        self._validation = None
        # The training metrics in `callback_metrics` are still those of the previous epoch.
        new_metrics = {
            name: value
            for name, value in trainer.callback_metrics.items()
            if value is not validation.metrics_before.get(name)
        }
        if self.monitor in new_metrics:
            fit.monitor_source = "validation"
            self._step_stopper(trainer, new_metrics, validation)
        elif fit.monitor_source == "unknown":
            fit.monitor_source = "training"

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._is_validation_monitor(trainer):
            self._step_stopper(trainer, trainer.callback_metrics)
        elif not validates_within_epochs(trainer):
            self._step_stopper(trainer, None)  # An epoch without a validation still counts.

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._has_model_changed(trainer):
            self.stopper.note_loaded_model()
        self._fit = None
        self.stopper.finish()
        if self.stopper.would_restore:
            lightning_trainer.overwrite_averaged_weights(trainer, pl_module)
        if is_spawned(trainer) and trainer.local_rank == 0:
            self._spawned_outcome.write(self.stopper.outcome)

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._handle_loaded_checkpoint(trainer, pl_module)

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._handle_loaded_checkpoint(trainer, pl_module)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Mark a due or running validation in `checkpoint`, to be performed on resume."""
        is_due = (
            self._fit is not None
            and lightning_trainer.is_about_to_validate(trainer)
            and self._is_validation_monitor(trainer)
        )
        is_running = self._validation is not None and trainer.validating
        if is_due or is_running:
            lightning_trainer.schedule_validation_on_resume(trainer, checkpoint)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        if self._fit:
            self._fit = None
            self.stopper.__exit__(type(exception), exception, None)

    def _make_stopper(self, trainer: Trainer, pl_module: LightningModule) -> None:
        arguments = get_distributed_arguments(trainer.world_size) | self._arguments
        self.stopper = EarlyStopping(pl_module, **arguments)
        self._model = pl_module
        state = self._loaded_state
        self._loaded_state = None
        if state:
            self.stopper.load_state_dict(state)

    def _is_validation_monitor(self, trainer: Trainer) -> bool:
        """Return whether `monitor` is a validation metric.

        If its source is unknown, return `True` if validation is enabled and `monitor` is unlogged.
        """
        assert self._fit
        if self._fit.monitor_source == "unknown":
            return trainer.enable_validation and self.monitor not in trainer.callback_metrics
        return self._fit.monitor_source == "validation"

    def _step_stopper(
        self, trainer: Trainer, logs: dict[str, Any] | None, validation: _Validation | None = None
    ) -> None:
        assert self._fit
        epoch = None if validates_within_epochs(trainer) else trainer.current_epoch + 1
        if epoch and self.stopper.outcome.stop_epoch >= epoch:  # Already stepped at validation.
            return
        sample = validation.sample if validation else None
        self._fit.judged_sample = sample or self.stopper._weights.sample_parameters()
        self._fit.judged_step = trainer.global_step
        weights = validation.weights if validation else None
        trainer.should_stop |= self.stopper.step(logs, epoch=epoch, state_dict=weights)

    def _has_model_changed(self, trainer: Trainer) -> bool:
        """Return whether training or weight averaging changed the model since `stopper.step`."""
        assert self._fit
        if not self._fit.judged_sample:
            return False
        if self._fit.judged_step != trainer.global_step:
            return True
        weights = self.stopper._weights
        return not weights.is_sharded and self._fit.judged_sample != weights.sample_parameters()

    def _handle_loaded_checkpoint(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Restore the best weights if the Trainer has implicitly loaded a checkpoint over them."""
        if not trainer.ckpt_path:
            return
        if not is_spawned(trainer):  # Loading in a worker does not change the parent's model.
            self._spawned_outcome.clear()
        if self._model is pl_module:
            self.stopper.note_loaded_model(self._loaded_state)
        elif self._loaded_state and self._model is None:
            with suppress(InputError):  # A settings mismatch must not prevent testing.
                self._make_stopper(trainer, pl_module)
        self._loaded_state = None
        can_restore = self._model is pl_module and self.stopper.would_restore
        if can_restore and not lightning_trainer.is_checkpoint_explicit(trainer):
            self.stopper.restore()
