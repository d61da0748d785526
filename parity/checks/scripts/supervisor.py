"""Run both scripts, and build a `ScriptReport` from their workers' messages and journals."""

import selectors
import shlex
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from parity.checks import causes
from parity.checks.scripts import blocked
from parity.checks.scripts.cells import locate_in_cells
from parity.checks.scripts.commands import CheckCommand, list_relative_imports
from parity.checks.scripts.report import BlockedOperation, ScriptReport, create_inconclusive_report
from parity.checks.scripts.watchdog import BUSY_TIMEOUT_FACTOR, POLL_SECONDS, Stall, Watchdog
from parity.checks.scripts.workers import Worker, start_worker
from parity.core.errors import InputError
from parity.isolation.journal import Dependency, OverlayFailure, ProgramFailure, Protection
from parity.isolation.trees import remove_tree
from parity.protocol.messages import ProgressUpdate, ScriptCompleted
from parity.protocol.notebooks import register_notebooks
from parity.protocol.script_trace import ScriptTrace
from parity.protocol.scripts import Assignment, Failure, LegacyRun, Request, Script, ScriptFailure
from parity.protocol.torch_records import SourceLocation
from parity.report.progress import Progress

_MODULES = {"keras": "keras_side.scripts", "torch": "parity.checks.scripts.script_check"}
_CONTROL_MODULE = "parity.runner.control_run"
_LEGACY_MODULE = "keras_side.scripts.legacy_run"
_CONTROL_SECONDS = 20
"""The base timeout of a control run. Twice the duration of the failed run is added."""
_RUN_ALONE = "Make it run by itself from this directory."
_IGNORED_RATE_WARNING = (
    "tf-keras ignores an optimizer's lr= and uses the default rate, so rename it to learning_rate= "
    "if the port has that value. "
)
_UNSUPPORTED = {"custom-loop": causes.CUSTOM_LOOP, "notebook-feature": causes.NOTEBOOK_FEATURE}

_Outcome = ScriptReport | ScriptTrace | Failure | Stall
_WorkerMessage = ProgressUpdate | ScriptReport | ScriptTrace | ScriptCompleted | LegacyRun | Failure


