"""The `validation` stage: compare the model's mode, the batch averaging and each metric."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from parity.checks import causes
from parity.checks.context import CheckContext
from parity.checks.diagnosis import validation as diagnosis
from parity.checks.diagnosis.callbacks import report_side_effect
from parity.checks.diagnosis.validation import TrainingModeRecorder, is_same_average
from parity.checks.findings import Finding
from parity.checks.lockstep.records import KnownDifferences, Training
from parity.checks.lockstep.validation import Validation, list_shared_metrics
from parity.checks.results import CheckResult, Note, Skipped, StageOutput, Unseen
from parity.checks.stages.loss import build_penalty_fix
from parity.checks.stages.stage import SAME_FORWARD_PASS, SAME_LOSS, Stage
from parity.core.errors import InputError
from parity.protocol.batches import Batch, count_samples
from parity.protocol.keras_records import KerasValidation
from parity.protocol.torch_records import ForwardObserver
from parity.protocol.trace import Logs
from parity.protocol.workload import Workload
from parity.report.blocks import Cell


def _evaluate_first_step(
    workload: Workload, context: CheckContext, known: KnownDifferences
) -> Iterator[StageOutput]:
    replayer = context.replayer
    for name in context.keras.callbacks.monitors:
        if name != "loss" and not name.startswith("val_"):
            yield Unseen(f"monitor {name}", f"the port's own training {name}, which is monitored")
    if workload.validation is None:
        yield Unseen("validation", "any validation, as there is no data for it")
        return
    batches: Sequence[Batch] = workload.sample_validation_batches(context.keras.probe_samples)
    restore = partial(replayer.prepare, context.pairing)
    validation = Validation(context.keras.validation, replayer.step.before, batches, restore)
    if _validate_subset(context, validation, batches) is None:
        batches = workload.validation_batches
        logs = context.validations.replay(validation, batches, ForwardObserver())
        yield from _check_monitors(context, validation.keras, logs)
        if not workload.epochs:
            yield Unseen("validation", "the validation, as validate needs all of its batches")
    else:
        yield from _diagnose_validation(context, workload, CheckResult(known=known), validation)

    # Simulate the end of an epoch: a step, the validation, and the next step.
    before = TrainingModeRecorder(context.plan)
    after = TrainingModeRecorder(context.plan)
    validation.restore()
    context.port.forward(replayer.batch, before)
    context.port.validate(batches, context.validations.create_observer(validation.keras))
    context.port.forward(replayer.batch, after)
    if before.active and not after.active:
        yield KnownDifferences(stays_in_eval_mode=True)
        yield causes.MISSING_TRAIN.report({"switched off": before.describe_active()})


def _evaluate_training(
    workload: Workload, context: CheckContext, training: Training
) -> Iterator[StageOutput]:
    earlier = CheckResult(known=training.known, training=training)
    outputs: list[StageOutput] = []
    for validation in training.validations:
        outputs += _diagnose_validation(context, workload, earlier, validation)
    yield from outputs
    changed = training.changed_between_epochs
    in_training_mode = earlier.add(*outputs).has_cause(causes.MISSING_EVAL, causes.ALWAYS_TRAINING)
    if changed and not changed.side_effect and not in_training_mode:
        yield causes.CHANGES_WEIGHTS.report({**changed.when, "tensors": ", ".join(changed.tensors)})


def _diagnose_validation(
    context: CheckContext, workload: Workload, earlier: CheckResult, validation: Validation
) -> Iterator[StageOutput]:
    comparator = context.validations
    when = validation.when
    recorder = TrainingModeRecorder(context.plan, validation.keras.draws)
    logs = comparator.replay(validation, validation.batches, recorder)
    if validation.epoch is None:
        yield from _check_monitors(context, validation.keras, logs)
    mode = None
    if recorder.active and comparator.list_differing(validation.keras.logs, logs):
        mode = False
        in_eval_mode = TrainingModeRecorder(context.plan, validation.keras.draws)
        logs = comparator.replay(validation, validation.batches, in_eval_mode, mode)
        if in_eval_mode.active:
            yield Skipped("validation", "the port's validation results are random")
            keras_is_random = diagnosis.is_keras_random(context, validation.keras)
            yield in_eval_mode.report_active_in_eval_mode(when, keras_is_random)
            return
        yield recorder.report_missing_eval(when)
    yield from _diagnose_values(context, earlier, validation, logs, mode, workload.validation_size)


def _diagnose_values(
    context: CheckContext,
    earlier: CheckResult,
    validation: Validation,
    logs: Logs,
    mode: bool | None,
    sample_count: int,
) -> Iterator[StageOutput]:
    when = validation.when
    comparator = context.validations
    keras = validation.keras.logs
    shared = list_shared_metrics(keras, logs)
    observer = comparator.create_observer(validation.keras)
    batch_logs = [
        _validate_subset(context, validation, [batch], observer, mode) or {}
        for batch in validation.batches
    ]
    sizes = [count_samples(batch) for batch in validation.batches]
    fraction = sum(sizes) / sample_count
    unexplained = {}
    for name in shared:
        actual = logs[name]
        # Code that divides by the size of the whole validation set is correct on that set.
        if fraction < 1 and comparator.is_close(name, keras[name], actual / fraction):
            continue
        values = [batch.get(name, np.nan) for batch in batch_logs]
        weighted = float(np.average(values, weights=sizes))
        is_mean = name == "val_loss" or comparator.is_close(name, keras[name], weighted)
        averages = diagnosis.compute_faulty_averages(values).items()
        cause = next((cause for cause, value in averages if is_same_average(actual, value)), None)
        if cause and is_mean and not is_same_average(actual, weighted):
            evidence = {name: f"mean over the samples {weighted:.7g}, the port's {actual:.7g}"}
            yield cause.report({**when, **evidence}, metric=name)
            actual = weighted
        if not comparator.is_close(name, keras[name], actual):
            unexplained[name] = actual
    if not unexplained:
        return
    if reason := _find_skip_reason(context, earlier, validation):
        yield Skipped("validation", reason)
        return
    loss_differs = earlier.has_mismatch("loss") or not SAME_LOSS.is_met(context)
    for name in comparator.list_significant(validation, unexplained, mode):
        if name.endswith("loss") and loss_differs:
            yield Skipped("validation", SAME_LOSS.skip_reason)
        else:
            loss_agrees = "val_loss" in shared and "val_loss" not in unexplained
            yield _report_value(context, validation, name, unexplained[name], loss_agrees)


def _find_skip_reason(
    context: CheckContext, earlier: CheckResult, validation: Validation
) -> str | None:
    if not SAME_FORWARD_PASS.is_met(context):
        return SAME_FORWARD_PASS.skip_reason
    if validation.epoch and earlier.known.is_average_missing:
        return "Keras may validate its moving averages"
    mismatch = earlier.training.mismatches.get("forward") if earlier.training else None
    if mismatch and validation.epoch and mismatch.epoch <= validation.epoch:
        return SAME_FORWARD_PASS.skip_reason
    return None


def _report_value(
    context: CheckContext, validation: Validation, name: str, actual: float, loss_agrees: bool
) -> Finding:
    when = validation.when
    comparator = context.validations
    expected = validation.keras.logs[name]
    evidence: dict[str, Cell] = {**when, name: f"keras {expected:.7g}, torch {actual:.7g}"}
    if validation.side_effect:
        return report_side_effect(validation.side_effect, when)
    if name == "val_loss":
        penalty = context.keras.loss.penalty
        if validation.epoch is not None:
            penalty = diagnosis.compute_penalty(context, validation.weights)
        if comparator.is_close(name, expected, actual + penalty):
            code = build_penalty_fix(context)
            return causes.VALIDATION_REGULARIZER.report(evidence, snippet=code)
    if comparator.is_close(name, expected, actual / 100):
        return causes.PERCENT.report(evidence, metric=name)
    if loss_agrees and name in context.keras.auc_code:
        return causes.AUC.report(evidence, snippet=context.keras.auc_code[name], metric=name)
    if loss_agrees and not name.endswith("loss"):
        return causes.METRIC.report(evidence, metric=name)
    return causes.VALIDATION_UNKNOWN.report(evidence, metric=name)


def _validate_subset(
    context: CheckContext,
    validation: Validation,
    batches: Sequence[Batch],
    observer: ForwardObserver | None = None,
    mode: bool | None = None,
) -> Logs | None:
    """Return the logs of `validate` on `batches`, or `None` on an error, as in one-class recall."""
    try:
        return context.validations.replay(validation, batches, observer or ForwardObserver(), mode)
    except Exception:
        return None


def _check_monitors(context: CheckContext, keras: KerasValidation, torch: Logs) -> Iterator[Note]:
    for name in context.keras.callbacks.monitors:
        for side, logs in (("Keras's validation logs", keras.logs), ("validate returns", torch)):
            if name.startswith("val_") and name not in logs:
                raise InputError(
                    f"A callback monitors {name!r}, but {side} only {', '.join(logs) or 'nothing'}."
                    " Monitor a metric that both Keras and validate compute."
                )
    if keras.logs and not keras.logs.keys() & torch.keys():
        raise InputError(
            f"Keras's validation logs {', '.join(keras.logs)}, but validate returns only "
            f"{', '.join(torch) or 'nothing'}. Return its values under Keras's names."
        )
    if keras_only := ", ".join(name for name in keras.logs if name not in torch):
        yield Note(
            f"These metrics were not compared, as validate does not return them: {keras_only}."
        )


def create_stage(workload: Workload) -> Stage:
    evaluate_first_step = partial(_evaluate_first_step, workload)
    return Stage("validation", evaluate_first_step, partial(_evaluate_training, workload))
