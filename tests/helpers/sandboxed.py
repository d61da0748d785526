"""Run a snippet in the sandbox of `parity check`, without a training."""

import builtins
import os
import socket
import tempfile
import textwrap
import threading
import traceback
from pathlib import Path
from typing import NamedTuple

import pytest

from parity.checks.scripts.blocked import list_blocked_operations
from parity.checks.scripts.workers import start_worker
from parity.isolation.journal import Dependency, OverlayFailure, Protection
from parity.protocol.scripts import Assignment, Script
from parity.runner.checkpoints import Checkpoints
from tests.helpers.kernels import KERNELS

WITH_NAMESPACES = ["default", "unprivileged"]
WITHOUT_NAMESPACES = ["no namespaces", "unprivileged, no namespaces", "seccomp only"]
WITH_SECCOMP = WITH_NAMESPACES + WITHOUT_NAMESPACES


def on_kernels(names=KERNELS):
    return pytest.mark.parametrize("kernel", list(names), indirect=True)


class Result(NamedTuple):
    error: str | None
    blocked: list
    dependency_lines: list
    protection: Protection
    has_overlay_failure: bool

    def assert_completed(self):
        assert self.error is None, self.error
        assert not self.dependency_lines

    def get_blocked_lines(self):
        return sorted({operation.line for operation in self.blocked if operation.line})


def run_sandboxed(source):
    """Run `source` in a sandboxed worker, and return its `Result`.

    `source` can call `begin_training()`, and then `run_in_fork(function)`.
    """
    Path("script.py").write_text(textwrap.dedent(source).lstrip("\n"))
    return run_script_sandboxed(Script("torch", str(Path("script.py").resolve()), []))


def run_script_sandboxed(script):
    peer, unused_end = socket.socketpair()
    with tempfile.TemporaryDirectory() as scratch, peer, unused_end:
        assignment = Assignment(None, script, f"{scratch}/torch", use_mounts=True)
        with start_worker(assignment, None, __name__, peer) as worker:
            worker.connection.settimeout(60)
            try:
                error = worker.channel.receive()
            except EOFError:
                pytest.fail(worker.log.read_text())
            return Result(
                error,
                list_blocked_operations([worker]),
                [dependency.line for dependency in worker.journal.read(Dependency)],
                worker.journal.read(Protection)[0],
                bool(worker.journal.read(OverlayFailure)),
            )


def run_worker(request, runner, supervisor, peer):
    checkpoints = Checkpoints(runner.sandbox, on_branch=lambda: None)

    def begin_training():
        runner.begin_training()
        checkpoints.finalize()
        if checkpoints.request:
            try:
                checkpoints.channel.send(vars(__import__("__main__"))[checkpoints.request]())
            except Exception:
                checkpoints.channel.send(traceback.format_exc())
            os._exit(0)

    def run_in_fork(function):
        checkpoints.channel.send(function.__name__)
        return checkpoints.channel.receive()

    vars(builtins).update(begin_training=begin_training, run_in_fork=run_in_fork)
    error = runner.run()
    supervisor.send(error and "".join(traceback.format_exception(error)))
    threading.Event().wait()
