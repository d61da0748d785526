"""Record Keras's results, and compare a recording with PyTorch or with another recording."""

from collections.abc import Iterable, Mapping
from importlib.metadata import version
from typing import Any

from parity.core.errors import InputError
from parity.core.files import FilePath, check_output_path
from parity.protocol.problem import Problem
from parity.report.blocks import format_count
from parity.report.progress import Progress, add_prefix, open_progress_line
from parity.stopping.behaviours import get_behaviour
from parity.stopping.settings import Settings
from parity.suite import rounding
from parity.suite.comparison import Comparison, compare_runs
from parity.suite.plan import Plan, make_plans
from parity.suite.problems import Problems, resolve_problems
from parity.suite.recordings import schema
from parity.suite.recordings.conversion import sketch_run, sketch_weights, to_recorded, to_run
from parity.suite.recordings.summaries import compute_fingerprint
from parity.suite.report import RunReport
from parity.suite.side_run import SideRun, TrainingSide, run_side
from parity.suite.training import load_keras, load_torch, train_keras
from parity.suite.workers import count_usable_cores


def record(
    problems: Problems = None,
    *,
    out: FilePath,
    overwrite: bool = False,
    settings: Iterable[Settings] | None = None,
    seed: int | None = None,
    data_dir: FilePath | None = None,
    **axes: Any,
) -> schema.Recording:
    """Train in Keras only, and write the results to `out` for `verify`.

    Args:
        problems: built-in names or custom `Problem`s; by default all that need no download.
        out: the file to write.
        overwrite: whether to replace `out` if it exists.
        settings: the cases to record. By default, a grid is derived from each problem's curves.
        seed: the random seed of the built-in problems.
        data_dir: the directory of Fashion-MNIST's files.
        axes: instead of `settings`, the arguments of `EarlyStopping`, each one value or a list.
    """
    check_output_path(out, overwrite)
    plans, _ = make_plans(problems, settings, axes, seed=seed, data_dir=data_dir)
    core_count = count_usable_cores()
    with open_progress_line() as progress:
        progress("loading TensorFlow")
        runs = train_keras(plans, core_count, progress)
    recorded = [to_recorded(plan, seed, run) for plan, run in zip(plans, runs, strict=True)]
    keras = load_keras()
    versions = keras.get_versions() | _get_package_versions()
    recording = schema.Recording(
        schema.FORMAT, schema.FILE.version, keras.get_release(), versions, recorded
    )
    schema.write_recording(recording, out, overwrite)
    return recording


def verify(
    path: FilePath, problems: Problems = None, *, data_dir: FilePath | None = None
) -> RunReport:
    """Train in PyTorch only, with the recorded Keras release's stopping rule, and compare.

    Args:
        path: the recording that `record` wrote.
        problems: the custom `Problem`s that the recording contains.
        data_dir: the directory of Fashion-MNIST's files.
    """
    recording = schema.read_recording(path)
    resolved = resolve_problems(problems, None, data_dir) if problems else {}
    custom = {problem.name: problem for problem in resolved}
    if unrecorded := sorted(custom.keys() - {problem.name for problem in recording.problems}):
        raise InputError(f"{path} does not contain the problems {unrecorded}. Record them first.")
    references = [to_run(problem) for problem in recording.problems]
    plans = [
        _restore_plan(recorded, tuple(reference.outcomes), custom, data_dir)
        for recorded, reference in zip(recording.problems, references, strict=True)
    ]
    behaviour = get_behaviour(recording.release)
    comparisons = []
    with open_progress_line() as progress:
        progress("loading PyTorch")
        torch = load_torch()
        for plan, reference in zip(plans, references, strict=True):
            comparisons.append(_verify_plan(plan, reference, torch, recording.release, progress))
    current_versions = torch.get_versions() | _get_package_versions()
    notes = [
        f"Keras's results come from a recording of {behaviour.name}.",
        *_describe_version_changes(recording.versions, current_versions),
    ]
    return RunReport(comparisons, recording.versions | current_versions, notes)


def compare_recordings(old: FilePath, new: FilePath) -> RunReport:
    """Compare two recordings of the same problems, to validate a Keras upgrade.

    Args:
        old: the recording from before the upgrade.
        new: the recording of the same call after the upgrade.
    """
    before = schema.read_recording(old)
    after = schema.read_recording(new)
    new_problems = {problem.name: problem for problem in after.problems}
    if new_problems.keys() != {problem.name for problem in before.problems}:
        raise InputError(
            f"{old} and {new} contain different problems. Record both with the same command."
        )
    comparisons = []
    notes = _describe_version_changes(before.versions, after.versions)
    for old_problem in before.problems:
        name = old_problem.name
        new_problem = new_problems[name]
        runs = (to_run(old_problem), to_run(new_problem))
        comparison = compare_runs(name, old_problem.dtype, runs, labels=("old", "new"))
        if old_problem.fingerprint != new_problem.fingerprint or not comparison.results:
            raise InputError(
                f"Problem {name!r} has different data or settings in {old} and {new}. Record both "
                "with the same command and seed."
            )
        unmatched = len(old_problem.cases) + len(new_problem.cases) - 2 * len(comparison.results)
        if unmatched:
            notes.append(
                f"{name}: {format_count(unmatched, 'setting')} in only one file, not compared."
            )
        comparisons.append(comparison)
    return RunReport(comparisons, after.versions, notes, ("old", "new"))


def _verify_plan(
    plan: Plan, reference: SideRun, torch: TrainingSide, like: str, progress: Progress
) -> Comparison:
    name = plan.problem.name
    torch_run = run_side(torch, plan, like, add_prefix(progress, name), list(reference.direct))
    comparison = compare_runs(
        name, plan.dtype, (reference, sketch_run(torch_run)), plan.format_snippet
    )
    may_drift = not plan.is_built_in and plan.dtype == "float64"
    if may_drift and any(map(rounding.has_training_mismatch, comparison.results)):
        progress(f"{name}: training again, to measure rounding")
        with torch.open_trainer(plan.problem, plan.dtype, like) as trainer:
            return rounding.explain_drift_from_recording(comparison, trainer, sketch_weights, like)
    return comparison


def _restore_plan(
    recorded: schema.RecordedProblem,
    settings: tuple[Settings, ...],
    custom: Mapping[str, Problem],
    data_dir: FilePath | None,
) -> Plan:
    name = recorded.name
    if name in custom:
        problem, cli_args = custom[name], None
    elif recorded.built_in:
        [(problem, cli_args)] = resolve_problems(name, recorded.seed, data_dir).items()
    else:
        raise InputError(
            f"{name!r} is a custom problem. Verify it from Python: parity.verify(path, problem)."
        )
    same_dtype = problem.float32_only == (recorded.dtype == "float32")
    if compute_fingerprint(problem) != recorded.fingerprint or not same_dtype:
        raise InputError(
            f"The problem {name!r} has changed since it was recorded. Undo the change, or record "
            "it again with --overwrite."
        )
    if unknown := {case.monitor for case in settings}.difference(problem.monitors):
        raise InputError(
            f"The recording is damaged: {name} does not log {min(unknown)!r}. Record it again."
        )
    return Plan(problem, recorded.dtype, settings, 0, cli_args)


def _get_package_versions() -> dict[str, str]:
    return {name: version(name) for name in ("numpy", "stop-parity")}


def _describe_version_changes(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    changed = [
        f"{name} {old[name]} to {new[name]}"
        for name in old
        if new.get(name, old[name]) != old[name]
    ]
    return [f"Versions that changed: {', '.join(changed) or 'none'}."]
