"""Distinguish rounding errors from faults by measuring the sensitivity to perturbations."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from typing import TypeVar

import numpy as np

from parity.checks import tolerances
from parity.checks.lockstep.plan import Perturbation, Plan, PlannedPass, Residual
from parity.core.arrays import Array
from parity.core.distances import norm
from parity.equivalents.descriptions import TorchModule
from parity.protocol.keras_records import KerasStep

Key = TypeVar("Key", bound=Hashable)

_SEED_COUNT = 6


class BiasRoundingEstimator(PlannedPass):
    """Bounds the rounding of each bias gradient, which TensorFlow sums sequentially in float32.

    Each addition rounds its partial sum by up to half an ULP. If the terms cancel, the total error
    is large relative to the result, and perturbing the port's exact sum does not reveal that error.
    """

    needs_output_gradients = True

    def __init__(self, plan: Plan, step: KerasStep) -> None:
        super().__init__(plan, step)
        self.bounds: dict[str, float] = defaultdict(float)

    def on_output_gradient(self, module: TorchModule, gradient: Array) -> None:
        is_convolution = len(module.shapes.get("weight", ())) > 2
        terms = np.moveaxis(gradient, 1, -1) if is_convolution else gradient
        if module.shapes.get("bias") == terms.shape[-1:]:
            partial_sums = terms.reshape(-1, terms.shape[-1]).cumsum(0, dtype=float)
            bound = tolerances.LAST_BIT / 2 * norm(np.abs(partial_sums).sum(0))
            self.bounds[module.get_tensor_name("bias")] += bound


def filter_rounding(
    residuals: Mapping[Key, Residual],
    rerun: Callable[[Perturbation | None], Mapping[Key, Residual]],
    size: float,
) -> dict[Key, Residual]:
    """Return the `residuals` above twice the effect of a perturbation of relative `size`.

    Both signs are applied, so that a value at a non-differentiable point moves to either side.
    """
    remaining = dict(residuals)
    if not remaining:
        return remaining
    first = rerun(None)
    second = rerun(None)
    # Noise that only the port has would be mistaken for a high sensitivity to rounding.
    repeated = first.keys() & second
    stable = {
        key for key in repeated if _compute_change(first[key], second[key]) <= second[key].limit
    }
    for seed in range(_SEED_COUNT):
        for sign in (1, -1):
            if not remaining.keys() & stable:
                return remaining
            changed = rerun(Perturbation(seed, sign, size))
            for key in remaining.keys() & changed.keys() & stable:
                change = _compute_change(first[key], changed[key])
                if norm(remaining[key].difference) <= remaining[key].limit + 2 * change:
                    del remaining[key]
    return remaining


def _compute_change(before: Residual, after: Residual) -> float:
    return norm(after.difference - before.difference)
