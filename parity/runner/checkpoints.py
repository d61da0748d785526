"""Run a script repeatedly from a checkpoint, without repeating its start-up.

A checkpoint is a forked process that forks again for each run. A forked process loses all other
threads, and inherits its parent's pipes. A script that has threads or pipes at its first training
step therefore runs from an earlier checkpoint, taken just before their creation. Each training
of a script has its own checkpoint.
"""

import gc
import os
import random
import signal
import socket
import stat
import subprocess
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

from parity.core.patching import intercept_calls
from parity.isolation.connections import close_own_connections, is_socket_pair
from parity.isolation.descriptors import list_descriptors
from parity.isolation.sandbox import Sandbox, Snapshot
from parity.protocol.channel import Channel
from parity.protocol.scripts import UnsupportedScriptError
from parity.runner.worker import describe_failure

_CONCURRENCY_FUNCTIONS = (
    (threading.Thread, "__init__"),  # From Python 3.13, a fork cannot start an older `Thread`.
    (ThreadPoolExecutor, "submit"),
    (os, "pipe"),
    (socket, "socketpair"),
)
_DISPLAY_PACKAGES = ("rich", "tensorboard", "tqdm")
"""The packages whose threads only display or log, and are never joined by a script."""
_CALLERS_WITHOUT_CHECKPOINT = (
    # These close their pipes before they return.
    subprocess.call.__code__,
    subprocess.run.__code__,
    # This holds a lock that `os.fork` acquires.
    ThreadPoolExecutor.submit.__code__,
)
_UNCONDITIONAL_CHECKPOINT_COUNT = 8
"""The number of checkpoint opportunities always used. Later ones are used at powers of two."""


class _Checkpoint(NamedTuple):
    process_id: int
    channel: Channel
    snapshot: Snapshot


class Checkpoints:
    """Creates a script's checkpoints. Each run's process starts by calling `on_branch`."""

    channel: Channel
    """The channel between the script's process and the process of the current run."""

    def __init__(self, sandbox: Sandbox, on_branch: Callable[[], None]) -> None:
        self.request: Any = None
        """The message that started the current run, or `None` outside a run's process."""
        self._sandbox = sandbox
        self._on_branch = on_branch
        self._latest: _Checkpoint | None = None
        self._selected: _Checkpoint | None = None
        self._is_enabled = True
        self._opportunity_count = 0
        self._threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self._main_thread_id = threading.get_ident()
        self._checkpoint_pipes = _list_pipes()
        for owner, name in _CONCURRENCY_FUNCTIONS:
            intercept_calls(owner, name, self._call_after_checkpoint)

    def finalize(self) -> None:
        """Select the checkpoint for all runs. Also returns in each run, with `request` set."""
        if self._is_enabled and (self._latest is None or self._is_forkable()):
            self._take_checkpoint()
        self._is_enabled = False
        if self.request is None and self._latest:
            self._discard(self._selected)
            self._selected, self._latest = self._latest, None
            self.channel = self._selected.channel

    def resume(self) -> None:
        """Take checkpoints for the next `finalize`. Until then, runs start at the selected one."""
        self._is_enabled = self.request is None
        self._opportunity_count = 0

    def _discard(self, checkpoint: _Checkpoint | None) -> None:
        if checkpoint:
            checkpoint.channel.close()
            os.kill(checkpoint.process_id, signal.SIGKILL)
            with suppress(ChildProcessError):
                os.waitpid(checkpoint.process_id, 0)
            self._sandbox.delete_snapshot(checkpoint.snapshot)

    def _call_after_checkpoint(self, original: Any, /, *args: Any, **options: Any) -> Any:
        if self._needs_checkpoint(args):
            self._take_checkpoint()
        result = original(*args, **options)
        if args and isinstance(args[0], threading.Thread) and self._is_enabled:
            self._threads.add(args[0])
        return result

    def _needs_checkpoint(self, arguments: tuple[Any, ...]) -> bool:
        is_main = threading.get_ident() == self._main_thread_id
        if not self._is_enabled or not is_main or os.getpid() != self._sandbox.process_id:
            return False
        if any(map(_is_display_thread, arguments)) or _is_checkpoint_excluded():
            return False
        if not self._is_forkable():
            return False
        count = self._opportunity_count = self._opportunity_count + 1
        return count <= _UNCONDITIONAL_CHECKPOINT_COUNT or count.bit_count() == 1

    def _is_forkable(self) -> bool:
        threads = (thread for thread in list(self._threads) if not _has_finished(thread))
        return all(map(_is_display_thread, threads)) and _list_pipes() <= self._checkpoint_pipes

    def _take_checkpoint(self) -> None:
        self._is_enabled = False
        self._discard(self._latest)
        snapshot = self._sandbox.create_snapshot()
        script_pipes = _list_pipes()
        channel, checkpoint_end = map(Channel, socket.socketpair())
        self._checkpoint_pipes |= _list_pipes() - script_pipes
        random_state = random.getstate()  # `random` reseeds itself in a forked process.
        gc.freeze()  # A collection in a fork would copy every page of memory.
        if process_id := os.fork():
            checkpoint_end.close()
            self._latest = _Checkpoint(process_id, channel, snapshot)
            self._is_enabled = True
            return
        channel.close()
        self.channel = checkpoint_end
        try:
            close_own_connections(self._sandbox.scratch_directory, shuts_down=False)
            self._serve_requests()
            self._sandbox.enter_branch(snapshot)
        except Exception as error:  # `error` must not propagate to the script's code.
            self.channel.send(describe_failure(error))
            os._exit(0)
        random.setstate(random_state)
        self._on_branch()

    def _serve_requests(self) -> None:
        """Fork for each request received on `channel`, and return only in the child process."""
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        while True:
            try:
                self.request = self.channel.receive()
            except EOFError:
                os._exit(0)
            process_id = os.fork()
            if not process_id:
                return
            if os.waitpid(process_id, 0)[1]:
                self.channel.send(
                    UnsupportedScriptError("it hangs or crashes in a copy of its process")
                )


def _list_pipes() -> set[int]:
    """Return the inodes of the open pipes and unnamed Unix sockets."""
    return {
        status.st_ino
        for descriptor, status in list_descriptors().items()
        if stat.S_ISFIFO(status.st_mode) or is_socket_pair(descriptor)
    }


def _has_finished(thread: threading.Thread) -> bool:
    return thread.ident is not None and not thread.is_alive()


def _is_display_thread(thread: object) -> bool:
    return type(thread).__module__.partition(".")[0] in _DISPLAY_PACKAGES


def _is_checkpoint_excluded() -> bool:
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_code in _CALLERS_WITHOUT_CHECKPOINT for frame, _ in frames)
