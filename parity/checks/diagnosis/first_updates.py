"""Diagnose differences between the first updates of the port and of Keras."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from parity.checks import causes
from parity.checks.context import CheckContext
from parity.checks.diagnosis import update_table
from parity.checks.diagnosis.optimizer import OptimizerDiagnosis, format_arguments
from parity.checks.diagnosis.update_table import UpdateTable, format_weight_names, is_close
from parity.checks.findings import Finding, Terms
from parity.checks.lockstep.learning_rates import RateMismatch
from parity.checks.lockstep.records import KnownDifferences
from parity.checks.lockstep.steps import find_common_factor
from parity.checks.lockstep.updates import find_missing_averages
from parity.checks.results import Skipped, StageOutput
from parity.core.arrays import Array, flatten
from parity.core.distances import compute_max_error
from parity.equivalents.layers.recurrent import is_second_bias
from parity.equivalents.optimizers import get_clipping_options
from parity.protocol import probes
from parity.protocol.keras_records import UpdateProbe
from parity.protocol.torch_records import ForwardObserver, TorchStep
from parity.report.blocks import format_count

_MAX_ACCUMULATION = 64


def diagnose_timing(context: CheckContext, update: UpdateProbe) -> Iterator[StageOutput]:
    """Yield findings if the port updates at other steps than Keras, or keeps stale gradients."""
    period = update.accumulation
    context.replayer.prepare(context.pairing)
    steps: list[TorchStep] = []
    while len(steps) <= period or not any(step.update_count for step in steps[:-1]):
        steps.append(context.port.step(context.replayer.batch, ForwardObserver()))
        steps[-1].gradients = dict.fromkeys(steps[-1].gradients, np.empty(0))
        if len(steps) > max(period, _MAX_ACCUMULATION) or not steps[-1].gradients:
            break
    first = next((number for number, step in enumerate(steps, 1) if step.update_count), None)
    is_mistimed = first != period or steps[period - 1].update_count != 1
    yield KnownDifferences(updates=is_mistimed or not steps[0].gradients)
    if not steps[0].gradients:
        yield causes.NO_UPDATE.report(call="loss.backward()")
    elif first is None and _has_changed_weights(context):
        yield causes.CUSTOM_UPDATE.report()
    elif first is None:
        yield causes.NO_UPDATE.report(call="step() on the optimizer that was passed")
    elif is_mistimed:
        times = steps[first - 1].update_count
        frequency = "once" if times == 1 else f"{times} times"
        torch = f"{frequency} in {format_count(first, 'step')}"
        keras = format_count(period, "step")
        yield causes.ACCUMULATION.report(keras=keras, torch=torch, steps=period)
    if first is not None and first < len(steps):
        for finding in diagnose_stale_gradients(context, steps[first], {}):
            yield finding
            yield KnownDifferences(has_stale_gradients=True)


def _has_changed_weights(context: CheckContext) -> bool:
    start = context.pairing.convert_weights(context.replayer.step.before)
    current = context.port.read_tensors()
    return any((start[name] != current[name]).any() for name in context.steps.trained)


def diagnose_stale_gradients(
    context: CheckContext, step: TorchStep, when: dict[str, str]
) -> Iterator[Finding]:
    """Yield a finding if `step`, the step after an update, still has gradients in `.grad`."""
    groups = context.port.list_parameter_groups()
    in_optimizer = {name for group in groups for name in group.parameters}
    name = next((name for name in step.stale_gradient_norms if name in in_optimizer), None)
    if name is not None:
        label = "norm of .grad before backward"
        yield causes.MISSING_ZERO_GRAD.report(
            {**when, "parameter": name, label: step.stale_gradient_norms[name]}
        )


def diagnose_port_only(
    context: CheckContext, names: list[str], when: dict[str, str]
) -> Iterator[Finding]:
    """Report the tensors in `names`, which only the port trains."""
    indices = context.pairing.get_weight_indices()
    unpaired = [name for name in names if not indices[name]]
    if second := [name for name in unpaired if is_second_bias(name.rpartition(".")[2])]:
        code = partial(_format_freezing, second, ".zero_()")
        yield causes.SECOND_BIAS.report(when, snippet=code).with_tensors(second)
    # The weights stage reports a tensor that has no Keras weight.
    if frozen := [name for name in names if indices[name]]:
        code = partial(_format_freezing, frozen, "")
        yield causes.FROZEN_IN_KERAS.report(when, snippet=code).with_tensors(frozen)


def _format_freezing(names: list[str], suffix: str, terms: Terms) -> str:
    parameters = (f"{terms['model']}.get_parameter({name!r})" for name in names)
    return "\n".join(f"{parameter}.requires_grad_(False){suffix}" for parameter in parameters)


def diagnose_constraints(context: CheckContext, update: UpdateProbe) -> Iterator[StageOutput]:
    if not update.constrained:
        return
    model = context.keras.model
    start = context.split_weights(model.step.before)
    for index in update.constrained:
        start[index] = probes.inflate_weight(start[index])
    context.replayer.prepare(context.pairing)
    zeros = context.pairing.to_torch(np.zeros_like(model.step.before))
    update_table.run_update(context, flatten(start), zeros)
    after = context.split_weights(context.pairing.to_keras(context.port.read_tensors()))
    indices = context.pairing.get_weight_indices()
    for index, expected in update.constrained.items():
        error = compute_max_error([expected], [after[index]])
        # The step itself moves the weights a little, by their decay.
        if error > 0.02 and not np.isnan(after[index]).all():
            yield KnownDifferences(frozenset(name for name in indices if index in indices[name]))
            weight = model.weights[index]
            yield causes.CONSTRAINT.report({"weight": weight.name, "relative gap": error})


def diagnose_updates(
    context: CheckContext, update: UpdateProbe, known: KnownDifferences
) -> Iterator[StageOutput]:
    """Apply the same synthetic gradients with both optimizers, and compare the updates."""
    rates = context.create_rate_tracker()
    full = update_table.measure_updates(context, update, rates)
    if start := rates.start_mismatch:
        yield causes.STARTING_RATE.report(keras=f"{start.keras:.6g}", torch=f"{start.torch:.6g}")
    if rates.mismatch and not update.rate_is_varied:
        yield report_schedule(rates.mismatch)

    weights = context.keras.model.weights
    # Each of these masks has a value for each column of the table.
    keras_trains = np.array([weight.is_trained for weight in weights])[full.weight]
    is_paired = ~np.isnan(full.port_changes[0])
    has_gradient = ~np.isnan(full.port_gradients[0])
    moves = np.isin(full.weight, full.weight[(full.port_changes != 0).any(0)])
    port_trains = has_gradient & ((full.group >= 0) | moves)
    keras_only = is_paired & keras_trains & ~port_trains
    if keras_only.any():
        any_has_gradient = bool(has_gradient[keras_only].any())
        finding, names = _report_untrained(context, full.weight[keras_only], any_has_gradient)
        known |= KnownDifferences(names)
        yield from (finding, known)

    # An active constraint would be misdiagnosed as a fault of the optimizer.
    is_free = ~np.isin(full.weight, list(update.constrained))
    table = full.select_columns(is_paired & keras_trains & port_trains & is_free)
    # A norm over fewer weights than Keras's would clip differently, as a secondary effect.
    if get_clipping_options(update.config) and not (is_paired & port_trains)[keras_trains].all():
        yield KnownDifferences(updates=True)
        return
    findings = list(_diagnose_optimizer(context, update, table)) if len(table.start) else []
    yield from findings
    if update.averages is not None and findings:
        yield Skipped("update", "the updates differ, so the moving averages would too")
    elif update.averages is not None:
        yield from _diagnose_averages(context, update, known)


def _report_untrained(
    context: CheckContext, indices: Array, any_has_gradient: bool
) -> tuple[Finding, frozenset[str]]:
    """Report the Keras weights at `indices`, and return the port's tensors that hold them."""
    by_tensor = context.pairing.get_weight_indices()
    untrained = set(indices.tolist())
    names = frozenset(name for name in by_tensor if untrained.intersection(by_tensor[name]))
    modules = context.port.list_modules()
    frozen = {module.get_tensor_name(role) for module in modules for role in module.frozen}
    is_detached = not any_has_gradient and frozen.isdisjoint(names)
    cause = causes.NO_GRADIENT if is_detached else causes.NOT_TRAINED
    return cause.report({"weights": format_weight_names(context, indices)}), names


