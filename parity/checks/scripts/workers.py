"""Start the sandboxed process of a script, and guarantee its termination."""

import os
import signal
import socket
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from parity import runner
from parity.isolation.journal import Journal
from parity.isolation.sandbox import JOURNAL_NAME
from parity.protocol.channel import Channel
from parity.protocol.scripts import Assignment, Script

_EXIT_TIMEOUT_SECONDS = 30


@dataclass(frozen=True)
class Worker:
    script: Script
    process: subprocess.Popen[bytes]
    """The monitor process, which exits with the status of the script's process."""
    connection: socket.socket
    channel: Channel
    scratch_directory: Path
    log: Path
    journal: Journal


@contextmanager
def start_worker(
    assignment: Assignment, python: str, module: str, peer: socket.socket
) -> Iterator[Worker]:
    """Yield a `Worker` that runs `run_worker` of `module` in a new process of `python`."""
    scratch_directory = Path(assignment.scratch_directory)
    scratch_directory.mkdir()
    log = scratch_directory.with_suffix(".log")
    supervisor_end, worker_end = socket.socketpair()
    channel = Channel(supervisor_end, read_ahead=False)
    with closing(Journal(scratch_directory / JOURNAL_NAME)) as journal:
        with worker_end:
            process = start_process(python, module, (worker_end, peer), log)
        try:
            with suppress(EOFError):
                channel.send(assignment)
            script = assignment.script
            yield Worker(script, process, supervisor_end, channel, scratch_directory, log, journal)
        finally:
            with suppress(OSError):
                channel.close()  # The monitor then kills the script's processes, and exits.
            with suppress(subprocess.TimeoutExpired):
                process.wait(_EXIT_TIMEOUT_SECONDS)
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def start_process(
    python: str, module: str, sockets: Sequence[socket.socket], log: Path
) -> subprocess.Popen[bytes]:
    """Run `bootstrap.py` for `module` with `python`, passing `sockets` and writing to `log`."""
    descriptors = [connection.fileno() for connection in sockets]
    bootstrap = Path(runner.__file__).with_name("bootstrap.py")
    with log.open("wb") as output:
        return subprocess.Popen(
            [python, bootstrap, module, *map(str, descriptors)],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},
            pass_fds=descriptors,
            start_new_session=True,  # Ctrl-C must not end the monitor before the script.
        )
