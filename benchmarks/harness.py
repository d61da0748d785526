"""Shared benchmark code. Each `bench_*.py` defines `measure_rows()`, which yields `Row`s."""

import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

PARITY = str(Path(sys.executable).with_name("parity"))


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak_mb: float | None = None


@dataclass(frozen=True)
class Row:
    """A benchmark result: a `cost` and its `baseline`, both measured in the same run."""

    label: str
    cost: Cost
    baseline_name: str
    baseline: Cost


def time_call(call: Callable[[], object], repeats: int = 5) -> Cost:
    """Return the minimum time of `repeats` calls of `call` in this process."""
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    return Cost(min(seconds))


# A child inherits its parent's peak memory, so a small launcher process starts the command.
_LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, check=True)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
"""


def time_command(*command: str | Path | int, repeats: int = 3) -> Cost:
    """Return the time and peak resident memory of the fastest of `repeats` runs of `command`."""
    launch = [sys.executable, "-c", _LAUNCHER, *map(str, command)]
    costs = (Cost(*map(float, subprocess.check_output(launch).split())) for _ in range(repeats))
    return min(costs, key=lambda cost: cost.seconds)
