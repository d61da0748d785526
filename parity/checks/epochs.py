"""Report how `steps_per_epoch` divides the passes over Keras's data into epochs."""

from collections.abc import Iterator, Sequence

import numpy as np

from parity.checks import causes
from parity.checks.data.script_data import ScriptData, is_same_set
from parity.checks.findings import Finding
from parity.checks.results import CheckResult
from parity.protocol.torch_records import SourceLocation
from parity.protocol.workload import EpochLayout

_MAX_LISTED_EPOCHS = 8
_FIRST_EPOCH_CAUSES = causes.DROP_LAST, causes.EPOCH_SIZE


def evaluate_uneven_epochs(
    result: CheckResult,
    layout: EpochLayout,
    port_steps: Sequence[int] = (),
    location: SourceLocation | None = None,
) -> CheckResult:
    """Add an uneven-epoch finding to `result`. `port_steps` has (maybe truncated) step counts."""
    keras_steps = layout.uneven_steps
    if not keras_steps:
        return result
    evidence = {"steps in Keras's epochs": _format_steps(keras_steps)}
    if all(actual <= expected for actual, expected in zip(port_steps, keras_steps, strict=False)):
        return result.add(causes.UNEVEN_EPOCHS.report(evidence, location))
    evidence["steps in the port's"] = _format_steps(port_steps)
    others = (finding for finding in result.findings if finding.cause not in _FIRST_EPOCH_CAUSES)
    return result.with_findings([causes.LONGER_EPOCHS.report(evidence, location), *others])


def diagnose_resumed_pass(
    data: ScriptData, layout: EpochLayout, location: SourceLocation | None
) -> Iterator[Finding]:
    """Yield a finding if the batches of epochs 1 and 2 differ from Keras's unshuffled order."""
    keras = data.fit.train
    order = data.matcher.train_rows
    has_fixed_order = keras.is_complete and not keras.reshuffles and data.train.is_matched
    if not (layout.resumes_pass and has_fixed_order and data.collection.is_complete):
        return
    batches = [*data.train.batches, *data.collection.second_epoch]
    actual = [data.match_rows(batch).rows for batch in batches]
    ends = np.cumsum([len(rows) for rows in actual])
    if not all(map(is_same_set, actual, np.split(np.resize(order, ends[-1]), ends[:-1]))):
        yield causes.RESUMED_PASS.report({}, location)


def _format_steps(steps: Sequence[int]) -> str:
    listed = ", ".join(map(str, steps[:_MAX_LISTED_EPOCHS]))
    if len(steps) <= _MAX_LISTED_EPOCHS:
        return listed
    return f"{listed}, ... (only {min(steps)} in epoch {steps.index(min(steps)) + 1})"
