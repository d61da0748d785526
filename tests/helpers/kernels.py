"""Simulate a kernel with fewer features, or an unprivileged user, in the current process."""

import ctypes
import errno
import os
import platform
import struct
import sys
from pathlib import Path
from typing import NamedTuple

from parity.isolation.kernel import call_libc, forbid_new_privileges

NOBODY = 65534
_SYSCALL_NUMBERS = {
    "x86_64": {"unshare": 272, "seccomp": 317, "pidfd_getfd": 438, "landlock": 444},
    "aarch64": {"unshare": 97, "seccomp": 277, "pidfd_getfd": 438, "landlock": 444},
}


class Kernel(NamedTuple):
    denied_syscalls: tuple = ()
    is_unprivileged: bool = False

    def apply(self, scratch_directory):
        if self.is_unprivileged and os.geteuid() == 0:
            # The other worker is already creating and deleting files in its own subdirectory.
            shared_paths = scratch_directory.parent, *scratch_directory.parent.glob("*.log")
            trees = scratch_directory, Path.cwd().parent
            _become_nobody([*shared_paths, *trees, *(p for tree in trees for p in tree.rglob("*"))])
        if self.denied_syscalls:
            _deny_syscalls(self.denied_syscalls)


KERNELS = {
    "default": Kernel(),
    "unprivileged": Kernel(is_unprivileged=True),
    # Docker's default seccomp profile denies these two syscalls.
    "no namespaces": Kernel(("unshare", "pidfd_getfd")),
    "unprivileged, no namespaces": Kernel(("unshare",), is_unprivileged=True),
    "seccomp only": Kernel(("unshare", "landlock")),
    "no seccomp": Kernel(("seccomp",)),
    "landlock only": Kernel(("unshare", "seccomp")),
    "nothing": Kernel(("unshare", "seccomp", "landlock")),
}


def _deny_syscalls(names):
    load_number, jump_if_equal, return_value = 0x20, 0x15, 0x06
    program = [(load_number, 0, 0, 0)]
    for name in names:
        program.append((jump_if_equal, 0, 1, _SYSCALL_NUMBERS[platform.machine()][name]))
        program.append((return_value, 0, 0, 0x50000 | errno.EPERM))
    program.append((return_value, 0, 0, 0x7FFF0000))
    buffer = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *row) for row in program))
    forbid_new_privileges()
    set_seccomp, filter_mode = 22, 2
    header = struct.pack("HP", len(program), ctypes.addressof(buffer))
    call_libc("prctl", set_seccomp, filter_mode, header, 0, 0)


def _become_nobody(owned_paths):
    for path in owned_paths:
        if not path.name.startswith("foreign"):
            os.lchown(path, NOBODY, NOBODY)
    _expose_directories([Path(sys.base_prefix), Path(sys.prefix), Path(__file__).parents[2]])
    os.environ["HOME"] = str(Path.cwd().parent)
    os.setgroups([])
    os.setgid(NOBODY)
    os.setuid(NOBODY)
    set_dumpable = 4  # As after `exec`.
    call_libc("prctl", set_dumpable, 1, 0, 0, 0)


def _expose_directories(directories):
    """Make `directories` accessible to all users through a private mount namespace."""
    new_namespace, recursive_private, bind = 0x20000, 16384 | 1 << 18, 4096
    directories = {directory.resolve() for directory in directories}
    private = {
        parent
        for directory in directories
        for parent in directory.parents
        if not parent.stat().st_mode & 0o001
    }
    if not private:
        return
    call_libc("unshare", new_namespace)
    call_libc("mount", b"none", b"/", None, recursive_private, None)
    sources = {directory: os.open(directory, os.O_RDONLY) for directory in sorted(directories)}
    for parent in private:
        call_libc("mount", b"tmpfs", bytes(parent), b"tmpfs", 0, b"mode=755")
    for directory, descriptor in sources.items():
        if not directory.exists():
            directory.mkdir(parents=True)
            source = f"/proc/self/fd/{descriptor}".encode()
            call_libc("mount", source, bytes(directory), None, bind, None)
        os.close(descriptor)
