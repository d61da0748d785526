"""A copy-on-write view of all files that needs no namespace, and that several processes can use.

The view is a tree in the scratch directory. An unchanged entry is a *placeholder*: a symbolic link
to the original entry. A directory is *expanded* into one placeholder per entry before any entry
changes. The working directory is in the tree, so that child processes and native libraries access
the view through relative paths.
"""

import os
import re
import stat
import tempfile
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path
from typing import Any

from parity.isolation.file_overlay import FileOverlay, is_device
from parity.isolation.trees import copy_tree, remove_tree

SNAPSHOT_SUFFIX = ".snapshot"
"""The suffix of snapshot directories, below which the monitor denies writes."""
_PLACEHOLDER_PREFIX = "/./."
"""The link target prefix that distinguishes a placeholder from a user's symbolic link."""
_ABSOLUTE_PATH = re.compile(r"""(?<![^\s'"=<>@(])/[^\s'";|&<>)]+""")
_EAGER_COPY_BYTES = 256 * 2**20
_EAGER_COPY_ENTRIES = 5000


class ShadowTree(FileOverlay):
    """A `FileOverlay` stored in `root`, a child of `get_trees_directory(scratch_directory)`."""

    def __init__(self, scratch_directory: Path, root: Path) -> None:
        super().__init__(root)
        self._scratch_directory = scratch_directory
        self._project_directory = Path.cwd()

    @classmethod
    def create(cls, scratch_directory: Path) -> "ShadowTree":
        """Create a tree in `scratch_directory`, and move the working directory into the tree."""
        get_trees_directory(scratch_directory).mkdir()
        tree = cls(scratch_directory, scratch_directory)
        tree._create_root(Path("/"), Path.cwd())
        return tree

    def create_snapshot(self) -> Path:
        """Copy the tree's current state, and return the copy's path for `enter_branch`."""
        snapshot = Path(tempfile.mkdtemp(dir=self._scratch_directory))
        copy_tree(self.directory, snapshot)
        return snapshot.rename(snapshot.with_suffix(SNAPSHOT_SUFFIX))

    def delete_snapshot(self, snapshot: Path) -> None:
        remove_tree(snapshot.rename(snapshot.with_suffix("")))

    def enter_branch(self, snapshot: Path) -> None:
        """Move a forked process into a private view that starts from `snapshot`."""
        self._create_root(snapshot, Path(self.getcwd()))

    def copy_working_directory(self) -> None:
        """Replace the placeholders in the working directory with copies, breadth first.

        Without system call interception, a native library can write only to the copied files.
        """
        byte_count = entry_count = 0
        directories = deque([Path(self.getcwd())])
        while directories and entry_count < _EAGER_COPY_ENTRIES:
            directory = directories.popleft()
            for entry in list(self.expand_directory(directory).iterdir()):
                entry_count += 1
                name = directory / entry.name
                with suppress(OSError):
                    status = self.locate(name, follow=False).lstat()
                    if stat.S_ISDIR(status.st_mode):
                        is_scratch = name == self._scratch_directory.parent
                        if not entry.name.startswith(".") and not is_scratch:
                            directories.append(name)
                    elif byte_count + status.st_size <= _EAGER_COPY_BYTES:
                        byte_count += status.st_size
                        self.locate_writable(name, follow=False)

    def expand_directory(self, name: Path) -> Path:
        """Expand the absolute, link-free path `name`, and return its directory in the tree."""
        directory = self.directory
        for part, next_part in zip_longest(name.parts[1:], name.parts[2:]):
            directory /= part
            if source := _read_placeholder(directory):
                expanded = Path(tempfile.mkdtemp(dir=self.directory.parent))
                _create_placeholders(source, expanded, next_part)
                with suppress(OSError):  # Another process can expand it at the same time.
                    directory.unlink()
                    expanded.rename(directory)
        return directory

    def get_name(self, location: Path) -> Path:
        """Return `location` without its tree's root prefix, or unchanged if it is in no tree."""
        trees_directory = get_trees_directory(self._scratch_directory)
        if trees_directory not in location.parents:
            return location
        return Path("/", *location.relative_to(trees_directory).parts[1:])

    def translate_paths(self, text: str) -> str:
        """Prefix the tree's root to paths in `text` under the project or an expanded directory."""

        def translate(match: re.Match[str]) -> str:
            path = Path(match[0])
            in_project = text.startswith(f"{self._project_directory}/", match.start())
            if in_project or path == self._project_directory:
                return f"{self.directory}{match[0]}"
            with suppress(OSError):
                if len(path.parts) > 2 and self.directory in self.locate(path.parent).parents:
                    return f"{self.directory}{match[0]}"
            return match[0]

        return _ABSOLUTE_PATH.sub(translate, text)

    def getcwd(self) -> str:
        return str(self.get_name(Path.cwd()))

    def chdir(self, path: Any) -> None:
        name, location = self._resolve(self._get_directory_name(path), None, follow=True)
        is_direct = not location.is_dir() or self.is_scratch(location) or is_device(location)
        os.chdir(location if is_direct else self.expand_directory(name))

    def is_scratch(self, location: Path) -> bool:
        roots = self.directory, get_temporary_directory(self._scratch_directory)
        return any(map(location.is_relative_to, roots))

    def merge_directory(self, path: Any) -> Path:
        return self.locate(path)

    def _has_changes(self) -> bool:
        return True

    def _locate_root(self, root: Path) -> Path:
        return self.directory

    def _get_absolute_name(self, path: Path) -> Path:
        return self.get_name(path.absolute())

    def _get_latest_copy(self, location: Path) -> Path:
        return _read_placeholder(location) or location

    def _list_names(self, location: Path) -> list[str]:
        return [entry.name for entry in location.iterdir()]

    def _reserve_new_file(self, name: Path, location: Path) -> Path:
        self._record_change(name)
        return self.expand_directory(name.parent) / name.name

    def _register_copy(self, name: Path, location: Path, create: Callable[[Path], None]) -> Path:
        entry = self._reserve_new_file(name, location)
        with tempfile.TemporaryDirectory(dir=self.directory.parent) as directory:
            create(Path(directory, "copy"))
            if _read_placeholder(entry):  # Another process can copy it at the same time.
                Path(directory, "copy").replace(entry)
        return entry

    def _mark_deleted(self, name: Path, location: Path) -> None:
        self._reserve_new_file(name, location).unlink()

    def _create_root(self, source: Path, working_directory: Path) -> None:
        self.directory = Path(tempfile.mkdtemp(dir=get_trees_directory(self._scratch_directory)))
        _create_placeholders(source, self.directory)
        self.chdir(working_directory)


