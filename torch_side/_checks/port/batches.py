"""Convert batches of arrays to the tensors that the user's code receives."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from parity.core.arrays import Array
from parity.protocol.batches import Batch, is_text, map_arrays


def as_tensors(batch: Batch, dtype: torch.dtype) -> Batch:
    """Convert `batch` to tensors, casting floats to `dtype` as `fit` does. Text stays in arrays."""

    def convert(array: Array) -> Any:
        if is_text(array):
            return array.copy()
        # `torch.tensor` would keep the strides of a transposed array. A loader's are row-major.
        row_major_copy = np.array(array, order="C")
        return torch.as_tensor(row_major_copy, dtype=dtype if array.dtype.kind == "f" else None)

    return tuple(map_arrays(convert, batch))


class LazyBatches(Sequence[Batch]):
    def __init__(self, batches: Sequence[Batch], convert: Callable[[Batch], Batch]) -> None:
        self._batches = batches
        self._convert = convert

    def __len__(self) -> int:
        return len(self._batches)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return list(map(self._convert, self._batches[index]))
        return self._convert(self._batches[index])
