"""The `initialization` stage: compare the distributions of the initial weights.

Every later stage overwrites the port's weights with Keras's, and so cannot detect this.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from parity.checks import causes
from parity.checks.context import CheckContext
from parity.checks.diagnosis.weight_layouts import diagnose_layouts
from parity.checks.findings import Cause, Terms
from parity.checks.lockstep.records import KnownDifferences
from parity.checks.matching.pair import Pair
from parity.checks.results import Note, StageOutput, Unseen
from parity.checks.stages.stage import Stage
from parity.core.arrays import Array
from parity.core.distances import compute_norm_error
from parity.equivalents.initializers import ZEROS, Initializer
from parity.equivalents.layers.recurrent import is_second_bias
from parity.equivalents.torch_initializers import get_torch_default
from parity.protocol.torch_records import SourceLocation, Tensors
from parity.report.blocks import Cell

_MAX_LISTED = 4
_LOG_THRESHOLD = 15
"""The negative logarithm of the maximum false-positive rate of each test, for any tensor size."""
_STD_TOLERANCE = 0.02
_TOLERANCE = 1e-6
_MIN_VALUE_COUNT = 8
_LIMITS = {"uniform": math.sqrt(3), "truncated_normal": 2 / 0.87962566}
"""The bound of each distribution, in standard deviations."""


class _Weight(NamedTuple):
    keras_index: int
    name: str
    initializer: Initializer | None
    keras: Array
    torch: Array


def _evaluate_first_step(context: CheckContext, known: KnownDifferences) -> Iterator[StageOutput]:
    model = context.keras.model
    if model.was_trained is None:
        yield Unseen("initialization", "the initial weights, as the recording is of version 1")
        return
    tensors = context.read_initial_tensors()
    weights = _pair_weights(context, tensors)
    loaded = _find_loaded_layers(context, weights)
    if model.was_trained:
        yield Note(
            "The Keras model has already been trained, so the port's initial weights were compared "
            "with Keras's initializers. If Keras loaded weights before that training, the check "
            "cannot tell."
        )
    faults: dict[Cause, list[_Weight]] = {}
    for weight in weights:
        is_loaded = _get_layer(weight) in loaded or model.weights[weight.keras_index].is_given
        if cause := _find_cause(context, weight, is_loaded):
            faults.setdefault(cause, []).append(weight)
    for cause, faulty in faults.items():
        is_initializer = cause is causes.INITIALIZER
        keeps_others = bool(loaded) or len(faults) > 1
        if cause is causes.LOADED_WEIGHTS:
            indices = {weight.keras_index for weight in faulty}
            findings, explained = diagnose_layouts(context, tensors, indices)
            yield from findings
            if not (faulty := [weight for weight in faulty if weight.keras_index not in explained]):
                continue
        snippet = partial(_format_fix, context, faulty, keeps_others) if is_initializer else ""
        evidence = _build_evidence(faulty, is_initializer)
        finding = cause.report(evidence, _locate_weight(context, faulty[0]), snippet)
        is_default = is_initializer and _are_defaults(context, faulty, tensors)
        yield replace(finding, is_default=is_default)


def _are_defaults(context: CheckContext, faulty: list[_Weight], tensors: Tensors) -> bool:
    """Return whether Keras and the port both initialize `faulty` with their framework's default."""
    initializers = {weight.keras_index: weight.initializer for weight in faulty}
    by_tensor = context.pairing.get_weight_indices()
    for pair in context.pairing.fitting_pairs:
        for role in pair.module.shapes:
            name = pair.module.get_tensor_name(role)
            if not (indices := initializers.keys() & by_tensor[name]):
                continue
            torch = get_torch_default(pair.module, role)
            if pair.is_by_shape or pair.rule.initializers is None or torch is None:
                return False
            keras = pair.rule.initializers(pair.module).get(role, ZEROS)
            is_keras_default = all(str(initializers[index]) == str(keras) for index in indices)
            if not is_keras_default or not _is_bounded_sample(torch, tensors[name]):
                return False
    return True


def _locate_weight(context: CheckContext, weight: _Weight) -> SourceLocation | None:
    by_tensor = context.pairing.get_weight_indices()
    for name, pair in context.pairing.pairs.items():
        if any(weight.keras_index in by_tensor.get(tensor, ()) for tensor in pair.module.tensors):
            return context.forward.comparison.locations.get(name)
    return None


