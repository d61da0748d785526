"""`parity run`: train each problem in both frameworks, and compare the results."""

from collections.abc import Iterable
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

from parity import sides
from parity.core.files import FilePath
from parity.protocol.problem import Dtype
from parity.report.progress import Progress, add_prefix, open_progress_line
from parity.stopping.settings import Settings
from parity.suite import rounding
from parity.suite.comparison import Comparison, compare_runs
from parity.suite.plan import Plan, make_plans
from parity.suite.problems import Problems
from parity.suite.report import RunReport
from parity.suite.side_run import SideRun, run_side
from parity.suite.training import TorchWorker, load_keras, load_torch, run_keras, train_keras
from parity.suite.workers import count_usable_cores


def run(
    problems: Problems = None,
    *,
    settings: Iterable[Settings] | None = None,
    dtype: Dtype = "float64",
    seed: int | None = None,
    data_dir: FilePath | None = None,
    direct: int | None = None,
    **axes: Any,
) -> RunReport:
    """Train each problem with Keras and with the PyTorch loop, and compare every setting.

        parity.run("quadratic", patience=[3, 25], restore_best_weights=True).assert_passed()

    Args:
        problems: built-in names or custom `Problem`s; by default all that need no download.
        settings: the cases to compare, as an alternative to `axes`. With neither, each problem
            gets a grid derived from its curves.
        dtype: float64 verifies the agreement, and float32 shows the effect of rounding.
        seed: the random seed of the built-in problems.
        data_dir: the directory of Fashion-MNIST's files.
        direct: the number of settings per problem that are also trained separately: by default
            1 if settings are specified, else 3.
        axes: the arguments of Keras's `EarlyStopping`, each one value or a list. The grid is
            their Cartesian product.
    """
    plans, skipped = make_plans(problems, settings, axes, dtype, seed, data_dir, direct)
    sides.require_frameworks("keras", "torch")
    cores = count_usable_cores()
    with ExitStack() as stack:
        worker = stack.enter_context(closing(TorchWorker(plans, cores))) if cores else None
        progress = stack.enter_context(open_progress_line())
        progress("loading TensorFlow and PyTorch")
        keras_runs = train_keras(plans, cores, progress, worker.send_release if worker else None)
        worker_result = worker.wait_for_result() if worker else None
        comparisons = []
        for index, plan in enumerate(plans):
            torch_run = worker_result.runs[index] if worker_result else None
            comparisons.append(_compare_plan(plan, keras_runs[index], torch_run, progress))
    torch_versions = worker_result.versions if worker_result else load_torch().get_versions()
    notes = []
    if skipped:
        notes.append(
            f"These problems do not log that monitor, and were left out: {', '.join(skipped)}."
        )
    return RunReport(comparisons, load_keras().get_versions() | torch_versions, notes)


def _compare_plan(
    plan: Plan, keras_run: SideRun, torch_run: SideRun | None, progress: Progress
) -> Comparison:
    """Compare both runs of `plan`. Train in torch unless `torch_run` has `keras_run`'s settings."""
    name = plan.problem.name
    like = load_keras().get_release()
    plan = replace(plan, settings=tuple(keras_run.outcomes))
    # A worker derives settings from torch's curves. Keras's selection takes precedence.
    if torch_run is None or torch_run.selection != keras_run.selection:
        torch_progress = add_prefix(progress, f"{name}, torch")
        torch_run = run_side(load_torch(), plan, like, torch_progress, list(keras_run.direct))
    comparison = compare_runs(name, plan.dtype, (keras_run, torch_run), plan.format_snippet)

    failed_settings = tuple(result.settings for result in comparison.results if result.finding)
    if failed_settings and plan.dtype == "float32" and not plan.problem.float32_only:
        float64_plan = replace(plan, dtype="float64", settings=failed_settings, direct=0)
        in_float64 = _compare_plan(float64_plan, run_keras(float64_plan, progress), None, progress)
        return rounding.explain_by_float64(comparison, in_float64, like)
    if plan.is_built_in:  # Built-in problems are known not to drift.
        return comparison
    comparison = rounding.explain_near_ties(comparison, like)
    if plan.dtype == "float64" and any(map(rounding.has_training_mismatch, comparison.results)):
        progress(f"{name}: training again, to measure rounding")
        with (
            load_keras().open_trainer(plan.problem, plan.dtype, like) as keras_trainer,
            load_torch().open_trainer(plan.problem, plan.dtype, like) as torch_trainer,
        ):
            return rounding.explain_drift(comparison, keras_trainer, torch_trainer, like)
    return comparison
