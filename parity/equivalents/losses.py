"""Correct and faulty transformations that a port may apply to its outputs before the loss."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from parity.core.arrays import Array

_MAX_BROADCAST_SAMPLES = 2048


def sigmoid(logits: Array) -> Array:
    return np.asarray(np.exp(-np.logaddexp(0, -logits)))


def log_softmax(logits: Array, axis: int = -1) -> Array:
    return np.asarray(logits - np.logaddexp.reduce(logits, axis=axis, keepdims=True))


def softmax(logits: Array, axis: int = -1) -> Array:
    return np.asarray(np.exp(log_softmax(logits, axis)))


def generate_probability_forms(output: Array) -> Iterator[Array]:
    """Yield the probabilities and log-probabilities of `output`, interpreted as logits.

    Either model may defer this conversion to its loss function, which the loss stage verifies.
    """
    yield sigmoid(output)
    for axis in {output.ndim - 1, min(output.ndim - 1, 1)}:
        if output.ndim and output.shape[axis] > 1:
            yield softmax(output, axis)
            yield log_softmax(output, axis)


Arguments = tuple[Array, Array]
"""The arguments of a loss function: the targets and the model outputs."""


def _broadcast_arguments(y: Array, output: Array) -> Arguments | None:
    size = len(output)
    if output.shape != (size, 1) or y.size != size or size > _MAX_BROADCAST_SAMPLES:
        return None
    return np.tile(y.reshape(size, 1), (size, 1)), np.repeat(output, size, 0)


FAULTS: dict[str, Callable[[Array, Array], Arguments | None]] = {
    "softmax-twice": lambda y, output: (y, softmax(output)) if output.shape[-1] > 1 else None,
    "sigmoid-twice": lambda y, output: (y, sigmoid(output)),
    "broadcast": _broadcast_arguments,
}
"""Maps a cause to a function that returns `Arguments` reproducing the faulty loss in Keras."""


def _huber(errors: Array) -> Array:
    return np.where(np.abs(errors) <= 1, errors**2 / 2, np.abs(errors) - 0.5)


REGRESSION_LOSSES: dict[str, Callable[[Array], Any]] = {
    "F.mse_loss(output, y)": lambda errors: np.mean(errors**2),
    "F.l1_loss(output, y)": lambda errors: np.mean(np.abs(errors)),
    "F.huber_loss(output, y)": lambda errors: np.mean(_huber(errors)),
    "F.mse_loss(output, y).sqrt()": lambda errors: np.sqrt(np.mean(errors**2)),
}
"""Maps the torch code of each regression loss to a NumPy function of the residuals."""


def compute_crossentropies(y: Array, output: Array) -> tuple[float, float] | None:
    """Return the cross-entropies of `output` against `y` and against uniform labels.

    Label smoothing interpolates between the two values. Return `None` for incompatible shapes.
    """
    output = output.astype(float)
    is_binary = output.shape[-1] == 1
    if is_binary and y.size == output.size:
        y = np.stack([1 - y.ravel(), y.ravel()], -1)
        positive = output.ravel() if _is_within_0_and_1(output) else sigmoid(output.ravel())
        output = np.stack([1 - positive, positive], -1)
    elif y.size * output.shape[-1] == output.size:
        y = np.equal.outer(y.reshape(output.shape[:-1]), range(output.shape[-1]))
    if y.shape != output.shape:
        return None
    is_normalized = _is_within_0_and_1(output) and np.allclose(output.sum(-1), 1, atol=1e-4)
    logarithms = np.log(np.maximum(output, 1e-30)) if is_normalized else log_softmax(output)
    return float(-(y * logarithms).sum(-1).mean()), float(-logarithms.mean())


def _is_within_0_and_1(values: Array) -> bool:
    return bool(values.min() >= 0 and values.max() <= 1)