def _find_cause(context: CheckContext, weight: _Weight, is_loaded: bool) -> Cause | None:
    if compute_norm_error(weight.keras, weight.torch) <= _TOLERANCE:
        return None
    in_keras, in_port = _is_carried(context, weight)
    if in_keras != in_port:
        return causes.DISCARDED_WEIGHTS if in_keras else causes.LEAKED_WEIGHTS
    if in_keras:  # The previous training's simulations compared which epoch they are from.
        return None
    if context.port.was_trained:
        return causes.TRAINED_PORT
    if is_loaded:
        return causes.LOADED_WEIGHTS
    if weight.initializer is None:
        model = context.keras.model
        is_new = not model.was_trained and model.weights[weight.keras_index].is_trained
        is_same = _has_same_distribution(weight.keras, weight.torch) if is_new else None
        if is_same is None:
            return causes.CUSTOM_INITIALIZER
        return None if is_same else causes.CUSTOM_DISTRIBUTION
    return None if is_plausible_sample(weight.initializer, weight.torch) else causes.INITIALIZER


def _is_carried(context: CheckContext, weight: _Weight) -> tuple[bool, bool]:
    """Return whether an earlier training has trained `weight`, in Keras and in the port."""
    if context.setup.carried is None:
        return False, False
    keras, torch = context.setup.carried
    by_tensor = context.pairing.get_weight_indices()
    names = [name for name, indices in by_tensor.items() if weight.keras_index in indices]
    return weight.keras_index in keras.weights, not torch.weights.isdisjoint(names)


def _pair_weights(context: CheckContext, tensors: Tensors) -> list[_Weight]:
    model = context.keras.model
    tensors = dict(tensors)
    for pair in context.pairing.fitting_pairs:
        for second, first in _find_second_biases(pair):
            tensors[first] = tensors[first] + tensors[second]
    in_keras = context.split_weights(model.own_weights)
    in_port = context.split_weights(context.pairing.to_keras(tensors))
    paired = set().union(*context.pairing.get_weight_indices().values())
    return [
        _Weight(index, weight.name, weight.initializer, in_keras[index], in_port[index])
        for index, weight in enumerate(model.weights)
        if index in paired
    ]


def _find_second_biases(pair: Pair) -> Iterator[tuple[str, str]]:
    """Yield the names of each recurrent bias that Keras lacks and of the bias it is added to."""
    for role in pair.module.shapes:
        if is_second_bias(role) and role not in pair.positions:
            first = role.replace("_hh", "_ih")
            yield pair.module.get_tensor_name(role), pair.module.get_tensor_name(first)


def _get_layer(weight: _Weight) -> str:
    return weight.name.rpartition("/")[0]


def _find_loaded_layers(context: CheckContext, weights: list[_Weight]) -> set[str]:
    """Return the layers whose weights neither their initializers nor training can explain."""
    model = context.keras.model
    updated = (weight for weight in weights if model.weights[weight.keras_index].is_trained)
    trained = set(map(_get_layer, updated)) if model.was_trained else set()
    return {
        _get_layer(weight)
        for weight in weights
        if weight.initializer is not None and _get_layer(weight) not in trained
        if not _is_bounded_sample(weight.initializer, weight.keras)
    }


def _build_evidence(faulty: list[_Weight], by_initializer: bool) -> dict[str, Cell]:
    evidence: dict[str, Cell] = {}
    for weight in faulty[:_MAX_LISTED]:
        keras = weight.initializer if by_initializer else _summarize_values(weight.keras)
        evidence[weight.name] = f"keras {keras}; torch {_summarize_values(weight.torch)}"
    if len(faulty) > _MAX_LISTED:
        evidence["and"] = f"{len(faulty) - _MAX_LISTED} more"
    return evidence


def _summarize_values(values: Array) -> str:
    return f"mean {values.mean():.3g}, std {values.std():.3g}"


def _format_fix(
    context: CheckContext, faulty: list[_Weight], keeps_others: bool, terms: Terms
) -> str:
    """Return a call of `init_like_keras` if it suits the model, else a line for each tensor."""
    model = terms["model"]
    if not keeps_others and _has_default_initializers(context):
        return f"torch_side.init_like_keras({model})"
    initializers = {weight.keras_index: weight.initializer for weight in faulty}
    by_tensor = context.pairing.get_weight_indices()
    lines: list[str] = []
    for pair in context.pairing.fitting_pairs:
        for role, shape in pair.module.shapes.items():
            name = pair.module.get_tensor_name(role)
            shape = shape or (1,)
            rows = shape[0] // max(len(by_tensor[name]), 1)
            for block, index in enumerate(by_tensor[name]):  # One tensor may hold several weights.
                if initializer := initializers.get(index):
                    tensor = f"{model}.state_dict()[{name!r}]"
                    lines += _format_init_calls(tensor, initializer, shape, block * rows, rows)
        for second, first in _find_second_biases(pair):
            if by_tensor[first][0] in initializers:
                lines.append(f"nn.init.zeros_({model}.state_dict()[{second!r}])")
    return "\n".join(lines)


