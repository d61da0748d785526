"""Look up samples by value, with float32 tolerance."""

from collections.abc import Iterable, Sequence

import numpy as np

from parity.core.arrays import Array

UNKNOWN = -1
_PRECISION = 2e-5
"""The tolerance relative to a feature's maximum. float32 and float64 scaling differ by ~1e-7."""
_PROJECTION_COUNT = 4
_ENTRIES_PER_SLICE = 2_000_000


class RowIndex:
    """An index of rows, numbered consecutively across `parts`. A row has one sample per array."""

    def __init__(self, parts: Sequence[Sequence[Array]]) -> None:
        random = np.random.default_rng(0)
        self._directions = []
        for arrays in zip(*parts, strict=True):
            scales = _compute_feature_scales(arrays)
            self._directions.append(
                random.normal(size=(len(scales), _PROJECTION_COUNT)) / scales[:, None]
            )
        self._tolerance = _PRECISION * np.sqrt(sum(map(len, self._directions)))
        sketches = np.concatenate([self._compute_sketches(part) for part in parts])
        quantized = np.round(sketches / self._tolerance * 1e4)
        _, distinct = np.unique(quantized, return_index=True, axis=0)
        self._rows = distinct[np.argsort(sketches[distinct, 0])]
        self._sketches = sketches[self._rows]
        self.canonical_rows = self._find_nearest(sketches)
        """The index of the representative of each row's group of equal rows."""

    def find_rows(self, arrays: Sequence[Array]) -> Array:
        if [array[:1].size for array in arrays] != list(map(len, self._directions)):
            return np.full(len(arrays[0]), UNKNOWN)
        return self._find_nearest(self._compute_sketches(arrays))

    def _compute_sketches(self, arrays: Sequence[Array]) -> Array:
        sketch = np.zeros((len(arrays[0]), _PROJECTION_COUNT))
        for array, directions in zip(arrays, self._directions, strict=True):
            for rows in generate_slices(array):
                sketch[rows] += _to_finite_matrix(array[rows]) @ directions
        return sketch

    def _find_nearest(self, sketches: Array) -> Array:
        """Return the nearest row within tolerance for each of `sketches`, or `UNKNOWN`."""
        firsts = self._sketches[:, 0]
        position = np.searchsorted(firsts, sketches[:, 0] - self._tolerance)
        end = np.searchsorted(firsts, sketches[:, 0] + self._tolerance)
        matches = np.full(len(sketches), UNKNOWN)
        smallest = np.full(len(sketches), self._tolerance)
        pending = np.flatnonzero(position < end)
        while len(pending):
            distance = np.abs(self._sketches[position[pending]] - sketches[pending]).max(1)
            is_nearer = distance < smallest[pending]
            nearer = pending[is_nearer]
            matches[nearer] = self._rows[position[nearer]]
            smallest[nearer] = distance[is_nearer]
            position[pending] += 1
            pending = pending[position[pending] < end[pending]]
        return matches


def compute_match_fraction(rows: Array) -> float:
    return float((rows != UNKNOWN).mean())


def generate_slices(array: Array) -> Iterable[slice]:
    rows = max(_ENTRIES_PER_SLICE // max(array[:1].size, 1), 1)
    return (slice(start, start + rows) for start in range(0, len(array), rows))


def _to_finite_matrix(array: Array) -> Array:
    flat = array.reshape(len(array), -1).astype(float)
    return flat if np.isfinite(flat).all() else np.nan_to_num(flat, nan=0.7, posinf=9, neginf=-9)


def _compute_feature_scales(arrays: Sequence[Array]) -> Array:
    """Return the scale of each feature in `arrays`. Integers are exact, so their scale is fixed."""
    first = arrays[0].reshape(len(arrays[0]), -1)
    sample = first[:: len(first) // 2000 + 1]
    if first.dtype.kind != "f":
        return np.ones(first.shape[1]) * (255 if first.dtype == np.uint8 else 1)
    largest = np.abs(_to_finite_matrix(sample)).max(0)
    return np.asarray(np.where(largest > 0, largest, largest.max() or 1))