@dataclass
class Supervisor:
    request: Request
    keras_python: str
    timeout: float
    show_progress: Progress
    use_mounts: bool = True

    def run(self) -> ScriptReport:
        """Return the report. Raise `InputError` for an error of a script."""
        self.show_progress("starting the scripts")
        report = self._supervise([self.request.keras, self.request.torch])
        assert isinstance(report, ScriptReport)
        return report

    def _supervise(
        self, scripts: Sequence[Script], module: str | None = None
    ) -> ScriptReport | ScriptTrace:
        register_notebooks(notebook for script in scripts for notebook in script.notebooks)
        start_time = time.monotonic()
        with self._start_workers(scripts, module) as workers:
            outcome = self._wait_for_outcome(workers)
            overlay_failed = any(worker.journal.read(OverlayFailure) for worker in workers)
            program_failed = any(worker.journal.read(ProgramFailure) for worker in workers)
            protections = [item for worker in workers for item in worker.journal.read(Protection)]
            dependencies = [item for worker in workers for item in worker.journal.read(Dependency)]
            operations = blocked.list_blocked_operations(workers)
        has_mounts = any(protection.has_mount_overlay for protection in protections)
        if has_mounts and (overlay_failed or (program_failed and isinstance(outcome, Failure))):
            return replace(self, use_mounts=False)._supervise(scripts, module)
        if isinstance(outcome, ScriptTrace):
            return outcome
        if dependencies:
            location = SourceLocation(dependencies[0].file, dependencies[0].line)
            report = _report_dependency(location, operations)
        elif isinstance(outcome, Stall):
            report = _report_stall(outcome)
        elif isinstance(outcome, Failure):
            seconds = time.monotonic() - start_time
            report = self._diagnose_failure(outcome, operations, program_failed, seconds)
        else:
            report = outcome
        notes = blocked.describe_missing_protection(protections)
        return locate_in_cells(replace(report, blocked=operations, notes=[*report.notes, *notes]))

    @contextmanager
    def _start_workers(
        self, scripts: Sequence[Script], module: str | None = None
    ) -> Iterator[list[Worker]]:
        with ExitStack() as stack:
            scratch_directory = Path(tempfile.mkdtemp(prefix="parity-")).resolve()
            stack.callback(remove_tree, scratch_directory)
            peers = [stack.enter_context(end) for end in socket.socketpair()]
            workers = []
            for script, peer in zip(scripts, peers, strict=False):
                worker_directory = str(scratch_directory / script.side)
                assignment = Assignment(self.request, script, worker_directory, self.use_mounts)
                python = self.keras_python if script.side == "keras" else sys.executable
                worker = start_worker(assignment, python, module or _MODULES[script.side], peer)
                workers.append(stack.enter_context(worker))
            yield workers

    def _wait_for_outcome(self, workers: Sequence[Worker]) -> _Outcome:
        watchdog = Watchdog(workers, self.timeout)
        with selectors.DefaultSelector() as selector:
            for worker in workers:
                selector.register(worker.connection, selectors.EVENT_READ, worker)
            while True:
                ready = selector.select(POLL_SECONDS)
                match receive_message(ready[0][0].data) if ready else watchdog.poll():
                    case ProgressUpdate(text):
                        watchdog.record_progress()
                        self.show_progress(text)
                    case ScriptReport() | ScriptTrace() | Failure() | Stall() as outcome:
                        return outcome

    def _diagnose_failure(
        self,
        failure: Failure,
        operations: Sequence[BlockedOperation],
        program_failed: bool,
        seconds: float,
    ) -> ScriptReport:
        """Return an inconclusive report if the check may have caused `failure`, or else raise.

        An error without a remedy is attributed to the script only if a control run reproduces it.
        """
        error = failure.script_failure
        if error and error.category in _UNSUPPORTED:
            finding = _UNSUPPORTED[error.category].report(
                {}, error.location, script=Path(error.script.path).name, feature=error.feature
            )
            return create_inconclusive_report(finding)
        if error:  # An idle connection that was closed has no line, and explains no exception.
            operations = [item for item in operations if item.line or item.resource != "network"]
        is_unexplained = not error.remedy if error else failure.traceback is not None
        if operations and is_unexplained:
            last = max(reversed(operations), key=lambda operation: bool(operation.line))
            summary = error.summary if error else failure.message
            return _report_dependency(SourceLocation(last.file, last.line), [last], summary)
        timeout = _CONTROL_SECONDS + 2 * seconds
        if failure.traceback is not None:
            return self._diagnose_internal_error(failure.message, failure.traceback, timeout)
        if error is None:
            raise InputError(failure.message)
        return self._diagnose_script_error(error, program_failed, timeout)

    def _diagnose_internal_error(
        self, message: str, traceback: str, timeout: float
    ) -> ScriptReport:
        """Report an error in the check's code, unless the script's `fit` also fails without it."""
        self.show_progress(f"running {Path(self.request.keras.path).name} by itself")
        control = self._run_alone(self.request.keras, _CONTROL_MODULE, timeout)
        error = control.script_failure if isinstance(control, Failure) else None
        if error and error.category == "keras-fit":
            raise InputError(f"{error.summary}. {self._suggest_keras_2(error) or _RUN_ALONE}")
        finding = causes.INTERNAL_ERROR.report({"error": message}, snippet=traceback.rstrip())
        return create_inconclusive_report(finding)

    def _diagnose_script_error(
        self, error: ScriptFailure, program_failed: bool, timeout: float
    ) -> ScriptReport:
        if _is_relative_import(error):
            raise InputError(
                f"{error.summary}. A file with relative imports needs --module. "
                f"Run: {self._command.format_with_modules()}"
            )
        if error.remedy:
            raise InputError(f"{error.summary}. {self._suggest_keras_2(error) or error.remedy}")
        name = Path(error.script.path).name
        self.show_progress(f"running {name} by itself")
        control = self._run_alone(error.script, _CONTROL_MODULE, timeout)
        if not isinstance(control, Failure):
            finding = causes.FAILS_UNDER_CHECK.report(
                {"error": error.summary}, error.location, script=name
            )
            return create_inconclusive_report(finding)
        if suggestion := self._suggest_keras_2(error):
            raise InputError(f"{error.summary}. {suggestion}")
        # The control run is sandboxed too, so a program can fail in both for the same reason.
        if _is_same_error(error, control.script_failure) and not program_failed:
            raise InputError(f"{error.summary}. {_RUN_ALONE}")
        raise InputError(
            f"{error.summary}. The control run could not tell whether it also fails without the "
            "check. If it runs by itself, this is a bug in stop-parity: use parity.check_port."
        )

    def _suggest_keras_2(self, error: ScriptFailure) -> str | None:
        """Return the remedy for `error` if the script does not raise it on tf-keras."""
        if error.category not in ("keras-api", "keras-fit"):
            return None
        self.show_progress(f"running {Path(error.script.path).name} on tf-keras")
        run = self._run_alone(error.script, _LEGACY_MODULE, BUSY_TIMEOUT_FACTOR * self.timeout)
        if not isinstance(run, LegacyRun) or (run.failure and not _is_later(run.failure, error)):
            return None
        command = self._command.format_with_keras_2()
        if run.missing_requirement:
            install = [self.keras_python, "-m", "pip", "install", run.missing_requirement]
            return f"If it was written for Keras 2, run: {shlex.join(install)} && {command}"
        if run.failure:
            return (
                f"On Keras 2, {run.failure.summary}. Fix either error. For Keras 2, run: {command}"
            )
        warning = _IGNORED_RATE_WARNING if run.ignores_lr else ""
        return f"It needs Keras 2, and trains on tf-keras. {warning}Run: {command}"

    @property
    def _command(self) -> CheckCommand:
        return CheckCommand(self.request, self.keras_python, self.timeout)

    def _run_alone(self, script: Script, module: str, timeout: float) -> _WorkerMessage:
        """Run only `script`, under the `run_worker` of `module`. Return its first message."""
        with (
            self._start_workers([script], module) as (worker,),
            selectors.DefaultSelector() as selector,
        ):
            selector.register(worker.connection, selectors.EVENT_READ)
            return receive_message(worker) if selector.select(timeout) else Failure("timeout")


