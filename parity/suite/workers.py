"""Forked worker processes that train both frameworks, and several problems, concurrently."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Generic, TypeVar

Result = TypeVar("Result")


def count_usable_cores() -> int:
    """Return the number of cores available for training, or 0 if this process must not fork."""
    # An initialized framework has threads, and a fork does not copy them.
    has_framework = "tensorflow" in sys.modules or "torch" in sys.modules
    has_threads = threading.active_count() > 1
    may_have_children = not multiprocessing.current_process().daemon
    if sys.platform != "linux" or has_framework or has_threads or not may_have_children:
        return 0
    return len(os.sched_getaffinity(0))


class Worker(Generic[Result]):
    """Runs `task` in a forked process, which `close` terminates."""

    def __init__(self, task: Callable[[], Result]) -> None:
        context = multiprocessing.get_context("fork")
        self._receiver, sender = context.Pipe(duplex=False)
        self._process = context.Process(target=_run_task, args=(task, sender), daemon=True)
        self._process.start()
        sender.close()

    def wait_for_result(self) -> Result | None:
        """Return the result of `task`, or `None` if the worker failed.

        On `None`, the caller reruns the task in the parent process, to get the error's traceback.
        """
        try:
            result: Result = self._receiver.recv()
        except (EOFError, OSError):
            return None
        return result

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._receiver.close()


def _run_task(task: Callable[[], object], sender: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    # The parent's progress line may have held the terminal's lock at the fork.
    sys.stderr = Path(os.devnull).open("w")  # noqa: SIM115  Open until the process exits.
    # Garbage collection of the parent's objects would trigger copy-on-write of their pages.
    gc.freeze()
    gc.enable()
    with suppress(Exception):
        sender.send(task())


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(0)
