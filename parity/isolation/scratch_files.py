"""Redirect the file writes of user code to an overlay, so that the original files are unchanged.

This module patches Python's file functions and the functions listed in `native_calls`. Child
processes and other native code are not affected.
"""

import builtins
import io
import os
import sys
import threading
from abc import ABCMeta
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from types import ModuleType
from typing import IO, Any

from parity.core.import_hooks import call_if_imported, call_on_import
from parity.core.patching import find_imported, patched
from parity.isolation.file_overlay import FileOverlay
from parity.isolation.native_calls import redirect_native_calls
from parity.isolation.open_files import list_file_handlers, redirect_to_copy, restore_log_streams

_READING = ("stat", "lstat", "access", "readlink", "listxattr", "getxattr")
_CHANGING = ("chmod", "chown", "utime", "truncate", "setxattr")
_REPLACED = (
    "chdir", "getcwd", "link", "listdir", "mkdir", "open", "replace", "rmdir", "scandir", "symlink",
    "unlink",
)  # fmt: skip
# Classes that copy functions of `os` as they are defined, in Python 3.10 and 3.13.
_COPYING_CLASSES = (("pathlib", "_NormalAccessor"), ("glob", "_StringGlobber"))


class _DepthCounter:
    """Counts nested `with` blocks. `@contextmanager` would be too slow for every call."""

    depth = 0

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *_: object) -> None:
        self.depth -= 1


