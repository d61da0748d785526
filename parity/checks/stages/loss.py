"""The `loss` stage: compare the loss for the same outputs."""

import itertools
from collections.abc import Iterator, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from parity.checks import causes, tolerances
from parity.checks.context import CheckContext
from parity.checks.findings import Finding, Snippet, Terms
from parity.checks.lockstep.records import KnownDifferences, Training
from parity.checks.matching.replayer import StepReplayer
from parity.checks.results import Skipped, StageOutput
from parity.checks.stages.stage import NOT_ALL_WEIGHTS_COPIED, ONE_KERAS_UPDATE, SAME_OUTPUTS, Stage
from parity.core.arrays import Array
from parity.core.distances import compute_relative_error, norm
from parity.equivalents.losses import REGRESSION_LOSSES, compute_crossentropies
from parity.protocol.batches import count_samples
from parity.protocol.keras_records import LossProbe
from parity.report.blocks import Cell

# A fault within the tolerance is reported only if it fits far better than a correct port.
_NOISE_FLOOR = 2e-6
_MIN_ERROR_RATIO = 10
_MIN_ENTRY_COUNT = 8
_SMOOTHINGS = [hundredths / 100 for hundredths in range(51)]
_FORMULA_TOLERANCE = 2e-6


class _Hypothesis(NamedTuple):
    """A hypothesis about how the port computes its loss."""

    cause_name: str | None
    factor: int
    """The factor on the loss, if the port sums where Keras takes the mean."""
    penalty_factor: float


_CORRECT = _Hypothesis(cause_name=None, factor=1, penalty_factor=1)
_FAULTY_PENALTY_FACTORS = (0, 0.5, 2)


def build_penalty_fix(context: CheckContext) -> Snippet:
    return partial(_format_penalty_code, context)


def _format_penalty_code(context: CheckContext, terms: Terms) -> str:
    """Return code that adds Keras's L1 and L2 terms for the port's tensors."""
    by_tensor = context.pairing.get_weight_indices()
    lines = []
    for regularizer in context.keras.loss.regularizers:
        names = [name for name, indices in by_tensor.items() if regularizer.weight in indices]
        if not names or any(len(by_tensor[name]) > 1 for name in names):
            lines.append(f"# Also add the term for {regularizer.text}.")
            continue
        for name in names:
            tensor = f"{terms['step_model']}.get_parameter({name!r})"
            if regularizer.l1:
                lines.append(f"loss = loss + {regularizer.l1:.7g} * {tensor}.abs().sum()")
            if regularizer.l2:
                lines.append(f"loss = loss + {regularizer.l2:.7g} * {tensor}.square().sum()")
    return "\n".join(lines) or "# Add the terms that the Keras model passes to add_loss."


def _evaluate_first_step(context: CheckContext, known: KnownDifferences) -> Iterator[StageOutput]:
    loss = context.keras.loss
    expected = context.replayer.step.loss
    assert expected is not None
    actual = context.first_step.torch.loss / context.steps.loss_scale
    evidence: dict[str, Cell] = {"keras": f"{expected:.8g} ({loss.name})", "torch": f"{actual:.8g}"}
    hypothesis = _select_hypothesis(context, loss, expected - loss.penalty, actual)
    if hypothesis is None:
        if not context.pairing.is_complete:
            yield Skipped("loss", NOT_ALL_WEIGHTS_COPIED)
        elif context.first_step.get_residuals("loss"):
            penalty = {"keras's regularizers": loss.penalty or None}
            unpenalized = expected - loss.penalty, actual - loss.penalty
            finding = _diagnose_formula(context.replayer, *unpenalized, evidence)
            yield finding or causes.LOSS_UNKNOWN.report(evidence | penalty)
        return
    if hypothesis.cause_name:
        cause = causes.find_cause("loss", hypothesis.cause_name)
        yield cause.report(evidence, weights=loss.loss_weights)
    if hypothesis.factor != 1:
        yield causes.SUM_FOR_MEAN.report(evidence, factor=hypothesis.factor)
    penalty_factor = hypothesis.penalty_factor
    if hypothesis == _CORRECT and loss.regularizers:
        penalty_factor = _infer_penalty_factor(context)
    if penalty_factor != 1:
        cause = causes.REGULARIZER_SCALE if penalty_factor else causes.MISSING_REGULARIZER
        factor = f"{penalty_factor:g}"
        yield cause.report(evidence, snippet=build_penalty_fix(context), factor=factor)


