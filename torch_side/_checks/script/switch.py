"""The flag that enables hooks only in the script's thread, outside the model and the tracer."""

import threading


class HookSwitch:
    def __init__(self) -> None:
        self.is_enabled = True
        self._thread_id = threading.get_ident()

    def is_active(self) -> bool:
        return self.is_enabled and threading.get_ident() == self._thread_id

    def is_script_thread(self) -> bool:
        return threading.get_ident() == self._thread_id

    def enable_hooks(self) -> "_Scope":
        return _Scope(self, is_enabled=True)

    def suspend_hooks(self) -> "_Scope":
        return _Scope(self, is_enabled=False)


class _Scope:
    """Sets `switch.is_enabled` for a `with` block, faster than a `contextmanager` function."""

    def __init__(self, switch: HookSwitch, is_enabled: bool) -> None:
        self._switch = switch
        self._is_enabled = is_enabled

    def __enter__(self) -> None:
        self._was_enabled = self._switch.is_enabled
        self._switch.is_enabled = self._is_enabled

    def __exit__(self, *_: object) -> None:
        self._switch.is_enabled = self._was_enabled
