"""The entry point of each script's process."""

import faulthandler
import gc
import importlib
import os
import signal
import socket
import traceback
from pathlib import Path

from parity.core.errors import ParityError
from parity.isolation.sandbox import enter_sandbox
from parity.protocol.channel import Channel
from parity.protocol.scripts import Assignment, Failure
from parity.runner.runner import ScriptRunner
from parity.runner.script import ScriptError

STACK_SIGNAL = signal.SIGURG
"""The signal that makes a worker dump its stacks to `STACKS_NAME`. Other programs ignore it."""
STACKS_NAME = "stacks"
GC_THRESHOLD = 20_000
"""The allocations between garbage collections. Python's default slows imports and tracing."""


def main(module: str, to_supervisor: str, to_peer: str) -> None:
    """Enter the sandbox, and call `run_worker(request, runner, supervisor, peer)` of `module`."""
    gc.set_threshold(GC_THRESHOLD)
    supervisor = Channel(socket.socket(fileno=int(to_supervisor)))
    peer = Channel(socket.socket(fileno=int(to_peer)))
    for descriptor in (to_supervisor, to_peer):
        os.set_inheritable(int(descriptor), False)
    assignment: Assignment = supervisor.receive()
    scratch_directory = Path(assignment.scratch_directory)
    stacks = os.open(scratch_directory / STACKS_NAME, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    faulthandler.register(STACK_SIGNAL, stacks)
    sandbox = enter_sandbox(
        scratch_directory, assignment.use_mounts, int(to_supervisor), int(to_peer)
    )
    try:
        runner = ScriptRunner(assignment.script, sandbox)
        importlib.import_module(module).run_worker(assignment.request, runner, supervisor, peer)
    except Exception as error:
        if os.getpid() != sandbox.process_id or isinstance(error, EOFError):
            raise  # The supervisor reports the exit of a process.
        supervisor.send(describe_failure(error))


def describe_failure(error: BaseException) -> Failure:
    """Convert `error` to a `Failure`, which the supervisor raises again or reports."""
    if isinstance(error, ScriptError):
        return Failure(str(error), script_failure=error.failure)
    if isinstance(error, ParityError):
        return Failure(str(error))
    details = "".join(traceback.format_exception(error))
    return Failure(f"{type(error).__name__}: {error}", details)
