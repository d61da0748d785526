"""The `validation` stage of a script: compare its monitored scalar with Keras's metric."""

import re
from collections import ChainMap
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from parity.checks import causes
from parity.checks.context import CheckContext
from parity.checks.data.script_data import ScriptData
from parity.checks.findings import Cause, Finding
from parity.checks.lockstep.records import Training
from parity.checks.lockstep.script import LockstepEpoch, ScriptLockstep
from parity.checks.results import Unseen
from parity.checks.scripts.locations import locate_metric_object
from parity.checks.simulation.metric_matching import (
    MetricMatcher,
    MetricVariant,
    list_unmatched_scalars,
)
from parity.checks.simulation.simulator import MetricOverrides
from parity.checks.stages.loss import build_penalty_fix
from parity.core.distances import compute_relative_error
from parity.protocol.scripts import ScalarKey, ScriptEpoch
from parity.protocol.simulations import MetricOverride
from parity.protocol.torch_records import SourceLocation
from parity.report.blocks import Cell

_PARTIAL_DATA_CAUSES = causes.MEAN_OF_BATCH_MEANS, causes.LAST_BATCH_ONLY, causes.MONITOR
_MAX_UNMATCHED_COUNT = 6
_MACRO_ACCURACY = re.compile(r"MulticlassAccuracy\((?!.*average)[^()]*\)|Accuracy\(.*macro")
"""Matches a macro-averaged torchmetrics accuracy, the default of `MulticlassAccuracy`."""
_DRIFT_TOLERANCE = 1e-2
"""The relative error that rounding can cause in later epochs, as at probabilities near 1."""


class Candidate(NamedTuple):
    """Scalars that the script may monitor instead of a metric."""

    overrides: MetricOverrides
    finding: Finding | None
    is_usable: bool = True
    """Whether the stoppers can be compared with these overrides."""


