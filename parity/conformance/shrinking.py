"""Reduce a failing case to a minimal one."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from parity.conformance.cases import Case
from parity.stopping.settings import DEFAULTS


def shrink_case(case: Case, fails: Callable[[Case], bool]) -> Case:
    """Simplify `case` greedily while `fails` returns true for the result."""
    while True:
        size = case.get_size()
        for candidate in _generate_candidates(case):
            if candidate.get_size() < size and fails(candidate):
                case = candidate
                break
        else:
            return case


def _generate_candidates(case: Case) -> Iterator[Case]:
    settings = case.settings
    values = case.values
    for length in range(1, len(values)):
        yield replace(case, values=values[:length])

    # A counter and the epochs that it counts must shrink together.
    decremented = [
        replace(settings, **{name: settings[name] - 1})
        for name in ("patience", "start_from_epoch")
        if settings[name]
    ]
    for other_settings in (settings, *decremented):
        for shorter in _remove_epochs(values):
            yield replace(case, settings=other_settings, values=shorter)

    changed = settings.get_changed_names().keys() - {"mode"}
    reset = [replace(settings, **{name: DEFAULTS[name]}) for name in changed]
    for other_settings in sorted(decremented + reset, key=str):
        yield replace(case, settings=other_settings)

    for index, value in enumerate(values):
        for replacement in dict.fromkeys((round(value, 0), round(value, 1), *values[:index])):
            yield replace(case, values=(*values[:index], replacement, *values[index + 1 :]))


def _remove_epochs(values: tuple[float, ...]) -> Iterator[tuple[float, ...]]:
    """Yield each copy of `values` with one epoch or two consecutive epochs removed."""
    for width in (1, 2):
        if len(values) > width:
            for start in range(len(values) - width + 1):
                yield values[:start] + values[start + width :]
