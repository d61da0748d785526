"""Synthetic inputs that both sides generate identically. Recordings depend on their values."""

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from parity.core.arrays import Array, Shape, flatten

AUGMENTATION_REPEATS = 256
_STEP_SCALES = (1.0, 0.5, 1000.0, 2.0, 1.0)


def jitter_weights(weights: Iterable[Array]) -> list[Array]:
    """Add noise to the `weights` that hold only zeros and ones, which would hide a swap."""
    random = np.random.RandomState(0)
    jittered = []
    for array in weights:
        if array.size and array.dtype.kind == "f" and ((array == 0) | (array == 1)).all():
            array = (array + random.uniform(-0.3, 0.3, array.shape)).astype(array.dtype)
        jittered.append(array)
    return jittered


def generate_gradients(size: int) -> Iterator[Array]:
    """Yield `size` gradients per step: tiny ones test epsilon, zeros decay, huge ones clipping."""
    random = np.random.RandomState(0)
    period = 1009
    # Each entry keeps its sign, so that no cancellation magnifies float32's rounding.
    sizes = 10 ** random.uniform(-9, 0, period)
    signs = random.choice([-1, 1, 0], period, p=[0.45, 0.45, 0.1])
    pattern = sizes * signs
    steps = (pattern * scale * random.uniform(0.5, 2, period) for scale in _STEP_SCALES)
    return (np.resize(step.astype(np.float32), size) for step in steps)


def get_rate_factors(varied: bool) -> list[float]:
    """Return each step's learning-rate factor. `varied` means that callbacks change the rate."""
    return [1.0, 1.0, 1.0, 0.5, 0.5] if varied else [1.0] * len(_STEP_SCALES)


def inflate_weight(weight: Array) -> Array:
    """Scale `weight` up so that its constraint takes effect, as it might late in training."""
    return weight * 30


def select_sample_indices(shapes: Sequence[Shape], max_count: int = 300) -> Array:
    """Return up to `max_count` evenly spaced entries of each weight, as flat indices."""
    sizes = [math.prod(shape) for shape in shapes]
    spans = zip(np.cumsum(sizes), sizes, strict=True)
    return flatten(np.arange(end - size, end, size // max_count + 1) for end, size in spans)


def select_tracked_indices(shapes: Sequence[Shape]) -> Array:
    """Return the flat indices that are compared at every step if comparing all is too costly."""
    return select_sample_indices(shapes, max_count=12)


def select_augmentation_indices(size: int) -> Array:
    """Return the indices of the batch entries whose distribution is compared."""
    return np.random.RandomState(0).permutation(size)[:2048]


def create_normalization_batch(channels: int) -> Array:
    """Return four samples, so that the biased and the unbiased variance differ by a third."""
    return (np.random.RandomState(0).randn(4, channels) + 2).astype(np.float32)
