"""Match the scalars that a script computes with Keras's metrics and their variants.

The script validates Keras's weights, so a scalar is identified by its value in every epoch.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from parity.checks import causes, tolerances
from parity.checks.diagnosis.validation import compute_faulty_averages, is_same_average
from parity.checks.findings import Cause
from parity.checks.lockstep.script import LockstepEpoch
from parity.checks.simulation.keras_callbacks import RATE_NAMES
from parity.core.arrays import Array
from parity.core.distances import compute_relative_error
from parity.protocol.scripts import ScalarKey, ScalarValues, ScriptEpoch
from parity.protocol.simulations import MetricOverride
from parity.protocol.trace import Logs

_SAME_SCALAR_TOLERANCE = 1e-6


class MetricVariant(NamedTuple):
    metric: str
    fault: Cause | None = None
    unit: str = "plain"
    """A key of the result of `_list_units`, such as `percent`."""

    @property
    def is_correct(self) -> bool:
        return not self.fault and self.unit in ("plain", "percent")

    @property
    def is_last_batch(self) -> bool:
        return self.fault is causes.LAST_BATCH_ONLY


class _Match(NamedTuple):
    value: float
    """The scalar's value, converted to the units of Keras's metric."""
    override: MetricOverride


_MatchKey = tuple[ScalarKey, MetricVariant]


@dataclass(frozen=True)
class MetricScalars:
    overrides: dict[ScalarKey, MetricOverride]
    values: dict[int, tuple[float, float]]
    """Per epoch, Keras's value and the script's value in Keras's units."""
    is_per_batch: bool


def _is_comparable(epoch: LockstepEpoch, metric: str) -> bool:
    is_finite = metric in epoch.keras and math.isfinite(epoch.keras[metric])
    return is_finite and (bool(epoch.script.passes) or not metric.startswith("val_"))


def _collect_scalars(
    variant: MetricVariant,
    keys: list[ScalarKey],
    epochs: Sequence[LockstepEpoch],
    matches: list[dict[_MatchKey, _Match]],
) -> MetricScalars:
    """Return the scalars in `keys` that equal `variant`, excluding rounded or shifted ones."""

    def collect_matches(key: ScalarKey) -> dict[int, _Match]:
        numbered = enumerate(matches, 1)
        return {n: in_epoch[key, variant] for n, in_epoch in numbered if (key, variant) in in_epoch}

    by_key = {key: collect_matches(key) for key in keys}
    best = max(by_key.values(), key=len)
    overrides = {}
    for key, by_epoch in by_key.items():
        pairs = ((match.value, best.get(n, match).value) for n, match in by_epoch.items())
        if all(compute_relative_error(*pair) <= _SAME_SCALAR_TOLERANCE for pair in pairs):
            overrides[key] = next(iter(by_epoch.values())).override
    counts = (len(epoch.script.numbers.get(key, ())) for epoch in epochs for key in overrides)
    values = {n: (epochs[n - 1].keras[variant.metric], match.value) for n, match in best.items()}
    return MetricScalars(overrides, values, is_per_batch=1 not in counts)


class _Target(NamedTuple):
    """The expected value of a metric in one epoch, with the batch sizes."""

    variant: MetricVariant
    value: float
    sizes: list[int]
    floor: float
    scalars: ScalarValues
    """The scalars of the epoch that can be the metric."""
    slack: float = 0.0
    """The absolute tolerance for a count, in which rounding can break near ties."""

    def is_close(self, value: float) -> bool:
        is_close = compute_relative_error(value, self.value, self.floor) <= tolerances.VALIDATION
        return is_close or abs(value - self.value) <= self.slack * (1 + tolerances.VALIDATION)

    def find_per_batch_scalar(self) -> tuple[ScalarKey, bool] | None:
        """Return `(key, is_sum)` of the scalar that holds the metric of each batch, or `None`."""
        keys = [key for key, values in self.scalars.items() if len(values) == len(self.sizes) > 1]
        for key, is_sum in itertools.product(keys, (False, True)):
            means = _compute_batch_means(self.scalars[key], self.sizes, is_sum)
            if self.is_close(float(np.average(means, weights=self.sizes))):
                return key, is_sum
        return None