def _infer_penalty_factor(context: CheckContext) -> float:
    """Infer the penalty's factor from the gradients; a large loss rounds a small penalty away."""
    step = context.first_step
    if step.get_residuals("gradients") or not context.pairing.is_complete:
        return 1
    model = context.keras.model
    slopes = np.zeros_like(model.step.before)
    weights = context.split_weights(model.step.before)
    slopes_by_weight = context.split_weights(slopes)
    for term in context.keras.loss.regularizers:
        if term.weight is not None:
            values = weights[term.weight]
            slopes_by_weight[term.weight] += term.l1 * np.sign(values) + 2 * term.l2 * values
    for name, slope in context.pairing.to_torch(slopes).items():
        if name not in step.torch.gradients or slope.size < _MIN_ENTRY_COUNT or not slope.any():
            continue
        gradient = step.torch.gradients[name] / context.steps.gradient_scale
        difference = gradient - step.expected_gradients[name]
        for factor in _FAULTY_PENALTY_FACTORS:
            if _MIN_ERROR_RATIO * norm(difference - (factor - 1) * slope) < 2 * norm(difference):
                return factor
    return 1


def _select_hypothesis(
    context: CheckContext, loss: LossProbe, unpenalized: float, actual: float
) -> _Hypothesis | None:
    """Return the first hypothesis that gives `actual`, starting with `_CORRECT`."""
    samples = count_samples(context.replayer.batch)
    outputs = context.replayer.step.outputs
    entries = outputs[0].size if len(outputs) == 1 else samples
    factors = dict.fromkeys((1, samples, entries, entries // samples or 1, samples**2))
    losses: dict[str | None, float] = {None: unpenalized}
    for name, value in loss.mistakes.items():
        if loss.takes_logarithms or name not in ("softmax-twice", "sigmoid-twice"):
            losses[name] = value
    penalty_factors = (1, *_FAULTY_PENALTY_FACTORS)
    errors = {}
    for cause_name, factor, penalty_factor in itertools.product(losses, factors, penalty_factors):
        value = losses[cause_name] * factor + loss.penalty * penalty_factor
        hypothesis = _Hypothesis(cause_name, factor, penalty_factor)
        errors[hypothesis] = compute_relative_error(actual, value, context.replayer.loss_floor)
    limit = min(max(min(errors.values()) * _MIN_ERROR_RATIO, _NOISE_FLOOR), tolerances.LOSS)
    return next((hypothesis for hypothesis, error in errors.items() if error <= limit), None)


def _diagnose_formula(
    replayer: StepReplayer, keras: float, torch: float, evidence: Mapping[str, Cell]
) -> Finding | None:
    """Report another loss formula, if known formulas give both `keras` and `torch`."""
    outputs = replayer.step.outputs
    y = replayer.batch[1] if len(replayer.batch) > 1 else None
    if len(outputs) != 1 or not outputs[0].ndim or not isinstance(y, np.ndarray):
        return None
    compute = _compute_smoothed_losses if replayer.takes_logarithms else _compute_regression_losses
    formulas = compute(y, outputs[0])
    in_keras = _find_formula(keras, formulas)
    in_port = _find_formula(torch, formulas)
    if in_keras is None or in_port is None:
        return None
    cause = causes.LABEL_SMOOTHING if replayer.takes_logarithms else causes.OTHER_LOSS
    return cause.report(evidence, keras=in_keras, torch=in_port)


def _find_formula(loss: float, formulas: Mapping[str, float]) -> str | None:
    errors = ((name, compute_relative_error(loss, value)) for name, value in formulas.items())
    return next((name for name, error in errors if error <= _FORMULA_TOLERANCE), None)


def _compute_smoothed_losses(y: Array, output: Array) -> dict[str, float]:
    terms = compute_crossentropies(y, output)
    if terms is None:
        return {}
    unsmoothed, uniform = terms
    return {f"{alpha:g}": (1 - alpha) * unsmoothed + alpha * uniform for alpha in _SMOOTHINGS}


def _compute_regression_losses(y: Array, output: Array) -> dict[str, float]:
    if y.size != output.size:
        return {}
    errors = output.astype(float) - y.reshape(output.shape)
    return {code: float(loss(errors)) for code, loss in REGRESSION_LOSSES.items()}


def _evaluate_training(context: CheckContext, training: Training) -> Iterator[StageOutput]:
    if mismatch := training.get_port_mismatch("loss"):
        step = mismatch.result
        actual = step.torch.loss / context.steps.loss_scale
        evidence = {"keras": f"{step.keras.loss:.8g}", "torch": f"{actual:.8g}"}
        yield causes.LOSS_UNKNOWN.report(mismatch.when | evidence)


STAGE = Stage("loss", _evaluate_first_step, _evaluate_training, (ONE_KERAS_UPDATE, SAME_OUTPUTS))