def _has_default_initializers(context: CheckContext) -> bool:
    weights = context.keras.model.weights
    by_tensor = context.pairing.get_weight_indices()
    for pair in context.pairing.fitting_pairs:
        if pair.is_by_shape or pair.rule.initializers is None:
            return False
        defaults = pair.rule.initializers(pair.module)
        for role in pair.module.shapes:
            default = defaults.get(role, ZEROS)
            indices = by_tensor[pair.module.get_tensor_name(role)]
            if any(str(weights[index].initializer) != str(default) for index in indices):
                return False
    return True


def _format_init_calls(
    whole: str, initializer: Initializer, shape: tuple[int, ...], start: int, rows: int
) -> Iterator[str]:
    blocks = [Initializer("constant", blocks=(value,)) for value in initializer.blocks]
    blocks = blocks or [initializer]
    size = rows // len(blocks)
    for index, block in enumerate(blocks):
        tensor = whole
        if size != shape[0]:
            tensor += f"[{start + index * size}:{start + (index + 1) * size}]"
        function, arguments = block.get_torch_call((size, *shape[1:]))
        options = ", ".join(f"{key}={value:.6g}" for key, value in arguments.items())
        yield f"nn.init.{function}({tensor}, {options})"


def is_plausible_sample(initializer: Initializer, values: Array) -> bool:
    """Return whether `values` fit `initializer` in constants, mean, variance and orthogonality."""
    values = values.astype(float)
    if initializer.kind == "constant":
        blocks = np.repeat(initializer.blocks, values.size // len(initializer.blocks))
        return bool(np.allclose(values.ravel(), blocks, rtol=_TOLERANCE, atol=0))
    if initializer.kind == "orthogonal":
        matrix = values.reshape(-1, values.shape[-1])
        matrix = matrix.T if len(matrix) > matrix.shape[1] else matrix
        products = matrix @ matrix.T / (initializer.std**2 * matrix.shape[1])
        return bool(np.allclose(products, np.eye(len(matrix)), atol=2 * _STD_TOLERANCE))
    if not initializer.std:
        return bool(np.allclose(values, initializer.mean))
    standard = (values - initializer.mean) / initializer.std
    # The normal distribution is the most concentrated of the usual ones, so it bounds them.
    extent = float(np.abs(standard).max())
    if extent < 1.5 and math.erf(extent / math.sqrt(2)) ** values.size < math.exp(-_LOG_THRESHOLD):
        return False
    return _is_standard(standard)


def _is_bounded_sample(initializer: Initializer, values: Array) -> bool:
    """Return whether `values` pass `is_plausible_sample` and are within `initializer`'s bounds."""
    limit = _LIMITS.get(initializer.kind, math.inf) * (initializer.std or math.inf)
    is_within = np.abs(values - initializer.mean).max(initial=0) <= limit * 1.001
    return bool(is_within) and is_plausible_sample(initializer, values)


def _has_same_distribution(keras: Array, torch: Array) -> bool | None:
    """Return whether `torch` has the distribution of `keras`, a sample of an unknown initializer.

    Return `None` if `keras` is too small, or if its values repeat, as in a pattern.
    """
    if keras.size > 1 and not np.ptp(keras):
        return False
    if keras.size < _MIN_VALUE_COUNT or len(np.unique(keras)) <= keras.size // 2:
        return None
    standard = (torch - keras.mean(dtype=float)) / keras.std(dtype=float)
    variance = float(standard.var())
    if not 0 < variance < math.inf:
        return False
    # The likelihood ratio of two normal distributions against one.
    pooled = (1 + variance) / 2 + float(standard.mean()) ** 2 / 4
    log_ratio = (keras.size - 2) * (math.log(pooled) - math.log(variance) / 2)
    return log_ratio <= _LOG_THRESHOLD + (keras.size * _STD_TOLERANCE**2) / 2


def _is_standard(standard: Array) -> bool:
    """Return whether `standard` has mean 0 and variance 1, within Chernoff's normal bounds.

    These bounds also hold for uniform and truncated normal samples.
    """
    if standard.size * standard.mean() ** 2 / 2 > _LOG_THRESHOLD:
        return False
    variance = float(np.square(standard).mean())
    if not 0 < variance < math.inf:
        return False
    if abs(math.sqrt(variance) - 1) <= _STD_TOLERANCE:
        return True
    return standard.size * (variance - 1 - math.log(variance)) / 2 <= _LOG_THRESHOLD


STAGE = Stage("initialization", _evaluate_first_step)
