"""The `gradients` stage: compare the gradients of the same loss."""

from collections.abc import Container, Iterator, Mapping

from parity.checks import causes
from parity.checks.context import CheckContext
from parity.checks.diagnosis.embeddings import diagnose_embeddings
from parity.checks.findings import Finding
from parity.checks.lockstep.plan import PlannedPass
from parity.checks.lockstep.records import KnownDifferences, Training
from parity.checks.lockstep.steps import StepResult, find_common_factor
from parity.checks.results import StageOutput
from parity.checks.stages.loss import build_penalty_fix
from parity.checks.stages.stage import ONE_KERAS_UPDATE, SAME_FORWARD_PASS, SAME_LOSS, Stage
from parity.core.distances import norm
from parity.protocol.torch_records import StepOverrides
from parity.report.blocks import Cell, format_count


def _diagnose_gradients(
    context: CheckContext, result: StepResult, when: Mapping[str, Cell]
) -> Iterator[Finding]:
    if not (residuals := result.get_residuals("gradients")):
        return
    if result.torch.recomputes and context.plan.random_ops:
        yield causes.CHECKPOINTING.report(when)
        return
    explained = dict(diagnose_embeddings(context, result, when))
    yield from (finding for findings in explained.values() for finding in findings)
    if not (residuals := {name: item for name, item in residuals.items() if name not in explained}):
        return
    module, name = _find_last_parameter(context, residuals)
    scale = context.steps.gradient_scale
    keras = norm(result.expected_gradients[name])
    torch = norm(result.torch.gradients[name]) / scale
    evidence = {
        **when,
        "parameter": name,
        "norm": f"keras {keras:.6g}, torch {torch:.6g}",
        "relative gap": residuals[name].relative_error,
    }
    factor = find_common_factor(result.torch.gradients, result.expected_gradients)
    if factor is not None and abs(factor / scale - 1) > residuals[name].relative_error / 2:
        yield causes.GRADIENT_SCALE.report(evidence, factor=f"{factor / scale:.6g}")
    else:
        location = context.forward.comparison.locations.get(module)
        count = format_count(len(residuals), "parameter")
        yield causes.GRADIENTS_UNKNOWN.report(evidence, location, count=count)


def _find_last_parameter(context: CheckContext, names: Container[str]) -> tuple[str, str]:
    """Return the module and name of the last parameter in `names`, the first in backpropagation."""
    parameters = []
    for module, pair in context.pairing.pairs.items():
        parameters += [(module, name) for name in pair.module.tensors if name in names]
    return parameters[-1]


def _evaluate_first_step(context: CheckContext, known: KnownDifferences) -> Iterator[StageOutput]:
    if context.first_step.get_residuals("gradients") and _has_penalty_in_update(context):
        yield KnownDifferences(has_penalty_in_update=True)
        yield causes.PENALTY_IN_UPDATE.report(snippet=build_penalty_fix(context))
    else:
        yield from _diagnose_gradients(context, context.first_step, {})


def _has_penalty_in_update(context: CheckContext) -> bool:
    """Return whether the gradients equal Keras's after the optimizer adds its L2 term."""
    if not context.keras.loss.penalty:
        return False
    replayer = context.replayer
    replayer.prepare(context.pairing)
    observer = PlannedPass(context.plan, replayer.step)
    overrides = StepOverrides(records_applied=True)
    applied = context.port.step(replayer.batch, observer, overrides).applied_gradients
    weights = context.pairing.convert_weights(replayer.step.before)
    for group in context.port.list_parameter_groups():
        for name in applied.keys() & weights.keys() & set(group.parameters):
            applied[name] = applied[name] + group.options["weight_decay"] * weights[name]
    expected = context.first_step.expected_gradients
    return all(
        name in applied and norm(applied[name] - expected[name]) <= residual.limit
        for name, residual in context.first_step.get_residuals("gradients").items()
    )


def _evaluate_training(context: CheckContext, training: Training) -> Iterator[StageOutput]:
    if mismatch := training.get_port_mismatch("gradients"):
        yield from _diagnose_gradients(context, mismatch.result, mismatch.when)


_PREREQUISITES = ONE_KERAS_UPDATE, SAME_FORWARD_PASS, SAME_LOSS
STAGE = Stage("gradients", _evaluate_first_step, _evaluate_training, _PREREQUISITES)
