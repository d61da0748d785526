"""Protect the files that are already open when the user's code starts."""

import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from parity.isolation.file_overlay import FileOverlay


def list_file_handlers() -> list[logging.FileHandler]:
    """Return all live `FileHandler`s, which `logging.info` uses without a direct reference."""
    handlers = [reference() for reference in list(vars(logging)["_handlerList"])]
    return [handler for handler in handlers if isinstance(handler, logging.FileHandler)]


@contextmanager
def redirect_to_copy(file: Any, overlay: FileOverlay) -> Iterator[None]:
    """Redirect the descriptor of `file` to a copy in `overlay` until the block exits."""
    descriptor = file.fileno()
    inheritable = os.get_inheritable(descriptor)
    position = file.tell()
    with ExitStack() as undo:
        undo.callback(file.seek, position)
        undo.callback(file.seek, 0, os.SEEK_END)  # Drops what it has buffered of the copy.
        original = os.dup(descriptor)
        undo.callback(os.close, original)
        undo.callback(os.dup2, original, descriptor, inheritable)
        undo.callback(file.flush)
        mode = "a+b" if "a" in getattr(file, "mode", "") else "r+b"
        with _copy_open_file(file, overlay).open(mode, buffering=0) as copy:
            copy.seek(os.lseek(descriptor, 0, os.SEEK_CUR))
            os.dup2(copy.fileno(), descriptor, inheritable)
        # If the user's code closed it, we could not open it again.
        if "close" not in vars(file):
            file.close = file.flush
            undo.callback(delattr, file, "close")
        yield


def _copy_open_file(file: IO[Any], overlay: FileOverlay) -> Path:
    status = os.fstat(file.fileno())
    with suppress(OSError, TypeError):
        if os.path.samestat(Path(file.name).stat(), status):
            return overlay.locate_writable(file.name)
    # The file has no name, or it has been renamed or deleted.
    copy = Path(tempfile.mkdtemp(dir=overlay.directory), "unnamed")
    content = b""
    with suppress(OSError, AttributeError):
        content = os.pread(file.fileno(), status.st_size, 0)
    copy.write_bytes(content)
    return copy


def restore_log_streams(streams: dict[logging.FileHandler, Any], overlay: FileOverlay) -> None:
    """Restore from `streams` each handler that opened a file in `overlay`, before its removal."""
    for handler in list_file_handlers():
        before: Any = streams.get(handler)
        if handler.stream is before or not overlay.is_scratch(overlay.locate(handler.baseFilename)):
            continue
        if handler.stream is not None:
            handler.stream.close()
        is_still_open = before is not None and not before.closed
        handler.stream = before if is_still_open else None
