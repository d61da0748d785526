"""Atomic file writes: a reader sees either the old content or the complete new content."""

import errno
import functools
import glob
import os
import stat
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from parity.core.errors import InputError

FilePath = str | os.PathLike[str]

_ACL_ATTRIBUTE = "system.posix_acl_access"
_CONTENT_ATTRIBUTES = ("security.capability", "security.evm", "security.ima")
"""The extended attributes that a write invalidates, and that are therefore not copied."""


class _Metadata(NamedTuple):
    status: os.stat_result
    extended_attributes: dict[str, bytes]


@contextmanager
def atomic_write(
    path: FilePath, series: str | None = None, overwrite: bool = True
) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` when the block exits without an exception.

    Abandoned temporary files for `path`, or for any file with the same `series`, are removed.

    Like an in-place write, the function resolves symbolic links, rejects a read-only file, and
    preserves the mode, owner, group, ACL and extended attributes where permitted. Other hard links
    to `path` keep the old content.
    """
    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        raise InputError(f"Cannot write {path}: it is not a regular file. Pass a file path.")
    stem = f".{series or target.name}."
    temp_path = target.with_name(f"{stem}{os.urandom(4).hex()}.tmp")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        metadata = _read_metadata(target)
        if metadata:
            _require_write_access(target)
        # Until it has the target's metadata, only its owner may read the temporary file.
        mode = metadata.status.st_mode & stat.S_IRUSR | stat.S_IWUSR if metadata else 0o666
        file = open(temp_path, "xb", opener=functools.partial(os.open, mode=mode))  # noqa: SIM115
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another path.") from error
    try:
        with ExitStack() as until_renamed:
            with file:
                with suppress(OSError):
                    until_renamed.enter_context(_lock_file(temp_path))
                for other in target.parent.glob(f"{glob.escape(stem)}{'[0-9a-f]' * 8}.tmp"):
                    _remove_if_abandoned(other)
                yield file
                file.flush()
                metadata = _read_metadata(target) or metadata  # It may have changed meanwhile.
                if metadata:
                    _apply_metadata(file.fileno(), metadata)
                os.fsync(file.fileno())
            if not overwrite:
                _create_exclusively(path)
            temp_path.replace(target)
    finally:
        temp_path.unlink(missing_ok=True)


def _require_write_access(target: Path) -> None:
    """Raise `PermissionError` if `target` is read-only, which a rename would not check."""
    if not os.access(target, os.W_OK, effective_ids=os.access in os.supports_effective_ids):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(target))


def _read_metadata(path: Path) -> _Metadata | None:
    """Return the status and readable extended attributes of `path`, or `None` if missing."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    extended_attributes = {}
    if sys.platform == "linux":
        with suppress(OSError):
            for name in set(os.listxattr(path)).difference(_CONTENT_ATTRIBUTES):
                with suppress(OSError):
                    extended_attributes[name] = os.getxattr(path, name)
    return _Metadata(status, extended_attributes)


def _apply_metadata(descriptor: int, metadata: _Metadata) -> None:
    """Apply `metadata` to `descriptor` where permitted, never granting additional access."""
    if sys.platform == "win32":
        return
    status = metadata.status
    extended_attributes = dict(metadata.extended_attributes)
    acl = extended_attributes.pop(_ACL_ATTRIBUTE, None)
    if sys.platform == "linux":
        for name, value in extended_attributes.items():
            with suppress(OSError):
                os.setxattr(descriptor, name, value)
        with suppress(OSError):
            os.removexattr(descriptor, _ACL_ATTRIBUTE)  # Inherited from the directory.
    # Separate calls, because a member of the group may set the group but not the owner.
    for user_id, group_id in ((-1, status.st_gid), (status.st_uid, -1)):
        with suppress(OSError):
            os.fchown(descriptor, user_id, group_id)
    new_status = os.fstat(descriptor)
    has_same_group = new_status.st_gid == status.st_gid
    mode = stat.S_IMODE(status.st_mode)
    if not has_same_group or new_status.st_uid != status.st_uid:
        mode &= ~(stat.S_ISUID | stat.S_ISGID)
    if acl is not None:
        # The group bits are the ACL's mask, and mean something else without it.
        if not (has_same_group and _set_acl(descriptor, acl)):
            mode &= stat.S_IRWXU
    elif not has_same_group:
        # Users move between "group" and "other", so both get only the bits that both had.
        common_bits = mode >> 3 & mode & stat.S_IRWXO
        mode = mode & stat.S_IRWXU | common_bits << 3 | common_bits
    with suppress(OSError):  # Some file systems, such as FAT, have no modes.
        os.fchmod(descriptor, mode)


def _set_acl(descriptor: int, acl: bytes) -> bool:
    """Set `acl` on `descriptor`, and return whether the call succeeded."""
    if sys.platform == "linux":
        with suppress(OSError):
            os.setxattr(descriptor, _ACL_ATTRIBUTE, acl)
            return True
    return False


def _create_exclusively(path: FilePath) -> None:
    """Create `path` exclusively, so that only one of two concurrent writers succeeds."""
    try:
        Path(path).resolve().touch(exist_ok=False)
    except FileExistsError:
        check_output_path(path, overwrite=False)


@contextmanager
def _lock_file(temp_path: Path) -> Iterator[None]:
    """Lock `temp_path` until the block or process ends. On Windows, being open suffices."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    descriptor = os.open(temp_path, os.O_WRONLY)  # Like its target, it may be write-only.
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


def _remove_if_abandoned(temp_path: Path) -> None:
    with suppress(OSError):
        status = temp_path.stat()
        is_being_created = not status.st_size and time.time() - status.st_mtime < 60
        if not is_being_created:
            with _lock_file(temp_path):
                temp_path.unlink()


def check_output_path(path: FilePath, overwrite: bool) -> None:
    """Raise `InputError` if `path` exists, unless `overwrite` is set."""
    if Path(path).exists() and not overwrite:
        raise InputError(f"{path} exists. To replace it, pass --overwrite (overwrite=True).")