class ScratchFiles:
    """Routes the file calls of user code to the overlay."""

    def __init__(self, overlay: FileOverlay) -> None:
        self._overlay = overlay
        self._nesting = _DepthCounter()
        self._thread = threading.current_thread()
        self._earlier_threads = set(threading.enumerate())
        self._inside_overlay: set[int] = set()
        self._ended = False

    def active(self) -> AbstractContextManager[None]:
        """Return the context manager that must enclose each call of user code."""
        return self._nesting

    def map_path(self, path: Any, writing: bool) -> str:
        """Return the overlay location of `path` for native code. `writing` makes it writable."""
        if not self.applies():
            return os.fsdecode(path)
        find = self._overlay.locate_writable if writing else self._overlay.locate
        return str(self.call_overlay(find, path))

    def map_directory(self, path: Any) -> str:
        """Return a directory with the overlay's view of `path`, for a native reader."""
        return str(self.call_overlay(self._overlay.merge_directory, path))

    def applies(self) -> bool:
        """Return whether calls from the current thread are redirected now."""
        if self._ended or threading.get_ident() in self._inside_overlay:
            return False
        thread = threading.current_thread()
        if thread is self._thread:
            return self._nesting.depth > 0
        # A thread that saves in the background outlives the call that started it.
        return thread not in self._earlier_threads

    def call_overlay(self, method: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        """Call `method` with redirection suspended for the current thread."""
        self._inside_overlay.add(threading.get_ident())
        try:
            return method(*args, **options)
        finally:
            self._inside_overlay.discard(threading.get_ident())


class Redirect:
    """A replacement for a builtin file function. Like a builtin, it does not bind as a method."""

    def __init__(
        self, scratch: ScratchFiles, original: Callable[..., Any], replacement: Callable[..., Any]
    ) -> None:
        self.original = original
        self._scratch = scratch
        self._replacement = replacement
        self.__name__ = getattr(original, "__name__", "")

    def __call__(self, /, *args: Any, **options: Any) -> Any:
        if self._scratch.applies():
            return self._replacement(*args, **options)
        return self.original(*args, **options)

    # `shutil` looks functions up in sets such as `os.supports_follow_symlinks`.
    def __eq__(self, other: object) -> bool:
        return unwrap_redirect(self) is unwrap_redirect(other)

    def __hash__(self) -> int:
        return hash(self.original)


class _RedirectClass(ABCMeta):
    """The metaclass of a replacement class. Instances of the original pass `isinstance`."""

    def __instancecheck__(cls, instance: object) -> bool:
        return cls.__subclasscheck__(type(instance))

    def __subclasscheck__(cls, subclass: type) -> bool:
        return unwrap_redirect(cls) in subclass.__mro__


def unwrap_redirect(value: Any) -> Any:
    """Return the builtin that `value` replaces, or `value` if it is not a redirect."""
    while _is_redirect(value):
        value = value.original
    return value


def _is_redirect(value: object) -> bool:
    if type(value) is _RedirectClass:
        return "original" in vars(value)  # A subclass that the user makes only inherits it.
    return type(value) is Redirect


@contextmanager
def isolate_files(open_files: Iterable[IO[Any]] = ()) -> Iterator[ScratchFiles]:
    """Yield a `ScratchFiles`. On exit, undo all writes under `active()` or to `open_files`."""
    files = [file for file in open_files if not file.closed]
    for file in files:
        file.flush()
    with ExitStack() as undo:
        overlay = FileOverlay()
        undo.callback(overlay.discard)
        for file in files:
            undo.enter_context(redirect_to_copy(file, overlay))
        streams = {handler: handler.stream for handler in list_file_handlers()}
        undo.callback(restore_log_streams, streams, overlay)
        scratch = ScratchFiles(overlay)
        _redirect_functions(scratch, overlay, undo)
        redirect_native_calls(scratch, undo, call_if_imported)
        undo.enter_context(patched(sys, dont_write_bytecode=True))
        undo.callback(setattr, scratch, "_ended", True)
        yield scratch


def redirect_files_permanently(overlay: FileOverlay) -> ScratchFiles:
    """Redirect the file functions of all threads to `overlay` until this process ends."""
    scratch = ScratchFiles(overlay)
    _redirect_functions(scratch, overlay, ExitStack())
    redirect_native_calls(scratch, ExitStack(), call_on_import)
    scratch.active().__enter__()
    return scratch


def _redirect_functions(scratch: ScratchFiles, overlay: FileOverlay, undo: ExitStack) -> None:
    methods = {name: getattr(overlay, name) for name in _REPLACED}
    methods.update(remove=overlay.unlink, rename=overlay.replace)
    for name in (*_READING, *_CHANGING):
        if hasattr(os, name):
            method = overlay.read if name in _READING else overlay.change
            methods[name] = partial(method, getattr(os, name))
    redirects: list[Any] = [
        Redirect(scratch, getattr(os, name), partial(scratch.call_overlay, method))
        for name, method in methods.items()
    ]
    for original in {builtins.open, io.open}:
        redirects.append(Redirect(scratch, original, partial(_open_redirected, original)))
    redirects.append(_create_file_io_class())
    undo.callback(_replace_in_modules, {id(item): item.original for item in redirects})
    _replace_in_modules({id(item.original): item for item in redirects})


def _open_redirected(original: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    """Call `original` with an opener, so that the file's `name` stays the user's path."""
    has_opener = len(args) >= 8 or options.get("opener") is not None  # It is the eighth argument.
    if not has_opener:
        options["opener"] = _open_descriptor
    return original(*args, **options)


def _create_file_io_class() -> type:
    """Return an `io.FileIO` subclass that opens files through `os.open` instead of in C."""

    class FileIO(io.FileIO, metaclass=_RedirectClass):
        original = io.FileIO

        def __init__(
            self, file: Any, mode: str = "r", closefd: bool = True, opener: Any = None
        ) -> None:
            super().__init__(file, mode, closefd, opener or _open_descriptor)

    return FileIO


def _open_descriptor(path: Any, flags: int) -> int:
    """Open `path` with `os.open`, which is looked up on each call and therefore redirected."""
    return os.open(path, flags, 0o666)


def _replace_in_modules(replacements: dict[int, Any]) -> None:
    """Rebind each module attribute whose `id` is in `replacements`, including `from` imports."""
    owners: list[object] = [
        module
        for name, module in list(sys.modules.items())
        # The import system uses these three modules, and must bypass the overlay.
        if issubclass(type(module), ModuleType) and name not in ("posix", "nt", "_io")
    ]
    owners += list_file_handlers()
    namespaces = [object.__getattribute__(owner, "__dict__") for owner in owners]
    # `np.savetxt` and `np.loadtxt` take `open` from this table.
    namespaces.append(find_imported("numpy.lib._datasource", "_file_openers._file_openers") or {})
    for namespace in namespaces:
        if replacements.keys().isdisjoint(map(id, list(namespace.values()))):
            continue
        for name, value in list(namespace.items()):
            if id(value) in replacements:
                namespace[name] = replacements[id(value)]
    for module_name, class_name in _COPYING_CLASSES:
        cls = find_imported(module_name, class_name)
        if cls is None:
            continue
        for name in list(vars(cls)):
            value = getattr(cls, name, None)
            if id(value) in replacements:
                setattr(cls, name, staticmethod(replacements[id(value)]))
