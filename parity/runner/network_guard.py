"""Block Python's network calls once a script is offline, by raising at the calling line."""

import os
import socket
import sys
import threading
import time
import traceback
from typing import Any, NoReturn

from parity.core.patching import intercept_calls
from parity.isolation.connections import format_address, is_external
from parity.isolation.sandbox import Sandbox
from parity.runner.audit import add_audit_handlers
from parity.runner.guard import BlockedError, Guard
from parity.runner.script import get_current_location, is_user_file

_MAXIMUM_OMITTED_SLEEP_COUNT = 50
"""The maximum number of retry delays omitted in a library thread, which may retry forever."""


class NetworkGuard:
    """Blocks socket calls while offline. The constructor installs permanent audit hooks."""

    def __init__(self, sandbox: Sandbox, guard: Guard) -> None:
        self._sandbox = sandbox
        self._guard = guard
        self._retry_state = threading.local()
        add_audit_handlers(
            {
                "socket.bind": self._check_bind,
                "socket.connect": self._check_address,
                "socket.getaddrinfo": self._check_host,
                "socket.gethostbyaddr": self._check_host,
                "socket.gethostbyname": self._check_host,
                "socket.sendmsg": self._check_address,
                "socket.sendto": self._check_address,
            }
        )

    def _check_address(self, connection: socket.socket, address: Any) -> None:
        if not self._sandbox.is_offline or address is None:
            return
        if is_external(connection.family, address, self._sandbox.scratch_directory):
            self._deny(format_address(address))

    def _check_bind(self, connection: socket.socket, address: Any) -> None:
        if self._sandbox.is_offline and isinstance(address, tuple) and address[1]:
            self._deny(f"a server on port {address[1]}")

    def _check_host(self, host: Any, port: Any = None, *_: Any) -> None:
        if self._sandbox.is_offline and host not in (None, "", "localhost", socket.gethostname()):
            self._deny(format_address((os.fsdecode(host), port)))

    def _deny(self, target: str) -> NoReturn:
        location = get_current_location()
        self._guard.client_packages.update(_find_calling_packages())
        self._omit_next_sleep(is_in_user_code=location.file is not None)
        raise BlockedError(self._guard.record_denial("network", target, location))

    def _omit_next_sleep(self, is_in_user_code: bool) -> None:
        """Skip this thread's next `time.sleep` in a library, the retry delay of a blocked call."""
        if not hasattr(time.sleep, "__wrapped__"):
            intercept_calls(time, "sleep", self._sleep)
        state = self._retry_state
        state.count = getattr(state, "count", 0) + 1
        state.is_pending = is_in_user_code or state.count <= _MAXIMUM_OMITTED_SLEEP_COUNT

    def _sleep(self, original: Any, seconds: float) -> None:
        is_retry = vars(self._retry_state).pop("is_pending", False)
        is_library = not is_user_file(sys._getframe(2).f_code.co_filename)
        original(0 if is_retry and is_library else seconds)


def _find_calling_packages() -> set[str]:
    """Return the installed packages that have a function on the current stack."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    libraries = (frame for frame in frames if not is_user_file(frame.f_code.co_filename))
    packages = {frame.f_globals.get("__name__", "").partition(".")[0] for frame in libraries}
    return packages - sys.stdlib_module_names
