"""Array type aliases, and conversion between a list of arrays and one flat array."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Shape = tuple[int, ...]


def flatten(arrays: Iterable[Array]) -> Array:
    return np.concatenate([np.ravel(array) for array in arrays])


def unflatten(flat: Array, shapes: Sequence[Shape]) -> list[Array]:
    """Split `flat` into views with the given `shapes`."""
    arrays = []
    start = 0
    for shape in shapes:
        end = start + math.prod(shape)
        arrays.append(flat[start:end].reshape(shape))
        start = end
    return arrays


def get_shape(array: Array | None) -> Shape:
    return () if array is None else array.shape
