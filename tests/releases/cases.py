"""Synthetic curves and settings for the installed libraries, identical on Python 3.6 and later."""

import math
import random

CASE_COUNT = 1200


def _choose_option(rng, options):
    # Only `random()` is guaranteed to give the same sequence on every Python.
    return options[int(rng.random() * len(options))]


def _generate_curve(rng, min_delta):
    """Return a curve for a minimized metric, whose steps are mostly edge cases."""
    values = []
    lowest = _choose_option(rng, [1.0, 0.5, 0.7, 0.3, 100.0, -0.2])
    extreme_fraction = _choose_option(rng, [0, 0, 0.1, 0.4])
    for _ in range(1 + int(rng.random() * 12)):
        if rng.random() < extreme_fraction:
            values.append(_choose_option(rng, [math.nan, math.nan, math.inf, -math.inf, 3e38]))
            continue
        improvement = _choose_option(rng, [0, 0, 1, 1, 0.5, 0.6, 2, -1]) * abs(
            min_delta
        ) + _choose_option(
            rng, [0, 0, 0, 1e-9, -1e-9, 3e-8, 0.125, 0.1, -0.1, -0.3, rng.random() / 5]
        )
        values.append(lowest - improvement)
        lowest = min(lowest, values[-1])
    return values


def generate_cases():
    """Return `CASE_COUNT` cases, with `settings`, `values`, and `second_values` for a refit."""
    rng = random.Random(0)
    cases = []
    for _ in range(CASE_COUNT):
        min_delta = _choose_option(rng, [0.0, 0.0, 0.1, 0.125, 0.01, 1e-8, -0.1])
        monitor, mode, sign = _choose_option(
            rng,
            [
                ("val_loss", "auto", 1),
                ("val_loss", "min", 1),
                ("score", "min", 1),
                ("score", "max", -1),
            ],
        )
        values, second_values = (
            [sign * v for v in _generate_curve(rng, min_delta)] for _ in range(2)
        )
        baseline_center = _choose_option(rng, [v for v in values if abs(v) < 1e30] or [0.5])
        settings = {
            "monitor": monitor,
            "mode": mode,
            "min_delta": min_delta,
            "patience": _choose_option(rng, [0, 0, 1, 1, 2, 3, 5]),
            "baseline": _choose_option(
                rng,
                [
                    None,
                    None,
                    None,
                    baseline_center,
                    baseline_center - 0.05,
                    baseline_center + 0.05,
                    -50 * sign,
                ],
            ),
            "restore_best_weights": rng.random() < 0.7,
            "start_from_epoch": _choose_option(rng, [0, 0, 0, 1, 3]),
        }
        cases.append({"settings": settings, "values": values, "second_values": second_values})
    return cases
