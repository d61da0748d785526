"""Detect a change in the per-sample tensors that a step derives from its batch, as weights are.

They vary from batch to batch, so no step signature holds them. For one sample they are constant.
"""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from parity.checks.data.row_index import UNKNOWN
from parity.checks.data.script_data import ScriptData
from parity.core.arrays import Array
from parity.protocol.scripts import ScriptBatch

_MIN_REPEATED_COUNT = 4
_ROUNDED_BITS = 8


class DerivedValues:
    def __init__(self, data: ScriptData) -> None:
        train = data.train
        batches = list(zip(train.batches, train.batch_sizes, strict=True))
        self._keys = {
            key
            for key in train.batches[0].targets
            if all(len(batch.targets.get(key, ())) == size for batch, size in batches)
        }
        self._keys -= {key for key, _ in train.mapping.targets.values()}  # Compared with Keras's.
        self._values: dict[tuple[str, int], set[int]] = defaultdict(set)
        """The digests in epoch 1, by key and row. Samples with equal inputs share a row."""
        for index, batch in enumerate(train.batches):
            for key, row, digest in self._hash_rows(batch, train.rows[train.get_row_slice(index)]):
                self._values[key, row].add(digest)
        # A tensor that is random, or that depends on the other samples, differs in epoch 2.
        repeats: dict[str, list[bool]] = defaultdict(list)
        for batch in data.collection.second_epoch:
            for key, is_equal in self._compare_rows(batch, data.match_rows(batch).rows):
                repeats[key].append(is_equal)
        self._keys = {
            key for key, rows in repeats.items() if all(rows) and len(rows) >= _MIN_REPEATED_COUNT
        }

    def has_changed(self, batch: ScriptBatch, rows: Array) -> bool:
        """Return whether a sample of `batch`, whose rows are `rows`, had other values before."""
        return not all(is_equal for _, is_equal in self._compare_rows(batch, rows))

    def _compare_rows(self, batch: ScriptBatch, rows: Array) -> Iterator[tuple[str, bool]]:
        for key, row, digest in self._hash_rows(batch, rows):
            if (key, row) in self._values:
                yield key, digest in self._values[key, row]

    def _hash_rows(self, batch: ScriptBatch, rows: Array) -> Iterator[tuple[str, int, int]]:
        for key in self._keys & batch.targets.keys():
            # The last bits can depend on a sample's position in a vectorized computation.
            rounded = batch.targets[key].astype(np.float32).view(np.int32) >> _ROUNDED_BITS
            for row, values in zip(rows.tolist(), rounded, strict=False):
                if row != UNKNOWN:
                    yield key, row, hash(values.tobytes())
