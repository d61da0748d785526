"""Copy and remove scratch directory trees, without dereferencing symbolic links."""

import errno
import os
import shutil
import stat
from contextlib import suppress
from pathlib import Path


def copy_tree(source: Path, target: Path) -> None:
    """Copy `source` into the existing directory `target`, skipping concurrently deleted files."""
    try:
        shutil.copytree(
            source, target, symlinks=True, copy_function=_copy_entry, dirs_exist_ok=True
        )
    except shutil.Error as error:
        if any(os.strerror(errno.ENOENT) not in reason for *_, reason in error.args[0]):
            raise


def remove_tree(directory: Path) -> None:
    """Remove `directory`, including read-only subdirectories, and ignore errors.

    `TemporaryDirectory` is unsuitable: before Python 3.11.8 it changes the mode of link targets.
    """
    for parent, subdirectories, _ in os.walk(directory):
        for name in subdirectories:
            with suppress(OSError):
                if not Path(parent, name).is_symlink():
                    Path(parent, name).chmod(stat.S_IRWXU)
    shutil.rmtree(directory, ignore_errors=True)


def _copy_entry(source: str, target: str) -> None:
    """Copy `source` to `target`, recreating special files such as overlayfs whiteouts."""
    status = os.lstat(source)
    if stat.S_ISREG(status.st_mode):
        shutil.copy2(source, target)
    else:
        os.mknod(target, status.st_mode, status.st_rdev)
