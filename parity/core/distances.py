"""Error metrics for numbers and arrays. Equal NaNs and infinities have an error of 0."""

import math
from collections.abc import Sequence

import numpy as np

from parity.core.arrays import Array


def compute_relative_error(a: float | None, b: float | None, floor: float = 0.0) -> float:
    """Return `abs(a - b)`, relative to the largest of `abs(a)`, `abs(b)` and `floor`."""
    if a is None or b is None:
        return 0.0 if a is b else math.inf
    if a == b or (math.isnan(a) and math.isnan(b)):
        return 0.0
    if not (math.isfinite(a) and math.isfinite(b)):
        return math.inf
    return abs(a - b) / max(abs(a), abs(b), floor)


def norm(array: Array) -> float:
    """Return the L2 norm of `array`. Avoids BLAS, whose threads compete with the frameworks."""
    flat = array.reshape(-1)
    return math.sqrt(np.einsum("i,i", flat, flat, dtype=None if flat.dtype.kind == "f" else float))


def compute_norm_error(a: Array, b: Array) -> float:
    """Return the norm of `a - b`, relative to the larger of the two norms."""
    with np.errstate(all="ignore"):
        difference = norm(np.subtract(a, b, dtype=np.result_type(a, b, np.float32)))
        error = difference / max(norm(a), norm(b)) if difference else 0.0
    return error if math.isfinite(error) else compute_max_error([a], [b])


def compute_max_error(first: Sequence[Array], second: Sequence[Array]) -> float:
    """Return the largest difference between `first` and `second`, over their largest magnitude.

    An elementwise relative error would be large for a zero weight that holds rounding noise.
    """
    if [np.shape(array) for array in first] != [np.shape(array) for array in second]:
        return math.inf
    difference = scale = 0.0
    for a, b in zip(first, second, strict=True):
        finite = np.isfinite(a)
        if not np.array_equal(finite, np.isfinite(b)):
            return math.inf
        if not finite.all():
            a, b = np.asarray(a)[finite], np.asarray(b)[finite]
        difference = max(difference, np.abs(np.subtract(a, b, dtype=float)).max(initial=0))
        scale = max(scale, np.abs(a).max(initial=0), np.abs(b).max(initial=0))
    return float(difference / scale) if difference else 0.0
