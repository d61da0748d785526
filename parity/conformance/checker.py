"""Run a loop on the cases, and report each mismatch as a finding with a minimal example."""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, Protocol

from parity import sides
from parity.conformance import cases, discovery, hypotheses
from parity.conformance.cases import Case, Scope
from parity.conformance.faults import FAULTS, Fault
from parity.conformance.hypotheses import FaultHypothesis
from parity.conformance.shrinking import shrink_case
from parity.protocol.observation import Observation
from parity.report.blocks import format_curve
from parity.report.findings import ReportedFinding
from parity.stopping import traits
from parity.stopping.behaviours import Behaviour, get_behaviour
from parity.stopping.rule import Rule
from parity.stopping.settings import DEFAULTS, Settings

Loop = Callable[[Any, Iterator[dict[str, float]], Settings], object]

# A `best` leaked from an earlier run is detectable only if the curve improves on it, so each
# leak test uses better values than all previous ones.
_OFFSETS = itertools.count(100, 100)


class ProbeSide(Protocol):
    def observe(
        self, loop: Loop, history: Sequence[dict[str, float]], settings: Settings
    ) -> Observation: ...


class StopperChecker:
    def __init__(self, loop: Loop, like: str | None) -> None:
        self._loop = loop
        self._like = like
        self._probe: ProbeSide = sides.load_module("torch", "_checks.stopper_probe")
        self._reference = FaultHypothesis(get_behaviour(like))
        self.observed: dict[Case, Observation] = {}
        self.scope = Scope(DEFAULTS, {})

    def discover_scope(self, supports: Collection[str] | None) -> ReportedFinding | None:
        """Set `self.scope`. Return a finding if the loop leaks state between runs.

        `supports` defaults to the settings that the loop reads.
        """
        unsupported = self._reference.behaviour.lacks
        supported = supports
        if supported is None:
            accessed = discovery.trace_settings(functools.partial(self._probe.observe, self._loop))
            supported = {*accessed, "patience"}.difference(unsupported)  # `patience` is mandatory.
        self.scope = Scope(supported, {})
        if finding := self._detect_state_leak():
            return finding
        may_restore = supports is None and "restore_best_weights" not in unsupported
        self.scope = discovery.discover_scope(self._run_case, supported, may_restore)
        return self._detect_state_leak() if self.scope.fixed else None

    def observe(self, case: Case) -> Observation:
        if case not in self.observed:
            self.observed[case] = self._run_case(case)
        return self.observed[case]

    def matches_reference(self, case: Case) -> bool:
        return self._reference.agrees(case, self.observe(case))

    def differs_from_reference(self, case: Case) -> bool:
        """Return whether `case` is in scope and the loop differs from the reference on it."""
        if self._like is None and not cases.is_ordinary(case):
            return False
        if not self.scope.allows_settings(case.settings):
            return False
        expected = self._reference.predict(case)
        return not expected.error and expected != self.observe(case)

    def _detect_state_leak(self) -> ReportedFinding | None:
        """Return a finding if two runs of one case differ, which invalidates all other cases."""
        if self._reference.behaviour.remembers_best:
            return None
        settings = self.scope.build_settings(patience=2, restore_best_weights=True)
        maximizes = settings.mode == "max"
        for values in ((3.0, 2.0, 1.0, 1.5, 1.5, 1.5), (1.0, 1.5), (1.0, 1.5, 1.5, 1.5)):
            offset = next(_OFFSETS)
            improved = (offset - value if maximizes else value - offset for value in values)
            probe_case = Case("reuse", settings, tuple(improved))
            first = self._run_case(probe_case)
            second = self._run_case(probe_case)
            # A stop flag leaked from an earlier check ends both runs after one epoch.
            is_stuck = first.epochs == 1 and not first.error and settings.patience > 1
            if first != second or is_stuck:
                reported_values = (5 - value if maximizes else value for value in values)
                case = Case("reuse", settings, tuple(reported_values))
                finding = self.build_finding(
                    case,
                    "state-from-earlier-run",
                    "A run depends on the runs before it: the stopper has state left from them.",
                    "Make a new stopper for each run, or reset its best, wait and stop flag.",
                    second,
                )
                return replace(finding, snippet=self._format_test(case, finding.name, call_count=2))
        return None

    def collect_findings(self, all_cases: list[Case]) -> Iterator[ReportedFinding]:
        fault_table = list(FAULTS)
        if any(map(self.differs_from_reference, _exclude_near_ties(all_cases))):
            fault_table, all_cases = self._extend_search(all_cases)
        failing = [case for case in all_cases if self.differs_from_reference(case)]
        if raising := [case for case in failing if self.observe(case).error]:
            case = self._minimize_case(raising, lambda case: bool(self.observe(case).error))
            yield self.build_finding(
                case, "raises", "The loop raises an exception.", "Run the test below to see where."
            )

        completed = [case for case in failing if not self.observe(case).error]
        if mismatches := _exclude_near_ties(completed):
            yield from self._diagnose_mismatches(mismatches, fault_table, all_cases)
        else:
            yield from self._diagnose_near_ties(completed)

    def _extend_search(self, all_cases: list[Case]) -> tuple[list[Fault], list[Case]]:
        """Return the fault table and `all_cases`, both extended to diagnose a failing loop."""
        # Different fault sets can be indistinguishable until a run stops.
        ambiguous = [case for case in all_cases if case.check in ("min_delta", "non-finite")]
        added = list(filter(cases.is_ordinary, map(cases.append_worsening_epochs, ambiguous)))
        fault_table = [*discovery.generate_initial_best_faults(self.observe, self.scope), *FAULTS]
        for fault, fault_cases in discovery.generate_patience_faults(self.observe, self.scope):
            fault_table.append(fault)
            added += fault_cases
        return fault_table, all_cases + added

    def find_matching_behaviours(self, all_cases: list[Case]) -> dict[str, Behaviour]:
        """Return the releases and libraries that match the loop on `all_cases` except near-ties."""
        decisive_cases = _exclude_near_ties(all_cases)
        matching = {}
        for label, behaviour in traits.list_behaviours():
            hypothesis = FaultHypothesis(behaviour)
            if all(hypothesis.agrees(case, self.observe(case)) for case in decisive_cases):
                matching[label] = behaviour
        return matching

    def is_rounding(self, case: Case) -> bool:
        variants = hypotheses.generate_rounding_variants(self._reference.behaviour)
        return any(
            FaultHypothesis(variant).agrees(case, self.observe(case)) for variant in variants
        )

    def report_rounding(self, case: Case) -> ReportedFinding:
        cause = (
            "It differs only on a tie within rounding. Keras 3 compares in float32, and "
            "`value + min_delta < best` rounds differently from other forms of that test."
        )
        finding = self.build_finding(case, "rounding", cause, "There is nothing to fix.")
        return replace(finding, verdict="rounding", snippet="")

    def build_finding(
        self, case: Case, name: str, cause: str, fix: str, actual: Observation | None = None
    ) -> ReportedFinding:
        evidence = {
            "curve": format_curve(case.values),
            "settings": str(case.settings) or "defaults",
            self._like or "keras": str(self._reference.predict(case)),
            "your loop": str(actual or self.observe(case)),
        }
        return ReportedFinding(
            case.check, name, cause, fix, evidence, self._format_test(case, name)
        )

    def _diagnose_mismatches(
        self, mismatches: list[Case], fault_table: list[Fault], all_cases: list[Case]
    ) -> Iterator[ReportedFinding]:
        behaviour = self._reference.behaviour
        supports = [*self.scope.supported, *self.scope.fixed]
        observed = {
            case: self.observe(case)
            for case in _exclude_near_ties(all_cases)
            if not self.observe(case).error and not self._reference.predict(case).error
        }
        # Search the finite cases first, so that unknown NaN handling does not mask other faults.
        finite = {case: actual for case, actual in observed.items() if case.check != "non-finite"}
        faults = hypotheses.find_faults(behaviour, finite, supports, fault_table)
        if faults is not None:
            faults = hypotheses.find_faults(behaviour, observed, supports, fault_table) or faults
        if faults:
            yield from (self._report_fault(fault, faults, mismatches) for fault in faults)
            return
        if matches := self.find_matching_behaviours(all_cases):
            yield self._report_unknown(mismatches, matches)
            return
        known = hypotheses.find_partial_faults(behaviour, observed, supports, fault_table)
        yield from (self._report_fault(fault, known, mismatches) for fault in known)
        hypothesis = FaultHypothesis(behaviour, known)
        unexplained = [case for case in mismatches if not hypothesis.agrees(case, observed[case])]
        if unexplained:
            yield self._report_unknown(unexplained, {}, hypothesis)

    def _diagnose_near_ties(self, failing: list[Case]) -> Iterator[ReportedFinding]:
        if unexplained := [case for case in failing if not self.is_rounding(case)]:
            yield self._report_unknown(unexplained, {})
        elif failing:
            yield self.report_rounding(self._minimize_case(failing, self.is_rounding))

    def _report_fault(
        self, fault: Fault, faults: Sequence[Fault], failing: list[Case]
    ) -> ReportedFinding:
        behaviour = self._reference.behaviour
        only_fault = FaultHypothesis(behaviour, [fault])
        other_faults = FaultHypothesis(behaviour, [other for other in faults if other is not fault])

        def requires_fault(case: Case) -> bool:
            return not other_faults.agrees(case, self.observe(case))

        def isolates_fault(case: Case) -> bool:
            return only_fault.agrees(case, self.observe(case)) and requires_fault(case)

        reproduces = isolates_fault if any(map(isolates_fault, failing)) else requires_fault
        case = self._minimize_case(list(filter(reproduces, failing)) or failing, reproduces)
        return self.build_finding(case, fault.name, fault.cause, fault.fix)

    def _report_unknown(
        self,
        mismatches: list[Case],
        matches: dict[str, Behaviour],
        known: FaultHypothesis | None = None,
    ) -> ReportedFinding:
        def is_unexplained(case: Case) -> bool:
            observation = self.observe(case)
            is_known = known is not None and known.agrees(case, observation)
            return not observation.error and not is_known and not self.is_rounding(case)

        case = self._minimize_case(mismatches, is_unexplained)
        if not matches:
            cause = "No known mistake explains everything that the loop does."
            fix = "Follow this curve through your loop. `parity replay` shows Keras's steps on it."
            return self.build_finding(case, "unknown", cause, fix)
        label, behaviour = list(matches.items())[-1]
        matching_rule = Rule(case.settings, behaviour)
        reference_rule = Rule(case.settings, self._reference.behaviour)
        reasons = traits.explain_difference(matching_rule, reference_rule, case.values)
        cause = f"It stops as {label} does: {'; '.join(reasons)}."
        fix = f"If you intend that, pass like={behaviour.name!r}."
        return self.build_finding(case, "another-behaviour", cause, fix)

    def _minimize_case(self, failing: list[Case], reproduces: Callable[[Case], bool]) -> Case:
        """Shrink the `failing` cases, and return the simplest for which `reproduces` is true."""

        def is_failing(case: Case) -> bool:
            return self.differs_from_reference(case) and reproduces(case)

        seeds = sorted(failing, key=Case.get_size)[:3]
        smallest = min((shrink_case(seed, is_failing) for seed in seeds), key=Case.get_size)
        return replace(smallest, check=failing[0].check)

    def _run_case(self, case: Case) -> Observation:
        return self._probe.observe(self._loop, case.build_history(), case.settings)

    def _format_test(self, case: Case, name: str, call_count: int = 1) -> str:
        """Return the source of a pytest function that fails on `case` until the fault is fixed."""
        loop_name = getattr(self._loop, "__name__", "")
        arguments = [
            loop_name if loop_name.isidentifier() else "my_loop",
            f"[{', '.join(map(_format_literal, case.values))}]",
        ]
        if case.settings.get_changed_names():
            arguments.append(str(case.settings))
        if self._like:
            arguments.append(f"like={self._like!r}")
        line = f"\n    parity.check_curve({', '.join(arguments)}).assert_passed()"
        return f"def test_{name.replace('-', '_')}():{line * call_count}"


def _exclude_near_ties(all_cases: list[Case]) -> list[Case]:
    return [case for case in all_cases if case.check != "near-ties"]


def _format_literal(value: float) -> str:
    return repr(value) if math.isfinite(value) else f'float("{value}")'
