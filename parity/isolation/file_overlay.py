"""A copy-on-write view of the file system. Its methods replace the same-named functions of `os`."""

import errno
import os
import shutil
import stat
import sysconfig
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any

_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_MAX_LINK_DEPTH = 40
_LIBRARIES = tuple(f"{Path(sysconfig.get_path(root)).resolve()}/" for root in ("stdlib", "purelib"))


class FileOverlay:
    """An overlay that copies each file into `directory` before its first modification.

    A deleted file is mapped to a nonexistent path in `directory`. A "name" is the path that user
    code passes, and a "location" is the path that stores the content. New files are created at
    their requested paths, so that compilers, imports and native readers find them.
    """

    def __init__(self, directory: Path | None = None) -> None:
        self.directory = directory or Path(tempfile.mkdtemp(prefix="parity-")).resolve()
        self._changes_libraries = False
        self._copies: dict[Path, Path] = {}
        self._created: set[Path] = set()
        self._open_directories: dict[tuple[int, int], Path] = {}
        self._lock = threading.RLock()

    def discard(self) -> None:
        for path in [*self._created, self.directory]:
            if _is_real_directory(path):
                shutil.rmtree(path, ignore_errors=True)
            else:
                with suppress(OSError):
                    path.unlink()

    def is_scratch(self, location: Path) -> bool:
        """Return whether `location` may be modified directly."""
        return location in self._created or location.is_relative_to(self.directory)

    def resolve_name(self, path: Any) -> Path:
        """Return the absolute name of `path`, with all symbolic links resolved."""
        return self._resolve(path, None, follow=True)[0]

    def locate(self, path: Any, dir_fd: int | None = None, follow: bool = True) -> Path:
        """Return the location that stores `path`. `follow` resolves a final symbolic link."""
        return self._resolve(path, dir_fd, follow)[1]

    def merge_directory(self, path: Any) -> Path:
        """Return an on-disk directory, for reading only, with the overlay's view of `path`."""
        location = self.locate(path)
        if not any(location in changed.parents for changed in list(self._copies)):
            return location
        merged = Path(tempfile.mkdtemp(dir=self.directory))
        for name in self._list_names(location):
            (merged / name).symlink_to(self.merge_directory(location / name))
        return merged

    def locate_writable(
        self, path: Any, dir_fd: int | None = None, follow: bool = True, keep: bool = True
    ) -> Path:
        """Return a writable location for `path`. `keep` preserves the existing content."""
        with self._lock:
            name, location = self._resolve(path, dir_fd, follow)
            if self.is_scratch(location) or is_device(location):
                return location
            if not os.path.lexists(location):
                has_parent = location.parent.is_dir()
                return self._reserve_new_file(name, location) if has_parent else location
            if not location.is_symlink() and not location.is_file():
                return location

            def create_copy(copy: Path) -> None:
                if keep or location.is_symlink():
                    shutil.copy2(location, copy, follow_symlinks=False)
                else:
                    copy.touch()
                    shutil.copymode(location, copy)

            return self._register_copy(name, location, create_copy)

    def read(self, function: Callable[..., Any], path: Any, *args: Any, **options: Any) -> Any:
        """Call the read-only `os` function `function`, such as `stat`, on the view of `path`."""
        if not self._has_changes() or isinstance(path, int) or self._is_library_path(path):
            return function(path, *args, **options)
        follow = options.get("follow_symlinks", function.__name__ not in ("lstat", "readlink"))
        return function(self.locate(path, options.pop("dir_fd", None), follow), *args, **options)

    def change(self, function: Callable[..., Any], path: Any, *args: Any, **options: Any) -> Any:
        """Call the modifying `os` function `function`, such as `chmod`, on a copy of `path`."""
        if isinstance(path, int):
            return function(path, *args, **options)
        follow = options.get("follow_symlinks", True)
        location = self.locate_writable(path, options.pop("dir_fd", None), follow)
        if location.is_dir() and not self.is_scratch(location):
            return None  # An original directory keeps its mode and times.
        return function(location, *args, **options)

    def open(self, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> int:
        follow = not flags & getattr(os, "O_NOFOLLOW", 0)
        if flags & os.O_EXCL and flags & os.O_CREAT:
            return os.open(self._locate_new(path, dir_fd), flags, mode)
        if flags & _WRITE_FLAGS:
            keep = not flags & os.O_TRUNC
            return os.open(self.locate_writable(path, dir_fd, follow, keep), flags, mode)
        name, location = self._resolve(path, dir_fd, follow)
        descriptor = os.open(location, flags, mode)
        if location.is_dir():
            self._open_directories[_get_file_id(descriptor)] = name
        return descriptor

    def mkdir(self, path: Any, mode: int = 0o777, *, dir_fd: int | None = None) -> None:
        self._locate_new(path, dir_fd).mkdir(mode)

    def symlink(self, src: Any, dst: Any, *args: Any, dir_fd: Any = None, **options: Any) -> None:
        self._locate_new(dst, dir_fd).symlink_to(src, *args, **options)

    def link(
        self, src: Any, dst: Any, *, src_dir_fd: Any = None, dst_dir_fd: Any = None, **_: Any
    ) -> None:
        """Copy `src` to `dst`, because a write to a hard link would modify `src`."""
        shutil.copy2(self.locate(src, src_dir_fd), self._locate_new(dst, dst_dir_fd))

    def unlink(self, path: Any, *, dir_fd: int | None = None) -> None:
        name, location = self._resolve(path, dir_fd, follow=False)
        if stat.S_ISDIR(location.lstat().st_mode):
            raise _create_error(errno.EISDIR, path)
        self._delete(name, location, Path.unlink)

    def rmdir(self, path: Any, *, dir_fd: int | None = None) -> None:
        name, location = self._resolve(path, dir_fd, follow=False)
        if not stat.S_ISDIR(location.lstat().st_mode):
            raise _create_error(errno.ENOTDIR, path)
        if self._list_names(location):
            raise _create_error(errno.ENOTEMPTY, path)
        self._delete(name, location, shutil.rmtree)

    def replace(
        self, src: Any, dst: Any, *, src_dir_fd: Any = None, dst_dir_fd: Any = None
    ) -> None:
        source, source_location = self._resolve(src, src_dir_fd, follow=False)
        target, target_location = self._resolve(dst, dst_dir_fd, follow=False)
        is_directory = stat.S_ISDIR(source_location.lstat().st_mode)
        if source == target:
            return
        if target.is_relative_to(source):
            raise _create_error(errno.EINVAL, dst)
        if is_directory:
            if os.path.lexists(target_location):
                self.rmdir(target)
            self.mkdir(target)
            for name in self._list_names(source_location):
                self.replace(source / name, target / name)
            self.rmdir(source)
            return
        if _is_real_directory(target_location):
            raise _create_error(errno.EISDIR, dst)
        source_location = self.locate_writable(source, follow=False)
        target_location = self.locate_writable(target, follow=False, keep=False)
        if not self.is_scratch(source_location) or not self.is_scratch(target_location):
            code = errno.EPERM if target_location.parent.is_dir() else errno.ENOENT
            raise _create_error(code, dst)
        # The copies can be on another disk, and a copy would write through a link.
        target_location.unlink(missing_ok=True)
        shutil.move(source_location, target_location)
        self._created.discard(source_location)

    def listdir(self, path: Any = None) -> list[Any]:
        if not self._has_changes():
            return os.listdir(path)  # noqa: PTH208
        names = self._list_names(self.locate(self._get_directory_name(path)))
        return [os.fsencode(name) for name in names] if isinstance(path, bytes) else list(names)

    def scandir(self, path: Any = None) -> Any:
        if not self._has_changes():
            return os.scandir(path)
        directory = self._get_directory_name(path)
        prefix = "" if isinstance(path, int) else directory
        return _Entries(
            _Entry(name, os.path.join(prefix, name), Path(*map(os.fsdecode, (directory, name))))  # noqa: PTH118
            for name in self.listdir(path)
        )

    def getcwd(self) -> str:
        return os.getcwd()  # noqa: PTH109

    def chdir(self, path: Any) -> None:
        self.read(os.chdir, path)

    def _has_changes(self) -> bool:
        return bool(self._copies)

    def _locate_root(self, root: Path) -> Path:
        return root

    def _get_absolute_name(self, path: Path) -> Path:
        return path.absolute()

    def _is_library_path(self, path: Any) -> bool:
        """Return whether `path` is in an unmodified library. This speeds up `inspect.stack`."""
        if self._changes_libraries or not isinstance(path, str) or os.pardir in path:
            return False
        return any(path.startswith(root) or root.startswith(f"{path}/") for root in _LIBRARIES)

    def _get_directory_name(self, path: Any) -> Any:
        if not isinstance(path, int):
            return os.curdir if path is None else path
        name = self._open_directories.get(_get_file_id(path))
        return name or Path(f"/proc/self/fd/{path}").readlink()

    def _list_names(self, location: Path) -> list[str]:
        new = (child for child in list(self._copies) if child.parent == location)
        children = dict.fromkeys([*location.iterdir(), *new])
        return [child.name for child in children if not self._is_deleted(child)]

    def _is_deleted(self, location: Path) -> bool:
        return location in self._copies and not os.path.lexists(self._get_latest_copy(location))

    def _get_latest_copy(self, location: Path) -> Path:
        while location in self._copies:
            location = self._copies[location]
        return location

    def _reserve_new_file(self, name: Path, location: Path) -> Path:
        self._created.add(location)
        return location

    def _register_copy(self, name: Path, location: Path, create: Callable[[Path], None]) -> Path:
        """Call `create` to write a copy of `location`, register the copy and return its path."""
        copy = self._allocate_copy_path(location)
        create(copy)
        self._copies[location] = copy
        return copy

    def _mark_deleted(self, name: Path, location: Path) -> None:
        self._copies[location] = self._allocate_copy_path(location)

    def _record_change(self, name: Path) -> None:
        self._changes_libraries |= str(name).startswith(_LIBRARIES)

    def _locate_new(self, path: Any, dir_fd: int | None) -> Path:
        if os.path.lexists(self.locate(path, dir_fd, follow=False)):
            raise _create_error(errno.EEXIST, path)
        return self.locate_writable(path, dir_fd, follow=False)

    def _delete(self, name: Path, location: Path, delete: Callable[[Path], None]) -> None:
        if self.is_scratch(location):
            delete(location)
            self._created.discard(location)
        else:
            self._mark_deleted(name, location)

    def _allocate_copy_path(self, location: Path) -> Path:
        self._record_change(location)
        # The copy keeps the filename, which some formats store.
        return Path(tempfile.mkdtemp(dir=self.directory), location.name)

    def _resolve(self, path: Any, dir_fd: int | None, follow: bool) -> tuple[Path, Path]:
        """Return the absolute name of `path` without links, and its location."""
        requested = Path(os.fsdecode(path))
        if not os.fspath(path):
            raise _create_error(errno.ENOENT, path)
        if dir_fd is not None and not requested.is_absolute():
            requested = self._get_directory_name(dir_fd) / requested
        parts = list(self._get_absolute_name(requested).parts)
        names = [Path(parts.pop(0))]
        locations = [self._locate_root(names[0])]
        links = 0
        while parts:
            part = parts.pop(0)
            if part == os.pardir:
                names = names[:-1] or names
                locations = locations[:-1] or locations
                continue
            location = self._get_latest_copy(locations[-1] / part)
            may_follow = follow or bool(parts)  # `follow` is only about the last component.
            if may_follow and not is_device(location) and location.is_symlink():
                links += 1
                if links > _MAX_LINK_DEPTH:
                    raise _create_error(errno.ELOOP, path)
                parts = [*self._get_absolute_name(names[-1] / location.readlink()).parts, *parts]
                names = [Path(parts.pop(0))]
                locations = [self._locate_root(names[0])]
            else:
                names.append(names[-1] / part)
                locations.append(location)
        return names[-1], locations[-1]


class _Entry:
    """An `os.DirEntry` substitute whose methods call the redirected `os` functions."""

    def __init__(self, name: Any, path: Any, full_path: Path) -> None:
        self.name = name
        self.path = path
        self._full_path = full_path.absolute()

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return self._full_path.stat(follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return self._full_path.lstat().st_ino

    def is_symlink(self) -> bool:
        return self._full_path.is_symlink()

    def is_junction(self) -> bool:
        return False

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._full_path.is_dir() and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._full_path.is_file() and (follow_symlinks or not self.is_symlink())


class _Entries(Iterator[_Entry]):
    def __init__(self, entries: Iterable[_Entry]) -> None:
        self._entries = iter(entries)

    def __next__(self) -> _Entry:
        return next(self._entries)

    def __enter__(self) -> "_Entries":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())


def is_device(path: PurePath) -> bool:
    """Return whether `path` is in /dev (except /dev/shm) or /proc, where links are special."""
    return path.parts[1:2] in (("dev",), ("proc",)) and path.parts[2:3] != ("shm",)


def _is_real_directory(location: Path) -> bool:
    return location.is_dir() and not location.is_symlink()


def _get_file_id(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_dev, status.st_ino


def _create_error(code: int, path: Any) -> OSError:
    return OSError(code, os.strerror(code), os.fspath(path))
