"""A sandboxed worker process that executes the real runs of one script, one at a time."""

import select
import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from parity.checks.scripts.blocked import list_blocked_operations
from parity.checks.scripts.supervisor import receive_message
from parity.checks.scripts.watchdog import POLL_SECONDS, Stall, Watchdog
from parity.checks.scripts.workers import start_worker
from parity.isolation.journal import Denial, Dependency, OverlayFailure, ProgramFailure
from parity.isolation.trees import remove_tree
from parity.protocol.channel import Channel
from parity.protocol.messages import ScriptCompleted
from parity.protocol.scripts import Assignment, Failure, Request, Script
from parity.protocol.seeds import RunRequest

_MODULES = {"keras": "keras_side.scripts.real_run", "torch": "parity.checks.seeds.torch_worker"}


class RunWorker:
    def __init__(self, request: Request, script: Script, python: str, use_mounts: bool) -> None:
        self.script = script
        with ExitStack() as stack:
            scratch_directory = Path(tempfile.mkdtemp(prefix="parity-")).resolve()
            stack.callback(remove_tree, scratch_directory)
            own_end, worker_end = socket.socketpair()
            self._requests = stack.enter_context(closing(Channel(own_end)))
            worker_directory = str(scratch_directory / script.side)
            assignment = Assignment(request, script, worker_directory, use_mounts)
            with worker_end:
                started = start_worker(assignment, python, _MODULES[script.side], worker_end)
                self._worker = stack.enter_context(started)
            self._exit_stack = stack.pop_all()

    @property
    def process_id(self) -> int:
        return self._worker.process.pid

    @property
    def has_denials(self) -> bool:
        return bool(self._worker.journal.read(Denial))

    @property
    def may_have_overlay_failure(self) -> bool:
        journal = self._worker.journal
        return bool(journal.read(OverlayFailure) or journal.read(ProgramFailure))

    def iterate_messages(self, request: RunRequest, timeout: float) -> Iterator[object]:
        """Start a run, and yield its messages, or `None` after `POLL_SECONDS` without one.

        The last is a `ScriptCompleted` or a `Failure`.
        """
        worker = self._worker
        with suppress(EOFError):  # `receive_message` describes the exit of the process.
            self._requests.send(request)
        watchdog = Watchdog([worker], timeout)
        message: object = None
        while not isinstance(message, ScriptCompleted | Failure):
            if select.select([worker.connection], [], [], POLL_SECONDS)[0]:
                watchdog.record_progress()
                message = receive_message(worker)
            else:
                stall = watchdog.poll()
                message = stall and Failure(_describe_stall(stall))
            yield message

    def describe_dependency(self) -> str | None:
        """Describe the blocked operation whose result the script needed, if there is one."""
        if not self._worker.journal.read(Dependency):
            return None
        operations = list_blocked_operations([self._worker])
        blocked = ", ".join(f"{item.description} at {item.location}" for item in operations)
        return f"{Path(self.script.path).name} needs an operation that was blocked: {blocked}."

    def close(self) -> None:
        with suppress(ConnectionError):  # From flushing a request to a process that has exited.
            self._exit_stack.close()


def _describe_stall(stall: Stall) -> str:
    location = stall.location
    position = f" at {Path(location.file or '').name}:{location.line}" if location else ""
    return (
        f"{Path(stall.script.path).name} {'waited' if stall.is_idle else 'computed'} for "
        f"{stall.seconds} seconds without progress{position}. If that is expected, raise --timeout."
    )
