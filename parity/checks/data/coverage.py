"""Select the batches that a shortened epoch or validation must include to cover the data."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from parity.core.arrays import Array
from parity.protocol.batches import Batch, count_samples, is_text, list_arrays

_MAX_DISCRETE_VALUE_COUNT = 100
"""The number of distinct values above which weights or non-class targets count as continuous."""
_PROBE_SIZE = 10_000
"""The number of values that are tested first, to avoid sorting a large continuous array."""

Role = Literal["input", "target", "sample weight"]
_ROLES: tuple[Role, ...] = ("input", "target", "sample weight")


class CoverageItem(NamedTuple):
    """A class, a value or a batch size that a compared batch must have."""

    kind: Role | Literal["class", "batch size"]
    value: float
    array_index: int = 0

    @property
    def is_required(self) -> bool:
        """Whether the check is inconclusive without it. Extreme inputs and targets are optional."""
        return self.kind not in ("input", "target")

    def __str__(self) -> str:
        return f"{self.kind} {self.value:.7g}"


@dataclass(frozen=True, eq=False)
class _ArrayItems:
    """The items of one array of the data: its classes, its distinct values, or its extremes."""

    kind: Role | Literal["class"]
    array_index: int
    extremes: tuple[float, float] | None = None
    is_one_hot: bool = False

    def find_items(self, array: Array) -> Iterator[CoverageItem]:
        values: Sequence[float]
        if self.extremes:
            values = [value for value in _compute_extremes(array) if value in self.extremes]
        elif self.is_one_hot:  # Also multi-hot, or with label smoothing.
            is_set = array.reshape(-1, array.shape[-1]) > array.min()
            values = np.flatnonzero(is_set.any(0)).tolist()
        else:
            values = np.unique(array[~np.isnan(array)]).tolist()
        return (CoverageItem(self.kind, value, self.array_index) for value in values)


class Coverage:
    """The `CoverageItem`s of Keras's training or validation data."""

    def __init__(self, data: Batch, output_width: int) -> None:
        """Classify the arrays of `data`. Integer targets below `output_width` are classes."""
        roles = [role for role, part in zip(_ROLES, data, strict=False) for _ in list_arrays(part)]
        self._arrays = [
            _classify_array(array, role, index, output_width)
            for index, (role, array) in enumerate(zip(roles, list_arrays(data), strict=True))
            if array.size and not is_text(array)
        ]
        self.items = self._find_values(data)

    def find_items(self, batch: Batch) -> set[CoverageItem]:
        """Return the size of `batch`, and the members of `items` that it has."""
        size = CoverageItem("batch size", count_samples(batch))
        return {size} | (self._find_values(batch) & self.items)

    def _find_values(self, batch: Batch) -> set[CoverageItem]:
        arrays = list_arrays(batch)
        present = (rule for rule in self._arrays if rule.array_index < len(arrays))
        return {item for rule in present for item in rule.find_items(arrays[rule.array_index])}


def select_extra_batches(
    batches: Sequence[Collection[CoverageItem]], prefix_length: int, group_size: int = 1
) -> list[int]:
    """Return the indices after `prefix_length` that add the remaining items of `batches`.

    Batches are selected in aligned groups of `group_size`, which make up one optimizer update.
    """
    covered = set().union(*batches[:prefix_length])
    indices: list[int] = []
    for start in range(prefix_length, len(batches), group_size):
        group = batches[start : start + group_size]
        if not covered.issuperset(items := set().union(*group)):
            covered |= items
            indices += range(start, start + len(group))
    return indices


def _classify_array(array: Array, role: Role, index: int, output_width: int) -> _ArrayItems:
    if role != "input" and not _is_continuous(array.flat[:_PROBE_SIZE]):
        values = np.unique(array)
        is_discrete = len(values) <= _MAX_DISCRETE_VALUE_COUNT
        if role == "sample weight" and is_discrete:
            return _ArrayItems(role, index)
        is_label = values[-1] < output_width and not np.mod(values, 1).any()
        if role == "target" and (is_discrete or is_label):
            is_one_hot = len(values) == 2 and array.ndim > 1 and array.shape[-1] > 1
            return _ArrayItems("class", index, is_one_hot=is_one_hot)
    return _ArrayItems(role, index, _compute_extremes(array))


def _is_continuous(values: Array) -> bool:
    return len(np.unique(values)) > _MAX_DISCRETE_VALUE_COUNT and bool(np.mod(values, 1).any())


def _compute_extremes(array: Array) -> tuple[float, float]:
    """Return the minimum and the maximum of `array`, ignoring NaN."""
    return float(np.fmin.reduce(array, None)), float(np.fmax.reduce(array, None))
