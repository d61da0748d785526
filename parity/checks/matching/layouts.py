"""Memory layouts in which a port may store the same values as Keras."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from parity.checks import tolerances
from parity.checks.matching.features import find_feature_order
from parity.core.arrays import Array, Shape
from parity.core.distances import compute_norm_error, norm
from parity.equivalents.descriptions import LayerCall

_CORRELATED_ENTRIES = 20_000


@dataclass(frozen=True)
class Layout:
    """An array transform: optionally reorder or unflatten features, move one axis, and reshape."""

    move: tuple[int, int] | None = None
    unflattened: Shape | None = None
    features: tuple[int, ...] | None = None

    def apply(self, array: Array, shape: Shape) -> Array:
        if self.features:
            array = array.take(self.features, axis=-1)
        if self.unflattened:
            array = array.reshape(-1, *self.unflattened)
        if self.move:
            array = np.moveaxis(array, *self.move)
        return array.reshape(shape)

    def get_feature_order(self) -> Array | None:
        """Return the Keras index of each flattened torch feature, or `None` if not permuted."""
        if self.features:
            return np.array(self.features)
        if not self.unflattened:
            return None
        return self.apply(np.arange(math.prod(self.unflattened)), (-1,))


SAME = Layout()
CHANNELS_FIRST = Layout((-1, 1))
TIME_FIRST = Layout((0, 1))


@dataclass(frozen=True)
class Alignment:
    """The layout that best maps a Keras array to a torch array, and the remaining error."""

    layout: Layout
    relative_error: float
    correlation: float
    """The correlation of the arrays: high after a wrong activation, near 0 for unrelated layers."""
    tolerance: float = tolerances.LAYER_OUTPUT

    @property
    def matches(self) -> bool:
        return self.relative_error <= self.tolerance


def align(
    keras: Array | None,
    torch: Array | None,
    unflattened: Shape | None = None,
    reorders: bool = False,
) -> Alignment | None:
    """Return the alignment of `keras` closest to `torch`, or `None` if no layout fits."""
    if keras is None or torch is None or keras.size != torch.size:
        return None
    alignments = []
    permuted = _generate_permuted_layouts(keras, torch) if reorders else ()
    for layout in chain(generate_layouts(keras.shape, torch.shape, unflattened), permuted):
        moved = layout.apply(keras, torch.shape)
        error = compute_norm_error(moved, torch)
        if error <= tolerances.LAYER_OUTPUT:
            return Alignment(layout, error, 1.0)
        alignments.append(Alignment(layout, error, _compute_correlation(moved, torch)))
    return max(alignments, key=lambda alignment: alignment.correlation, default=None)


def is_equivalent(
    keras: Array | None, torch: Array | None, unflattened: Shape | None = None
) -> bool:
    alignment = align(keras, torch, unflattened)
    return alignment is not None and alignment.matches


def generate_layouts(keras: Shape, torch: Shape, unflattened: Shape | None) -> Iterator[Layout]:
    """Yield the layouts that convert shape `keras` to shape `torch`, most likely first."""
    is_spatial = len(keras) > 2
    if is_spatial and (keras[0], keras[-1], *keras[1:-1]) == torch:
        yield CHANNELS_FIRST
    if len(keras) != len(torch) or keras == torch:
        yield SAME
    if is_spatial and (keras[1], keras[0]) == torch[:2]:
        yield TIME_FIRST
    if is_spatial and len(torch) == 2:  # The port has flattened it already.
        yield CHANNELS_FIRST
    if unflattened and len(keras) == 2 and keras[1] == math.prod(unflattened):
        yield Layout((-1, 1), unflattened)


def _generate_permuted_layouts(keras: Array, torch: Array) -> Iterator[Layout]:
    """Yield layouts with permuted features, as after a concatenation in another order."""
    if keras.ndim < 2 or keras.dtype.kind != "f":
        return
    channels_last = np.moveaxis(torch, 1, -1) if torch.ndim > 2 else None
    for layout, torch_view in ((CHANNELS_FIRST, channels_last), (SAME, torch)):
        if torch_view is None or torch_view.shape != keras.shape:
            continue
        if order := find_feature_order(keras, torch_view):
            yield Layout(layout.move, features=order)


def find_next_shape(calls: Sequence[LayerCall], call: LayerCall) -> Shape | None:
    """Return the shape that a later `Reshape` gives to the flat output of `call`."""
    if call.output is None or call.output.ndim != 2:
        return None
    for later in calls[calls.index(call) + 1 :]:
        if "kernel" in later.weights:
            return None
        if later.output is not None and later.output.ndim > 2 and later.kind == "Reshape":
            return later.output.shape[1:] if later.output.size == call.output.size else None
    return None


def find_spatial_shape(calls: Sequence[LayerCall], call: LayerCall) -> Shape | None:
    """Return the image or sequence shape that the flat input of `call` had before flattening."""
    if call.input is None or call.input.ndim != 2:
        return None
    later_shape = None if "kernel" in call.weights else find_next_shape(calls, call)
    if later_shape:
        return later_shape
    for earlier in reversed(calls[: calls.index(call)]):
        for array in (earlier.output, earlier.input):
            if array is None or array.ndim <= 2:
                continue
            if math.prod(array.shape[1:]) == call.input.shape[1]:
                return array.shape[1:]
    return None


def _compute_correlation(a: Array, b: Array) -> float:
    a = a.flat[:_CORRELATED_ENTRIES].astype(float)
    b = b.flat[:_CORRELATED_ENTRIES].astype(float)
    with np.errstate(all="ignore"):
        a -= a.mean()
        b -= b.mean()
        correlation = float((a * b).sum() / np.float64(norm(a) * norm(b)))
    return correlation if math.isfinite(correlation) else 0.0
