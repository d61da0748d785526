"""Validate the arguments and build a plan for each problem, before a framework is imported."""

import reprlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from parity.core.errors import InputError
from parity.core.files import FilePath
from parity.protocol.problem import Dtype, Problem
from parity.stopping.direction import infer_monitor_direction
from parity.stopping.settings import Settings, grid, validate_integer
from parity.suite.problems import Problems, resolve_problems


@dataclass(frozen=True)
class Plan:
    problem: Problem
    dtype: Dtype
    settings: tuple[Settings, ...]
    """The settings to compare, or an empty tuple to derive the settings from the curves."""
    direct: int
    """The number of settings to confirm with a separate training."""
    cli_args: str | None = None
    """The command-line arguments that select a built-in problem; `None` for a custom problem."""

    @property
    def is_built_in(self) -> bool:
        return self.cli_args is not None

    def format_snippet(self, settings: Settings) -> str:
        """Return the command or Python call that runs only `settings`."""
        if self.cli_args is None:
            return (
                f"parity.run(problem, dtype={self.dtype!r}, settings=[parity.Settings({settings})])"
            )
        arguments = ["parity run", self.cli_args, f"--dtype {self.dtype}"]
        # Always pass `patience`: without any flag, the command runs the default grid.
        flags = settings.get_changed_names() | {"patience": settings.patience}
        for name, value in flags.items():
            arguments.append(f"--{name.replace('_', '-')}")
            if value is not True:
                arguments.append(str(value))
        return " ".join(arguments)


def make_plans(
    problems: Problems,
    settings: Iterable[Settings] | None,
    axes: Mapping[str, Any],
    dtype: str = "float64",
    seed: int | None = None,
    data_dir: FilePath | None = None,
    direct: int | None = None,
) -> tuple[list[Plan], list[str]]:
    """Return the plans, and the names of the default problems skipped for lacking a monitor."""
    if dtype not in ("float64", "float32"):
        raise InputError(f"dtype must be float64 or float32, not {dtype!r}.")
    explicit = _collect_settings(settings, axes)
    if direct is None:
        direct = 1 if explicit else 3
    direct = validate_integer("direct", direct)
    monitors = {case.monitor for case in explicit}

    plans = []
    skipped = []
    resolved = resolve_problems(problems, seed, data_dir)
    for problem, cli_args in resolved.items():
        missing = sorted(monitors.difference(problem.monitors))
        if missing and problems is not None:
            raise InputError(
                f"Problem {problem.name!r} does not log {missing[0]!r}. Set monitor to one of: "
                f"{', '.join(problem.monitors)}."
            )
        if missing:
            skipped.append(problem.name)
            continue
        _check_directions(problem, explicit or tuple(problem.grid))
        plan_dtype: Dtype = "float32" if problem.float32_only or dtype == "float32" else "float64"
        plans.append(Plan(problem, plan_dtype, explicit or tuple(problem.grid), direct, cli_args))
    if not plans:
        available = dict.fromkeys(name for problem in resolved for name in problem.monitors)
        raise InputError(
            f"No problem logs {', '.join(sorted(monitors))}. Set monitor to one of: "
            f"{', '.join(available)}."
        )
    return plans, skipped


def _collect_settings(
    settings: Iterable[Settings] | None, axes: Mapping[str, Any]
) -> tuple[Settings, ...]:
    if settings is None:
        return tuple(grid(**axes)) if axes else ()
    explicit = (settings,) if isinstance(settings, Settings) else tuple(settings)
    if axes or not explicit or not all(isinstance(case, Settings) for case in explicit):
        raise InputError(
            f"Got settings={reprlib.repr(explicit)} and the keywords {list(axes)}. Pass either one "
            "or more parity.Settings as settings, or EarlyStopping's arguments as keywords."
        )
    return explicit


def _check_directions(problem: Problem, settings: Iterable[Settings]) -> None:
    for monitor in {case.monitor for case in settings if case.mode == "auto"}:
        infer_monitor_direction(monitor)
        if monitor in problem.script:
            raise InputError(
                f"mode='auto' cannot infer the direction of monitor={monitor!r}. Set mode to "
                "'min' or 'max'."
            )
