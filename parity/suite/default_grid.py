"""Derive a grid from a problem's curves, so that every argument can affect the outcome."""

import itertools
import math
from collections.abc import Iterable, Mapping

from parity.protocol.problem import Problem
from parity.protocol.trace import Trace
from parity.stopping.direction import infer_monitor_direction
from parity.stopping.outcome import Outcome
from parity.stopping.settings import Settings, get_varied_names, grid


def derive_settings(problem: Problem, trace: Trace) -> list[Settings]:
    metrics = [name for name in problem.monitors if name not in problem.script]
    monitors = [name for name in metrics if name.startswith("val_")] or metrics
    settings = [
        case for name in monitors for case in _derive_for_curve(name, trace.get_curve(name))
    ]
    # Include the training metrics, so that `monitor` affects the outcome.
    settings += grid(monitor=metrics, patience=[0, 2], restore_best_weights=[False, True])
    return list(dict.fromkeys(settings))


def _derive_for_curve(monitor: str, curve: list[float | None]) -> list[Settings]:
    sign = 1 if infer_monitor_direction(monitor) == "min" else -1
    values = [sign * value for value in curve if value is not None and math.isfinite(value)]
    running_best = list(itertools.accumulate(values or [1.0], min))
    levels = sorted(set(running_best), reverse=True)
    improvements = sorted(before - after for before, after in itertools.pairwise(levels))
    # `patience` changes the outcome at the longest plateau that ends in an improvement.
    plateau_lengths = [len(list(group)) for _, group in itertools.groupby(running_best)][:-1]
    longest_plateau = min(max(plateau_lengths, default=1), 25)

    common_axes = {"monitor": monitor, "restore_best_weights": [False, True]}
    return [
        *grid(
            **common_axes,
            patience=sorted({0, 2, longest_plateau - 1, longest_plateau + 1}),
            min_delta=[0, _interpolate(improvements, 0.5), _interpolate(improvements, 0.9)],
            baseline=[None, sign * _interpolate(levels, 0.5), sign * _interpolate(levels, 2)],
            start_from_epoch=[0, 2 + min(len(curve) // 4, 6)],
        ),
        *grid(**common_axes, patience=[0, 2], mode=["min", "max"]),
        *grid(**common_axes, patience=len(curve)),
    ]


def _interpolate(ordered: list[float], fraction: float) -> float:
    """Return a rounded value at `fraction` of `ordered`, between entries to avoid near ties."""
    distinct = list(dict.fromkeys(float(f"{value:.6g}") for value in ordered))
    if len(distinct) < 2 or fraction > 1:
        last = distinct[-1] if distinct else 1.0
        return float(f"{last - abs(last) * 0.123:.3g}")
    index = int(fraction * (len(distinct) - 1))
    return float(f"{0.618 * distinct[index] + 0.382 * distinct[index + 1]:.4g}")


def compute_effects(outcomes: Mapping[Settings, Outcome]) -> dict[str, bool]:
    """Map each varied argument to whether changing only that argument changed an outcome."""
    rows = [(settings.as_dict(), outcome.decision) for settings, outcome in outcomes.items()]
    return {name: _has_effect(name, rows) for name in get_varied_names(list(outcomes))}


def _has_effect(name: str, rows: Iterable[tuple[Mapping[str, object], object]]) -> bool:
    decisions: dict[tuple[object, ...], object] = {}
    for settings, decision in rows:
        other_values = tuple(value for other, value in settings.items() if other != name)
        if decisions.setdefault(other_values, decision) != decision:
            return True
    return False
