"""Deterministic test cases for a stopping loop, grouped by check."""

import math
import random
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from parity.stopping.rule import Rule
from parity.stopping.settings import Settings

# Eighths are exact in binary, so no case but the near-ties depends on rounding.
_STEP = 0.125
_CASES_PER_CHECK = 45
_MIXED_CHECKS = ("combined", "non-finite", "scale")

# The settings of each check. A check that lists any runs only if the loop supports one of them.
CHECKS: dict[str, tuple[str, ...]] = {
    "reuse": (),
    "patience": (),
    "restore": ("restore_best_weights",),
    "ties": (),
    "min_delta": ("min_delta",),
    "direction": ("mode", "monitor"),
    "baseline": ("baseline",),
    "start_from_epoch": ("start_from_epoch",),
    "scale": (),
    "non-finite": (),
    "combined": (),
    "near-ties": (),
}


@dataclass(frozen=True)
class Case:
    """One test case: the settings, and the monitored value of each epoch."""

    check: str
    settings: Settings
    values: tuple[Any, ...]
    """Floats, or `None` for an epoch without validation."""

    def build_history(self) -> list[dict[str, float]]:
        """Return each epoch's logs. All metrics except the monitor improve monotonically."""
        return [
            {
                "loss": 1 / epoch,
                "val_loss": 2 / epoch,
                "val_accuracy": 1 - 1 / epoch,
                self.settings.monitor: value,
            }
            for epoch, value in enumerate(self.values, 1)
        ]

    def is_finite(self) -> bool:
        return all(value is None or math.isfinite(value) for value in self.values)

    def get_size(self) -> tuple[float, ...]:
        """Return a sort key that orders simpler cases first."""
        settings = self.settings
        digit_count = sum(len(repr(value)) for value in self.values)
        return (
            len(self.values),
            len(settings.get_changed_names()),
            settings.patience + settings.start_from_epoch,
            digit_count,
        )


class Scope(NamedTuple):
    """The settings that a loop can be tested with."""

    supported: Collection[str]
    fixed: Mapping[str, Any]
    """The loop's hard-coded settings, such as `monitor`, that differ from Keras's defaults."""

    def build_settings(self, **requested: Any) -> Settings:
        # Always pass an explicit `mode`, so that the loop need not resolve "auto".
        requested.setdefault("mode", self.fixed.get("mode", "min"))
        overrides = {name: value for name, value in requested.items() if name in self.supported}
        return Settings(**{**self.fixed, **overrides})

    def allows_settings(self, settings: Settings) -> bool:
        fixed = self.fixed.items()
        return all(settings[name] == value for name, value in fixed if name not in self.supported)


def select_checks(supports: Collection[str]) -> list[str]:
    return [
        name
        for name, required in CHECKS.items()
        if not required or any(setting in supports for setting in required)
    ]


def generate_cases(scope: Scope, edge_cases: bool) -> list[Case]:
    """Generate the cases for `scope`. `edge_cases` adds release-specific and unrealistic ones."""
    hard_coded = scope.fixed.keys() - {"monitor", "mode"}
    cases = []
    for check in select_checks([*scope.supported, *hard_coded]):
        if check == "reuse":  # `StopperChecker` generates those cases.
            continue
        rng = random.Random(check)
        count = 2 * _CASES_PER_CHECK if check == "combined" else _CASES_PER_CHECK
        for _ in range(count):
            case = _generate_case(check, rng, scope, edge_cases)
            if edge_cases or is_ordinary(case):
                cases.append(case)
    if edge_cases and "start_from_epoch" in scope.supported:  # Ends before any weights are saved.
        settings = scope.build_settings(start_from_epoch=2, restore_best_weights=True)
        cases.append(Case("start_from_epoch", settings, (3.0, 2.0)))
    return list(dict.fromkeys(cases))


def append_worsening_epochs(case: Case) -> Case:
    """Append worsening values to `case`, so that the stop epoch reveals the loop's wait counter."""
    settings = case.settings
    sign = Rule(settings).sign
    finite = [sign * value for value in case.values if math.isfinite(value)] or [0.0]
    worst = max(finite)
    step = max(worst - min(finite), 2 * abs(settings.min_delta))
    if not step:
        step = abs(worst) or 1.0
    appended = (sign * (worst + step * number) for number in range(1, settings.patience + 3))
    return replace(case, values=(*case.values, *appended))


