"""Reclassify the findings that floating-point rounding explains."""

from collections.abc import Callable
from dataclasses import replace

from parity.protocol.trace import Weights
from parity.report.blocks import Cell
from parity.report.findings import ReportedFinding
from parity.stopping.behaviours import get_behaviour
from parity.stopping.rule import Rule
from parity.suite import drift
from parity.suite.comparison import (
    STOPPER_FIX,
    TRAINING_FIX,
    Comparison,
    Result,
    make_not_confirmed_finding,
)
from parity.suite.differences import Difference
from parity.suite.side_run import Trainer

Explanation = Callable[[Result], ReportedFinding | None]
"""A function that returns a replacement for a result's finding, or `None` to keep the finding."""

_TRAINING_FINDING_NAMES = ("curves-part", "weights-differ")


def has_training_mismatch(result: Result) -> bool:
    return result.finding is not None and result.finding.name in _TRAINING_FINDING_NAMES


def explain_by_float64(comparison: Comparison, in_float64: Comparison, like: str) -> Comparison:
    """Reclassify the float32 findings of `comparison` by the same settings' float64 results."""
    float64_findings = {result.settings: result.finding for result in in_float64.results}

    def explain_result(result: Result) -> ReportedFinding | None:
        finding = float64_findings[result.settings]
        if finding is None:
            return _mark_as_rounding(result, "The same case agrees in float64")
        if finding.verdict == "rounding":
            return _mark_as_rounding(result, "The same case differs only by rounding in float64")
        return finding if finding.verdict == "inconclusive" else None

    return _apply_explanation(replace(comparison, notes=in_float64.notes), explain_result, like)


def explain_near_ties(comparison: Comparison, like: str) -> Comparison:
    """Reclassify `decisions-differ` findings as rounding, which can reorder near-tied epochs."""

    def explain_result(result: Result) -> ReportedFinding | None:
        if result.finding and result.finding.name == "decisions-differ":
            return _mark_as_rounding(result, "The curves differ only by rounding")
        return None

    return _apply_explanation(comparison, explain_result, like)


def explain_drift(comparison: Comparison, keras: Trainer, torch: Trainer, like: str) -> Comparison:
    """Reclassify training mismatches in `comparison` by retraining to measure float64 rounding."""
    keras_trace, torch_trace = (run.trace for run in comparison.runs)
    drift_epoch = drift.find_drift_epoch(keras_trace, torch_trace)
    if drift_epoch is None:
        return comparison
    epochs = max(
        _get_last_epoch(result) for result in comparison.results if has_training_mismatch(result)
    )
    measured = drift.compare_epoch_by_epoch(keras, torch, epochs)
    fault_first = measured.difference is not None and measured.difference.epoch <= drift_epoch
    # A small fault can be within the tolerance in each epoch and still grow faster than rounding.
    rounding_grows = not fault_first and drift.drifts_if_perturbed(torch, torch_trace, drift_epoch)

    def explain_result(result: Result) -> ReportedFinding | None:
        if not has_training_mismatch(result):
            return None
        if measured.difference and measured.difference.epoch <= _get_last_epoch(result):
            return _make_epoch_mismatch_finding(result, measured.difference)
        if not rounding_grows:
            return None
        if measured.sensitive and measured.sensitive.epoch <= _get_last_epoch(result):
            return _make_too_sensitive_finding(result, measured.sensitive)
        return _mark_as_rounding(result, "Each epoch agrees when it starts from Keras's weights")

    if rounding_grows:
        note = (
            f"{comparison.problem}: float64 rounding grows until the two trainings drift apart at "
            f"epoch {drift_epoch}. Their later curves and weights are not the same, so PyTorch "
            "started each epoch from Keras's weights for the comparison."
        )
        comparison = replace(comparison, notes=(note,))
    return _apply_explanation(comparison, explain_result, like)