@dataclass(frozen=True)
class MetricMatcher:
    pass_key: tuple[int, ...] | None
    """The key of the evaluation pass over Keras's validation samples."""
    loss_floor: float

    def match_metrics(self, epochs: Sequence[LockstepEpoch]) -> dict[MetricVariant, MetricScalars]:
        matches: list[dict[_MatchKey, _Match]] = [{} for _ in epochs]
        for epoch, in_epoch in zip(epochs, matches, strict=True):
            for target in self._generate_targets(epoch):
                in_epoch.update(_generate_matches(target))
        keys: dict[MetricVariant, list[ScalarKey]] = defaultdict(list)
        for key, variant in dict.fromkeys(itertools.chain(*matches)):
            if all(
                (key, variant) in in_epoch
                for epoch, in_epoch in zip(epochs, matches, strict=True)
                if key in epoch.script.numbers and _is_comparable(epoch, variant.metric)
            ):
                keys[variant].append(key)
        return {
            variant: _collect_scalars(variant, keys[variant], epochs, matches) for variant in keys
        }

    def compute_full_validation_logs(self, short: LockstepEpoch, full: ScriptEpoch) -> Logs:
        """Return the expected metrics of the validation `full`, which ran with a stubbed model.

        `short` identifies the per-batch scalars, and `full` provides their values and batch sizes.
        """
        sizes = full.passes[self.pass_key or ()].sizes
        logs = {}
        for target in self._generate_targets(short):
            metric, fault, _ = target.variant
            per_batch = metric.startswith("val_") and not fault and target.find_per_batch_scalar()
            if per_batch and len(values := full.numbers.get(per_batch[0], [])) == len(sizes):
                means = _compute_batch_means(values, sizes, is_sum=per_batch[1])
                logs[metric] = float(np.average(means, weights=sizes))
        return logs

    def _generate_targets(self, epoch: LockstepEpoch) -> Iterator[_Target]:
        evaluation = epoch.script.passes.get(self.pass_key or ())
        scalars = epoch.script.numbers
        late = {key: scalars[key] for key in scalars if key.after or isinstance(key.site, str)}
        for metric, value in epoch.keras.items():
            if not _is_comparable(epoch, metric) or metric in RATE_NAMES:
                continue
            is_loss = metric.endswith("loss")
            floor = self.loss_floor if is_loss else 0.0
            if metric == "loss":  # The script's steps had other dropout masks than Keras's.
                value = float(np.average(epoch.losses, weights=epoch.sizes))
            if not metric.startswith("val_"):
                yield _Target(MetricVariant(metric), value, epoch.sizes, floor, scalars)
            elif evaluation:
                slack = 0.0 if is_loss else evaluation.near_tie_count / sum(evaluation.sizes)
                target = _Target(MetricVariant(metric), value, evaluation.sizes, floor, late, slack)
                yield target
                if metric == "val_loss" and epoch.penalty:
                    variant = MetricVariant(metric, causes.VALIDATION_REGULARIZER)
                    yield target._replace(variant=variant, value=value - epoch.penalty)


def _generate_matches(target: _Target) -> Iterator[tuple[_MatchKey, _Match]]:
    metric, scalars = target.variant.metric, target.scalars
    faulty = {}
    if per_batch := target.find_per_batch_scalar():
        key, is_sum = per_batch
        means = _compute_batch_means(scalars[key], target.sizes, is_sum)
        weighted = float(np.average(means, weights=target.sizes))
        faulty = compute_faulty_averages(means)
    units = _list_units(metric, target.sizes)
    for key, values in scalars.items():
        for unit, (scale, shift) in units.items():
            # An integer can be a count of hits, but equals a mean only by coincidence.
            if isinstance(values[-1], int) and unit != "sum":
                continue
            value = (values[-1] - shift) / scale
            match = _Match(value, MetricOverride(metric, scale, shift))
            faults = [name for name, average in faulty.items() if is_same_average(value, average)]
            if target.is_close(value) and (not faults or is_same_average(value, weighted)):
                yield (key, target.variant._replace(unit=unit)), match
            for fault in faults:
                yield (key, MetricVariant(metric, fault, unit)), match


def _list_units(metric: str, sizes: list[int]) -> dict[str, tuple[float, float]]:
    units = {"plain": (1.0, 0.0), "negative": (-1.0, 0.0), "sum": (float(sum(sizes)), 0.0)}
    if len(sizes) > 1:
        units["sum of batches"] = float(len(sizes)), 0.0
    units["divided twice"] = len(sizes) / sum(sizes), 0.0
    if not metric.endswith("loss"):
        units |= {"percent": (100.0, 0.0), "error": (-1.0, 1.0), "percent error": (-100.0, 100.0)}
    return {unit: pair for unit, pair in units.items() if unit == "plain" or pair != (1.0, 0.0)}


def _compute_batch_means(values: list[float], sizes: list[int], is_sum: bool) -> Array:
    return np.array(values) / np.array(sizes) if is_sum else np.array(values)


def list_unmatched_scalars(
    epochs: Sequence[LockstepEpoch], metric: str, known: Container[ScalarKey]
) -> list[tuple[ScalarKey, float, float]]:
    """Return `(key, value, expected)` for the candidates for `metric`, the nearest first."""
    epoch = next((epoch for epoch in epochs if _is_comparable(epoch, metric)), None)
    if epoch is None:
        return []
    expected = epoch.keras[metric]
    is_validation = metric.startswith("val_")
    batch_count = max((len(run.sizes) for run in epoch.script.passes.values()), default=1)
    candidates = [
        (key, values[-1], expected)
        for key, values in epoch.script.numbers.items()
        if bool(key.after) == is_validation or isinstance(key.site, str)
        if key not in known and math.isfinite(values[-1]) and values[-1] % 1
        if len(values) == 1 or len(values) < batch_count or isinstance(key.site, str)
    ]
    return sorted(candidates, key=lambda row: round(compute_relative_error(*row[1:]), 2))
