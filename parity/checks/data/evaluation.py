"""The `data` stage of a script. Data findings replace the step findings that they explain."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from parity.checks import causes
from parity.checks.context import CheckContext
from parity.checks.data.comparison import DataComparison
from parity.checks.data.later_epochs import EpochBatches, find_first_change
from parity.checks.data.row_index import UNKNOWN
from parity.checks.data.script_data import Samples, ScriptData
from parity.checks.findings import Finding
from parity.checks.results import CheckResult, Skipped, Unseen
from parity.checks.scripts.locations import ScriptLocator
from parity.core.arrays import Array

_INPUT_CAUSES = causes.INPUT_SCALING, causes.SCALE, causes.LAYER_UNKNOWN, causes.FORWARD_UNKNOWN
_SAMPLE_CAUSES = causes.SAMPLES, causes.SPLIT, causes.LEAK, causes.CHANGES, causes.MAY_CHANGE
_ADDITIONS = frozenset(("add", "radd", "iadd"))
_PYTHON_VALUE_CAUSES = (
    causes.LOSS_UNKNOWN, causes.GRADIENTS_UNKNOWN, causes.UPDATE_UNKNOWN, causes.GRADIENT_SCALE,
    causes.CLIPPING, causes.CLIPPING_EXTRA, causes.MISSING_CLIPPING,
)  # fmt: skip
"""The spurious causes of a step that computes with Python scalars read from tensors."""


@dataclass(frozen=True)
class DataStage:
    data: ScriptData
    locator: ScriptLocator

    def evaluate_first_epoch(self, context: CheckContext, result: CheckResult) -> CheckResult:
        """Add the first epoch's data findings to `result`.

        Different values are a fault only if they change the step, as the model may compensate.
        """
        step = context.replayer.step
        first_call = next((index for index, call in enumerate(step.calls) if call.weights), 0)
        augments = any(random_op.position <= first_call for random_op in step.draws)
        is_unpaired = result.has_cause(causes.AUGMENTATION_UNSEEN)
        comparison = DataComparison(self.data, self.locator, augments, is_unpaired)
        result = self._attribute_to_missing_augmentation(result)
        result = result.with_findings([*comparison.diagnose_data(), *result.findings])
        if comparison.unseen:
            result = result.add(Unseen("data", "; ".join(comparison.unseen)))
        result = self._attribute_to_targets(self._attribute_to_inputs(context, result))
        if self.locator.records.step_reads_values:
            result = result.with_findings(map(_attribute_to_python_values, result.findings))
        return result.add(*self._diagnose_validation_scaling())

    def evaluate_epochs(self, epochs: Iterable[EpochBatches], result: CheckResult) -> CheckResult:
        change = None if result.has_cause(*_SAMPLE_CAUSES) else find_first_change(self.data, epochs)
        if change is None:
            return result
        if change.is_in_targets:
            result = _drop_unexplained_loss(result)
        cause = causes.MAY_CHANGE if self.data.fit.may_change_data else causes.CHANGES
        location = self.locator.get_location("batches")
        finding = cause.report({}, location, epoch=change.epoch, what=change.description)
        return result.with_findings([finding, *result.findings])

    def diagnose_validation_targets(self) -> Iterator[Finding]:
        validation = self.data.fit.validation and self.data.validation
        if not validation or not validation.mislabelled_count or self.data.train.mislabelled_count:
            return
        if not self._has_derived_targets(validation):
            yield self._report_labels(validation)

    def _has_derived_targets(self, samples: Samples) -> bool:
        """Return whether the traced targets are an intermediate value of a metric.

        A confusion matrix, for example, adds the predictions to `targets * class_count`.
        """
        operations = {key.split()[1].strip("_") for key, _ in samples.mapping.targets.values()}
        is_renumbered = self.data.matcher.has_renumbered_classes
        return operations <= _ADDITIONS and is_renumbered(
            samples.mapping, samples.batches, samples.rows
        )

    def _attribute_to_missing_augmentation(self, result: CheckResult) -> CheckResult:
        """Replace `AUGMENTATION_UNSEEN` if the port's loader is known not to augment either."""
        train = self.data.train
        if self.data.has_disabled_transforms or (train.rows == UNKNOWN).any():
            return result
        missing = causes.MISSING_AUGMENTATION.report({}, self.locator.locate_loader(train.size))
        return result.with_findings(
            missing if finding.cause is causes.AUGMENTATION_UNSEEN else finding
            for finding in result.findings
        )

    def _attribute_to_inputs(self, context: CheckContext, result: CheckResult) -> CheckResult:
        """Replace the first forward finding in `result` if the first layer's inputs differ."""
        runs = context.forward.comparison.runs
        alignment = runs[0].input_alignment if runs else None
        first = next((finding for finding in result.findings if finding.stage == "forward"), None)
        if not alignment or alignment.matches or not first or first.cause not in _INPUT_CAUSES:
            return result
        if self.data.train.mapping.is_scaled:
            replacement = self._report_scaling(self.data.train)
        elif not self.data.train.is_matched:
            reason = "the first layers get other values, from samples that are not Keras's"
            replacement = causes.LAYOUT.report(reason=reason)
        else:
            return result
        findings = (replacement if finding is first else finding for finding in result.findings)
        return result.with_findings(findings).add(Skipped("forward", "the inputs differ"))

    def _attribute_to_targets(self, result: CheckResult) -> CheckResult:
        """Add a finding for different targets to `result`, unless the loss equals Keras's."""
        train = self.data.train
        if not train.mislabelled_count:
            return result
        stages = {*result.skipped, *(finding.stage for finding in result.findings)}
        if "loss" not in stages and self.data.match_rows(train.batches[0]).mislabelled_count:
            return result
        if result.has_cause(causes.LOSS_UNKNOWN):
            result = _drop_unexplained_loss(result).add(Skipped("loss", "the targets differ"))
        return result.add(self._report_labels(train))

    def _diagnose_validation_scaling(self) -> Iterator[Finding]:
        train, validation = self.data.train, self.data.validation
        if validation and self.data.fit.validation and train.is_matched:
            views = validation.mapping.inputs.items()
            if not all(view.has_same_scaling(train.mapping.inputs[slot]) for slot, view in views):
                yield self._report_scaling(validation)

    def _report_scaling(self, samples: Samples) -> Finding:
        views = list(samples.mapping.inputs.values())
        view = next((view for view in views if view.is_scaled), views[0])
        formula = f"x * {_format_range(view.factor)} + {_format_range(view.shift)}"
        evidence = {"torch": f"{formula}, where fit is given x"}
        location = self.locator.locate_scaling(samples.size, math.prod(view.shape))
        return causes.SCALING.report(evidence, location, part=samples.name)

    def _report_labels(self, samples: Samples) -> Finding:
        counts = f"{samples.mislabelled_count:,} of {samples.size:,}"
        evidence = {"samples with another target": counts}
        location = self.locator.locate_loader(samples.size)
        return causes.LABELS.report(evidence, location, part=samples.name)


def _drop_unexplained_loss(result: CheckResult) -> CheckResult:
    """Remove `LOSS_UNKNOWN`, which is expected if Keras trained on different targets."""
    findings = (finding for finding in result.findings if finding.cause is not causes.LOSS_UNKNOWN)
    return result.with_findings(findings)


def _attribute_to_python_values(finding: Finding) -> Finding:
    if finding.cause in _PYTHON_VALUE_CAUSES:
        return causes.PYTHON_VALUES.report(finding.evidence, stage=finding.stage)
    return finding


def _format_range(values: Array | float) -> str:
    bounds = np.min(values), np.max(values)
    lowest, highest = (f"{round(float(bound), 6) + 0.0:.4g}" for bound in bounds)
    return lowest if lowest == highest else f"({lowest} to {highest})"