class ScriptMetrics:
    def __init__(
        self,
        context: CheckContext,
        data: ScriptData,
        lockstep: ScriptLockstep,
        locate_site: Callable[[int | str], SourceLocation | None],
    ) -> None:
        self.context = context
        self.data = data
        self.lockstep = lockstep
        self._locate_site = locate_site
        key = data.validation.key if data.validation else None
        self._matcher = MetricMatcher(key, context.replayer.loss_floor)
        epochs = lockstep.epochs
        self._first_validated = next((epoch for epoch in epochs if epoch.script.passes), epochs[0])
        self._in_lockstep = self._matcher.match_metrics(epochs)
        self._scalars = dict(self._in_lockstep)
        for epoch in self._generate_collected_epochs():
            for variant in [variant for variant in self._scalars if variant.metric in epoch.keras]:
                del self._scalars[variant]
            self._scalars |= self._matcher.match_metrics([epoch])

    def _generate_collected_epochs(self) -> Iterator[LockstepEpoch]:
        """Yield the full epochs of the sample collection, which replace shortened ones."""
        data, collection = self.data, self.data.collection
        if self.lockstep.shortened_to and collection.is_complete:
            losses = [step.loss / self.context.steps.loss_scale for step in collection.steps]
            script = ScriptEpoch(collection.numbers, {}, is_last=False)
            logs = {"loss": sum(losses) / len(losses)}
            yield LockstepEpoch(script, logs, 0.0, losses, data.train.batch_sizes)
        if data.validation_limit and self._matcher.pass_key and collection.is_validation_complete:
            passes = {evaluation.key: evaluation for evaluation in collection.passes}
            script = ScriptEpoch(collection.validation_numbers, passes, is_last=False)
            logs = self._matcher.compute_full_validation_logs(self._first_validated, script)
            yield replace(self._first_validated, script=script, keras=logs, penalty=0.0)

    def add_monitored_curve(self, training: Training) -> Training:
        """Return `training` with the script's values of the monitored metric in its history."""
        monitor = self.context.keras.callbacks.settings.monitor
        history = [dict(logs) for logs in training.history]
        variants = [variant for variant in self._in_lockstep if variant.metric == monitor]
        if variants and monitor.startswith("val_"):
            # Every script computes the loss of its last batch, but few monitor it.
            best = min(variants, key=lambda variant: (variant.is_last_batch, bool(variant.fault)))
            for epoch, (_, value) in self._in_lockstep[best].values.items():
                history[epoch - 1][monitor] = value
        return replace(training, history=history)

    def describe_unseen(self) -> Iterator[Unseen]:
        if not any(variant.metric.startswith("val_") for variant in self._scalars):
            reason = (
                "the port computes none of" if self.data.fit.validation else "fit has no data for"
            )
            yield Unseen("validation", f"Keras's validation metrics, as {reason} them")

    def get_correct_overrides(self) -> MetricOverrides:
        """Return overrides for the correct metrics. Monitored metrics take precedence."""
        monitors = self.context.keras.callbacks.monitors

        def rank_variant(variant: MetricVariant) -> tuple[bool, bool]:
            return variant.metric in monitors, variant.metric.startswith("val_")

        correct = (variant for variant in self._scalars if variant.is_correct)
        return self._merge_overrides(sorted(correct, key=rank_variant))

    def get_training_loss_overrides(self) -> MetricOverrides:
        """Return overrides for all variants of the training loss, on which a script may stop."""
        scalars = ChainMap(*(epoch.script.numbers for epoch in reversed(self.lockstep.epochs)))
        overrides = self._merge_overrides(self._list_variants("loss"))
        return {key: overrides[key] for key in overrides if len(scalars.get(key, ())) == 1}

    def get_variant_overrides(self, metric: str) -> dict[MetricVariant, MetricOverrides]:
        """Return the scalars of each variant of `metric`, with their true units."""
        return {item: self._scalars[item].overrides for item in self._list_variants(metric)}

    def get_correct_metrics(self) -> set[str]:
        return {override.metric for override in self.get_correct_overrides().values()}

    def has_validation_metrics(self) -> bool:
        """Return whether the script has all monitored validation metrics, and at least one."""
        actual = {name for name in self.get_correct_metrics() if name.startswith("val_")}
        monitors = self.context.keras.callbacks.monitors
        return bool(actual) and all(name in actual for name in monitors if name.startswith("val_"))

    def generate_candidates(self, metric: str, excluded: Collection[str]) -> Iterator[Candidate]:
        """Yield the alternatives to `metric` that are not in `excluded`, the most likely first."""
        if metric.startswith("val_"):
            is_partial = bool(self.data.validation_limit)
        else:
            is_partial = bool(self.lockstep.shortened_to) and not self.data.collection.is_complete
        for candidate in self._generate_candidates(metric, excluded):
            finding = candidate.finding
            if is_partial and finding and finding.cause not in _PARTIAL_DATA_CAUSES:
                what = f"The port's {metric} is computed from the whole data"
                inconclusive = causes.BEYOND_LOCKSTEP.report(stage="validation", what=what)
                candidate = candidate._replace(finding=inconclusive, is_usable=False)
            yield candidate

    def _list_variants(self, metric: str) -> list[MetricVariant]:
        return [variant for variant in self._scalars if variant.metric == metric]

    def _merge_overrides(self, variants: Iterable[MetricVariant]) -> MetricOverrides:
        groups = (self._scalars[variant].overrides for variant in variants)
        return {key: override for group in groups for key, override in group.items()}

    def _generate_candidates(self, metric: str, excluded: Collection[str]) -> Iterator[Candidate]:
        variants = self._list_variants(metric)
        variants.sort(key=lambda variant: (bool(variant.fault), variant.unit != "plain"))
        unlikely = []
        for variant in variants:
            if variant.is_last_batch and self._scalars[variant].is_per_batch:
                unlikely.append(variant)
            elif not variant.is_correct:
                yield Candidate(self._scalars[variant].overrides, self._report_variant(variant))
        yield from self._generate_drifting(metric)
        for other in dict.fromkeys(variant.metric for variant in self._scalars):
            if other != metric and other not in excluded:
                yield self._build_other_metric_candidate(metric, other)
        known = self._merge_overrides(self._scalars)
        unmatched = list_unmatched_scalars(self.lockstep.epochs, metric, known)
        for key, value, expected in unmatched[:_MAX_UNMATCHED_COUNT]:
            has_keras_outputs = "val_loss" in self.get_correct_metrics()
            is_library_metric = locate_metric_object(self._locate_site(key.site)) is not None
            is_metric_fault = (has_keras_outputs or is_library_metric) and not metric.endswith(
                "loss"
            )
            cause = causes.METRIC if is_metric_fault else causes.OTHER_METRIC_VALUE
            evidence = {metric: _format_pair(expected, value)}
            finding = self._report_value(cause, metric, evidence, key)
            is_usable = compute_relative_error(value, expected) < 0.5
            yield Candidate({key: MetricOverride(metric)}, finding, is_usable)
        for variant in unlikely:
            yield Candidate(self._scalars[variant].overrides, self._report_variant(variant))

    def _generate_drifting(self, metric: str) -> Iterator[Candidate]:
        """Yield a candidate that equals `metric` in the first validated epoch, but not later."""
        if self.data.validation_limit or MetricVariant(metric) in self._scalars:
            return
        scalars = self._matcher.match_metrics([self._first_validated]).get(MetricVariant(metric))
        if scalars is None:
            return
        key = next(iter(scalars.overrides))
        pairs = [
            (number, record.keras[metric], record.script.numbers[key][-1])
            for number, record in enumerate(self.lockstep.epochs, 1)
            if metric in record.keras and key in record.script.numbers
        ]
        epoch, keras, torch = max(pairs, key=lambda row: compute_relative_error(*row[1:]))
        evidence = {"largest gap at": f"epoch {epoch}", metric: _format_pair(keras, torch)}
        is_near = compute_relative_error(keras, torch) <= _DRIFT_TOLERANCE
        cause = causes.METRIC_NOT_FOUND if is_near else causes.OTHER_METRIC_VALUE
        yield Candidate(scalars.overrides, self._report_value(cause, metric, evidence, key))

    def _report_value(
        self, cause: Cause, metric: str, evidence: Mapping[str, Cell], key: ScalarKey
    ) -> Finding:
        """Report `cause`, or the more specific `AUC` if `metric` is an AUC."""
        location = self._locate_site(key.site)
        if code := self.context.keras.auc_code.get(metric):
            return causes.AUC.report(evidence, location, code, metric=metric)
        if cause is causes.METRIC and (constructor := locate_metric_object(location)):
            location = constructor
            if _MACRO_ACCURACY.search(constructor.text):
                evidence = {**evidence, "average": "keras micro, torch macro: pass average='micro'"}
        return cause.report(evidence, location, metric=metric)

    def _build_other_metric_candidate(self, metric: str, other: str) -> Candidate:
        variants = self._list_variants(other)
        variants = [variant for variant in variants if not variant.is_last_batch] or variants
        merged = self._merge_overrides(variants)
        overrides = {key: override._replace(metric=metric) for key, override in merged.items()}
        actual = "the training loss" if other == "loss" else other
        location = self._locate_site(list(overrides)[-1].site)
        finding = causes.MONITOR.report({}, location, keras=metric, torch=actual)
        return Candidate(overrides, finding, is_usable=False)

    def _report_variant(self, variant: MetricVariant) -> Finding | None:
        scalars = self._scalars[variant]
        is_late = scalars.is_per_batch or variant.fault is causes.VALIDATION_REGULARIZER
        location = self._locate_site(list(scalars.overrides)[-1 if is_late else 0].site)
        scale = next(iter(scalars.overrides.values())).scale
        epoch = max(scalars.values, key=lambda key: compute_relative_error(*scalars.values[key]))
        keras, torch = scalars.values[epoch]
        evidence = {f"{variant.metric} in epoch {epoch}": _format_pair(keras, torch * scale)}
        if variant.fault is causes.VALIDATION_REGULARIZER:
            code = build_penalty_fix(self.context)
            return causes.VALIDATION_REGULARIZER.report(evidence, location, code)
        if variant.fault:
            return variant.fault.report(evidence, location, metric=variant.metric)
        if variant.metric.endswith("loss") and scale > 0:
            factor = f"{scale:.4g}"
            return causes.DIVISOR.report(evidence, location, metric=variant.metric, factor=factor)
        return None


def _format_pair(keras: float, torch: float) -> str:
    return f"keras {keras:.7g}, torch {torch:.7g}"
