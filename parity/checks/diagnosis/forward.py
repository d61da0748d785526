"""Diagnose a forward pass segment by segment, and apply each available repair."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from parity.checks import causes
from parity.checks.diagnosis import augmentation
from parity.checks.diagnosis.caps import diagnose_caps
from parity.checks.diagnosis.layers import LayerDiagnosis
from parity.checks.diagnosis.randomness import RandomnessDiagnosis
from parity.checks.diagnosis.recurrent import diagnose_recurrent_options
from parity.checks.diagnosis.segments import Segment
from parity.checks.diagnosis.weightless import (
    diagnose_end_values,
    diagnose_mask,
    diagnose_operations,
)
from parity.checks.findings import Finding
from parity.checks.matching.forward import ForwardComparison, ModuleRun
from parity.checks.matching.replayer import StepReplayer
from parity.core.arrays import Array


@dataclass(frozen=True)
class ForwardResult:
    comparison: ForwardComparison
    findings: list[Finding]
    secondary_mismatches: set[str]
    """The modules whose weight shapes differ only because of an earlier fault."""


_SampleInputs = Callable[[], Array | None]


def diagnose_forward(
    replayer: StepReplayer, comparison: ForwardComparison, augmented_inputs: _SampleInputs
) -> ForwardResult:
    return _Diagnosis(replayer, comparison, augmented_inputs).run()


class _Diagnosis:
    def __init__(
        self, replayer: StepReplayer, comparison: ForwardComparison, augmented_inputs: _SampleInputs
    ) -> None:
        self._replayer = replayer
        self._comparison = comparison
        self._augmented_inputs = augmented_inputs
        self._randomness = RandomnessDiagnosis(replayer)
        self._findings: list[Finding] = []
        self._secondary_mismatches: set[str] = set()
        self._has_unrepaired = False
        # If an output could not be replaced by Keras's, the port may compensate, as by cropping.
        # Its findings are then deferred to the next segment, which is not evaluated separately.
        self._deferred: list[Finding] | None = None

    def run(self) -> ForwardResult:
        self._findings, repairs = diagnose_recurrent_options(self._comparison)
        if self._findings:
            setup = replace(self._comparison.setup, repairs=repairs)
            self._comparison = self._replayer.compare(setup, self._comparison.pairing)
        index = 0
        while index <= len(self._comparison.runs):
            self._evaluate_segment(index)
            index += 1
        self._findings += self._randomness.diagnose_configuration(self._comparison)
        findings, repairs = diagnose_caps(self._replayer, self._comparison)
        if findings:
            self._findings += findings
            self._comparison.setup = replace(self._comparison.setup, repairs=repairs)
        return ForwardResult(self._comparison, self._findings, self._secondary_mismatches)

    def _evaluate_segment(self, index: int) -> None:
        segment = Segment(self._comparison, index)
        run = segment.end
        deferred = self._deferred
        self._deferred = None
        is_paired = run is None or run.is_paired
        if is_paired and segment.has_same_output():
            if run and run.matches:  # An option such as epsilon may differ and not show yet.
                self._findings += self._diagnose_layer(run)
            elif run is None and not self._comparison.output_match.compared:
                self._findings += deferred or []  # No output shows that the port compensated.
            return

        dropout_findings = list(self._randomness.pair_by_order(segment, deferred is None))
        if is_paired and deferred is None:
            findings = self._diagnose_segment(segment)
            is_repaired = Segment(self._comparison, index).has_same_output()
            if run and not run.is_replaced and not is_repaired:
                self._deferred = findings
            else:
                self._findings += findings
            self._findings += dropout_findings
            return

        # This segment cannot be evaluated: its module is unpaired, or its input already differs.
        self._findings += [*(deferred or []), *dropout_findings]
        if deferred is not None:
            self._findings += self._diagnose_operations(segment)
        if run and is_paired and run.input_alignment:  # The module is run on Keras's input.
            self._findings += [
                item for item in self._diagnose_layer(run) if not item.is_unexplained
            ]
        if run and not run.is_replaced:
            self._deferred = []
        if run and not is_paired and deferred is not None and not run.input_alignment:
            self._secondary_mismatches.add(run.module.name)

    def _diagnose_segment(self, segment: Segment) -> list[Finding]:
        if not segment.has_same_input() and self._randomness.is_augmentation(segment):
            findings = self._compare_augmentation(segment)
        else:
            if findings := self._randomness.diagnose_unpaired(segment):
                self._has_unrepaired = True
                return findings
            if not segment.has_same_input():
                findings = self._diagnose_input(segment)
        segment = Segment(self._comparison, segment.index)
        run = segment.end
        if run and (run.input_alignment or segment.has_same_input()):
            findings += self._diagnose_module(segment, run)
        return findings

    def _diagnose_module(self, segment: Segment, run: ModuleRun) -> list[Finding]:
        findings = self._diagnose_layer(run)
        if [finding.cause for finding in findings] != [causes.LAYER_UNKNOWN]:
            return findings
        cause = self._randomness.diagnose_misapplied(segment) or next(diagnose_mask(segment), None)
        return [cause] if cause else findings

    def _diagnose_input(self, segment: Segment) -> list[Finding]:
        if repaired := segment.repair_activation(self._replayer):
            finding, segment = repaired
            self._comparison = segment.comparison
            return [finding]
        if segment.has_unpaired_layer():
            return []
        findings = self._diagnose_operations(segment)
        # An unrepaired fault affects every layer that a skip connection feeds.
        if self._has_unrepaired and not segment.is_independent():
            return findings
        self._has_unrepaired = True
        if misapplied := self._randomness.diagnose_misapplied(segment):
            return [misapplied, *findings]
        if findings:
            return findings
        if specific := diagnose_end_values(segment):
            return [specific]
        if self._randomness.is_port_random(segment):
            location = segment.end.location if segment.end else None
            cause = causes.RANDOMNESS if self._replayer.step.draws else causes.NOISE_EXTRA
            return [cause.report(segment.describe_position(), location)]
        return [segment.report_unknown()]

    def _diagnose_operations(self, segment: Segment) -> list[Finding]:
        """Return the findings of `diagnose_operations` that no earlier segment has reported."""
        return [item for item in diagnose_operations(segment) if item not in self._findings]

    def _compare_augmentation(self, segment: Segment) -> list[Finding]:
        """Compare the distributions, then give the port Keras's augmented batch in later runs."""
        run = segment.end
        assert run
        self._randomness.consume_unpaired(segment)
        self._replayer.prepare(self._comparison.pairing)
        findings = diagnose_augmentation(self._replayer, run, self._augmented_inputs())
        setup = replace(self._comparison.setup, augmented=run.module.name)
        self._comparison = self._replayer.compare(setup, self._comparison.pairing)
        return findings

    def _diagnose_layer(self, run: ModuleRun) -> list[Finding]:
        diagnosis = LayerDiagnosis(self._replayer, self._comparison, run)
        findings = diagnosis.diagnose_module()
        if diagnosis.repair:
            setup = self._comparison.setup
            attributes = {**setup.repairs.attributes, run.module.name: diagnosis.repair}
            setup = replace(setup, repairs=replace(setup.repairs, attributes=attributes))
            if run.is_replaced:  # Later modules got Keras's values, so no rerun is needed.
                self._comparison.setup = setup
            else:
                self._comparison = self._replayer.compare(setup, self._comparison.pairing)
        return findings


def diagnose_augmentation(
    replayer: StepReplayer, run: ModuleRun, keras: Array | None
) -> list[Finding]:
    evidence = {"shows at": f"the input of {run.calls[0]}, {run.module}"}
    if keras is None:
        return [causes.RANDOMNESS.report(evidence, run.location)]
    torch = augmentation.sample_port(replayer.port, replayer.batch, run)
    distance = augmentation.compare_distributions(keras, torch)
    if distance is None:
        return []
    if (torch == torch[:1]).all():
        return [causes.AUGMENTATION_UNSEEN.report(evidence, run.location)]
    statistic = {"distance of the distributions": f"{distance:.2f} of 1, over {len(keras)} runs"}
    return [causes.AUGMENTATION.report(evidence | statistic, run.location)]
