"""Add the result of the real runs to the report of a check."""

from dataclasses import replace

from parity.checks.scripts.report import ScriptReport
from parity.checks.seeds.comparison import compare_runs
from parity.checks.seeds.pool import RunPool
from parity.protocol.scripts import Request
from parity.report.progress import Progress


def add_real_runs(
    report: ScriptReport,
    request: Request,
    seed_count: int,
    keras_python: str,
    timeout: float,
    show_progress: Progress,
) -> ScriptReport:
    """Return `report` with the comparison of `seed_count` real runs of each script."""
    first_fit_number = request.fit or request.torch_training or 1
    plans = [
        replace(training.plan, fit_number=number)
        for number, training in enumerate(report.trainings, first_fit_number)
        if training.plan
    ]
    pool = RunPool(request, plans, keras_python, timeout, show_progress)
    runs = pool.run_seeds(seed_count) if plans else []
    return replace(report, seeds=compare_runs(seed_count, plans, runs))
