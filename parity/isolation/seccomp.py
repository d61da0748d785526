"""Intercept system calls with seccomp, and allow or deny them from another process.

A filter is inherited by every thread and child process, and cannot be removed.
"""

import ctypes
import errno
import fcntl
import os
import platform
import re
import socket
import struct
import sys
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from parity.isolation.kernel import call_libc, forbid_new_privileges

_AUDIT_ARCHITECTURES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
# The numbers on x86_64 and on aarch64, which has no legacy calls.
SYSCALL_NUMBERS: dict[str, tuple[int, int | None]] = {
    "bind": (49, 200), "chdir": (80, 49), "chmod": (90, None), "chown": (92, None),
    "connect": (42, 203), "creat": (85, None), "fchmod": (91, 52), "fchmodat": (268, 53),
    "fchmodat2": (452, 452), "fchown": (93, 55), "fchownat": (260, 54), "fremovexattr": (199, 16),
    "fsetxattr": (190, 7), "futimesat": (261, None), "io_uring_setup": (425, 425),
    "kill": (62, 129), "lchown": (94, None), "link": (86, None), "linkat": (265, 37),
    "lremovexattr": (198, 15), "lsetxattr": (189, 6), "mkdir": (83, None), "mkdirat": (258, 34),
    "mknod": (133, None), "mknodat": (259, 33), "open": (2, None), "openat": (257, 56),
    "openat2": (437, 437), "reboot": (169, 142), "removexattr": (197, 14),
    "removexattrat": (466, 466), "rename": (82, None), "renameat": (264, 38),
    "renameat2": (316, 276), "rmdir": (84, None), "seccomp": (317, 277), "setxattr": (188, 5),
    "setxattrat": (463, 463), "socket": (41, 198), "symlink": (88, None), "symlinkat": (266, 36),
    "truncate": (76, 45), "unlink": (87, None), "unlinkat": (263, 35), "utime": (132, None),
    "utimensat": (280, 88), "utimes": (235, None),
}  # fmt: skip
_UNSUPPORTED = ("io_uring_setup", "openat2", "reboot", "removexattrat", "setxattrat")
"""The system calls that fail with `ENOSYS`, so that libraries use intercepted calls instead."""
OPEN_FLAGS_INDEX = {"open": 1, "openat": 2}
_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC

_LOAD_WORD, _JUMP_IF_EQUAL, _JUMP_IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_NUMBER_OFFSET, _ARCHITECTURE_OFFSET, _ARGUMENTS_OFFSET = 0, 4, 16
_ALLOW, _NOTIFY, _FAIL = 0x7FFF0000, 0x7FC00000, 0x00050000

_SET_MODE_FILTER = 1
_FLAG_TSYNC, _FLAG_SPEC_ALLOW, _FLAG_NEW_LISTENER, _FLAG_WAIT_KILLABLE_RECV = 1, 4, 8, 32
_IOCTL_RECEIVE, _IOCTL_SEND = 0xC0502100, 0xC0182101
_RESPONSE_FLAG_CONTINUE = 1
_NOTIFICATION = struct.Struct("=QIIiIQ6Q")
_KERNEL_WITH_CONTINUE = (5, 5)
_KERNEL_WITH_KILLABLE_WAIT = (5, 19)


class Syscall(NamedTuple):
    """An intercepted system call. Its thread is suspended until `Listener.respond` is called."""

    id: int
    thread_id: int
    name: str
    arguments: tuple[int, ...]

    def get_integer(self, index: int) -> int:
        """Return the argument at `index` as a C `int`."""
        return ctypes.c_int(self.arguments[index]).value

    def read_memory(self, index: int, size: int) -> bytes:
        """Read up to `size` bytes at the address in the argument at `index`."""
        memory = os.open(f"/proc/{self.thread_id}/mem", os.O_RDONLY)
        try:
            return os.pread(memory, size, self.arguments[index])
        finally:
            os.close(memory)


