"""Test whether two measured augmentations draw their parameters from the same distributions."""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from parity.core.arrays import Array
from parity.protocol.augmentation import Augmentation

FALSE_POSITIVE_RATE = 1e-6
"""An upper bound on the probability that two equal augmentations are reported as different."""
_QUANTILES = np.array([0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5])
_MIN_RELATIVE_TOLERANCE = 0.004


class Parameter(NamedTuple):
    identity: float
    unit: Literal["probability", "degrees", "fraction", "factor", "color"]
    transforms: tuple[str, ...]
    """The torchvision transforms that set its range, if any does."""


_AFFINE = "RandomAffine", "RandomResizedCrop", "RandomCrop"
PARAMETERS = {
    "horizontal flip": Parameter(0, "probability", ("RandomHorizontalFlip",)),
    "vertical flip": Parameter(0, "probability", ("RandomVerticalFlip",)),
    "rotation": Parameter(0, "degrees", ("RandomRotation", "RandomAffine")),
    "horizontal shift": Parameter(0, "fraction", _AFFINE),
    "vertical shift": Parameter(0, "fraction", _AFFINE),
    "zoom": Parameter(1, "factor", _AFFINE),
    "shear": Parameter(0, "degrees", _AFFINE),
    "brightness": Parameter(1, "color", ("ColorJitter",)),
    "contrast": Parameter(1, "color", ("ColorJitter",)),
    "saturation": Parameter(1, "color", ("ColorJitter",)),
    "hue": Parameter(0, "color", ("ColorJitter",)),
    "both flips": Parameter(0, "probability", ()),
    "aspect ratio": Parameter(1, "factor", ()),
    "gain": Parameter(1, "color", ()),
    "overflow": Parameter(0, "color", ()),
}
# Each parameter is tested in both tails, for both signs, at each quantile and at the extreme.
_TEST_COUNT = len(PARAMETERS) * 4 * (len(_QUANTILES) + 1)
_COLOR_TOLERANCES = {"brightness": 0.02, "hue": 0.015, "overflow": 0.01}
_RATIO_TOLERANCE = 0.05
"""The error of a ratio of two color differences that 8-bit rounding causes."""


class Difference(NamedTuple):
    name: str
    is_in_range: bool
    """Whether the range or the probability differs, and not only the distribution within it."""


def get_values(augmentation: Augmentation, name: str, count: int = 1) -> Array:
    return augmentation.parameters.get(name, np.full(count, float(PARAMETERS[name].identity)))


def compute_tolerance(name: str, *augmentations: Augmentation) -> float:
    """Return the measurement error of the parameter `name`: half a pixel, or one for `nearest`."""
    unit = PARAMETERS[name].unit
    if unit == "color":
        return _COLOR_TOLERANCES.get(name, _RATIO_TOLERANCE)
    length = max(min(item.size) for item in augmentations)
    pixels = 1.0 if any(item.interpolation == "nearest" for item in augmentations) else 0.5
    relative = max(pixels / (length / 2), _MIN_RELATIVE_TOLERANCE)
    # torchvision rounds each shift to whole pixels.
    shift = max(0.75 / length, _MIN_RELATIVE_TOLERANCE)
    by_unit = {"degrees": math.degrees(relative), "fraction": shift, "factor": relative}
    return by_unit.get(unit, 0.0)


def find_differences(keras: Augmentation, torch: Augmentation) -> Iterator[Difference]:
    for name, parameter in PARAMETERS.items():
        count = max(len(get_values(side, name)) for side in (keras, torch))
        first, second = (get_values(side, name, count) for side in (keras, torch))
        tolerance = compute_tolerance(name, keras, torch)
        orders = (first, second), (second, first)
        tails = [(sign * a, sign * b + tolerance) for a, b in orders for sign in (1, -1)]
        if any(_has_excess(a, b, b.max()) for a, b in tails):
            yield Difference(name, bool(parameter.transforms))
        elif any(_has_excess(a, b, limit) for a, b in tails for limit in _list_thresholds(a, b)):
            yield Difference(name, bool(parameter.transforms) and parameter.unit == "probability")


def _list_thresholds(first: Array, second: Array) -> Array:
    pooled = np.concatenate([first, second])
    # A threshold just below a tied value includes the ties, as it must for a flip.
    return np.asarray(np.quantile(pooled, 1 - _QUANTILES, method="lower") - 1e-9)


def _has_excess(first: Array, second: Array, threshold: float) -> bool:
    """Return whether significantly more of `first` than of `second` exceeds `threshold`.

    This is Fisher's exact test: for equal distributions, the count is hypergeometric.
    """
    count = int((first > threshold).sum())
    total = count + int((second > threshold).sum())
    expected = len(first) / (len(first) + len(second))
    if count <= expected * total:
        return False
    log_probability = _compute_log_tail(count, total, len(first), len(second))
    return log_probability < math.log(FALSE_POSITIVE_RATE / _TEST_COUNT)


def _compute_log_tail(count: int, total: int, first_size: int, second_size: int) -> float:
    """Return the log probability that at least `count` of `total` draws are of the first kind."""

    def compute_log_binomial(n: int, k: int) -> float:
        return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)

    terms = [
        compute_log_binomial(first_size, k) + compute_log_binomial(second_size, total - k)
        for k in range(count, min(total, first_size) + 1)
    ]
    return float(np.logaddexp.reduce(terms)) - compute_log_binomial(first_size + second_size, total)
