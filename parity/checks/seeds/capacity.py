"""Limit the number of concurrent runs by the cores and the memory."""

import os
from contextlib import suppress
from pathlib import Path

import psutil

_CGROUP_MEMORY_LIMIT = Path("/sys/fs/cgroup/memory.max")
_MEMORY_FRACTION = 0.8


def count_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def measure_available_memory() -> int:
    available: int = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # The file has "max" if there is no limit.
        return min(available, int(_CGROUP_MEMORY_LIMIT.read_text()))
    return available


def measure_tree_memory(process_id: int) -> int:
    """Return the resident bytes of the descendants of `process_id`. Shared pages count in each."""
    byte_count = 0
    with suppress(psutil.Error):
        for process in psutil.Process(process_id).children(recursive=True):
            with suppress(psutil.Error):
                byte_count += process.memory_info().rss
    return byte_count


class MemoryBudget:
    """Derives the number of runs that fit in `available_bytes` from the largest run so far."""

    def __init__(self, available_bytes: int) -> None:
        self._available_bytes = available_bytes
        self._peak_bytes = {"keras": 0, "torch": 0}

    def record_usage(self, side: str, byte_count: int) -> None:
        self._peak_bytes[side] = max(self._peak_bytes[side], byte_count)

    @property
    def max_run_count(self) -> int:
        peaks = self._peak_bytes.values()
        if not all(peaks):
            return len(peaks)  # The check has run one process of each side.
        return max(int(_MEMORY_FRACTION * self._available_bytes / max(peaks)), 1)
