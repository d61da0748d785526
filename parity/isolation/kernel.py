"""Bindings for the Linux and macOS facilities that the standard library does not expose."""

import ctypes
import json
import os
import struct
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

_PR_SET_CHILD_SUBREAPER = 36
_PR_SET_NO_NEW_PRIVS = 38

_LANDLOCK_CREATE_RULESET = 444
_LANDLOCK_ADD_RULE = 445
_LANDLOCK_RESTRICT_SELF = 446
_LANDLOCK_CREATE_RULESET_VERSION = 1
_LANDLOCK_RULE_PATH_BENEATH = 1
_LANDLOCK_SCOPE_SIGNAL = 1 << 1
_LANDLOCK_WRITE_ACCESS = 1 << 1 | sum(1 << bit for bit in range(4, 15))
"""The bit mask of Landlock's write rights: `WRITE_FILE`, and `REMOVE_DIR` through `TRUNCATE`."""
_LANDLOCK_ABI_WITH_TRUNCATE = 3
_LANDLOCK_ABI_WITH_SCOPES = 6

_libc = ctypes.CDLL(None, use_errno=True)


def call_libc(function_name: str, *arguments: Any) -> int:
    """Return the result of the C function `function_name`. Raise `OSError` if it is -1."""
    converted = [ctypes.c_long(value) if isinstance(value, int) else value for value in arguments]
    result: int = getattr(_libc, function_name)(*converted)
    if result == -1:
        code = ctypes.get_errno()
        raise OSError(code, f"{function_name}: {os.strerror(code)}")
    return result


def become_subreaper() -> None:
    """Adopt orphaned descendants, so that daemons stay in this process's tree."""
    if sys.platform == "linux":
        call_libc("prctl", _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def forbid_new_privileges() -> None:
    """Disable setuid programs such as `sudo`, as Landlock and seccomp require."""
    call_libc("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)


def restrict_writes(writable_directories: Sequence[Path]) -> None:
    """Deny this process and its future children all writes outside `writable_directories`.

    Also restrict signals where supported, as in `restrict_signals`. Raise `OSError` if the kernel
    has neither Landlock ABI 3 nor the macOS sandbox.
    """
    if sys.platform == "darwin":
        subpaths = " ".join(
            f"(subpath {json.dumps(str(directory), ensure_ascii=False)})"
            for directory in writable_directories
        )
        profile = f"(version 1)(allow default)(deny file-write*)(allow file-write* {subpaths})"
        call_libc("sandbox_init", profile.encode(), 0, ctypes.byref(ctypes.c_char_p()))
    else:
        _apply_landlock(_LANDLOCK_ABI_WITH_TRUNCATE, _LANDLOCK_WRITE_ACCESS, writable_directories)


def restrict_signals() -> None:
    """Deny sending signals outside this process's tree. Raise `OSError` if unsupported."""
    _apply_landlock(_LANDLOCK_ABI_WITH_SCOPES, 0, ())


def _apply_landlock(minimum_abi: int, access: int, exempt: Sequence[Path]) -> None:
    """Deny `access` outside `exempt`. A second call would forbid cross-directory renames."""
    if sys.platform != "linux":
        raise OSError("Landlock requires Linux")
    abi = call_libc("syscall", _LANDLOCK_CREATE_RULESET, None, 0, _LANDLOCK_CREATE_RULESET_VERSION)
    if abi < minimum_abi:
        raise OSError(f"Landlock ABI is {abi}, expected at least {minimum_abi}")
    scopes = _LANDLOCK_SCOPE_SIGNAL if abi >= _LANDLOCK_ABI_WITH_SCOPES else 0
    attributes = struct.pack("=3Q", access, 0, scopes)
    ruleset = call_libc("syscall", _LANDLOCK_CREATE_RULESET, attributes, len(attributes), 0)
    try:
        for directory in exempt:
            descriptor = os.open(directory, os.O_PATH)
            rule = struct.pack("=Qi", access, descriptor)
            call_libc("syscall", _LANDLOCK_ADD_RULE, ruleset, _LANDLOCK_RULE_PATH_BENEATH, rule, 0)
            os.close(descriptor)
        forbid_new_privileges()
        call_libc("syscall", _LANDLOCK_RESTRICT_SELF, ruleset, 0)
    finally:
        os.close(ruleset)
