"""Store the sparse gradients of a step that is not recorded whole, and rebuild equivalent rows."""

import math

import numpy as np

from parity.core.arrays import Array, Shape
from parity.core.distances import norm
from parity.protocol import probes
from parity.protocol.keras_records import SparseRows
from parity.recording import schema


def select_tracked_values(rows: SparseRows, shape: Shape) -> schema.TrackedRows:
    """Return the nonzero values that `rows` has for the tracked entries of a weight of `shape`."""
    tracked = probes.select_tracked_indices([shape])
    tokens, columns = np.divmod(tracked, rows.values.shape[1])
    entry_numbers, row_numbers = np.nonzero(tokens[:, None] == rows.indices)
    values = rows.values[row_numbers, columns[entry_numbers]]
    counts = np.bincount(entry_numbers[values != 0], minlength=len(tracked))
    return schema.TrackedRows(counts.tolist(), values[values != 0], norm(rows.values))


def rebuild_rows(recorded: schema.TrackedRows, shape: Shape) -> SparseRows:
    """Return rows with the `recorded` values at the tracked entries, and the recorded norm."""
    row_count, width = shape[0], math.prod(shape[1:])
    tracked = probes.select_tracked_indices([shape])
    tokens, columns = np.divmod(np.repeat(tracked, recorded.counts), width)
    # Each token has one row. The n-th further value of an entry is in its n-th further row.
    occurrences: Array = np.concatenate([np.arange(count) for count in recorded.counts])
    all_keys = np.concatenate([np.arange(row_count), occurrences * row_count + tokens])
    keys, inverse = np.unique(all_keys, return_inverse=True)
    values = np.zeros((len(keys), width), recorded.values.dtype)
    untracked_square = max(recorded.norm**2 - norm(recorded.values) ** 2, 0)
    values[:row_count] = math.sqrt(untracked_square / max(row_count * width - len(tracked), 1))
    values.flat[tracked] = 0
    values[inverse[row_count:], columns] = recorded.values
    return SparseRows(keys % row_count, values)
