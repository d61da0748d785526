"""Report the limits that make the reference differ from the user's Keras training.

A difference from such a reference need not be a fault of the port, so it is withheld.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from parity.checks import causes
from parity.checks.context import CheckContext
from parity.checks.findings import STAGE_NAMES, Cause, Finding, StageName
from parity.checks.results import CheckResult, Skipped
from parity.protocol.keras_records import ReferenceLimit
from parity.protocol.torch_records import SourceLocation

_RATE_CAUSES = causes.SCRIPT_SCHEDULE, causes.PLATEAU, causes.OTHER_PLATEAU
_MAY_EXPLAIN: Mapping[Cause, Collection[StageName | Cause]] = {
    causes.FIT_ARGUMENT: STAGE_NAMES,
    causes.UNEVEN_EPOCHS: (causes.CHANGES, *_RATE_CAUSES, "stopping"),
    causes.OPTIMIZER_STATE: ("update",),
    causes.EARLIER_FIT: (causes.LOADED_WEIGHTS, "update", "stopping"),
    causes.BATCH_HOOKS: (*_RATE_CAUSES, "stopping"),
    causes.OLD_RECORDING: (causes.SPARSE_GRADIENT,),
}
"""The stages and causes of the differences that each limit may explain."""


def report_limits(
    limits: Iterable[ReferenceLimit], location: SourceLocation | None
) -> list[Finding]:
    by_name = {cause.name: cause for cause in _MAY_EXPLAIN}
    return [by_name[name].report({}, location, what=what) for name, what in limits]


def diagnose_optimizer_state(context: CheckContext, result: CheckResult) -> CheckResult:
    """Turn the `OPTIMIZER_STATE` limit into a difference if only Keras starts with moments."""
    if not context.keras.has_moments or context.port.was_trained:
        return result
    context.port.reset()
    # A custom optimizer may keep its state anywhere.
    if any(group.has_stepped or not group.source for group in context.port.list_parameter_groups()):
        return result
    return result.with_findings(
        replace(item, cause=causes.NEW_OPTIMIZER) if item.cause is causes.OPTIMIZER_STATE else item
        for item in result.findings
    )


def withhold_differences(result: CheckResult, accept: Collection[str]) -> CheckResult:
    """Remove from `result` the differences that a limit not listed in `accept` may explain."""
    for limit, explained in _MAY_EXPLAIN.items():
        if not result.has_cause(limit) or limit.name in accept or limit.stage in accept:
            continue
        kept, skipped = [], []
        for finding in result.findings:
            is_explained = finding.stage in explained or finding.cause in explained
            if is_explained and finding.cause.verdict == "different":
                reason = f"the reference is not exact ({limit.name})"
                skipped.append(Skipped(finding.stage, reason))
            else:
                kept.append(finding)
        result = result.with_findings(kept).add(*skipped)
    return result
