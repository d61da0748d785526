"""Train all plans on one side, in parallel on the available cores."""

import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

from parity import sides
from parity.report.progress import Progress, add_prefix, ignore_progress
from parity.suite.plan import Plan
from parity.suite.side_run import ReferenceSide, SideRun, TrainingSide, run_side
from parity.suite.workers import Worker


def load_keras() -> ReferenceSide:
    keras: ReferenceSide = sides.load_module("keras", "trainer")
    return keras


def load_torch() -> TrainingSide:
    torch: TrainingSide = sides.load_module("torch", "_checks.trainer")
    return torch


def train_keras(
    plans: Sequence[Plan],
    core_count: int,
    progress: Progress,
    send_release: Callable[[str], None] | None = None,
) -> list[SideRun]:
    """Train `plans` in Keras, in this process and in workers that consume one index queue."""
    worker_count = min(core_count, len(plans)) - 1
    indices = _make_shared_range(len(plans)) if worker_count > 0 else iter(range(len(plans)))
    workers: list[Worker[dict[int, SideRun]]] = []

    def run_pending_plans(progress: Progress = ignore_progress) -> dict[int, SideRun]:
        return {index: run_keras(plans[index], progress) for index in indices}

    def start_workers() -> None:
        for _ in range(worker_count):
            workers.append(stack.enter_context(closing(Worker(run_pending_plans))))

    with ExitStack() as stack:
        # Workers fork between TensorFlow's import and its first use, so they inherit the import.
        keras: ReferenceSide = sides.load_module("keras", "trainer", once_imported=start_workers)
        if send_release:
            send_release(keras.get_release())
        runs = run_pending_plans(progress)
        for worker in workers:
            progress("waiting for the other problems")
            runs |= worker.wait_for_result() or {}
    return [runs.get(index) or run_keras(plan, progress) for index, plan in enumerate(plans)]


def run_keras(plan: Plan, progress: Progress) -> SideRun:
    keras = load_keras()
    return run_side(
        keras, plan, keras.get_release(), add_prefix(progress, f"{plan.problem.name}, keras")
    )


def _make_shared_range(count: int) -> Iterator[int]:
    """Return an iterator over `range(count)` that is shared with processes forked later."""
    counter: Any = multiprocessing.get_context("fork").Value("i", 0)

    def get_next_index() -> int:
        with counter.get_lock():
            counter.value += 1
            return min(int(counter.value) - 1, count)

    return iter(get_next_index, count)


@dataclass(frozen=True)
class TorchRuns:
    runs: list[SideRun]
    versions: dict[str, str]


class TorchWorker(Worker[TorchRuns]):
    """A worker that imports torch at startup, and trains every plan after `send_release`."""

    def __init__(self, plans: Sequence[Plan], core_count: int) -> None:
        self._releases = multiprocessing.get_context("fork").SimpleQueue()
        super().__init__(lambda: self._train_plans(plans, core_count))

    def send_release(self, release: str) -> None:
        self._releases.put(release)

    def _train_plans(self, plans: Sequence[Plan], core_count: int) -> TorchRuns:
        os.environ["OMP_NUM_THREADS"] = str(max(core_count // 2, 1))
        torch = load_torch()
        like = self._releases.get()
        runs = [run_side(torch, plan, like, ignore_progress) for plan in plans]
        return TorchRuns(runs, torch.get_versions())
