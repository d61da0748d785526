"""The `update` stage: compare the update for the same weights and gradients."""

import math
from collections.abc import Iterator
from dataclasses import replace

from parity.checks import causes, tolerances
from parity.checks.context import CheckContext
from parity.checks.diagnosis import first_updates
from parity.checks.diagnosis.callbacks import report_side_effect
from parity.checks.diagnosis.optimizer import report_equation, report_option
from parity.checks.diagnosis.sparse_gradients import diagnose_rows
from parity.checks.findings import Finding
from parity.checks.lockstep.learning_rates import RateMismatch
from parity.checks.lockstep.records import KnownDifferences, Mismatch, Training
from parity.checks.lockstep.steps import STEP_STAGES
from parity.checks.results import CheckResult, Skipped, StageOutput, Unseen
from parity.checks.stages.stage import Stage
from parity.report.blocks import Cell


def _evaluate_first_step(context: CheckContext, known: KnownDifferences) -> Iterator[StageOutput]:
    update = context.keras.update
    if update is None:
        yield causes.CUSTOM_TRAIN_STEP.report()
        return
    if known.has_penalty_in_update:
        yield KnownDifferences(updates=True)
        yield Skipped("update", "the port adds the regularizers' gradients in its update")
        return
    result = CheckResult(known=known).add(*first_updates.diagnose_timing(context, update))
    if result.known.updates:
        yield Skipped("update", "Keras and the port do not update at the same steps")
    else:
        port_only = _list_port_only_tensors(context)
        result = result.add(
            KnownDifferences(tensors=frozenset(port_only), port_only_tensors=frozenset(port_only)),
            *first_updates.diagnose_port_only(context, port_only, {}),
        )
        context = replace(context, steps=context.steps.restrict(STEP_STAGES, port_only))
        result = result.add(*first_updates.diagnose_constraints(context, update))
        result = result.add(*first_updates.diagnose_updates(context, update, result.known))
        yield from (Skipped(*item) for item in result.skipped.items())
        if result.known.updates and context.setup.epochs:
            yield Skipped("update", "the first updates already differ")
    yield from result.findings
    if not context.setup.epochs:
        yield from diagnose_rows(context, None)
    yield result.known


def _list_port_only_tensors(context: CheckContext) -> list[str]:
    groups = context.port.list_parameter_groups()
    # A rate of 0 is a way to freeze weights, unless all are warming up.
    active = [group for group in groups if group.options["lr"]] or groups
    in_optimizer = {name for group in active for name in group.parameters}
    pairs = [pair for pair in context.pairing.fitting_pairs if not pair.unsupported_options]
    paired = [name for pair in pairs for name in pair.module.tensors]
    gradients = context.first_step.torch.gradients
    candidates = (name for name in paired if name in gradients and name in in_optimizer)
    return [name for name in candidates if name not in context.steps.trained]


def _evaluate_training(context: CheckContext, training: Training) -> Iterator[StageOutput]:
    yield from _diagnose_rates(context, training)
    for change in (*training.mismatches.values(), training.changed_between_epochs):
        if change and change.side_effect:
            yield report_side_effect(change.side_effect, change.when)
    if mismatch := training.get_port_mismatch("update"):
        mismatch.restore()
        name, error = max(mismatch.errors.items(), key=lambda item: item[1])
        evidence: dict[str, Cell] = {**mismatch.when, "parameter": name, "relative gap": error}
        findings = list(_diagnose_mismatch(context, training))
        yield from findings
        assert context.keras.update
        # The rows of one tensor change the global norm, and so the update of every tensor.
        if context.steps.rows.mismatched and context.keras.update.config.get("global_clipnorm"):
            yield Skipped("update", "the global norm of the gradients differs")
        elif not findings:
            yield causes.UPDATE_UNKNOWN.report(evidence)
    yield from diagnose_rows(context, training)
    if (missing := training.missing_average) and not training.known.is_average_missing:
        yield first_updates.report_average(context, missing.tensors, missing.when)
    if training.keras.incomplete_reason:
        yield causes.RECORDING.report(reason=training.keras.incomplete_reason)


def _diagnose_rates(context: CheckContext, training: Training) -> Iterator[StageOutput]:
    rates = training.rates
    first = rates.mismatch or rates.first_supplied
    if first and training.rate_side_effect:
        yield report_side_effect(training.rate_side_effect, {"first at": f"epoch {first.epoch}"})
    elif rates.mismatch:
        yield first_updates.report_schedule(rates.mismatch)
    has_scheduler = bool(context.keras.callbacks.schedulers) or rates.first_supplied
    if has_scheduler and not rates.is_changed_by_port:
        text = "the port's own learning-rate scheduler, as the check gave the port Keras's rate"
        yield Unseen("update", text)


def _diagnose_mismatch(context: CheckContext, training: Training) -> Iterator[Finding]:
    mismatch = training.mismatches["update"]
    rates = training.rates
    update = context.keras.update
    assert update
    step = mismatch.result.torch
    when = mismatch.when
    trained = context.steps.trained
    if mismatch.number % update.accumulation == 0 and not step.update_count:
        yield causes.NO_UPDATE.report(when, call="step() in this step")
        return
    if mismatch.follows_update:
        yield from first_updates.diagnose_stale_gradients(context, step, when)
    differing = list(mismatch.errors)
    if keras_only := [name for name in differing if name in trained and name not in step.gradients]:
        yield causes.NOT_TRAINED.report(when).with_tensors(keras_only)
    port_only = [name for name in differing if name not in trained and name in step.gradients]
    yield from first_updates.diagnose_port_only(context, port_only, when)
    if step.rates and rates.ratios:
        expected = mismatch.result.keras.rate * rates.ratios[0]
        if not math.isclose(expected, step.rates[0], rel_tol=10 * tolerances.RATE):
            rate_mismatch = RateMismatch(mismatch.number, mismatch.epoch, expected, step.rates[0])
            yield first_updates.report_schedule(rate_mismatch)
    may_be_momentum = rates.is_changed_by_keras and not training.known.optimizer_options
    yield from _diagnose_late_options(context, mismatch, may_be_momentum)
    frequency = update.config.get("use_ema") and update.config.get("ema_overwrite_frequency")
    if frequency and (mismatch.number // update.accumulation) % frequency == 0:
        yield first_updates.report_average(context, differing, when)


def _diagnose_late_options(
    context: CheckContext, mismatch: Mismatch, may_be_momentum: bool
) -> Iterator[Finding]:
    when = mismatch.when
    current = context.port.list_parameter_groups()
    context.port.reset()
    for first, group in zip(context.port.list_parameter_groups(), current, strict=False):
        options = (name for name in group.options if name != "lr")
        changed = [name for name in options if group.options[name] != first.options[name]]
        for name in changed:
            yield report_option(group, name, first.options[name], group.options[name], when)
        # Within the first few updates, a schedule may not have moved enough to show this.
        has_velocity = group.is_builtin and group.optimizer == "SGD" and group.options["momentum"]
        if has_velocity and may_be_momentum and not changed:
            yield report_equation(context, when, excluded=[])


STAGE = Stage("update", _evaluate_first_step, _evaluate_training)