def report_schedule(mismatch: RateMismatch) -> Finding:
    when = f"epoch {mismatch.epoch}, update {mismatch.update} of the training"
    rates = f"keras {mismatch.keras:.6g}, torch {mismatch.torch:.6g}"
    return causes.SCHEDULE.report({"first at": when, "learning rate": rates})


def report_average(context: CheckContext, names: list[str], when: dict[str, str]) -> Finding:
    return causes.EMA.report(when, snippet=partial(_format_average, context)).with_tensors(names)


def _format_average(context: CheckContext, terms: Terms) -> str:
    update = context.keras.update
    assert update
    model = terms["model"]
    momentum = update.config["ema_momentum"]
    code = (
        f"average = torch.optim.swa_utils.get_ema_multi_avg_fn({momentum:g})\n"
        f"ema = torch.optim.swa_utils.AveragedModel({model}, multi_avg_fn=average)"
    )
    if context.reference.release.startswith(("keras-2", "tf-keras")):
        code += f"\nema.update_parameters({model})  # Keras 2 starts from the initial weights."
    if frequency := update.config.get("ema_overwrite_frequency"):
        period = format_count(frequency, "update")
        code += f"\n# Also copy its parameters into the model once in {period}."
    return code


def _diagnose_optimizer(
    context: CheckContext, update: UpdateProbe, table: UpdateTable
) -> Iterator[StageOutput]:
    has_same_gradients = is_close(table.keras_gradients, table.port_gradients).all()
    if table.changes_agree and not has_same_gradients:
        return  # The port scales its gradients, and its optimizer compensates.
    diagnosis = OptimizerDiagnosis(context, update, table)
    findings = diagnosis.diagnose_groups()
    if not has_same_gradients and not update.alters_gradients:
        findings.insert(0, _report_gradients(update, table))
    # The port may do what a callback does in Keras. Only the training runs the callbacks.
    may_be_callback = context.keras.callbacks.by_batch and context.setup.epochs
    if not findings and not table.changes_agree and not may_be_callback:
        findings.append(_report_unknown(context, update, table))
    if findings:
        is_predictable = diagnosis.explains_updates and update.accumulation == 1
        # The prediction uses dense gradients.
        is_predictable &= bool(has_same_gradients) and not context.steps.rows.uncoalesced
        yield KnownDifferences(optimizer_options=True, updates=not is_predictable)
    yield from findings


