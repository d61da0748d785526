"""Pair weights by shape if no rule applies. The model outputs determine the layout."""

import itertools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from parity.core.arrays import Array, Shape

_MAX_OPTIONS = 12
_MAX_AXES = 5
_Source = tuple[tuple[int, ...], Array]


class WeightMapping(NamedTuple):
    """A candidate mapping from Keras weights to one torch tensor."""

    weights: tuple[int, ...]
    """The indices of the source weights in the Keras model."""
    positions: Array
    is_permutation: bool
    """Whether the tensor is a single Keras weight, at most with permuted axes."""


def find_weight_mappings(
    shape: Shape, free: Mapping[int, Array], names: Sequence[str]
) -> dict[str, WeightMapping]:
    """Return the candidates for `shape` from the positions in `free` (most likely first)."""
    size = math.prod(shape)
    sources: list[_Source] = [((i,), array) for i, array in free.items() if array.size == size]
    if not sources:
        sources = [source for source in _join_weights(free, names) if source[1].size == size]
    axes = [length for length in shape if length != 1]
    mappings = {}
    for weights, array in sources:
        for order, is_unsplit in _generate_axis_orders(array.shape, shape):
            moved = array.reshape([axes[axis] for axis in order]).transpose(np.argsort(order))
            is_permutation = is_unsplit and len(weights) == 1
            mappings[f"{weights} {order}"] = WeightMapping(weights, moved, is_permutation)
    ranked_keys = sorted(mappings, key=lambda key: not mappings[key].is_permutation)
    return {key: mappings[key] for key in ranked_keys[:_MAX_OPTIONS]}


def _generate_axis_orders(keras: Shape, torch: Shape) -> Iterator[tuple[tuple[int, ...], bool]]:
    """Yield each possible order of torch axes in the Keras weight, and whether none is split."""
    keras_axes = [size for size in keras if size != 1]
    torch_axes = [size for size in torch if size != 1]
    if len(torch_axes) > _MAX_AXES:
        return
    identity = tuple(range(len(torch_axes)))
    kernel = (*identity[2:], *identity[:2][::-1])  # Keras's kernels end in (inputs, outputs).
    keras_boundaries = set(itertools.accumulate(keras_axes, operator.mul))
    for order in dict.fromkeys([identity, kernel, *itertools.permutations(identity)]):
        sizes = [torch_axes[axis] for axis in order]
        boundaries = set(itertools.accumulate(sizes, operator.mul))
        # One shape must be derived from the other by splitting axes.
        if keras_boundaries <= boundaries or boundaries <= keras_boundaries:
            yield order, sizes == keras_axes


def _join_weights(free: Mapping[int, Array], names: Sequence[str]) -> Iterator[_Source]:
    """Yield concatenations of adjacent `free` weights, such as query and key, for one tensor."""
    indices = sorted(free)
    for first, second in itertools.pairwise(indices):
        a, b = free[first], free[second]
        # A recurrent cell's kernels for its input and for its state.
        if a.ndim == b.ndim > 1 and (a.shape[:-2], a.shape[-1]) == (b.shape[:-2], b.shape[-1]):
            yield (first, second), np.concatenate([a, b], axis=-2)
    for role in dict.fromkeys(names[index].rpartition("/")[2] for index in indices):
        same_role = [index for index in indices if names[index].endswith(f"/{role}")]
        for count, start in itertools.product((3, 2), range(len(same_role))):
            group = tuple(same_role[start : start + count])
            arrays = [free[index] for index in group]
            heights = {1 if role == "bias" or not array.ndim else len(array) for array in arrays}
            if len(group) == count and len(heights) == 1:
                rows = heights.pop()
                yield group, np.concatenate([array.reshape(rows, -1) for array in arrays], axis=1)