def get_trees_directory(scratch_directory: Path) -> Path:
    """Return the parent of the roots of all trees."""
    return scratch_directory / "trees"


def get_temporary_directory(scratch_directory: Path) -> Path:
    """Return the script's `TMPDIR`, which is outside the trees and writable by absolute path."""
    return scratch_directory / "tmp"


def _create_placeholders(source: Path, directory: Path, known_name: str | None = None) -> None:
    """Create a placeholder in `directory` for each entry of `source`. Links are copied unchanged.

    If `source` cannot be listed, as on hosts that hide their users, only `known_name` is created.
    """
    names = [known_name] if known_name and not os.access(source, os.R_OK) else os.listdir(source)  # noqa: PTH208
    for name in names:
        try:
            target = os.readlink(source / name)  # noqa: PTH115
        except OSError:
            target = f"{_PLACEHOLDER_PREFIX}{source / name}"
        (directory / name).symlink_to(target)
    directory.chmod(source.stat().st_mode | stat.S_IRWXU)


def _read_placeholder(location: Path) -> Path | None:
    try:
        target = os.readlink(location)  # noqa: PTH115  A `Path` would drop the prefix.
    except OSError:
        return None
    return Path(target) if target.startswith(f"{_PLACEHOLDER_PREFIX}/") else None
