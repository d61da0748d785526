"""Welch's confidence interval for the difference of two means."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_QUADRATURE_POINTS = 400
_BISECTION_STEPS = 60


class Interval(NamedTuple):
    estimate: float
    low: float
    high: float

    @property
    def excludes_zero(self) -> bool:
        return self.low > 0 or self.high < 0


def estimate_difference(
    first: Sequence[float], second: Sequence[float], confidence: float
) -> Interval | None:
    """Return the interval for the mean of `second` minus that of `first`, or `None` if too few."""
    samples = first, second
    if min(map(len, samples)) < 2:
        return None
    difference = float(statistics.mean(second) - statistics.mean(first))
    variances = [statistics.variance(sample) / len(sample) for sample in samples]
    if not (total := sum(variances)):
        # Two constant samples can differ by chance. This is the p-value of a permutation test.
        p_value = 2 / math.comb(len(first) + len(second), len(first))
        is_chance = difference and p_value > 1 - confidence
        return None if is_chance else Interval(difference, difference, difference)
    pairs = zip(variances, samples, strict=True)
    degrees = 1 / sum((variance / total) ** 2 / (len(sample) - 1) for variance, sample in pairs)
    margin = compute_critical_value(confidence, degrees) * math.sqrt(total)
    return Interval(difference, difference - margin, difference + margin)


def compute_critical_value(confidence: float, degrees: float) -> float:
    """Return `t` with P(|T| < t) = `confidence`, for Student's T with `degrees` of freedom >= 1."""
    # With t = sqrt(degrees) * tan(angle), the density is proportional to cos(angle)^(degrees - 1).
    nodes, weights = np.polynomial.legendre.leggauss(_QUADRATURE_POINTS)
    total = (
        math.sqrt(math.pi) / 2 * math.exp(math.lgamma(degrees / 2) - math.lgamma(degrees / 2 + 0.5))
    )
    low, high = 0.0, math.pi / 2
    for _ in range(_BISECTION_STEPS):
        angle = (low + high) / 2
        mass = angle / 2 * weights @ np.cos(angle / 2 * (nodes + 1)) ** (degrees - 1)
        low, high = (angle, high) if mass < confidence * total else (low, angle)
    return math.sqrt(degrees) * math.tan(low)
