"""Reopen the open files of a forked process, so that their offsets are independent.

After `fork`, parent and child use the same file offsets, so each would consume the other's data.
"""

import fcntl
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_MACOS_PATH_LENGTH = 1024
_SHARED_MEMORY_PREFIXES = ("/dev/shm/", "/memfd:")


class OpenFile(NamedTuple):
    """The state of a descriptor for a regular file or a directory."""

    descriptor: int
    path: Path | None
    """The file's path, or `None` if the file has been deleted or replaced."""
    flags: int
    offset: int
    status: os.stat_result


def list_descriptors() -> dict[int, os.stat_result]:
    """Return the status of each open descriptor of this process."""
    statuses = {}
    for entry in Path("/dev/fd").iterdir():
        with suppress(OSError):
            statuses[int(entry.name)] = os.fstat(int(entry.name))
    return statuses


def capture_open_files(excluded: Collection[int]) -> list[OpenFile]:
    """Return the state of the open files, except descriptors in `excluded`, before a `fork`."""
    open_files = []
    for descriptor, status in list_descriptors().items():
        is_seekable = stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)
        if descriptor in excluded or not is_seekable:
            continue
        with suppress(OSError):
            path = _get_path(descriptor)
            is_linked = path.exists() and os.path.samestat(path.stat(), status)
            if is_linked or not str(path).startswith(_SHARED_MEMORY_PREFIXES):
                flags = fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND)
                offset = os.lseek(descriptor, 0, os.SEEK_CUR)
                linked_path = path if is_linked else None
                open_files.append(OpenFile(descriptor, linked_path, flags, offset, status))
    return open_files


def select_still_open(files: Iterable[OpenFile]) -> list[OpenFile]:
    """Return the `files` that no fork handler has closed, as Matplotlib's closes its fonts."""
    statuses = list_descriptors()
    return [
        file
        for file in files
        if file.descriptor in statuses and os.path.samestat(statuses[file.descriptor], file.status)
    ]


def reopen_file(file: OpenFile) -> None:
    """Open `file` again in the current view of the file system, under the same descriptor."""
    link = Path(f"/dev/fd/{file.descriptor}")
    if file.path or file.flags == os.O_RDONLY:
        reopened = os.open(file.path or link, file.flags)
    else:
        with tempfile.NamedTemporaryFile() as copy, link.open("rb") as original:
            shutil.copyfileobj(original, copy)
            reopened = os.open(copy.name, file.flags)
    os.lseek(reopened, file.offset, os.SEEK_SET)
    os.dup2(reopened, file.descriptor, os.get_inheritable(file.descriptor))
    os.close(reopened)


def _get_path(descriptor: int) -> Path:
    if sys.platform == "darwin":
        buffer = fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(_MACOS_PATH_LENGTH))
        return Path(os.fsdecode(buffer.partition(b"\0")[0]))
    return Path(f"/proc/self/fd/{descriptor}").readlink()
