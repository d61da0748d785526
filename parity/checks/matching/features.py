"""Find the permutation between Keras's features and the port's features."""

import numpy as np

from parity.core.arrays import Array

_RELATIVE_TOLERANCE = 1e-5


def find_feature_order(keras: Array, torch: Array) -> tuple[int, ...] | None:
    """For each index on the last axis of `torch`, return the index in `keras` with equal values."""
    size = keras.shape[-1]
    # A random projection over the samples identifies each feature.
    projection = np.random.RandomState(0).randn(keras.size // size)
    keras_keys = projection @ keras.reshape(-1, size)
    torch_keys = projection @ torch.reshape(-1, size)
    atol = _RELATIVE_TOLERANCE * np.abs(keras_keys).max()
    ranked = np.argsort(keras_keys)
    first = np.searchsorted(keras_keys[ranked], torch_keys - atol, side="left")
    last = np.searchsorted(keras_keys[ranked], torch_keys + atol, side="right")
    if (first == last).any():
        return None
    order = np.where(last - first == 1, ranked[first], -1)
    free = set(range(size)) - set(order.tolist())
    # Equal features, such as dead ones, continue the order of their neighbours.
    for direction, indices in ((1, range(1, size)), (-1, range(size - 2, -1, -1))):
        for index in indices:
            if order[index] >= 0 or order[index - direction] < 0:
                continue
            for candidate in _predict_features(order, index, direction):
                if candidate in free and abs(keras_keys[candidate] - torch_keys[index]) <= atol:
                    order[index] = candidate
                    free.remove(candidate)
                    break
    return None if free else tuple(order.tolist())


def _predict_features(order: Array, index: int, direction: int) -> list[int]:
    """Return likely values for `order[index]`: by the last stride (a flattened image), or by 1."""
    neighbour = int(order[index - direction])
    before = index - 2 * direction
    if 0 <= before < len(order) and order[before] >= 0:
        return [2 * neighbour - int(order[before]), neighbour + direction]
    return [neighbour + direction]
