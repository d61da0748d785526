"""Detect which settings a loop reads and which metric it monitors."""

import functools
import math
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Any

from parity.conformance.cases import Case, Scope
from parity.conformance.faults import Fault
from parity.core.errors import InputError
from parity.protocol.observation import Observation
from parity.stopping.direction import infer_monitor_direction
from parity.stopping.rule import Rule, State
from parity.stopping.settings import DEFAULTS, Settings

CaseRunner = Callable[[Case], Observation]

_MAX_WAIT = 60
"""The upper bound, in epochs, on the `patience` that a loop is expected to have."""
_COVERAGE_CURVE = (3.0, 2.0, 2.5, 1.0, 1.0, 1.5, 1.5, 1.5, 1.5)


def discover_scope(run: CaseRunner, supported: Collection[str], may_always_restore: bool) -> Scope:
    scope = Scope([name for name in DEFAULTS if name in supported], {})
    if "monitor" not in supported:
        scope = _detect_monitor(run, scope)
    if may_always_restore and "restore_best_weights" not in supported:
        observation = run(_build_plateau_case(scope, patience=2))
        if not observation.error and observation.parameters != observation.epochs:
            scope = scope._replace(fixed={**scope.fixed, "restore_best_weights": True})
    return scope


def generate_patience_faults(run: CaseRunner, scope: Scope) -> Iterator[tuple[Fault, list[Case]]]:
    """Yield a fault and its cases if the loop's patience is hard-coded or off by more than 1."""
    short, long = 12, 17
    cases = [_build_plateau_case(scope, patience=short), _build_plateau_case(scope, patience=long)]
    # These curves improve for two epochs.
    short_wait, long_wait = (run(case).epochs - 2 for case in cases)
    if "patience" not in scope.supported or not 0 < max(short_wait, long_wait) < _MAX_WAIT:
        return
    offset = short_wait - short
    if short_wait == long_wait:
        fault = Fault(
            "patience-ignored",
            f"It stops after {short_wait} epochs without improvement, whatever patience is.",
            "Compare the count of epochs without improvement with `settings.patience`.",
            settings=lambda _: {"patience": short_wait},
        )
        yield fault, cases
    elif offset == long_wait - long and abs(offset) > 1:
        fault = Fault(
            "patience-off-by-several",
            f"It stops {abs(offset)} epochs {'late' if offset > 0 else 'early'}.",
            "In an epoch without improvement, add 1 to `wait`, and stop if `wait >= patience`.",
            settings=lambda settings: {"patience": max(settings.patience + offset, 0)},
        )
        yield fault, cases


def _build_plateau_case(scope: Scope, **overrides: Any) -> Case:
    """Return a case whose metric improves only in the second epoch."""
    settings = scope.build_settings(**overrides)
    sign = -1 if settings.mode == "max" else 1
    deltas = (0.0, -1.0, *[1.0] * _MAX_WAIT)
    return Case("patience", settings, tuple(3 + sign * delta for delta in deltas))


def trace_settings(observe: Callable[[list[dict[str, float]], Settings], Observation]) -> set[str]:
    """Return the names of the settings that the loop accesses when `observe` runs it."""
    accessed: set[str] = set()
    is_running = False

    class RecordingSettings(Settings):
        def __getattribute__(self, name: str) -> Any:
            if name in DEFAULTS and is_running:
                accessed.add(name)
            return super().__getattribute__(name)

        def __getitem__(self, name: str) -> Any:
            return getattr(self, name)

    optional: dict[str, Any] = {"min_delta": 0.1, "baseline": 2.8, "restore_best_weights": True}
    for overrides in ({}, {"start_from_epoch": 1, **optional}):
        case = Case("patience", Settings(patience=3, mode="min", **overrides), _COVERAGE_CURVE)
        recording = RecordingSettings(**case.settings)
        is_running = True
        history = case.build_history()
        if missing := _parse_missing_metric(observe(history, recording)):
            for sign in (1, -1):
                observe([logs | {missing: sign * logs["val_loss"]} for logs in history], recording)
        is_running = False
    return accessed


def _parse_missing_metric(observation: Observation) -> str | None:
    match = re.fullmatch(r"KeyError\(\"'(.+)'\"\)", observation.error or "")
    return match[1] if match else None


def _detect_monitor(run: CaseRunner, scope: Scope) -> Scope:
    """Return `scope` with the loop's hard-coded monitor, detected by a `KeyError` or its stop."""
    if missing := _parse_missing_metric(run(_build_plateau_case(scope))):
        modes = _get_candidate_modes(missing)
        candidates = [scope._replace(fixed={"monitor": missing, "mode": mode}) for mode in modes]
        return max(candidates, key=lambda candidate: run(_build_improving_case(candidate)).epochs)
    for monitor in ("val_loss", "val_accuracy", "loss"):
        fixed = {"monitor": monitor, "mode": infer_monitor_direction(monitor)}
        candidate = scope._replace(fixed={} if monitor == DEFAULTS["monitor"] else fixed)
        if run(_build_plateau_case(candidate, patience=2)) != run(_build_improving_case(candidate)):
            return candidate
    return scope


def _get_candidate_modes(monitor: str) -> list[str]:
    try:
        return [infer_monitor_direction(monitor)]
    except InputError:
        return ["min", "max"]


def _build_improving_case(scope: Scope) -> Case:
    plateau_case = _build_plateau_case(scope, patience=2)
    first, second = plateau_case.values[:2]
    values = (first + (second - first) * (1 - 1 / n) for n in range(1, _MAX_WAIT + 3))
    return replace(plateau_case, values=tuple(values))


def generate_initial_best_faults(run: CaseRunner, scope: Scope) -> Iterator[Fault]:
    """Yield a fault for each wrong initial `best`, if the loop stops while its metric improves."""
    if run(_build_improving_case(scope)).epochs > _MAX_WAIT:
        return
    for best in (0.0, 1.0, math.inf, -math.inf):
        yield Fault(
            "first-best",
            f"`best` starts at {best:g}, so values that do not beat that never count as the best.",
            "Start it at infinity for a falling metric, and at minus infinity for a rising one.",
            traits={"saves_first_epoch": False, "stops_on_first_epoch": True},
            state=functools.partial(_apply_initial_best, best),
        )


def _apply_initial_best(
    best: float, rule: Rule, before: State, after: State, value: float
) -> State:
    if before.best_value is not None:
        return after
    return Rule.step(rule, before._replace(best_value=best), value)
