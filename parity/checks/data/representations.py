"""The representations of Keras's samples in a torch script: different layouts and scales."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from parity.checks.data.row_index import generate_slices
from parity.core.arrays import Array, Shape

Layout = Literal["unchanged", "channels first", "time first"]

_QUERY_COUNT = 64
_MAX_RELATIVE_DISTANCE = 0.05
"""The threshold for a match, as a fraction of the mean squared distance between samples."""


@dataclass(frozen=True, eq=False)
class InputRepresentation:
    """A Keras input as the model's argument at `position`: times `factor`, plus `shift`."""

    position: int
    layout: Layout
    shape: Shape
    """The shape of one sample in Keras."""
    factor: Array | float = 1.0
    shift: Array | float = 0.0

    @property
    def is_scaled(self) -> bool:
        return not (np.all(self.factor == 1) and np.all(self.shift == 0))

    def apply_layout(self, inputs: Sequence[Array]) -> Array:
        array = inputs[self.position]
        if self.layout == "time first":
            array = array.swapaxes(0, 1)
        if self.layout == "channels first":
            return np.moveaxis(array.reshape(len(array), self.shape[-1], *self.shape[:-1]), 1, -1)
        return array.reshape(len(array), *self.shape)

    def decode(self, inputs: Sequence[Array]) -> Array:
        array = self.apply_layout(inputs)
        return (array - self.shift) / self.factor if self.is_scaled else array

    def has_same_scaling(self, other: "InputRepresentation") -> bool:
        pairs = (self.factor, other.factor), (self.shift, other.shift)
        return all(np.allclose(*pair, rtol=1e-4, atol=1e-4) for pair in pairs)


def generate_for_input(inputs: Sequence[Array], shape: Shape) -> Iterator[InputRepresentation]:
    """Yield the representations that are compatible with `shape`, the most likely first."""
    size = math.prod(shape)
    for position, array in enumerate(inputs):
        actual = array.shape[1:]
        if math.prod(actual) == size:
            layouts: list[Layout] = ["unchanged"]
            if len(shape) > 1 and shape[-1] not in (1, size):
                is_transposed = actual == (shape[-1], *shape[:-1])
                is_likelier = is_transposed and (actual != shape or len(actual) > 2)
                layouts.insert(0 if is_likelier else 1, "channels first")
            yield from (InputRepresentation(position, layout, shape) for layout in layouts)
        if shape and array.ndim > 1 and (len(array), *array.shape[2:]) == shape:
            yield InputRepresentation(position, "time first", shape)


def generate_scalings(
    base: InputRepresentation, torch: Array, keras: Sequence[Array]
) -> Iterator[InputRepresentation]:
    """Yield `base`, then nearest-neighbour scalings from `keras` to `torch` (in Keras's layout)."""
    yield base
    if len(torch) < 4 or not np.isfinite(torch[:_QUERY_COUNT]).all():
        return
    queries = torch[:: len(torch) // _QUERY_COUNT + 1].astype(float)
    for by_feature in (False, True):
        neighbours, is_match = _find_neighbours(queries, torch, keras, by_feature)
        if is_match.mean() >= 0.3:
            for fit_by_feature in (False, True):
                yield _fit_scaling(base, queries[is_match], neighbours[is_match], fit_by_feature)


def _compute_moments(array: Array, by_feature: bool) -> tuple[Array, Array]:
    sample = array[:: len(array) * array[0].size // 4_000_000 + 1]
    columns = sample.reshape(-1, array.shape[-1] if by_feature and array.ndim > 1 else 1)
    spread = columns.std(0, dtype=float)
    return columns.mean(0, dtype=float), np.where(spread > 0, spread, 1)


def _find_neighbours(
    queries: Array, torch: Array, keras: Sequence[Array], by_feature: bool
) -> tuple[Array, Array]:
    def standardize(array: Array, moments: tuple[Array, Array]) -> Array:
        return np.asarray((array - moments[0]) / moments[1], np.float32).reshape(len(array), -1)

    actual = standardize(queries, _compute_moments(torch, by_feature))
    neighbours = np.zeros_like(queries)
    smallest = np.full(len(actual), np.inf)
    # A part may be scaled with per-part or training-set statistics, so try both.
    for part in keras:
        for source in [part] if part is keras[0] else [keras[0], part]:
            moments = _compute_moments(source, by_feature)
            for rows in generate_slices(part):
                others = standardize(part[rows], moments)
                distances = (others**2).sum(1) - 2 * actual @ others.T + (actual**2).sum(1)[:, None]
                is_nearer = distances.min(1) < smallest
                neighbours[is_nearer] = part[rows][distances.argmin(1)[is_nearer]]
                smallest = np.minimum(smallest, distances.min(1))
    return neighbours, smallest < _MAX_RELATIVE_DISTANCE * 2 * actual.shape[1]


def _fit_scaling(
    base: InputRepresentation, torch: Array, keras: Array, by_feature: bool
) -> InputRepresentation:
    """Return `base` with a least-squares scaling from `keras` to `torch`, excluding outliers."""
    width = keras.shape[-1] if by_feature and keras.ndim > 1 else 1
    inliers = np.arange(len(keras))
    for _ in range(4):
        x = keras[inliers].reshape(-1, width)
        y = torch[inliers].reshape(-1, width)
        covariance = ((x - x.mean(0)) * (y - y.mean(0))).mean(0)
        varies = (x.std(0) > 1e-9 * np.abs(x).max(0)) & (covariance != 0)
        factor = np.where(varies, covariance / np.where(varies, x.var(0), 1), 1.0)
        shift = y.mean(0) - factor * x.mean(0)
        errors = np.abs(keras * factor + shift - torch).reshape(len(keras), -1).max(1)
        threshold = max(np.quantile(errors[inliers], 0.75), 1e-5 * np.abs(y).max())
        inliers = np.flatnonzero(errors <= threshold)
    return replace(base, factor=factor, shift=shift)


def generate_for_target(flat: Array, rows: int, keras_targets: Array) -> Iterator[Array]:
    """Yield `flat` in the shape of `keras_targets`, converting between classes and one-hot."""
    shape = keras_targets.shape[1:]
    size = math.prod(shape)
    if flat.size == rows * size:
        yield flat.reshape(rows, *shape)
        if len(shape) > 1:
            yield np.moveaxis(flat.reshape(rows, shape[-1], *shape[:-1]), 1, -1)
    elif shape and flat.size * shape[-1] == rows * size and flat.dtype.kind in "iu":
        yield flat.reshape(rows, *shape[:-1], 1) == np.arange(shape[-1])
    elif flat.size and flat.size % (rows * size) == 0 and np.isin(flat, (0, 1)).all():
        yield flat.reshape(rows, *shape, -1).argmax(-1)
