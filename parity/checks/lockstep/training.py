"""Run the port in lockstep with Keras's training, and record each stage's first mismatch."""

import math
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from parity.checks import tolerances
from parity.checks.context import CheckContext
from parity.checks.diagnosis.sparse_gradients import exclude_row_errors
from parity.checks.findings import StageName
from parity.checks.lockstep import records, updates
from parity.checks.lockstep.records import KnownDifferences, LockstepLog, Mismatch, Training
from parity.checks.lockstep.steps import STEP_STAGES, StepResult
from parity.checks.lockstep.updates import UpdateComparator, UpdatePredictor, is_statistic
from parity.checks.lockstep.validation import Validation
from parity.core.arrays import Array
from parity.core.distances import compute_norm_error, norm
from parity.protocol.batches import Batch, count_samples
from parity.protocol.keras_records import CallbackSideEffect, KerasEpoch, KerasStep
from parity.protocol.torch_records import Tensors
from parity.protocol.trace import Logs
from parity.report.progress import Progress

_FINAL_TARGETS = ("stop", "weights")
"""The `CallbackSideEffect.target` values that change the result at the end of the training."""
_MAX_VALUE = 1e15
"""The divergence threshold, above which float32 squares may overflow differently by framework."""


class LockstepRunner:
    def __init__(
        self,
        context: CheckContext,
        known: KnownDifferences,
        stages: Collection[StageName],
        progress: Progress,
    ) -> None:
        self.history: list[Logs] = []
        self.diverges_at: int | None = None
        errors: dict[str, list[float]] = {"loss": [], "gradients": [], "update": []}
        self._log = LockstepLog(context.create_rate_tracker(), errors=errors)

        self._context = context
        self._progress = progress
        self._port = context.port
        self._pairing = context.pairing
        self._known = known
        self._comparator = context.steps.restrict(stages, known.port_only_tensors)
        self._updates = UpdateComparator(context.keras.model, self._pairing)
        self._predictor: UpdatePredictor | None = None
        self._side_effect: CallbackSideEffect | None = None
        self._follows_update = False
        self._loss_differences: list[tuple[float, int]] = []
        self._first_samples: dict[str, float] = {}
        self._last_flat: Array | None = None
        self._last_tensors: Tensors = {}
        self._validated: Tensors | None = None

    @property
    def _epoch(self) -> int:
        return len(self.history) + 1

    def run(self) -> Training:
        keras = self._context.keras
        known = self._known
        assert keras.update
        self._context.load_weights(keras.model.own_weights)
        if known.optimizer_options and not known.updates:
            self._predictor = UpdatePredictor(keras.model, keras.update, self._pairing, self._port)
        with self._port.limit_threads():
            run = self._context.reference.train(self)
        log = self._log
        log.final_side_effects += (item for item in run.influences if item.target in _FINAL_TARGETS)
        return Training(
            **vars(log), keras=run, history=self.history, known=known, diverges_at=self.diverges_at
        )

    def on_step(self, batch: Batch, keras: KerasStep) -> None:
        log = self._log
        if self.diverges_at is None and _is_diverged(keras):
            self.diverges_at = log.steps + 1
        if self.diverges_at is not None:
            return
        log.steps += 1
        if not keras.calls:
            log.update_only_steps += 1
        self._record_side_effects(keras.influences)
        self._record_repeated_samples(keras)
        before = self._to_tensors(keras.before)
        if self._validated is not None:
            self._start_epoch(before)
        log.rates.expect_rate(keras.rate, self._epoch, by_callback=log.rate_side_effect is not None)
        result = self._comparator.compare_step(batch, keras, before, log.rates)
        if keras.loss is not None:
            difference = result.torch.loss / self._comparator.loss_scale - keras.loss
            self._loss_differences.append((difference, count_samples(batch)))
        update_errors = self._compute_update_errors(before, result)
        if result.residuals:
            self._compare_values(result)
        self._compare_updates(result, update_errors)
        for stage, error in (*result.errors.items(), ("update", self._updates.last_error)):
            log.errors[stage].append(error)
        self._follows_update = result.torch.update_count > 0
        if self._known.has_stale_gradients and self._follows_update:
            self._port.zero_gradients()

    def on_epoch_end(self, keras: KerasEpoch) -> None:
        if self.diverges_at is not None:
            return
        self._record_side_effects(keras.influences)
        self._validated = self._to_tensors(keras.weights)
        self._port.write_tensors(self._validated)
        if keras.averages is not None and self._log.missing_average is None:
            self._compare_averages(keras.averages, self._validated)
        logs = self._validate(keras) if keras.validates else {}
        self.history.append(self._build_training_logs(keras.validation.logs) | logs)
        self._progress(f"epoch {len(self.history)} of at most {self._context.setup.epochs}")

    def _validate(self, keras: KerasEpoch) -> Logs:
        comparator = self._context.validations
        restore = self._port.save_state()
        observer = comparator.create_observer(keras.validation)
        batches = self._context.setup.validation_batches
        logs = self._port.validate(batches, observer)
        if comparator.list_differing(keras.validation.logs, logs):
            validation = Validation(
                keras.validation, keras.weights, batches, restore, self._epoch, self._side_effect
            )
            self._record_validation(validation, logs)
        return logs

    def _to_tensors(self, flat: Array) -> Tensors:
        """Convert `flat` to tensors. The last result is cached, since the next step reuses it."""
        if flat is not self._last_flat:
            self._last_flat = flat
            self._last_tensors = self._pairing.convert_weights(flat)
        return self._last_tensors

    def _record_side_effects(self, side_effects: list[CallbackSideEffect]) -> None:
        for side_effect in side_effects:
            if side_effect.target == "rate":
                self._log.rate_side_effect = self._log.rate_side_effect or side_effect
            elif side_effect.target == "stop":
                self._log.final_side_effects.append(side_effect)
            else:
                self._side_effect = self._side_effect or side_effect

    def _record_repeated_samples(self, keras: KerasStep) -> None:
        for op in keras.draws:
            if op.values is None or not op.values.size or op.site in self._log.keras_repeats:
                continue
            number = float(op.values.flat[0])
            if op.site in self._first_samples:
                self._log.keras_repeats[op.site] = number == self._first_samples[op.site]
            self._first_samples[op.site] = number

    def _start_epoch(self, before: Tensors) -> None:
        """Record the port's tensors that differ from `before`, Keras's weights at epoch start."""
        self._validated = None
        torch = self._port.read_tensors()
        limit = 16 * tolerances.LAST_BIT  # Keras swaps its averages in and out by sums.
        changed = [name for name in before if compute_norm_error(before[name], torch[name]) > limit]
        if changed and self._log.changed_between_epochs is None:
            mismatch = records.EpochMismatch(len(self.history), changed, self._side_effect)
            self._log.changed_between_epochs = mismatch
        if self._known.stays_in_eval_mode:
            self._port.set_training(True)

    def _compute_update_errors(self, before: Tensors, result: StepResult) -> dict[str, float]:
        keras = result.keras
        assert keras.after is not None
        expected = self._to_tensors(keras.after)
        tracked = keras.tracked
        if self._predictor:
            after, tracked = self._predictor.predict(keras, result.torch, self._comparator.trained)
            predicted = self._pairing.convert_weights(after)
            statistics = {name: value for name, value in expected.items() if is_statistic(name)}
            expected = predicted | statistics
        errors = self._updates.compute_errors(before, expected, self._port.read_tensors(), tracked)
        return {name: error for name, error in errors.items() if name not in self._known.tensors}

    def _compare_values(self, result: StepResult) -> None:
        self._comparator.drop_rounding(result, self._port.save_state())
        for index, stage in enumerate(STEP_STAGES):
            if residuals := result.get_residuals(stage):
                errors = {name: residual.relative_error for name, residual in residuals.items()}
                self._add_mismatch(stage, result, errors)
                earlier = self._comparator.stages.intersection(STEP_STAGES[:index])
                self._comparator = self._comparator.restrict(earlier, self._known.port_only_tensors)
                return

    def _compare_updates(self, result: StepResult, errors: dict[str, float]) -> None:
        statistics = {name: error for name, error in errors.items() if is_statistic(name)}
        weights = {name: error for name, error in errors.items() if name not in statistics}
        weights = exclude_row_errors(self._context, result.keras, weights)
        if weights and not self._known.updates:
            self._add_mismatch("update", result, weights)
        has_same_inputs = "forward" in self._comparator.stages and bool(result.keras.calls)
        if statistics and has_same_inputs:
            self._add_mismatch("statistics", result, statistics)

    def _add_mismatch(self, stage: StageName, result: StepResult, errors: dict[str, float]) -> None:
        if stage not in self._log.mismatches:
            self._log.mismatches[stage] = Mismatch(
                epoch=self._epoch,
                number=self._log.steps,
                result=replace(result),
                errors=errors,
                restore=self._port.save_state(),
                follows_update=self._follows_update,
                side_effect=self._side_effect,
            )

    def _compare_averages(self, flat: Array, weights: Tensors) -> None:
        if self._known.optimizer_options or self._known.updates or "update" in self._log.mismatches:
            return
        expected = self._pairing.to_torch(flat)
        names = sorted(self._comparator.trained - self._known.tensors)
        if missing := updates.find_missing_averages(self._port, names, expected, weights):
            self._log.missing_average = records.EpochMismatch(self._epoch, missing)

    def _record_validation(self, validation: Validation, logs: Logs) -> None:
        """Record `validation` if it is the first to exceed the rounding tolerance. Afterwards, keep
        the first and the latest validation."""
        if self._log.validations:
            self._log.validations = [self._log.validations[0], validation]
            return
        restore = self._port.save_state()
        if self._context.validations.list_significant(validation, logs):
            self._log.validations.append(validation)
        restore()

    def _build_training_logs(self, keras: Logs) -> Logs:
        """Return the port's training logs: the `keras` logs, plus the mean difference in `loss`."""
        mean_difference = 0.0
        if self._loss_differences:
            differences, sizes = zip(*self._loss_differences, strict=True)
            mean_difference = float(np.average(differences, weights=sizes))
        self._loss_differences.clear()
        monitors = self._context.keras.callbacks.monitors
        names = (name for name in monitors if name in keras and not name.startswith("val_"))
        logs = {name: keras[name] for name in names}
        if "loss" in keras:
            logs["loss"] = keras["loss"] + mean_difference
        return logs


def _is_diverged(keras: KerasStep) -> bool:
    assert keras.gradients is not None
    assert keras.after is not None
    sizes = abs(keras.loss or 0), norm(keras.gradients), norm(keras.after)
    return not all(math.isfinite(size) and size < _MAX_VALUE for size in sizes)
