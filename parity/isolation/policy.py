"""Decide whether an intercepted system call may run."""

import os
import re
import signal
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from parity.isolation.connections import format_address, is_external
from parity.isolation.file_overlay import is_device
from parity.isolation.journal import Denial, Journal, Launch, Resource
from parity.isolation.processes import get_ancestry
from parity.isolation.seccomp import OPEN_FLAGS_INDEX, Syscall
from parity.isolation.shadow_tree import SNAPSHOT_SUFFIX, ShadowTree, get_trees_directory

_AT_FDCWD = -100
_AT_SYMLINK_NOFOLLOW = 0x100
_LINK_FLAGS_INDEX = {"fchmodat2": 3, "fchownat": 4, "utimensat": 3}
_NAME_SERVICE_SOCKET = re.compile("/nscd/|/systemd/userdb/|/sss/pipes/")
"""Matches the sockets that libc tries for a user lookup before falling back to /etc/passwd."""
_RETRY_SECONDS = 0.5
_PATH_MAX = 4096
_SOCKET_TYPE_MASK = 0xF
_SHARED_MEMORY = Path("/dev/shm")

_Access = Literal["create", "modify", "remove", "enter"]
"""The type of a path access. Only `modify` and `enter` resolve a final symbolic link."""


class _PathArgument(NamedTuple):
    access: _Access
    path_index: int | None
    descriptor_index: int | None = None


def _build_path_arguments() -> dict[str, list[_PathArgument]]:
    create, modify, remove = (_PathArgument(access, 0) for access in _WRITE_ACCESSES)
    create_at, modify_at, remove_at = (_PathArgument(access, 1, 0) for access in _WRITE_ACCESSES)
    create_target_at = _PathArgument("create", 3, 2)
    groups = {
        "mkdir mknod": [create],
        "mkdirat mknodat": [create_at],
        "open creat truncate chmod chown utime utimes setxattr removexattr": [modify],
        "openat fchmodat fchmodat2 fchownat futimesat utimensat": [modify_at],
        "fchmod fchown fsetxattr fremovexattr": [_PathArgument("modify", None, 0)],
        "unlink rmdir lchown lsetxattr lremovexattr": [remove],
        "unlinkat": [remove_at],
        "symlink": [_PathArgument("create", 1)],
        "symlinkat": [_PathArgument("create", 2, 1)],
        # Writing to a hard link would change its source.
        "link": [modify, _PathArgument("create", 1)],
        "linkat": [modify_at, create_target_at],
        "rename": [remove, _PathArgument("create", 1), _PathArgument("remove", 1)],
        "renameat renameat2": [remove_at, create_target_at, _PathArgument("remove", 3, 2)],
        "chdir": [_PathArgument("enter", 0)],
    }
    return {name: arguments for names, arguments in groups.items() for name in names.split()}


_WRITE_ACCESSES: tuple[_Access, ...] = ("create", "modify", "remove")
FILE_SYSCALLS = _build_path_arguments()
"""Maps each file system call to its path arguments. Intercepted only without `MountOverlay`."""
OTHER_SYSCALLS = ("bind", "connect", "kill", "socket")


