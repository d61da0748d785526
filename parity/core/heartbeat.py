"""Signal to the watchdog that the current process makes progress, however slowly."""

from collections.abc import Callable
from time import monotonic

_MIN_INTERVAL_SECONDS = 0.5


class _Heartbeat:
    def __init__(self) -> None:
        self._listener: Callable[[], None] = lambda: None
        self._next_time = 0.0

    def set_listener(self, listener: Callable[[], None]) -> None:
        self._listener = listener

    def record_progress(self) -> None:
        """Call the listener, at most once in `_MIN_INTERVAL_SECONDS`."""
        if (now := monotonic()) >= self._next_time:
            self._next_time = now + _MIN_INTERVAL_SECONDS
            self._listener()


heartbeat = _Heartbeat()
