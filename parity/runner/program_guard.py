"""Track the programs that a script starts, and block any that the kernel cannot confine."""

import multiprocessing.spawn
import multiprocessing.util
import os
import shlex
import subprocess
import weakref
from dataclasses import replace
from typing import Any

from parity.core.patching import intercept_calls
from parity.isolation.journal import Denial, Launch, ProgramFailure
from parity.isolation.sandbox import Sandbox
from parity.protocol.torch_records import SourceLocation
from parity.runner.audit import add_audit_handlers
from parity.runner.commands import find_output_paths, has_effects_after_network_access
from parity.runner.guard import BlockedError, Guard
from parity.runner.script import get_current_location


class ProgramGuard:
    """Tracks and blocks child programs. The constructor installs permanent hooks."""

    def __init__(self, sandbox: Sandbox, guard: Guard) -> None:
        self._sandbox = sandbox
        self._journal = sandbox.journal
        self._guard = guard
        self._programs: weakref.WeakKeyDictionary[subprocess.Popen[Any], Launch]
        self._programs = weakref.WeakKeyDictionary()
        intercept_calls(subprocess.Popen, "__init__", self._start_program)
        intercept_calls(subprocess.Popen, "wait", self._wait_for_program)
        intercept_calls(os, "system", _run_shell_command)
        intercept_calls(multiprocessing.util, "spawnv_passfds", self._spawn_python)
        intercept_calls(multiprocessing.spawn, "get_preparation_data", self._prepare_spawn)
        add_audit_handlers(dict.fromkeys(("os.exec", "os.posix_spawn"), self._check_exec))

    def kill_unconfined_programs(self) -> None:
        """Kill the running programs, unless seccomp notifications can block their network use."""
        if self._sandbox.protection.intercepts_syscalls:
            return
        for program, launch in list(self._programs.items()):
            if program.poll() is None:
                program.kill()
                location = SourceLocation(launch.file, launch.line)
                self._guard.record_denial("program", launch.command, location)

    def _check_exec(self, path: Any, arguments: Any, *_: Any) -> None:
        self._check_launch(_format_command(arguments))

    def _check_launch(self, command: str) -> None:
        protection = self._sandbox.protection
        is_network_confined = protection.intercepts_syscalls or not self._sandbox.is_offline
        if protection.restricts_writes and is_network_confined:
            return
        location = get_current_location()
        self._guard.watch_paths(location, find_output_paths(command))
        if has_effects_after_network_access(command):
            self._guard.record_dependency(location)
        raise BlockedError(self._guard.record_denial("program", command, location))

    def _start_program(
        self, original: Any, program: subprocess.Popen[Any], args: Any, *rest: Any, **options: Any
    ) -> None:
        if not isinstance(args, str | bytes | os.PathLike):
            args = list(args)
        command = _format_command(args)
        self._check_launch(command)
        if "cwd" in options:
            options["cwd"] = self._sandbox.translate_argument(options["cwd"])
        original(program, self._sandbox.translate_argument(args), *rest, **options)
        location = get_current_location()
        self._programs[program] = Launch(program.pid, command, location.file, location.line)
        self._journal.append(self._programs[program])

    def _wait_for_program(
        self, original: Any, program: subprocess.Popen[Any], *args: Any, **options: Any
    ) -> int:
        """Return the exit code of `program`. Raise `BlockedError` if a denial may affect it."""
        exit_code: int = original(program, *args, **options)
        launch = self._programs.pop(program, None)
        if launch is None:
            return exit_code
        location = SourceLocation(launch.file, launch.line)
        protection = self._sandbox.protection
        denials = [
            entry for entry in self._journal.read(Denial) if program.pid in entry.process_ids
        ]
        if exit_code and not protection.intercepts_syscalls and not protection.has_mount_overlay:
            denials.append(self._guard.record_denial("program", launch.command, location))
        if denials:
            denied_paths = (denial.target for denial in denials if denial.resource == "file")
            self._guard.watch_paths(location, [*find_output_paths(launch.command), *denied_paths])
            uses_network = any(denial.resource == "network" for denial in denials)
            if uses_network and has_effects_after_network_access(launch.command):
                self._guard.record_dependency(location)
            if exit_code or uses_network:
                raise BlockedError(replace(denials[-1], file=location.file, line=location.line))
        if exit_code:
            self._journal.append(ProgramFailure())
        return exit_code

    def _spawn_python(self, original: Any, path: Any, arguments: Any, *rest: Any) -> Any:
        if "resource_tracker" not in _format_command(arguments):
            self._check_launch("multiprocessing.spawn")
        return original(path, arguments, *rest)

    def _prepare_spawn(self, original: Any, name: str) -> dict[str, Any]:
        data: dict[str, Any] = original(name)
        return data | {"dir": self._sandbox.translate_argument(data["dir"])}


def _run_shell_command(_: Any, command: Any) -> int:
    """Run `command` through `Popen`, and return the wait status as `os.system` does."""
    exit_code = subprocess.call(os.fsdecode(command), shell=True, close_fds=False)
    return exit_code << 8 if exit_code >= 0 else -exit_code


def _format_command(arguments: Any) -> str:
    if isinstance(arguments, str | bytes | os.PathLike):
        return os.fsdecode(arguments)
    return shlex.join(map(os.fsdecode, arguments))
