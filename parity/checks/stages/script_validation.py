"""The `validation` stage of a script: the model's mode, and its state between the epochs."""

from collections.abc import Iterator

from parity.checks import causes
from parity.checks.context import CheckContext
from parity.checks.data.script_data import ScriptData
from parity.checks.findings import Finding
from parity.checks.lockstep.records import Training
from parity.checks.lockstep.script import ScriptLockstep
from parity.checks.results import CheckResult
from parity.checks.stages.stage import SAME_FORWARD_PASS, SAME_LOSS
from parity.protocol.scripts import UnsupportedScriptError


def evaluate_modes(
    context: CheckContext, training: Training | None, data: ScriptData, lockstep: ScriptLockstep
) -> Iterator[Finding]:
    collection = data.collection
    if data.fit.validation and not data.validation:
        if collection.copy_evaluation_location:
            reason = "it validates a copy of its model"
            raise UnsupportedScriptError(reason, collection.copy_evaluation_location)
        if collection.evaluates_within_epochs:
            raise UnsupportedScriptError("it validates within its epochs")
    comparison = context.forward.comparison
    has_statistics = any("running_mean" in run.module.shapes for run in comparison.runs)
    if (epoch := lockstep.first_eval_mode_epoch) and (
        comparison.random_ops.pairs or has_statistics
    ):
        yield causes.MISSING_TRAIN.report({"first at": f"epoch {epoch}"})
    repeats = training.keras_repeats if training else {}
    sites = (random_op.site or "" for random_op in context.plan.random_ops)
    if lockstep.repeats_seed and any(repeats.get(site) is False for site in sites):
        yield causes.FIXED_SEED.report(repeating="The port", other="Keras")
    changed = training.changed_between_epochs if training else None
    if changed and not changed.side_effect and not lockstep.in_training_mode:
        evidence = {**changed.when, "tensors": ", ".join(changed.tensors)}
        yield causes.BETWEEN_EPOCHS.report(evidence, side="The port", other="Keras")
    if not data.fit.validation:
        return
    if lockstep.active_in_eval_mode:
        keras_is_random = lockstep.keras_draws_in_validation
        yield lockstep.active_in_eval_mode.report_active_in_eval_mode({}, keras_is_random)
    elif lockstep.in_training_mode:
        location = data.validation.location if data.validation else None
        yield lockstep.in_training_mode.report_missing_eval({}, location)


def explain_metric_difference(
    context: CheckContext, result: CheckResult, lockstep: ScriptLockstep
) -> str | None:
    """Return the reason that the script's metrics may differ from Keras's, or `None`."""
    if lockstep.active_in_eval_mode:
        return "the port's values are random"
    if result.has_cause(causes.SCALING, causes.LABELS, causes.CHANGES):
        return "the data differs"
    if result.has_mismatch("forward") or not SAME_FORWARD_PASS.is_met(context):
        return SAME_FORWARD_PASS.skip_reason
    if any(finding.stage == "loss" for finding in result.findings):
        return SAME_LOSS.skip_reason
    return None
