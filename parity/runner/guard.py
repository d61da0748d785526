"""Record blocked operations, and detect the script's errors and file reads that depend on them."""

import errno
import os
import re
import time
import traceback
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from parity.isolation.journal import Denial, Dependency, OverlayFailure, Resource
from parity.isolation.mount_overlay import OVERLAY_ERRORS
from parity.isolation.sandbox import Sandbox
from parity.protocol.torch_records import SourceLocation
from parity.runner.audit import add_audit_handlers

_PROTOCOL_MODULES = ("ftplib", "http.client", "imaplib", "smtplib", "ssl")
_DENIAL_PATTERNS = {
    "file": re.compile("denied|not permitted", re.IGNORECASE),
    "process": re.compile("denied|not permitted", re.IGNORECASE),
    "network": re.compile(r"denied|\bconnect|broken pipe|resolv|dns|\bhost", re.IGNORECASE),
}
"""Maps each resource to a pattern for native libraries' messages about a denied system call."""
_PROGRAMMING_ERRORS = (AssertionError, AttributeError, LookupError, NameError, TypeError)


class BlockedError(PermissionError):
    def __init__(self, denial: Denial) -> None:
        super().__init__(errno.EACCES, f"parity check blocked {denial.target}")
        self.denial = denial

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.denial,)


class Guard:
    """Records denials and dependencies. The constructor installs a permanent audit hook."""

    def __init__(self, sandbox: Sandbox) -> None:
        self.records_dependencies = True
        self._sandbox = sandbox
        self._journal = sandbox.journal
        self.client_packages: set[str] = set()
        """The installed packages that have tried to use the network."""
        self._watched_paths: dict[Path, tuple[SourceLocation, float]] = {}
        """Maps each possible output path of a blocked operation to its location and time."""
        add_audit_handlers({"open": self._check_read})

    def record_denial(self, resource: Resource, target: str, location: SourceLocation) -> Denial:
        denial = Denial(resource, target, location.file, location.line)
        self._journal.append(denial)
        return denial

    def record_dependency(self, location: SourceLocation) -> None:
        if self.records_dependencies:
            self._journal.append(Dependency(location.file, location.line))

    def watch_paths(self, location: SourceLocation, paths: Iterable[str]) -> None:
        """Make a later read of any of `paths` depend on the blocked operation at `location`."""
        for path in paths:
            if path.strip("/"):
                self._watched_paths[Path(os.path.abspath(path))] = location, time.time()  # noqa: PTH100

    def attribute_error(self, error: BaseException, location: SourceLocation) -> bool:
        """Return whether the sandbox caused `error`, and if so, record a denial at `location`."""
        chain = list(_iterate_chain(error))
        for cause in chain:
            if isinstance(cause, BlockedError):
                if cause.denial.line is None:  # Raised in another thread or process.
                    self.record_denial(cause.denial.resource, cause.denial.target, location)
                return True
        if self._sandbox.is_offline and type(error).__module__ in _PROTOCOL_MODULES:
            return True  # As from `getresponse` after a skipped `request`.
        if isinstance(error, _PROGRAMMING_ERRORS):
            return False
        message = " ".join(map(_format_error, chain))
        protection = self._sandbox.protection
        if protection.has_mount_overlay and any(os.strerror(c) in message for c in OVERLAY_ERRORS):
            self._journal.append(OverlayFailure())
        for denial in reversed(self._journal.read(Denial)):
            is_native = denial.process_ids and denial.process_ids[0] in self._get_process_ids()
            if is_native and _DENIAL_PATTERNS[denial.resource].search(message):
                self.record_denial(denial.resource, denial.target, location)
                return True
        denies_silently = protection.restricts_writes and not protection.intercepts_syscalls
        if denies_silently and _DENIAL_PATTERNS["file"].search(message):
            self.record_denial("file", _format_error(error), location)
            return True
        return False

    def _get_process_ids(self) -> tuple[int, int]:
        """Return the IDs of this process and the script's, whose closed sockets forks inherit."""
        return os.getpid(), self._sandbox.process_id

    def _check_read(self, path: Any, _: Any, flags: int) -> None:
        """Record a dependency if `path` is read, and a blocked operation may have left it stale."""
        is_read = flags & os.O_ACCMODE != os.O_WRONLY and not flags & os.O_TRUNC
        if not self._watched_paths or isinstance(path, int) or not is_read:
            return
        file = Path(os.path.abspath(os.fsdecode(path)))  # noqa: PTH100
        for watched in self._watched_paths.keys() & {file, *file.parents}:
            location, block_time = self._watched_paths[watched]
            with suppress(OSError):
                is_rewritten = file.exists() and file.stat().st_mtime > block_time
                if not is_rewritten and file.suffix not in (".py", ".pyc") and not file.is_dir():
                    self.record_dependency(location)


def _format_error(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(error)).strip()


def _iterate_chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__