def _report_gradients(update: UpdateProbe, table: UpdateTable) -> Finding:
    keras = table.keras_gradients
    torch = table.port_gradients
    maxima = f"keras {np.abs(keras).max():.4g}, torch {np.abs(torch).max():.4g}"
    evidence = {"largest gradient": maxima}
    factor = find_common_factor({"": torch[0]}, {"": keras[0]})
    if factor and is_close(keras * factor, torch).all():
        return causes.GRADIENT_SCALE.report(evidence, factor=f"{factor:.6g}")
    setting = format_arguments(get_clipping_options(update.config))
    if not setting:
        return causes.CLIPPING_EXTRA.report(evidence)
    is_unclipped = is_close(table.input_gradients, torch).all()
    cause = causes.MISSING_CLIPPING if is_unclipped else causes.CLIPPING
    return cause.report(evidence, code=setting)


def _report_unknown(context: CheckContext, update: UpdateProbe, table: UpdateTable) -> Finding:
    group = context.port.list_parameter_groups()[0]
    keras = table.keras_changes
    torch = table.port_changes
    row, column = np.argwhere(~is_close(keras, torch, table.start))[0]
    evidence = {
        "optimizers": f"keras {update.optimizer}, torch {group.optimizer}",
        "weight": f"{format_weight_names(context, [table.weight[column]])}, in update {row + 1}",
        "gradient": f"{table.keras_gradients[row, column]:.3g}",
        "change": f"keras {keras[row, column]:.6g}, torch {torch[row, column]:.6g}",
    }
    return causes.UPDATE_UNKNOWN.report(evidence)


def _diagnose_averages(
    context: CheckContext, update: UpdateProbe, known: KnownDifferences
) -> Iterator[StageOutput]:
    """Yield findings for missing moving averages. Call directly after the table's last update."""
    model = context.keras.model
    flat = np.full_like(model.step.before, np.nan)
    flat[probes.select_sample_indices([weight.shape for weight in model.weights])] = update.averages
    names = sorted(context.steps.trained - known.tensors)
    expected = context.pairing.to_torch(flat)
    if missing := find_missing_averages(context.port, names, expected, context.port.read_tensors()):
        yield KnownDifferences(is_average_missing=True)
        yield report_average(context, missing, {})
