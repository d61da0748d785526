"""Updates that are atomic with respect to signal handlers, other threads and process kills."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from parity.core.files import FilePath, atomic_write

_MAX_ATTEMPTS = 3


def save(value: Any, path: FilePath) -> None:
    """Write `value` to `path` atomically with `torch.save`.

    If the process dies while writing, the old file stays intact. An existing file keeps its
    permissions, and a read-only file raises `InputError`.

    Args:
        value: the object to save, such as a dict of state dicts.
        path: the output file. Missing parent directories are created.
    """
    with atomic_write(path) as file:
        torch.save(value, file)


class Guard:
    """A lock that is safe to acquire in a signal handler.

    Other threads block until the pending action completes. A signal handler cannot wait for the
    interrupted code, so `acquire` completes the pending action in the handler.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._unfinished: Callable[[], None] | None = None

    def __reduce__(self) -> tuple[type["Guard"], tuple[()]]:
        return Guard, ()  # A lock cannot be pickled or copied.

    def run_atomically(self, action: Callable[[], None]) -> None:
        """Run the idempotent `action` to completion under the lock, even after Ctrl-C."""
        with self.acquire():
            try:
                self._unfinished = action
                _run_to_completion(action)
            finally:
                self._unfinished = None

    @contextmanager
    def acquire(self) -> Iterator[None]:
        with self._lock:
            if self._unfinished:
                self._unfinished()
            yield


def _run_to_completion(action: Callable[[], None]) -> None:
    """Retry `action` until it succeeds or fails `_MAX_ATTEMPTS` times. Re-raise the first error.

    A signal handler may raise any exception, so only repeated exceptions show that `action` failed.
    """
    interruption: BaseException | None = None
    failure_count = 0
    while failure_count < _MAX_ATTEMPTS:
        try:
            action()
            break
        except BaseException as error:
            interruption = interruption or error
            if isinstance(error, Exception):  # Ctrl-C does not count as an attempt.
                failure_count += 1
    if interruption:
        raise interruption
