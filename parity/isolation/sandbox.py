"""Start a script's process under the strongest protection that the kernel provides."""

import mmap
import os
import socket
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from parity.isolation import kernel, seccomp
from parity.isolation.connections import close_own_connections
from parity.isolation.descriptors import (
    OpenFile,
    capture_open_files,
    list_descriptors,
    reopen_file,
    select_still_open,
)
from parity.isolation.journal import Denial, Journal, Protection
from parity.isolation.monitor import Monitor
from parity.isolation.mount_overlay import MountOverlay
from parity.isolation.policy import FILE_SYSCALLS, OTHER_SYSCALLS
from parity.isolation.scratch_files import redirect_files_permanently
from parity.isolation.shadow_tree import ShadowTree, get_temporary_directory

JOURNAL_NAME = "journal"


class Snapshot(NamedTuple):
    directory: Path
    open_files: list[OpenFile]


class Sandbox:
    """The sandboxed process's API. The constructor confines this single-threaded process."""

    def __init__(
        self, scratch_directory: Path, journal: Journal, control: socket.socket, use_mounts: bool
    ) -> None:
        self.scratch_directory = scratch_directory
        self.journal = journal
        self.process_id = os.getpid()
        self._control = control
        self._offline_flag = mmap.mmap(-1, 1)  # Shared with forked processes.
        self._bypass_redirects: Callable[..., Any] = lambda function, *args: function(*args)
        self._view: MountOverlay | ShadowTree
        if use_mounts:
            self._view = MountOverlay(scratch_directory)
            with suppress(OSError):
                kernel.restrict_signals()
            listeners = _try_intercepting(OTHER_SYSCALLS)
            self.protection = Protection(True, True, bool(listeners))
        else:
            listeners = self._enter_shadow_tree()
        journal.append(self.protection)
        socket.send_fds(control, [b"\0"], listeners)
        for descriptor in listeners:
            os.close(descriptor)
        if isinstance(self._view, ShadowTree):
            self._bypass_redirects = redirect_files_permanently(self._view).call_overlay
        self._own_descriptors = set(list_descriptors())

    @property
    def is_offline(self) -> bool:
        return bool(self._offline_flag[0])

    def go_offline(self) -> None:
        """Block the network for all of the script's processes, including open connections."""
        if self.is_offline:
            return
        self._offline_flag[0] = 1
        for peer in close_own_connections(self.scratch_directory, shuts_down=True):
            self.journal.append(Denial("network", peer, process_ids=(os.getpid(),)))
        self._control.send(b"\0")
        self._control.recv(1)
        # A thread can have connected while the monitor was still allowing it.
        close_own_connections(self.scratch_directory, shuts_down=True)
        if not self.protection.intercepts_syscalls:
            with suppress(OSError):
                seccomp.deny_network_sockets()

    def get_real_path(self, path: str) -> str:
        """Return `path` as user code refers to it, without any `ShadowTree` prefix."""
        view = self._view
        return str(view.get_name(Path(path))) if isinstance(view, ShadowTree) else path

    def translate_argument(self, argument: Any) -> Any:
        """Return `argument` with its absolute paths mapped into the view, for a child process."""
        if not isinstance(self._view, ShadowTree) or argument is None:
            return argument
        if isinstance(argument, str | bytes | os.PathLike):
            return self._view.translate_paths(os.fsdecode(argument))
        return list(map(self.translate_argument, argument))

    def create_snapshot(self) -> Snapshot:
        """Return a `Snapshot` of the files and open descriptors. Must precede the `fork`."""
        directory = self._bypass_redirects(self._view.create_snapshot)
        return Snapshot(directory, capture_open_files(self._own_descriptors))

    def delete_snapshot(self, snapshot: Snapshot) -> None:
        self._bypass_redirects(self._view.delete_snapshot, snapshot.directory)

    def enter_branch(self, snapshot: Snapshot) -> None:
        """Give a forked process private files and file offsets, initialized from `snapshot`."""
        open_files = select_still_open(snapshot.open_files)
        self._bypass_redirects(self._view.enter_branch, snapshot.directory)
        for file in open_files:
            reopen_file(file)

    def _enter_shadow_tree(self) -> list[int]:
        tree = self._view = ShadowTree.create(self.scratch_directory)
        try:
            kernel.restrict_writes([self.scratch_directory.parent, Path("/dev")])
            restricts_writes = True
        except OSError:
            restricts_writes = False
        listeners = _try_intercepting([*OTHER_SYSCALLS, *FILE_SYSCALLS])
        self.protection = Protection(False, restricts_writes or bool(listeners), bool(listeners))
        if not listeners:
            tree.copy_working_directory()
        return listeners


def enter_sandbox(
    scratch_directory: Path, use_mounts: bool, supervisor_descriptor: int, peer_descriptor: int
) -> Sandbox:
    """Fork, and return the `Sandbox` in the child. The parent runs the child's `Monitor`.

    The monitor removes the parent of `scratch_directory` when `supervisor_descriptor` closes.
    """
    journal = Journal(scratch_directory / JOURNAL_NAME)
    temporary_directory = get_temporary_directory(scratch_directory)
    temporary_directory.mkdir()
    tempfile.tempdir = os.environ["TMPDIR"] = str(temporary_directory)
    with suppress(OSError):
        kernel.become_subreaper()
    # A failed attempt to mount leaves a process unusable, so each attempt forks again.
    use_mounts &= sys.platform == "linux"
    while True:
        monitor_end, script_end = socket.socketpair()
        process_id = os.fork()
        if not process_id:
            monitor_end.close()
            try:
                return Sandbox(scratch_directory, journal, script_end, use_mounts)
            except OSError as error:
                print(f"Cannot create the sandbox: {error}", file=sys.stderr, flush=True)
                os._exit(1)
        script_end.close()
        is_ready, descriptors, *_ = socket.recv_fds(monitor_end, 1, 1)
        if is_ready or not use_mounts:
            os.close(peer_descriptor)
            listener = seccomp.Listener(descriptors[0]) if descriptors else None
            monitor = Monitor(process_id, monitor_end, listener, scratch_directory, journal)
            monitor.run(supervisor_descriptor)
        monitor_end.close()
        os.waitpid(process_id, 0)
        use_mounts = False


def _try_intercepting(names: Sequence[str]) -> list[int]:
    """Intercept the system calls `names`. Return `[listener descriptor]`, or `[]` on failure."""
    try:
        return [seccomp.intercept_syscalls(names)]
    except OSError:
        return []
