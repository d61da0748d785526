"""Execute the real runs of both scripts concurrently."""

import sys
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from parity.checks.scripts.watchdog import POLL_SECONDS
from parity.checks.seeds import capacity
from parity.checks.seeds.comparison import Run
from parity.checks.seeds.run_worker import RunWorker
from parity.protocol.scripts import Failure, Request, Script
from parity.protocol.seeds import EpochEnd, RunRequest, TrainingCurve, TrainingPlan
from parity.report.progress import Progress


class _CancelledError(Exception):
    """Raised in each thread of the pool after the main thread was interrupted."""


@dataclass
class _Queue:
    """The pending seeds of `script`, and the options of its next worker."""

    script: Script
    python: str
    seeds: deque[int]
    reuses_process: bool = True
    use_mounts: bool = True


class RunPool:
    """Each thread of the pool supervises one worker process at a time."""

    def __init__(
        self,
        request: Request,
        plans: Sequence[TrainingPlan],
        keras_python: str,
        timeout: float,
        show_progress: Progress,
    ) -> None:
        self._request = request
        self._plans = plans
        self._scripts = (request.keras, keras_python), (request.torch, sys.executable)
        self._timeout = timeout
        self._show_progress = show_progress
        self._memory = capacity.MemoryBudget(capacity.measure_available_memory())
        self._is_cancelled = False
        self._runs: list[Run] = []

    def run_seeds(self, seed_count: int) -> list[Run]:
        """Return the runs of both scripts with the seeds 1 to `seed_count`, in order."""
        seeds = range(1, seed_count + 1)
        self._queues = [_Queue(script, python, deque(seeds)) for script, python in self._scripts]
        self._run_count = seed_count * len(self._queues)
        self._report_progress("starting the scripts")
        thread_count = min(capacity.count_cores(), self._run_count)
        self._is_thread_active = [True] * thread_count
        with ThreadPoolExecutor(thread_count) as executor:
            try:
                list(executor.map(self._run_thread, range(thread_count)))
            finally:
                self._is_cancelled = True
        return sorted(self._runs, key=lambda run: (run.side, run.seed))

    def _run_thread(self, index: int) -> None:
        """Empty both queues. Adjacent threads start with different ones."""
        for queue in self._queues[:: -1 if index % 2 else 1]:
            while queue.seeds:
                if self._is_cancelled:
                    raise _CancelledError
                if not self._has_memory(index):
                    time.sleep(POLL_SECONDS)
                elif (seed := _pop_seed(queue)) is not None:
                    try:
                        self._run_worker(queue, seed, index)
                    except OSError as error:
                        message = f"Cannot run its process: {error}."
                        self._runs.append(Run(queue.script.side, seed, {}, message))
        self._is_thread_active[index] = False

    def _has_memory(self, thread_index: int) -> bool:
        """Return whether a run fits beside those of the active threads with a lower index."""
        return sum(self._is_thread_active[:thread_index]) < self._memory.max_run_count

    def _run_worker(self, queue: _Queue, seed: int, thread_index: int) -> None:
        """Execute the run of `seed` in a new worker, and then more runs if it can be reused."""
        reuses_process, use_mounts = queue.reuses_process, queue.use_mounts
        with closing(RunWorker(self._request, queue.script, queue.python, use_mounts)) as worker:
            is_offline = False
            while True:
                run = self._execute_run(worker, RunRequest(seed, self._plans, reuses_process))
                # The first run takes the worker offline, so a later one cannot download its data.
                if reuses_process and (run.error or (is_offline and worker.has_denials)):
                    queue.reuses_process = False
                    break
                if run.error and use_mounts and worker.may_have_overlay_failure:
                    queue.use_mounts = False
                    break
                self._runs.append(run)
                is_offline = True
                can_continue = reuses_process and self._has_memory(thread_index)
                if not can_continue or (next_seed := _pop_seed(queue)) is None:
                    return
                seed = next_seed
        queue.seeds.appendleft(seed)  # It is repeated with the changed options.

    def _execute_run(self, worker: RunWorker, request: RunRequest) -> Run:
        side, name = worker.script.side, Path(worker.script.path).name
        curves, error = {}, None
        next_measurement_time = 0.0
        for message in worker.iterate_messages(request, self._timeout):
            if self._is_cancelled:
                raise _CancelledError
            match message:
                case EpochEnd(epoch):
                    self._report_progress(f"{name}, seed {request.seed}, epoch {epoch}")
                    if time.monotonic() >= next_measurement_time:
                        next_measurement_time = time.monotonic() + POLL_SECONDS
                        byte_count = capacity.measure_tree_memory(worker.process_id)
                        self._memory.record_usage(side, byte_count)
                case TrainingCurve(plan_index, values):
                    curves[plan_index] = values
                case Failure():
                    error = message.message
        if dependency := worker.describe_dependency():
            return Run(side, request.seed, {}, dependency)
        if error is None and len(curves) < len(self._plans):
            error = f"{name} ended before a training that the check had compared."
        return Run(side, request.seed, curves, error)

    def _report_progress(self, detail: str) -> None:
        self._show_progress(f"real runs, {len(self._runs)} of {self._run_count} done: {detail}")


def _pop_seed(queue: _Queue) -> int | None:
    try:
        return queue.seeds.popleft()
    except IndexError:
        return None