def is_ordinary(case: Case) -> bool:
    """Return whether the curve starts with a finite value, or one NaN that causes no stop."""
    settings = case.settings
    first_values = case.values[settings.start_from_epoch :][:2]
    if not first_values or math.isfinite(first_values[0]):
        return True
    return math.isnan(first_values[0]) and math.isfinite(first_values[-1]) and settings.patience > 1


def _generate_case(check: str, rng: random.Random, scope: Scope, edge_cases: bool) -> Case:
    def is_varied(feature: str) -> bool:
        return check == feature or (check in _MIXED_CHECKS and rng.random() < 0.4)

    supports_direction = "mode" in scope.supported or "monitor" in scope.supported
    always_maximizes = scope.fixed.get("mode") == "max" and "mode" not in scope.supported
    maximizes = (is_varied("direction") and supports_direction) or always_maximizes
    monitor = "loss" if check == "combined" and rng.random() < 0.15 else "val_loss"
    min_deltas = [0.0, 0.1] if check == "near-ties" else [0.0]
    if is_varied("min_delta"):
        min_deltas = [_STEP, 2 * _STEP, 4 * _STEP]
        if edge_cases:
            min_deltas.append(-2 * _STEP)
    settings = scope.build_settings(
        patience=rng.choice([7, 12, 30] if rng.random() < 0.1 else [0, 1, 1, 2, 2, 3, 3, 4]),
        restore_best_weights=check != "patience" and rng.random() < 0.8,
        min_delta=rng.choice(min_deltas),
        start_from_epoch=rng.choice([1, 2, 3]) if is_varied("start_from_epoch") else 0,
        monitor="val_accuracy" if maximizes else monitor,
        mode="max" if maximizes else "min",
    )
    values = list(_generate_loss_curve(check, rng, settings))
    if "baseline" in scope.supported and is_varied("baseline"):
        baseline = rng.choice(values) + rng.choice([-_STEP, 0, _STEP, -2])
        settings = replace(settings, baseline=baseline)
    if check == "non-finite":
        non_finite = [math.nan, math.nan, math.inf]
        if edge_cases:
            non_finite.append(-math.inf)
        count = min(len(values), rng.choice([1, 1, 2, 3]))
        for index in rng.sample(range(len(values)), count):
            values[index] = rng.choice(non_finite)

    factor = 1.0
    shift = 0.0
    if check == "scale":  # Tiny values expose a hard-coded threshold, negative ones a ratio.
        factor, shift = rng.choice([(1, -8), (1, -3), (2**-20, 0), (2**40 if edge_cases else 1, 0)])
    case = Case(check, settings, tuple(values))
    return _scale_case(case, -factor, shift - 5) if maximizes else _scale_case(case, factor, shift)


def _scale_case(case: Case, factor: float, shift: float) -> Case:
    def scale_value(value: float) -> float:
        return (value + shift) * factor + 0.0  # No -0.0.

    settings = case.settings
    baseline = None if settings.baseline is None else scale_value(settings.baseline)
    min_delta = settings.min_delta * abs(factor) if abs(factor) <= 1 else 0.0
    settings = replace(settings, baseline=baseline, min_delta=min_delta)
    return Case(case.check, settings, tuple(map(scale_value, case.values)))


def _generate_loss_curve(check: str, rng: random.Random, settings: Settings) -> Iterator[float]:
    """Yield a loss curve with plateaus of about `settings.patience` epochs between improvements."""
    min_delta = abs(settings.min_delta)
    patience = settings.patience
    sufficient_gains = [min_delta + _STEP, min_delta + 3 * _STEP]
    if check == "near-ties":
        insufficient_gains = [min_delta, min_delta + 1e-9, min_delta - 1e-9]
    elif check in ("patience", "restore"):
        insufficient_gains = [-_STEP, -2 * _STEP, -5 * _STEP]
    else:
        insufficient_gains = [-_STEP, -2 * _STEP, 0, min_delta, min_delta / 2, min_delta * 0.75]
        insufficient_gains.append(-min_delta - _STEP)
    lowest = 3.0
    yield lowest
    for _ in range(rng.choice([1, 2, 2, 3]) + settings.start_from_epoch // 2):
        length = rng.choice([0, 1, patience - 1, patience - 1, patience, patience + 2])
        gains = [rng.choice(insufficient_gains) for _ in range(length)]
        gains += [rng.choice(sufficient_gains)] * rng.choice([0, 1, 1, 2])
        for gain in gains:
            yield lowest - gain
            lowest -= max(gain, 0)