def explain_drift_from_recording(
    comparison: Comparison, torch: Trainer, sketch: Callable[[Weights], Weights], like: str
) -> Comparison:
    """Mark amplified rounding in `comparison` as inconclusive, since recordings lack weights."""
    keras_trace, torch_trace = (run.trace for run in comparison.runs)
    drift_epoch = drift.find_drift_epoch(keras_trace, torch_trace)
    if drift_epoch is None or not drift.drifts_if_perturbed(
        torch, torch_trace, drift_epoch, sketch
    ):
        return comparison

    def explain_result(result: Result) -> ReportedFinding | None:
        if not has_training_mismatch(result):
            return None
        return _make_recording_limit_finding(result, drift_epoch)

    return _apply_explanation(comparison, explain_result, like)


def _apply_explanation(
    comparison: Comparison, explain_result: Explanation, like: str
) -> Comparison:
    results = []
    for result in comparison.results:
        finding = explain_result(result) if result.finding else None
        if result.finding is None or finding is None:
            results.append(result)
            continue
        # Rounding explains different curves, but never a stopper that violates the rule.
        if finding.verdict != "different":
            finding = _find_stopper_fault(comparison, result, like) or finding
        if finding.verdict == "rounding" and result.keras.decision == result.torch.decision:
            results.append(replace(result, finding=None))
            continue
        finding = replace(finding, snippet=result.finding.snippet)
        results.append(replace(result, finding=finding))
    return replace(comparison, results=results)


def _find_stopper_fault(
    comparison: Comparison, result: Result, like: str
) -> ReportedFinding | None:
    settings = result.settings
    rule = Rule(settings, get_behaviour(like))
    for label, run in zip(("keras", "torch"), comparison.runs, strict=True):
        expected = rule.apply(run.trace.get_curve(settings.monitor))
        if expected.decision != run.outcomes[settings].decision:
            return ReportedFinding(
                "stopping",
                "decisions-differ",
                f"The {label} stopper does not follow the rule on its own curve.",
                STOPPER_FIX,
                {"the rule": str(expected), **_describe_outcomes(result)},
            )
        mismatch = run.direct.get(settings)
        if mismatch:
            return make_not_confirmed_finding(label, mismatch, _describe_outcomes(result))
    return None


def _mark_as_rounding(result: Result, reason: str) -> ReportedFinding:
    assert result.finding
    return replace(
        result.finding,
        name="rounding",
        verdict="rounding",
        cause=f"{reason}, and each stopper follows the rule on its own curve.",
        fix="There is nothing to fix.",
    )


def _make_epoch_mismatch_finding(result: Result, difference: Difference) -> ReportedFinding:
    return ReportedFinding(
        "training",
        "curves-part",
        f"The two trainings differ in epoch {difference.epoch}, even when both start it from "
        "Keras's weights.",
        TRAINING_FIX,
        _describe_difference(difference) | _describe_outcomes(result),
    )


def _make_too_sensitive_finding(result: Result, difference: Difference) -> ReportedFinding:
    return ReportedFinding(
        "training",
        "too-sensitive",
        f"Changing the last bit of the weights is enough to alter epoch {difference.epoch}, in "
        "both frameworks. `parity run` compares whole epochs, so it cannot judge this one.",
        "Lower the learning rate, or take fewer steps an epoch with a larger batch_size. "
        "`parity.check_port` compares single steps.",
        _describe_difference(difference) | _describe_outcomes(result),
        verdict="inconclusive",
    )


def _make_recording_limit_finding(result: Result, epoch: int) -> ReportedFinding:
    return ReportedFinding(
        "training",
        "too-sensitive",
        f"Changing the last bit of the weights is enough to alter the PyTorch training by epoch "
        f"{epoch}. The earlier epochs agree. A recording holds no weights to start the later ones "
        "from.",
        "Use `parity.run`, which starts each epoch from Keras's weights. Or record the problem "
        "with fewer epochs or a lower learning rate.",
        {"first differs at epoch": epoch, **_describe_outcomes(result)},
        verdict="inconclusive",
    )


def _get_last_epoch(result: Result) -> int:
    """Return the later of the Keras and torch stop epochs in `result`."""
    return max(result.keras.stop_epoch, result.torch.stop_epoch)


def _describe_difference(difference: Difference) -> dict[str, Cell]:
    return {
        "first differs at epoch": difference.epoch,
        f"relative gap in {difference.name}": difference.relative_error,
    }


def _describe_outcomes(result: Result) -> dict[str, Cell]:
    return {"keras": str(result.keras), "torch": str(result.torch)}
