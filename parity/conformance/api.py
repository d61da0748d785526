"""Check a stopping loop, on the built-in cases or on one curve."""

import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from parity.conformance import cases
from parity.conformance.checker import Loop, StopperChecker
from parity.core.errors import InputError
from parity.report.base import CheckReport
from parity.report.blocks import Block, Paragraph, format_count
from parity.report.findings import ReportedFinding
from parity.stopping import traits
from parity.stopping.behaviours import get_behaviour
from parity.stopping.rule import Rule
from parity.stopping.settings import DEFAULTS, Settings, validate_setting_names


@dataclass(frozen=True, repr=False, eq=False)
class StopperReport(CheckReport):
    findings: Sequence[ReportedFinding]
    like: str | None
    runs: int
    matches: Sequence[str] = ()
    """The releases and libraries that match the loop, except on ties within rounding error."""
    supports: Sequence[str] = tuple(DEFAULTS)
    fixed: Mapping[str, Any] = field(default_factory=dict)
    """The loop's hard-coded settings that differ from Keras's defaults."""

    def format_headline(self) -> str:
        reference = self.like or "Keras"
        if self.verdict == "different":
            return (
                f"the loop does not stop as {reference} does: "
                f"{', '.join(finding.name for finding in self.findings)}"
            )
        runs = format_count(self.runs, "scripted run")
        exception = ", except on ties within rounding" if self.findings else ""
        return f"the loop stops and restores as {reference} does in {runs}{exception}"

    def render_body(self) -> Iterator[Block]:
        if self.fixed:
            fixed = ", ".join(f"{name}={value!r}" for name, value in self.fixed.items())
            yield Paragraph(f"The loop has {fixed} built in, and was checked with that.")
        unchecked = [name for name in DEFAULTS if name not in {*self.supports, *self.fixed}]
        if unchecked and self:
            yield Paragraph(f"Not checked: {', '.join(unchecked)}.")
        if self.matches:
            yield Paragraph(
                f"On these settings it behaves like {traits.join_labels(self.matches)}."
            )

    def as_dict(self) -> dict[str, Any]:
        return super().as_dict() | {
            "like": self.like,
            "runs": self.runs,
            "matches": list(self.matches),
            "supports": list(self.supports),
            "fixed": dict(self.fixed),
        }


def check_stopper(
    loop: Loop, supports: Iterable[str] | None = None, *, like: str | None = None
) -> StopperReport:
    """Test `loop` against Keras's early-stopping rule, and report its faults.

        def my_loop(model, epochs, settings):
            for logs in epochs:   # `model` has new weights, and `logs` holds the metrics
                ...               # break to stop, then restore as your code does

    Args:
        loop: your stopping code, in that form.
        supports: the settings that it must implement; by default, those that it reads. The
            others stay at Keras's defaults.
        like: the release or library to match.
    """
    supported = validate_arguments(loop, supports, like)
    checker = StopperChecker(loop, like)
    if state_leak := checker.discover_scope(supported):
        return StopperReport([state_leak], like, 2)
    all_cases = cases.generate_cases(checker.scope, edge_cases=like is not None)
    order = list(cases.CHECKS)
    findings = sorted(checker.collect_findings(all_cases), key=lambda item: order.index(item.stage))
    checked, fixed = checker.scope
    matches = list(checker.find_matching_behaviours(all_cases))
    return StopperReport(findings, like, len(all_cases), matches, tuple(checked), fixed)


def check_curve(
    loop: Loop, values: Iterable[float], *, like: str | None = None, **settings: Any
) -> StopperReport:
    """Test a loop on one curve, with one set of Keras's settings.

    Args:
        loop: your stopping code, as `check_stopper` takes it.
        values: the monitored metric of each epoch.
        like: the release or library to match.
        settings: the arguments of Keras's `EarlyStopping`.
    """
    validate_arguments(loop, settings, like)
    case = cases.Case("stopping", Settings(**settings), tuple(map(float, values)))
    Rule(case.settings, get_behaviour(like))  # Raises on settings that `like` does not support.
    if not case.values:
        raise InputError("values is empty. Pass at least one metric value.")
    checker = StopperChecker(loop, like)
    findings = []
    if not checker.matches_reference(case):
        name = "raises" if checker.observe(case).error else "unknown"
        cause = f"On this curve, the loop does not do what {like or 'Keras'} does."
        fix = "Run `parity.check_stopper`, which may name the mistake."
        if checker.is_rounding(case):
            findings.append(checker.report_rounding(case))
        else:
            findings.append(checker.build_finding(case, name, cause, fix))
    return StopperReport(findings, like, 1)


def validate_arguments(
    loop: Loop, supports: Iterable[str] | None, like: str | None
) -> list[str] | None:
    """Raise `InputError` for an invalid argument, and return `supports` as a list."""
    names = [supports] if isinstance(supports, str) else list(supports or ())
    validate_setting_names(names)
    behaviour = get_behaviour(like)
    for name in behaviour.lacks:
        if name in names:
            raise InputError(f"{behaviour.name} has no {name}. Remove it from supports=[...].")
    try:
        inspect.signature(loop).bind(None, None, None)
    except TypeError:
        raise InputError(
            f"loop={loop!r} is invalid. Pass a function that takes (model, epochs, settings)."
        ) from None
    return None if supports is None else names
