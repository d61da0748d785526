"""Detect a check that makes no progress, and find the line at which a script waits."""

import re
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from parity.checks.scripts.workers import Worker
from parity.core.ownership import is_user_code
from parity.protocol.scripts import Script
from parity.protocol.torch_records import SourceLocation
from parity.report.terminal import escape_control_characters
from parity.runner.worker import STACK_SIGNAL, STACKS_NAME

POLL_SECONDS = 1
BUSY_TIMEOUT_FACTOR = 15
"""The multiplier of `timeout` for a script that is busy but reports no progress."""
_NOTICE_SECONDS = 60
_IDLE_CPU_FRACTION = 0.02
_IDLE_BYTES_PER_SECOND = 20_000
_STACK_DUMP_SECONDS = 0.1
_FRAME = re.compile(r'File "(.*)", line (\d+) in (\S+)')
_WAITING_FUNCTIONS = ("receive", "pause_script", "_serve_requests", "_wait_until_killed")
"""The stop-parity functions in which a main thread waits for another thread or process."""


class Stall(NamedTuple):
    script: Script
    location: SourceLocation | None
    seconds: int
    is_idle: bool


class _Usage(NamedTuple):
    cpu_seconds: float = 0.0
    byte_count: int = 0


class Watchdog:
    """Detects timeouts of `workers` by counting polls, so a system suspend causes no timeout."""

    def __init__(self, workers: Sequence[Worker], timeout: float) -> None:
        self._workers = workers
        self._timeout = timeout
        self.record_progress()

    def record_progress(self) -> None:
        self._silent_seconds = self._idle_seconds = 0
        self._usage: _Usage | None = None

    def poll(self) -> Stall | None:
        """Return a `Stall` on timeout, else `None`. Call every `POLL_SECONDS` without progress."""
        self._silent_seconds += POLL_SECONDS
        self._idle_seconds += POLL_SECONDS
        usage = self._measure_usage()
        if self._usage is None or self._has_worked(self._usage, usage):
            self._usage = usage
            self._idle_seconds = 0
        if self._idle_seconds >= self._timeout:
            return Stall(*self._find_running_line(), self._idle_seconds, is_idle=True)
        if self._silent_seconds >= BUSY_TIMEOUT_FACTOR * self._timeout:
            return Stall(*self._find_running_line(), self._silent_seconds, is_idle=False)
        if self._silent_seconds % _NOTICE_SECONDS == 0:
            script, location = self._find_running_line()
            where = location.label if location else script.path
            notice = f"parity check has waited {self._silent_seconds} seconds for {where}."
            print(escape_control_characters(notice), file=sys.stderr)
        return None

    def _has_worked(self, before: _Usage, after: _Usage) -> bool:
        seconds = self._idle_seconds
        return (
            abs(after.cpu_seconds - before.cpu_seconds) > _IDLE_CPU_FRACTION * seconds
            or abs(after.byte_count - before.byte_count) > _IDLE_BYTES_PER_SECOND * seconds
        )

    def _measure_usage(self) -> _Usage:
        cpu_seconds, byte_count = 0.0, 0
        for worker in self._workers:
            for process in _list_processes(worker):
                with suppress(psutil.Error, AttributeError):  # macOS has no `io_counters`.
                    cpu_seconds += sum(process.cpu_times()[:4])
                    counters = process.io_counters()
                    byte_count += counters.read_chars + counters.write_chars
        return _Usage(cpu_seconds, byte_count)

    def _find_running_line(self) -> tuple[Script, SourceLocation | None]:
        for worker in reversed(self._workers):
            for process in _list_processes(worker):
                frames = _read_main_stack(process, worker.scratch_directory / STACKS_NAME)
                for file, line, function in frames:
                    if is_user_code(file):
                        return worker.script, SourceLocation(file, int(line))
                    if function in _WAITING_FUNCTIONS:
                        break
        return self._workers[-1].script, None


def _list_processes(worker: Worker) -> list[psutil.Process]:
    """Return the descendants of the monitor process of `worker`, parents before children."""
    try:
        return list(psutil.Process(worker.process.pid).children(recursive=True))
    except psutil.Error:
        return []


def _read_main_stack(process: psutil.Process, stacks_file: Path) -> list[tuple[str, str, str]]:
    """Return (file, line, function) per frame of the main thread of `process`, innermost first."""
    with suppress(psutil.Error, OSError):
        stacks_file.write_bytes(b"")
        process.send_signal(STACK_SIGNAL)
        time.sleep(_STACK_DUMP_SECONDS)
        dump = stacks_file.read_bytes().decode("unicode_escape")
        return _FRAME.findall(dump.strip().rpartition("\n\n")[2])
    return []
