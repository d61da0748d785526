"""Run the script's training in lockstep with Keras, on Keras's weights and the script's batches."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Literal

from parity.checks.context import CheckContext
from parity.checks.data.coverage import CoverageItem
from parity.checks.data.later_epochs import EpochBatches
from parity.checks.data.sample_matcher import RowMatches
from parity.checks.data.script_data import ScriptData
from parity.checks.diagnosis.validation import (
    TrainingModeRecorder,
    compute_penalty,
    is_keras_random,
)
from parity.checks.findings import StageName
from parity.checks.lockstep.limits import MIN_EPOCH_COUNT, LockstepLimits
from parity.checks.lockstep.records import KnownDifferences
from parity.checks.lockstep.training import LockstepRunner
from parity.checks.scripts.protocols import TracedScript
from parity.core.heartbeat import heartbeat
from parity.protocol.batches import Batch
from parity.protocol.keras_records import KerasEpoch, KerasStep
from parity.protocol.scripts import ScriptEpoch, ScriptStep
from parity.protocol.trace import Logs
from parity.report.progress import Progress

LockstepEnd = Literal["port", "keras", "divergence", "check"]


@dataclass(frozen=True, eq=False)
class LockstepEpoch:
    script: ScriptEpoch
    keras: Logs
    penalty: float
    """The regularization term in Keras's `val_loss`."""
    losses: list[float]
    sizes: list[int]
    """The script's loss and sample count per step."""


@dataclass(eq=False)
class ScriptLockstep:
    """The lockstep results that only a script has, in addition to `Training`."""

    has_run: bool = False
    epochs: list[LockstepEpoch] = field(default_factory=list)
    batches: list[EpochBatches] = field(default_factory=list)
    shortened_to: int | None = None
    ended_by: LockstepEnd = "keras"
    """What ended the lockstep. It is "keras" until something else does."""
    covered_items: set[CoverageItem] = field(default_factory=set)
    first_eval_mode_epoch: int | None = None
    repeats_seed: bool = False
    in_training_mode: TrainingModeRecorder | None = None
    """The operations that ran in training mode during the script's validation."""
    active_in_eval_mode: TrainingModeRecorder | None = None
    keras_draws_in_validation: bool = False

    @property
    def is_truncated(self) -> bool:
        return self.ended_by == "check"


class ScriptLockstepRunner(LockstepRunner):
    def __init__(
        self,
        context: CheckContext,
        known: KnownDifferences,
        stages: Collection[StageName],
        progress: Progress,
        script: TracedScript,
        data: ScriptData,
        limits: LockstepLimits,
    ) -> None:
        super().__init__(context, known, stages, progress)
        self._script = script
        self._data = data
        self.lockstep = ScriptLockstep(has_run=True)
        self._limits = limits
        self._spent_steps = 0.0
        self._batch: Batch = ()
        self._losses: list[float] = []
        self._matches: list[RowMatches] = []
        self._is_epoch_over = False
        self._generator_states: set[int] = set()
        self._starts_in_eval_mode = data.collection.steps[0].is_in_eval_mode
        self.lockstep.shortened_to = limits.epoch_steps
        script.shorten_epochs(limits.epoch_steps, limits.extra_steps)
        script.shorten_validation(data.validation_limit, data.extra_validation_indices)

    @property
    def should_continue(self) -> bool:
        return self.lockstep.ended_by == "keras"

    def get_next_batch(self) -> Batch | None:
        heartbeat.record_progress()
        if self._is_epoch_over:
            self._is_epoch_over = False
            return None
        if self._losses and self._log.steps >= self._limits.max_steps:
            self.lockstep.ended_by = "check"
            return None
        if self._losses and self.diverges_at is not None:  # `_log.steps` no longer increases.
            return None
        step = self._script.run_next_step()
        self._record_step(step)
        matches = self._data.match_rows(step.batch)
        self._matches.append(matches)
        self._batch = self._data.build_keras_batch(step.batch, matches)
        if not self._data.full:
            self.lockstep.covered_items |= self._data.train_coverage.find_items(self._batch)
        return self._batch

    def on_step(self, batch: Batch, keras: KerasStep) -> None:
        super().on_step(self._batch, keras)
        assert keras.after is not None
        self._port.write_tensors(self._to_tensors(keras.after))  # For the script's next step.
        if self.diverges_at is not None:
            self.lockstep.ended_by = "divergence"

    def on_epoch_end(self, keras: KerasEpoch) -> None:
        if not self.should_continue:
            return
        is_complete = not self.lockstep.shortened_to
        self.lockstep.batches.append(EpochBatches(self._epoch, self._matches, is_complete))
        self._script.shorten_epochs(self._limits.epoch_steps, ())
        super().on_epoch_end(replace(keras, validates=True))
        cost = len(self._losses) + self._limits.validation_steps
        self._spent_steps += cost
        if self.lockstep.epochs[-1].script.is_last:
            self.lockstep.ended_by = "port"
        elif self._should_stop(
            next_epoch_fits=self._spent_steps + cost <= self._limits.step_budget
        ):
            self.lockstep.ended_by = "check"
        self._losses = []
        self._matches = []

    def _should_stop(self, next_epoch_fits: bool) -> bool:
        if self._log.steps >= self._limits.max_steps:
            return True
        has_validated = any(epoch.script.passes for epoch in self.lockstep.epochs)
        if len(self.history) < MIN_EPOCH_COUNT or (self._data.validation and not has_validated):
            return False
        return not next_epoch_fits

    def _validate(self, keras: KerasEpoch) -> Logs:
        lockstep = self.lockstep
        context = self._context
        recorder = TrainingModeRecorder(context.plan, keras.validation.draws)
        in_eval_mode = self._script.run_until_validation(recorder) and bool(recorder.active)
        observer = context.validations.create_observer(keras.validation)
        if in_eval_mode:
            lockstep.in_training_mode = lockstep.in_training_mode or recorder
            lockstep.keras_draws_in_validation = is_keras_random(context, keras.validation)
            observer = TrainingModeRecorder(context.plan, keras.validation.draws)
        epoch = self._script.end_epoch(observer, in_eval_mode)
        if isinstance(observer, TrainingModeRecorder) and observer.active:
            lockstep.active_in_eval_mode = observer
        penalty = compute_penalty(context, keras.weights)
        logs, sizes = keras.validation.logs, [matches.size for matches in self._matches]
        lockstep.epochs.append(LockstepEpoch(epoch, logs, penalty, self._losses, sizes))
        return {}

    def _record_step(self, step: ScriptStep) -> None:
        lockstep = self.lockstep
        self._losses.append(step.loss / self._comparator.loss_scale)
        self._is_epoch_over = step.ends_epoch
        if step.is_in_eval_mode and not self._starts_in_eval_mode:
            lockstep.first_eval_mode_epoch = lockstep.first_eval_mode_epoch or self._epoch
        if not step.is_in_eval_mode:
            lockstep.repeats_seed |= step.generator_state in self._generator_states
            self._generator_states.add(step.generator_state)