def receive_message(worker: Worker) -> _WorkerMessage:
    try:
        message: _WorkerMessage = worker.channel.receive()
    except EOFError:
        return Failure(_describe_exit(worker))
    return message


def _describe_exit(worker: Worker) -> str:
    code = worker.process.wait()
    cause = f"by {signal.Signals(-code).name}" if code < 0 else f"with exit status {code}"
    lines = worker.log.read_text(errors="replace").strip().splitlines()
    last_line = f" Its last line: {lines[-1][:300]}" if lines else ""
    return (
        f"The process of {Path(worker.script.path).name} ended {cause}. It needs enough memory, "
        f"and Python 3.10 or later with NumPy.{last_line}"
    )


def _is_same_error(error: ScriptFailure, other: ScriptFailure | None) -> bool:
    identity = error.type_name, error.location
    return other is not None and (other.type_name, other.location) == identity


def _is_later(error: ScriptFailure, other: ScriptFailure) -> bool:
    """Return whether `error` is below `other` in their file, or in a different file."""
    if not error.location or not other.location:
        return False
    is_below = (error.location.line or 0) > (other.location.line or 0)
    return is_below or error.location.file != other.location.file


def _is_relative_import(error: ScriptFailure) -> bool:
    imports = list_relative_imports(error.script)
    locations = [SourceLocation(error.script.path, node.lineno) for node in imports]
    return error.type_name == ImportError.__name__ and error.location in locations


def _report_dependency(
    location: SourceLocation, operations: Sequence[BlockedOperation], error: str | None = None
) -> ScriptReport:
    at_location = (
        item for item in operations if (item.file, item.line) == (location.file, location.line)
    )
    operation = next(at_location, operations[-1] if operations else None)
    description = operation.description if operation else "an operation"
    finding = causes.BLOCKED.report({"error": error}, location, operation=description)
    return create_inconclusive_report(finding)


def _report_stall(stall: Stall) -> ScriptReport:
    finding = causes.TIMEOUT.report(
        {},
        stall.location,
        script=Path(stall.script.path).name,
        activity="waited" if stall.is_idle else "computed",
        seconds=stall.seconds,
    )
    return create_inconclusive_report(finding)
