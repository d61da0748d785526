"""Find the epochs at which two trainings differ by more than a tolerance."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from parity.core.distances import compute_max_error, compute_relative_error
from parity.protocol.trace import Logs
from parity.suite.side_run import Retraining

_NOISE_FLOOR = 1e-12


class Difference(NamedTuple):
    epoch: int
    name: str
    """The name of a metric or of a training state entry, such as `weights`."""
    relative_error: float


def find_log_differences(
    first: Sequence[Logs], second: Sequence[Logs], tolerance: float
) -> Iterator[Difference]:
    """Yield the logged values that differ beyond `tolerance` in the common epochs, in order."""
    names = dict.fromkeys(name for logs in (*first, *second) for name in logs)
    # Below `_NOISE_FLOOR` times its initial magnitude, a loss is only rounding noise.
    floors = {name: _NOISE_FLOOR * _get_initial_magnitude(first, name) for name in names}
    for epoch, (a, b) in enumerate(zip(first, second, strict=False), 1):
        for name in names:
            relative_error = compute_relative_error(a.get(name), b.get(name), floors[name])
            if relative_error > tolerance:
                yield Difference(epoch, name, relative_error)


def find_differences(first: Retraining, second: Retraining, tolerance: float) -> list[Difference]:
    """Return the differences beyond `tolerance` by epoch, with logs before state in each epoch."""
    first_history, first_states = first
    second_history, second_states = second
    differences = list(find_log_differences(first_history, second_history, tolerance))
    for epoch, (a, b) in enumerate(zip(first_states, second_states, strict=False), 1):
        for name in a:
            if name not in b:
                continue
            relative_error = compute_max_error(a[name], b[name])
            if relative_error > tolerance:
                differences.append(Difference(epoch, name, relative_error))
    return sorted(differences, key=lambda difference: difference.epoch)


def _get_initial_magnitude(history: Sequence[Logs], name: str) -> float:
    values = (logs[name] for logs in history if name in logs)
    return next((abs(value) for value in values if math.isfinite(value)), 0.0)
