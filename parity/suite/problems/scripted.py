"""Problems that pass synthetic edge-case curves through Keras's `fit` and the torch loop."""

from math import inf, nan

import numpy as np

from parity.protocol.layers import Dense
from parity.protocol.problem import Problem
from parity.stopping.settings import grid

# Multiples of 1/8 are exact in binary, so these ties and improvements are exact too.
_CURVES = {
    "ties": [1.0, 1.0, 0.75, 0.75, 0.75, 0.5, 0.5, 0.5, 0.5],
    "exact_gains": [1.0, 0.875, 0.75, 0.625, 0.375, 0.25, 0.125, 0.125, 0.0],
    "near_ties": [
        1.0,
        1 - 1e-9,
        1 - 1e-7,
        0.75 - 1e-9,
        0.625 - 1e-8,
        0.5,
        0.5 - 1e-8,
        0.6,
        0.5 + 1e-8,
    ],
    "nan_first": [nan, 1.0, 0.75, 0.5, 0.625, 0.25, 0.5, 0.5, 0.5],
    "nan_later": [1.0, 0.75, nan, 0.5, nan, nan, 0.25, nan, nan],
    "infinities": [inf, inf, 1.0, 3e38, 0.5, -inf, 0.25, -inf, inf],
    "always_better": [2.0, 1.75, 1.5, 1.25, 1.0, 0.75, 0.5, 0.25, 0.0],
    "late_rise": [1.0, 0.875, 0.75, 0.625, 0.5, 0.25, 0.125, 0.25, 0.375],
}


def build_scripted(seed: int | None) -> Problem:
    return _build_problem("scripted", _CURVES, 1, seed)


def build_scripted_sparse(seed: int | None) -> Problem:
    """Build a problem with `validation_freq=3` whose last epoch has no validation."""
    repeated_curves = {
        name: [*np.repeat(_CURVES[name][1:6], 3).tolist(), 0.0]
        for name in ("ties", "exact_gains", "nan_later")
    }
    return _build_problem("scripted-sparse", repeated_curves, 3, seed)


def _build_problem(
    name: str, script: dict[str, list[float]], validation_freq: int, seed: int | None
) -> Problem:
    data = np.ones((1, 1)), np.full(1, 5)
    common_axes = {"monitor": script, "restore_best_weights": [False, True]}
    return Problem(
        name,
        train=data,
        validation=data,
        layers=[Dense(1)],
        loss="mse",
        optimizer="SGD",
        epochs=max(map(len, script.values())),
        validation_freq=validation_freq,
        seed=seed or 0,
        script=script,
        grid=[
            *grid(
                **common_axes,
                mode="min",
                patience=[0, 2, 3],
                min_delta=[0, 0.125],
                baseline=[None, 0.75],
                start_from_epoch=[0, 3],
            ),
            *grid(**common_axes, mode="max", patience=[0, 3], min_delta=[0, -0.125]),
        ],
    )
