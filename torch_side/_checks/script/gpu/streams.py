"""Streams and events for the CPU, where every operation completes before it returns."""

import time
from typing import Any

from torch_side._checks.script.gpu.devices import EMULATED_DEVICE


class _Synchronous:
    device = EMULATED_DEVICE

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass


class Event(_Synchronous):
    def __init__(self) -> None:
        self._timestamp = time.perf_counter()

    def record(self, stream: Any = None) -> None:
        self._timestamp = time.perf_counter()

    def elapsed_time(self, end_event: "Event") -> float:
        """Return the time in milliseconds from `self` to `end_event`."""
        return 1000 * (end_event._timestamp - self._timestamp)

    def wait(self, stream: Any = None) -> None:
        pass


class Stream(_Synchronous):
    device_index = stream_id = cuda_stream = priority = 0

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def is_capturing(self) -> bool:
        return False

    def wait_event(self, event: Event) -> None:
        pass

    def wait_stream(self, stream: "Stream") -> None:
        pass

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *_: object) -> None:
        pass