class Listener:
    """Receives the notifications of a filter that `intercept_syscalls` installed."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._names = {number: name for name, number in _get_syscall_numbers().items()}

    def receive(self) -> Syscall:
        """Return the next `Syscall`. Raise `FileNotFoundError` if a signal interrupted the call."""
        buffer = bytearray(_NOTIFICATION.size)
        fcntl.ioctl(self.descriptor, _IOCTL_RECEIVE, buffer)
        call_id, thread_id, _, number, _, _, *arguments = _NOTIFICATION.unpack(buffer)
        return Syscall(call_id, thread_id, self._names[number], tuple(arguments))

    def respond(self, syscall: Syscall, is_allowed: bool) -> None:
        """Let the kernel execute `syscall` if `is_allowed`, or else fail it with `EACCES`."""
        error, flags = (0, _RESPONSE_FLAG_CONTINUE) if is_allowed else (-errno.EACCES, 0)
        fcntl.ioctl(self.descriptor, _IOCTL_SEND, struct.pack("=QqiI", syscall.id, 0, error, flags))


def intercept_syscalls(names: Iterable[str]) -> int:
    """Return the descriptor of a `Listener` for the calls in `names`, or raise `OSError`.

    `open` and `openat` are intercepted only if their flags allow writing.
    """
    kernel = tuple(map(int, re.findall(r"\d+", platform.release())[:2]))
    if kernel < _KERNEL_WITH_CONTINUE:
        raise OSError("seccomp notifications require Linux 5.5")
    rules = {name: [_encode(_RETURN, _NOTIFY)] for name in names}
    for name in rules.keys() & OPEN_FLAGS_INDEX.keys():
        rules[name] = [
            _encode(_LOAD_WORD, _ARGUMENTS_OFFSET + 8 * OPEN_FLAGS_INDEX[name]),
            _encode(_JUMP_IF_ANY_BIT, _WRITE_FLAGS, skip_if_false=1),
            _encode(_RETURN, _NOTIFY),
            _encode(_RETURN, _ALLOW),
        ]
    rules |= {name: [_encode(_RETURN, _FAIL | errno.ENOSYS)] for name in _UNSUPPORTED}
    killable = _FLAG_WAIT_KILLABLE_RECV if kernel >= _KERNEL_WITH_KILLABLE_WAIT else 0
    return _install_filter(rules, _FLAG_NEW_LISTENER | killable)


def deny_network_sockets() -> None:
    """Fail `socket` for all families but `AF_UNIX`, in every thread. May raise `OSError`."""
    rule = [
        _encode(_LOAD_WORD, _ARGUMENTS_OFFSET),
        _encode(_JUMP_IF_EQUAL, socket.AF_UNIX, skip_if_false=1),
        _encode(_RETURN, _ALLOW),
        _encode(_RETURN, _FAIL | errno.EACCES),
    ]
    _install_filter({"socket": rule}, _FLAG_TSYNC)


def _install_filter(rules: Mapping[str, list[bytes]], flags: int) -> int:
    """Install a seccomp filter. `rules` maps call names to BPF code that ends in a return."""
    numbers = _get_syscall_numbers()
    program = [
        _encode(_LOAD_WORD, _ARCHITECTURE_OFFSET),
        _encode(_JUMP_IF_EQUAL, _AUDIT_ARCHITECTURES[platform.machine()], skip_if_true=1),
        _encode(_RETURN, _FAIL | errno.ENOSYS),
        _encode(_LOAD_WORD, _NUMBER_OFFSET),
    ]
    for name in sorted(rules.keys() & numbers.keys()):
        program += [_encode(_JUMP_IF_EQUAL, numbers[name], skip_if_false=len(rules[name]))]
        program += rules[name]
    program.append(_encode(_RETURN, _ALLOW))
    buffer = ctypes.create_string_buffer(b"".join(program))
    header = struct.pack("HP", len(program), ctypes.addressof(buffer))
    forbid_new_privileges()
    flags |= _FLAG_SPEC_ALLOW  # Without it, kernels before 5.16 slow the process down.
    return call_libc("syscall", numbers["seccomp"], _SET_MODE_FILTER, flags, header)


def _get_syscall_numbers() -> dict[str, int]:
    machine = platform.machine()
    if sys.platform != "linux" or machine not in _AUDIT_ARCHITECTURES:
        raise OSError(f"seccomp is not supported on {sys.platform} {machine}")
    index = list(_AUDIT_ARCHITECTURES).index(machine)
    return {name: number for name, row in SYSCALL_NUMBERS.items() if (number := row[index])}


def _encode(opcode: int, operand: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return struct.pack("=HBBI", opcode, skip_if_true, skip_if_false, operand)
