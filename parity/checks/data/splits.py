"""Determine whether two different splits are both random, from the permutations that were drawn.

A split takes slices of the source rows, in their original or a permuted order. A hypothesis
about Keras's slices assigns a Keras row to each source row. It holds if a slice of one of the
port's orders then has exactly the samples that the port validates on.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from parity.checks.data.row_index import UNKNOWN
from parity.checks.data.script_data import ScriptData, is_same_set
from parity.core.arrays import Array
from parity.protocol.randomness import NumpyRandomUsage, Permutation
from parity.protocol.torch_records import SourceLocation

_MIN_IDENTIFIED_COUNT = 4
"""The minimum number of distinct samples matched with Keras's to rule out a chance match."""


class _Order(NamedTuple):
    indices: Array
    is_random: bool = False
    """Whether a permutation mixes all rows."""
    is_reproducible: bool = True


class SplitEvidence:
    def __init__(self, data: ScriptData, torch_usage: NumpyRandomUsage) -> None:
        keras, torch = data.fit.numpy_random_usage.permutations, torch_usage.permutations
        self._keras = _exclude_shared(keras, torch)
        self._torch = _exclude_shared(torch, keras)
        self._train_rows = data.matcher.train_rows
        self._validation_rows = data.matcher.validation_rows
        self._samples = (data.validation if data.fit.validation else None) or data.train
        self._train_size = data.train.size
        self.row_count = len(self._train_rows) + len(self._validation_rows)

    def have_permutations(self, min_size: float) -> bool:
        """Return whether both scripts permute at least `min_size` rows, not both NumPy-seeded."""
        return any(
            min(len(keras.indices), len(torch.indices)) >= min_size
            for keras, torch in itertools.product(self._keras, self._torch)
            if not (keras.is_reproducible and torch.is_reproducible)
        )

    def locate_permutation(self) -> SourceLocation | None:
        """Return the last line at which only the port permutes all samples."""
        covering = (item for item in reversed(self._torch) if len(item.indices) >= self.row_count)
        return next((item.location for item in covering), None)

    def classify_splits(self) -> Literal["random", "fixed", "unknown"]:
        """Return "random", "fixed" (one split is fixed, or both are NumPy-seeded) or "unknown"."""
        kind: Literal["fixed", "unknown"] = "unknown"
        for keras, torch in self._find_matching_orders():
            is_reproducible = keras.is_reproducible and torch.is_reproducible
            if keras.is_random and torch.is_random and not is_reproducible:
                return "random"
            kind = "fixed"
        return kind

    def _find_matching_orders(self) -> Iterator[tuple[_Order, _Order]]:
        rows = self._samples.rows
        # A shuffled `tf.data` pipeline loses the order of the training rows, so also omit those.
        is_held_out = np.isin(rows, self._validation_rows)
        targets = {True: rows, False: np.where(is_held_out, rows, UNKNOWN)}
        other_sizes = self._train_size, self.row_count - len(rows)
        sizes = {self.row_count, *(len(item.indices) for item in (*self._keras, *self._torch))}
        for size, (has_train, target) in itertools.product(sizes, targets.items()):
            identified_count = len(np.unique(target[target != UNKNOWN]))
            if size < self.row_count or identified_count < _MIN_IDENTIFIED_COUNT:
                continue
            slices = [
                (order, order.indices[start : start + len(rows)])
                for order in self._list_orders(self._torch, size)
                for start in _list_starts(size, len(rows), other_sizes)
            ]
            checksum = target.sum()
            for keras in self._list_orders(self._keras, size):
                for source in self._generate_sources(keras.indices, has_train):
                    for torch, indices in slices:
                        actual = source[indices]
                        if actual.sum() == checksum and is_same_set(actual, target):
                            yield keras, torch

    def _list_orders(self, permutations: Sequence[Permutation], size: int) -> list[_Order]:
        """Apply each subsequence of `permutations` to the first or the last of `size` rows."""
        orders = [_Order(np.arange(size))]
        for permutation, _, is_reproducible in permutations:
            length = len(permutation)
            if not len(self._validation_rows) <= length <= size:
                continue
            for order, start in itertools.product(orders, {0, size - length}):
                indices = order.indices.copy()
                indices[start : start + length] = indices[start + permutation]
                if length < size:
                    orders.append(order._replace(indices=indices))
                else:
                    orders.append(_Order(indices, True, order.is_reproducible and is_reproducible))
        return orders

    def _generate_sources(self, order: Array, has_train: bool) -> Iterator[Array]:
        """Yield the Keras row of each source row, for each way to slice `order`."""
        train, validation = self._train_rows, self._validation_rows
        train_starts = _list_starts(len(order), len(train), [len(validation)]) if has_train else [0]
        validation_starts = _list_starts(len(order), len(validation), [len(train)])
        for train_start, start in itertools.product(train_starts, validation_starts):
            if has_train and -len(validation) < start - train_start < len(train):
                continue
            held_out = order[start : start + len(validation)]
            for indices in (held_out, np.sort(held_out)):  # `DataFrame.drop` keeps the order.
                source = np.full(len(order), UNKNOWN)
                if has_train:
                    source[order[train_start : train_start + len(train)]] = train
                source[indices] = validation
                yield source


def _list_starts(size: int, length: int, other_lengths: Sequence[int]) -> list[int]:
    """Return slice starts at either end of `size` rows, also offset by each of `other_lengths`."""
    offsets = [offset for offset in (0, *other_lengths) if 0 <= offset <= size - length]
    return sorted({*offsets, *(size - length - offset for offset in offsets)})


def _exclude_shared(
    permutations: Sequence[Permutation], others: Sequence[Permutation]
) -> list[Permutation]:
    """Return `permutations` without seeded ones also in `others`, which only order the source."""
    return [
        permutation
        for permutation in permutations
        if not permutation.is_reproducible
        or not any(np.array_equal(permutation.indices, other.indices) for other in others)
    ]
