"""Find and close the sockets that connect a script to another program or machine."""

import os
import signal
import socket
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from parity.isolation.descriptors import list_descriptors
from parity.isolation.kernel import call_libc

_PIDFD_OPEN, _PIDFD_GETFD = 434, 438
_LOCAL_FAMILIES = (socket.AF_UNSPEC, getattr(socket, "AF_NETLINK", socket.AF_UNSPEC))
_MULTIPROCESSING_PREFIX = "\0listener-"


def is_external(family: int, address: Any, scratch_directory: Path) -> bool:
    """Return whether `address` may belong to a process outside the script's process tree."""
    if family != socket.AF_UNIX:
        return family not in _LOCAL_FAMILIES
    name = os.fsdecode(address)
    return bool(name) and not name.startswith((_MULTIPROCESSING_PREFIX, f"{scratch_directory}/"))


def format_address(address: Any) -> str:
    if isinstance(address, tuple):
        return ":".join(str(part) for part in address[:2] if part is not None)
    return os.fsdecode(address).replace("\0", "@")


def is_socket_pair(descriptor: int) -> bool:
    """Return whether `descriptor` is a connected Unix socket whose peer has no name."""
    with suppress(OSError), _duplicate_socket(descriptor) as connection:
        return connection.family == socket.AF_UNIX and not connection.getpeername()
    return False


def close_own_connections(scratch_directory: Path, shuts_down: bool) -> list[str]:
    """Replace this process's external sockets with unconnected sockets, and return the peers.

    Reading from a replacement fails, whereas a shutdown alone would be read as end of file. If
    `shuts_down` is true, also shut the connections down for other processes that hold them.
    """
    peers = []
    for descriptor in list_descriptors():
        with suppress(OSError), _duplicate_socket(descriptor) as original:
            peer = _find_external_peer(original, scratch_directory)
            if peer is None:
                continue
            with _create_replacement(original) as replacement:
                os.set_blocking(replacement.fileno(), os.get_blocking(descriptor))
                os.dup2(replacement.fileno(), descriptor, inheritable=False)
            peers.append(peer)
            if shuts_down:
                original.shutdown(socket.SHUT_RDWR)
    return list(filter(None, peers))


def close_process_connections(process_id: int, scratch_directory: Path) -> Iterator[str]:
    """Shut down the external sockets of the descendant `process_id`, and yield the peers.

    Linux only. If access to an open internet socket is denied, as in Docker, kill the process.
    """
    for link in Path(f"/proc/{process_id}/fd").iterdir():
        with suppress(FileNotFoundError):
            target = str(link.readlink())
            if not target.startswith("socket:"):
                continue
            try:
                peer = _shut_down_socket(process_id, int(link.name), scratch_directory)
            except OSError:
                if target not in _list_open_internet_sockets():
                    continue
                os.kill(process_id, signal.SIGKILL)
                peer = f"the connections of process {process_id}"
            if peer:
                yield peer


def _shut_down_socket(process_id: int, number: int, scratch_directory: Path) -> str | None:
    process = call_libc("syscall", _PIDFD_OPEN, process_id, 0)
    try:
        descriptor = call_libc("syscall", _PIDFD_GETFD, process, number, 0)
    finally:
        os.close(process)
    with socket.socket(fileno=descriptor) as connection:
        peer = _find_external_peer(connection, scratch_directory)
        if peer is not None:
            with suppress(OSError):  # It takes effect on an unconnected UDP socket, but raises.
                connection.shutdown(socket.SHUT_RDWR)
    return peer


def _list_open_internet_sockets() -> set[str]:
    """Return the link targets of all UDP sockets, and of the TCP sockets that can still send."""
    tcp_states_that_send = ("01", "02", "03", "08", "0A")
    return {
        f"socket:[{fields[9]}]"
        for table in Path("/proc/net").glob("[tu][cd]p*")
        for fields in map(str.split, table.read_text().splitlines()[1:])
        if table.name.startswith("udp") or fields[3] in tcp_states_that_send
    }


def _find_external_peer(connection: socket.socket, scratch_directory: Path) -> str | None:
    """Return the peer address of `connection`: "" if unconnected, and `None` if internal."""
    try:
        address = connection.getpeername()
    except OSError:
        address = ""
    is_internal = not is_external(connection.family, address, scratch_directory)
    return None if is_internal else format_address(address)


def _duplicate_socket(descriptor: int) -> socket.socket:
    is_blocking = os.get_blocking(descriptor)
    if not stat.S_ISSOCK(os.fstat(descriptor).st_mode):
        raise OSError(f"descriptor {descriptor} is not a socket")
    duplicate = socket.socket(fileno=os.dup(descriptor))
    os.set_blocking(descriptor, is_blocking)  # A default timeout makes `socket` change the flag.
    return duplicate


def _create_replacement(original: socket.socket) -> socket.socket:
    """Return an unconnected socket, listening if `original` is, so no accept loop spins."""
    with suppress(OSError):
        if original.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
            listener = socket.socket(socket.AF_UNIX)
            listener.bind(f"{_MULTIPROCESSING_PREFIX}{os.urandom(8).hex()}")
            listener.listen()
            return listener
    return socket.socket()