class Policy:
    """Allows or denies system calls in the monitor, and records each denial in `journal`."""

    def __init__(self, scratch_directory: Path, journal: Journal) -> None:
        self.is_offline = False
        self._scratch_directory = scratch_directory
        self._journal = journal
        self._first_denial_times: dict[int, float] = {}
        self._real_shared_memory = set(_SHARED_MEMORY.glob("*"))

    def allows(self, syscall: Syscall) -> bool:
        resource: Resource
        if syscall.name in FILE_SYSCALLS:
            resource, target = "file", self._find_real_file(syscall)
        elif syscall.name == "kill":
            resource, target = "process", _find_foreign_process(syscall)
        else:
            resource, target = "network", self._find_external_address(syscall)
        if target:
            ancestry = get_ancestry(syscall.thread_id)
            self._journal.append(Denial(resource, target, process_ids=ancestry))
            if resource == "network":
                self._kill_if_retrying(ancestry)
        return target is None

    def _kill_if_retrying(self, ancestry: tuple[int, ...]) -> None:
        """Kill a launched program in `ancestry` that still retries after `_RETRY_SECONDS`."""
        launched = {launch.process_id for launch in self._journal.read(Launch)}
        for index, process_id in enumerate(ancestry):
            if process_id in launched:
                first_denial = self._first_denial_times.setdefault(process_id, time.monotonic())
                if time.monotonic() - first_denial > _RETRY_SECONDS:
                    for descendant in reversed(ancestry[: index + 1]):
                        os.kill(descendant, signal.SIGKILL)

    def _find_external_address(self, syscall: Syscall) -> str | None:
        """Return the address to deny, "" to deny `syscall` unrecorded, or `None` to allow it."""
        if not self.is_offline:
            return None
        if syscall.name == "socket":  # Only a stream socket cannot send without `connect`.
            is_stream = syscall.get_integer(1) & _SOCKET_TYPE_MASK == socket.SOCK_STREAM
            may_send = is_external(syscall.get_integer(0), "", self._scratch_directory)
            return "a DNS or UDP request" if may_send and not is_stream else None
        data = syscall.read_memory(1, syscall.get_integer(2))
        family = int.from_bytes(data[:2], sys.byteorder)
        address = _parse_address(family, data)
        if not is_external(family, address, self._scratch_directory):
            return None
        if syscall.name == "connect":
            target = format_address(address)
            return "" if _NAME_SERVICE_SOCKET.search(target) else target
        return None if family == socket.AF_UNIX else ""

    def _find_real_file(self, syscall: Syscall) -> str | None:
        changes_link_itself = _has_flag(syscall, _LINK_FLAGS_INDEX, _AT_SYMLINK_NOFOLLOW)
        for argument in FILE_SYSCALLS[syscall.name]:
            path = _read_path(syscall, argument)
            access = "remove" if changes_link_itself else argument.access
            if is_device(path) or self._is_safe(path, access):
                continue
            with suppress(OSError):
                self._copy_up(path, access, _has_flag(syscall, OPEN_FLAGS_INDEX, os.O_TRUNC))
            if access != "enter" and not self._is_safe(path, access):
                return str(_resolve_path(path, access))
        return None

    def _is_safe(self, path: Path, access: _Access) -> bool:
        """Return whether `access` to `path` affects only scratch files, or is certain to fail."""
        target = _resolve_path(path, access)
        if _SHARED_MEMORY in target.parents:  # `shm_open` and `sem_open` create files there.
            return self._real_shared_memory.isdisjoint((target, *target.parents))
        if self._scratch_directory.parent in target.parents:
            return not any(parent.suffix == SNAPSHOT_SUFFIX for parent in target.parents)
        if is_device(target) or not os.access(target.parent, os.F_OK):
            return True
        exists = os.path.lexists(target)
        return (access == "create" and exists) or (access == "remove" and not exists)

    def _copy_up(self, path: Path, access: _Access, truncates: bool) -> None:
        """Copy or expand the placeholders along `path`, if `path` is in a `ShadowTree`."""
        trees_directory = get_trees_directory(self._scratch_directory)
        if trees_directory not in path.parents:
            return
        root = trees_directory / path.relative_to(trees_directory).parts[0]
        tree = ShadowTree(self._scratch_directory, root)
        if access == "modify" and not path.is_dir():
            tree.locate_writable(path, keep=not truncates)
        else:
            tree.expand_directory(tree.resolve_name(path if _is_followed(access) else path.parent))


def _find_foreign_process(syscall: Syscall) -> str | None:
    process_id, signal_number = syscall.get_integer(0), syscall.get_integer(1)
    if not signal_number or not process_id or get_ancestry(abs(process_id)):
        return None
    return str(process_id) if Path(f"/proc/{abs(process_id)}").exists() else None


def _parse_address(family: int, data: bytes) -> tuple[str, int] | bytes:
    """Decode the `struct sockaddr` in `data` for the address family `family`."""
    if family == socket.AF_UNIX:
        return data[2:3] + data[3:].partition(b"\0")[0]
    port = int.from_bytes(data[2:4], "big")
    if family == socket.AF_INET:
        return socket.inet_ntop(family, data[4:8]), port
    if family == socket.AF_INET6:
        return socket.inet_ntop(family, data[8:24]), port
    return f"address family {family}".encode()


def _read_path(syscall: Syscall, argument: _PathArgument) -> Path:
    """Return the absolute path in `argument` of `syscall`, without resolving symbolic links."""
    name = ""
    if argument.path_index is not None and syscall.arguments[argument.path_index]:
        name = os.fsdecode(syscall.read_memory(argument.path_index, _PATH_MAX).partition(b"\0")[0])
    if name.startswith("/"):
        return Path(name)
    index = argument.descriptor_index
    descriptor = _AT_FDCWD if index is None else syscall.get_integer(index)
    base = "cwd" if descriptor == _AT_FDCWD else f"fd/{descriptor}"
    # The link of a pipe or a socket is relative, and so stays below /proc.
    return Path("/proc", Path(f"/proc/{syscall.thread_id}/{base}").readlink(), name)


def _resolve_path(path: Path, access: _Access) -> Path:
    if _is_followed(access):
        return Path(os.path.realpath(path))
    return Path(os.path.realpath(path.parent), path.name)


def _is_followed(access: _Access) -> bool:
    return access in ("modify", "enter")


def _has_flag(syscall: Syscall, flags_indices: dict[str, int], flag: int) -> bool:
    index = flags_indices.get(syscall.name)
    return index is not None and bool(syscall.arguments[index] & flag)
