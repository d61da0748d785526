"""The monitor, which is the parent of a script's process and runs outside the sandbox.

The monitor allows or denies intercepted system calls, and kills the script's processes at exit.
"""

import os
import select
import signal
import socket
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from parity.isolation.connections import close_process_connections
from parity.isolation.journal import Denial, Journal
from parity.isolation.policy import Policy
from parity.isolation.processes import get_ancestry, list_descendants
from parity.isolation.seccomp import Listener
from parity.isolation.trees import remove_tree

_POLL_MILLISECONDS = 100


class Monitor:
    """The monitor's event loop. A byte on `control` blocks the network, and is then echoed."""

    def __init__(
        self,
        script_process_id: int,
        control: socket.socket,
        listener: Listener | None,
        scratch_directory: Path,
        journal: Journal,
    ) -> None:
        self._script_process_id = script_process_id
        self._control = control
        self._listener = listener
        self._scratch_directory = scratch_directory
        self._journal = journal
        self._policy = Policy(scratch_directory, journal)

    def run(self, supervisor_descriptor: int) -> NoReturn:
        """Handle events until the script exits or `supervisor_descriptor` closes, then exit."""
        poll = select.poll()
        poll.register(supervisor_descriptor, select.POLLIN)
        poll.register(self._control, select.POLLIN)
        if self._listener:
            poll.register(self._listener.descriptor, select.POLLIN)
        while (exit_code := self._reap_children()) is None:
            for descriptor, events in poll.poll(_POLL_MILLISECONDS):
                if descriptor == supervisor_descriptor:
                    self._kill_descendants()
                    # A supervisor that was killed cannot remove the files.
                    remove_tree(self._scratch_directory.parent)
                    _exit_with_process_group()
                if events & select.POLLHUP:
                    poll.unregister(descriptor)
                elif descriptor == self._control.fileno():
                    self._go_offline()
                else:
                    self._answer_syscall()
        self._kill_descendants()
        if exit_code < 0:
            with suppress(OSError):
                signal.signal(-exit_code, signal.SIG_DFL)
            signal.raise_signal(-exit_code)
        os._exit(exit_code)

    def _answer_syscall(self) -> None:
        assert self._listener
        with suppress(FileNotFoundError):  # A signal has interrupted the call.
            syscall = self._listener.receive()
            try:
                is_allowed = self._policy.allows(syscall)
            except (OSError, ValueError, OverflowError):  # Its arguments cannot be read.
                is_allowed = False
            self._listener.respond(syscall, is_allowed)

    def _go_offline(self) -> None:
        request = self._control.recv(1)
        self._policy.is_offline = True
        for process_id in set(list_descendants()) - {self._script_process_id}:
            ancestry = get_ancestry(process_id)
            with suppress(OSError):
                for peer in close_process_connections(process_id, self._scratch_directory):
                    self._journal.append(Denial("network", peer, process_ids=ancestry))
        with suppress(OSError):
            self._control.send(request)

    def _reap_children(self) -> int | None:
        """Reap exited children. Return the script's exit code, or `None` if still running."""
        while True:
            process_id, status = os.waitpid(-1, os.WNOHANG)
            if process_id == self._script_process_id:
                return os.waitstatus_to_exitcode(status)
            if not process_id:
                return None

    def _kill_descendants(self) -> None:
        with suppress(ChildProcessError):
            while descendants := list_descendants():
                for process_id in descendants:
                    with suppress(ProcessLookupError):
                        os.kill(process_id, signal.SIGKILL)
                os.wait()


def _exit_with_process_group() -> NoReturn:
    """Kill this process group, the only record of the script's processes without /proc."""
    os.killpg(0, signal.SIGKILL)
    os._exit(1)
