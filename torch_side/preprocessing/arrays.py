"""One-hot encoding, normalization and padding of NumPy arrays."""

from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from parity.core.errors import InputError
from torch_side.choices import validate_choice


def to_categorical(
    x: ArrayLike | None = None,
    num_classes: int | None = None,
    dtype: DTypeLike = "float64",
    *,
    y: ArrayLike | None = None,
) -> NDArray[Any]:
    """Return the one-hot encoding of the class indices `x`, whose last axis is dropped if it is 1.

    Args:
        x: the class indices.
        num_classes: the size of the new last axis. The default is `max(x) + 1`.
        dtype: the result's dtype. The default is Keras 3's; tf-keras's is float32.
        y: tf-keras's name for `x`.
    """
    indices = np.asarray(y if x is None else x).astype(np.int64)
    if indices.ndim > 1 and indices.shape[-1] == 1:
        indices = indices[..., 0]
    encoded = np.zeros((indices.size, num_classes or indices.max() + 1), dtype)
    encoded[np.arange(indices.size), indices.ravel()] = 1
    return encoded.reshape(*indices.shape, encoded.shape[1])


def normalize(x: ArrayLike, axis: int | None = -1, order: float = 2) -> NDArray[Any]:
    """Divide `x` by its norm of `order` along `axis`. A vector of zeros stays unchanged."""
    array = np.asarray(x)
    norms: NDArray[Any] = np.linalg.norm(array, order, axis, keepdims=True)
    norms[norms == 0] = 1
    return np.asarray(array / norms)


def pad_sequences(
    sequences: Collection[Any],
    maxlen: int | None = None,
    dtype: DTypeLike = "int32",
    padding: str = "pre",
    truncating: str = "pre",
    value: Any = 0.0,
) -> NDArray[Any]:
    """Return `sequences` as one array of shape `(len(sequences), maxlen, ...)`.

    Args:
        sequences: sequences of scalars, or of arrays of one shape.
        maxlen: the length of each row. The default is that of the longest sequence.
        dtype: the result's dtype.
        padding: "pre" or "post", the end at which a shorter sequence is filled with `value`.
        truncating: "pre" or "post", the end at which a longer sequence loses elements.
        value: the padding value.
    """
    validate_choice("padding", padding, ("pre", "post"))
    validate_choice("truncating", truncating, ("pre", "post"))
    try:
        row_count, longest = len(sequences), max(map(len, sequences), default=0)
    except TypeError as error:
        raise InputError(
            f"sequences must be a list of sequences: {error}. For one sequence, pass [sequence]."
        ) from error
    if isinstance(value, str) and np.dtype(dtype).kind not in "OSU":
        raise InputError(f"value={value!r} is not of dtype {dtype}. Pass dtype=object.")
    length = longest if maxlen is None else maxlen
    element_shape = next((np.shape(row)[1:] for row in sequences if len(row)), ())
    padded = np.full((row_count, length, *element_shape), value, dtype)
    for index, sequence in enumerate(sequences):
        count = min(len(sequence), length)
        if not count:
            continue
        row = np.asarray(sequence[-count:] if truncating == "pre" else sequence[:count], dtype)
        if row.shape[1:] != element_shape:
            raise InputError(
                f"The elements of sequences[{index}] have shape {row.shape[1:]}, but earlier ones "
                f"have shape {element_shape}. Pass elements of one shape."
            )
        start = length - count if padding == "pre" else 0
        padded[index, start : start + count] = row
    return padded
