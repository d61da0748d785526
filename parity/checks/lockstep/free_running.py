"""Check the training against a recording of version 1, which has curves and no later steps.

The port trains without being reset to Keras's weights. Rounding alone can then make the curves
drift apart, so a difference makes the verdict `inconclusive`, and never `different`.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from parity.checks import tolerances
from parity.checks.context import CheckContext
from parity.checks.lockstep.learning_rates import RateMismatch
from parity.checks.lockstep.plan import PlannedPass
from parity.checks.lockstep.records import KnownDifferences, Training
from parity.checks.results import Unseen
from parity.core.distances import compute_relative_error
from parity.equivalents.descriptions import LayerCall
from parity.protocol.batches import count_samples
from parity.protocol.keras_records import KerasRun, KerasStep, KerasValidation
from parity.protocol.torch_records import StepOverrides
from parity.protocol.trace import Logs
from parity.protocol.workload import Workload
from parity.report.progress import Progress

_TYPICAL_DRIFT = 1e-2
"""The relative error that rounding often causes between two correct float32 trainings."""


def run_free_training(
    context: CheckContext,
    known: KnownDifferences,
    workload: Workload,
    runs: Sequence[KerasRun],
    progress: Progress,
) -> Iterator[Training | Unseen]:
    """Train the port without weight resets, and yield an `Unseen` and the `Training` result.

    `runs` holds Keras's training, then its reruns with last-bit changes to the initial weights. No
    `Training` is yielded if a random op has no recorded dropout mask.
    """
    yield Unseen("training", "the steps after the first, as the recording is of version 1")
    first = context.replayer.step
    if not all(_has_recorded_masks(first.calls[op.position]) for op in first.draws):
        return
    port = context.port
    keras = runs[0]
    plan = replace(context.plan, outputs={})
    masks = _MaskGenerator(first)
    rates = context.create_rate_tracker()
    has_schedule = context.keras.update is not None and context.keras.update.rates is None
    context.replayer.prepare(context.pairing, context.keras.model.own_weights)
    history = []
    for epoch, rate in enumerate(keras.rates, 1):
        progress(f"epoch {epoch} of {len(keras.rates)}")
        if not has_schedule:
            rates.expect_rate(rate, epoch)
        losses = []
        sizes = []
        for batch in workload.iterate_train_batches(epoch):
            observer = PlannedPass(plan, masks.generate_step(count_samples(batch)))
            step = port.step(batch, observer, StepOverrides(rates=rates))
            losses.append(step.loss)
            sizes.append(count_samples(batch))
        if has_schedule and all(group.source for group in port.list_parameter_groups()):
            rates.mismatch = rates.mismatch or _compare_rate(context, keras.rates, epoch)
        batches = workload.validation_batches
        logs = port.validate(batches, context.validations.create_observer(KerasValidation({})))
        history.append({"loss": float(np.average(losses, weights=sizes)), **logs})
    if drifts_at := _find_first_drift(runs, history, context.keras.callbacks.settings.monitor):
        reason = (
            "it is of version 1, which has no later steps, and the port's curve drifts apart "
            f"from Keras's in epoch {drifts_at}"
        )
        keras = replace(keras, incomplete_reason=reason)
    yield Training(rates, keras=keras, history=history, known=known)


def _has_recorded_masks(call: LayerCall) -> bool:
    return call.kind == "Dropout" and not call.config.get("noise_shape")


class _MaskGenerator:
    """Regenerates the random numbers of the dropout masks in the recorded trainings."""

    def __init__(self, first: KerasStep) -> None:
        self._first = first
        names = dict.fromkeys(first.calls[op.position].name for op in first.draws)
        self._layers = {name: index for index, name in enumerate(names)}
        self._uses: dict[str, Iterator[int]] = defaultdict(lambda: itertools.count(1))

    def generate_step(self, sample_count: int) -> KerasStep:
        draws = []
        for op in self._first.draws:
            call = self._first.calls[op.position]
            assert call.input is not None
            shape = sample_count, *call.input.shape[1:]
            random = np.random.RandomState([self._layers[call.name], next(self._uses[call.name])])
            numbers = np.frombuffer(random.bytes(2 * math.prod(shape)), "<u2") / 2**16
            draws.append(replace(op, values=numbers.reshape(shape)))
        return replace(self._first, draws=draws)


def _compare_rate(context: CheckContext, rates: list[float], epoch: int) -> RateMismatch | None:
    """Return a mismatch if the port's rate is outside the `rates` of `epoch - 1` and `epoch`.

    The whole range is accepted, since a port may set its rate before or after a step.
    """
    actual = context.port.list_parameter_groups()[0].options["lr"]
    span = rates[max(epoch - 2, 0) : epoch]
    tolerance = 10 * tolerances.RATE * max(span)
    if epoch == 1 or min(span) - tolerance <= actual <= max(span) + tolerance:
        return None
    return RateMismatch(epoch * (context.setup.steps_per_epoch or 1), epoch, span[-1], actual)


def _find_first_drift(runs: Sequence[KerasRun], history: list[Logs], monitor: str) -> int | None:
    """Return the first epoch in which `history` deviates from `runs`, while all `runs` agree."""
    for index, logs in enumerate(history):
        if any(index >= len(run.history) for run in runs):
            return None
        values = [run.history[index].get(monitor) for run in runs]
        spread = max(compute_relative_error(values[0], value) for value in values)
        if spread > _TYPICAL_DRIFT / 100:
            return None
        if compute_relative_error(values[0], logs.get(monitor)) > _TYPICAL_DRIFT:
            return index + 1
    return None
