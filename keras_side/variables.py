"""Read, save and restore the values of variables."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from keras_side.library import tf
from parity.core.arrays import Array


def to_array(tensor: Any) -> Array:
    """Convert `tensor` to a NumPy array, without a copy if it is in main memory."""
    return np.asarray(tensor._numpy())


def save_variables(variables: Sequence[Any]) -> Callable[[], None]:
    """Return a function that restores the current values of `variables`."""
    zeros: dict[Any, Any] = {}
    values = [_read_value(variable, zeros) for variable in variables]

    def restore() -> None:
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)

    return restore


def _read_value(variable: Any, zeros: dict[Any, Any]) -> Any:
    """Return the value of `variable`. To save memory, all-zero values are cached in `zeros`."""
    value = tf.convert_to_tensor(variable)
    if value.dtype.is_floating and not to_array(value).any():
        return zeros.setdefault((value.dtype, *value.shape), value)
    return value
