"""Compare two runs of one problem: a result for each setting, with a finding on a mismatch."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeVar

from parity.core.distances import compute_max_error, compute_relative_error
from parity.protocol.problem import Dtype
from parity.report.blocks import Cell
from parity.report.findings import ReportedFinding, Verdict
from parity.stopping.outcome import Outcome
from parity.stopping.settings import Settings
from parity.suite.differences import find_log_differences
from parity.suite.side_run import TOLERANCE, SideRun

Item = TypeVar("Item")

TRAINING_FIX = "Compare the two models, optimizers, and ways of averaging the metrics."
STOPPER_FIX = "Compare the two stoppers. `parity replay` shows the rule epoch by epoch."


@dataclass(frozen=True)
class Result:
    problem: str
    settings: Settings
    keras: Outcome
    torch: Outcome
    curve_gap: float
    """The largest relative difference between the two frameworks' monitored values."""
    weights_gap: float
    """The largest relative difference between the weights that the two frameworks keep."""
    method: Literal["shared", "direct"]
    """`direct` if the setting was also trained separately, otherwise `shared`."""
    finding: ReportedFinding | None

    @property
    def verdict(self) -> Verdict:
        return self.finding.verdict if self.finding else "same"


@dataclass(frozen=True)
class Comparison:
    problem: str
    dtype: Dtype
    runs: tuple[SideRun, SideRun]
    results: list[Result]
    notes: tuple[str, ...] = ()


def compare_runs(
    problem: str,
    dtype: Dtype,
    runs: tuple[SideRun, SideRun],
    format_snippet: Callable[[Settings], str] = lambda _: "",
    labels: tuple[str, str] = ("keras", "torch"),
) -> Comparison:
    """Compare `runs[1]` with the reference `runs[0]` on the settings that both contain."""
    comparator = _RunComparator(runs, labels, TOLERANCE[dtype])
    results = []
    for settings in runs[0].outcomes:
        if settings not in runs[1].outcomes:
            continue
        first, second = (_attach_kept_logs(run, settings) for run in runs)
        epochs = min(first.stop_epoch, second.stop_epoch)
        finding = next(comparator.iter_findings(settings, epochs), None)
        results.append(
            Result(
                problem,
                settings,
                first,
                second,
                curve_gap=comparator.get_curve_error(settings.monitor, epochs),
                weights_gap=comparator.get_weights_error(first.kept_epoch, second.kept_epoch),
                method="direct" if all(settings in run.direct for run in runs) else "shared",
                finding=finding and replace(finding, snippet=format_snippet(settings)),
            )
        )
    return Comparison(problem, dtype, runs, results)


def make_not_confirmed_finding(
    label: str, mismatch: str, outcomes: Mapping[str, Cell]
) -> ReportedFinding:
    cause = f"The {label} stopper gives another result in a training of its own: {mismatch}."
    return ReportedFinding(
        "stopping", "not-confirmed", cause, "Check its snapshot and restore.", outcomes
    )


def _attach_kept_logs(run: SideRun, settings: Settings) -> Outcome:
    outcome = run.outcomes[settings]
    return replace(outcome, kept_logs=_get_at_epoch(run.trace.history, outcome.kept_epoch) or {})


def _get_at_epoch(by_epoch: Sequence[Item], epoch: int | None) -> Item | None:
    """Return the item of the 1-based `epoch`, or `None` if `epoch` is `None` or out of range."""
    if epoch is None or epoch > len(by_epoch):
        return None
    return by_epoch[epoch - 1]


class _RunComparator:
    """Compares two runs, and caches the relative errors across settings."""

    def __init__(
        self, runs: tuple[SideRun, SideRun], labels: tuple[str, str], tolerance: float
    ) -> None:
        self._runs = runs
        self._labels = labels
        self._tolerance = tolerance
        self.get_weights_error = functools.cache(self._compute_weights_error)
        first, second = (run.trace.history for run in runs)
        self._first_difference = next(find_log_differences(first, second, tolerance), None)
        self._max_errors: dict[str, list[float]] = {}
        """For each metric, the cumulative maximum of the relative error by epoch."""
        for name in {name for logs in (*first, *second) for name in logs}:
            pairs = zip(first, second, strict=False)
            errors = (compute_relative_error(a.get(name), b.get(name)) for a, b in pairs)
            self._max_errors[name] = list(itertools.accumulate(errors, max))

    def get_curve_error(self, monitor: str, epochs: int) -> float:
        return _get_at_epoch(self._max_errors.get(monitor, []), epochs) or 0.0

    def iter_findings(self, settings: Settings, epochs: int) -> Iterator[ReportedFinding]:
        """Yield the findings for `settings` in the first `epochs` epochs, root causes first."""
        first, second = (run.outcomes[settings] for run in self._runs)
        outcomes = {self._labels[0]: str(first), self._labels[1]: str(second)}
        if self._first_difference and self._first_difference.epoch <= epochs:
            yield ReportedFinding(
                "training",
                "curves-part",
                "The curves differ, so the two trainings do, whatever the stoppers decide.",
                TRAINING_FIX,
                self._get_values(self._first_difference.epoch, self._first_difference.name)
                | outcomes,
            )
        if first.decision != second.decision:
            yield ReportedFinding(
                "stopping",
                "decisions-differ",
                "The curves agree, but the stoppers decide differently on them.",
                STOPPER_FIX,
                self._get_values(_find_mismatch_epoch(first, second), settings.monitor) | outcomes,
            )
        for label, run in zip(self._labels, self._runs, strict=True):
            mismatch = run.direct.get(settings)
            if mismatch:
                yield make_not_confirmed_finding(label, mismatch, outcomes)
        weights_error = self.get_weights_error(first.kept_epoch, second.kept_epoch)
        if weights_error > self._tolerance:
            yield ReportedFinding(
                "training",
                "weights-differ",
                f"The curves and decisions agree, but the weights of epoch {first.kept_epoch} do "
                "not.",
                "Compare the optimizers and the normalization statistics.",
                {"relative gap": weights_error, **outcomes},
            )

    def _compute_weights_error(self, first_epoch: int | None, second_epoch: int | None) -> float:
        first = _get_at_epoch(self._runs[0].trace.weights, first_epoch)
        second = _get_at_epoch(self._runs[1].trace.weights, second_epoch)
        if first is None or second is None:
            return float("inf")
        return compute_max_error(first, second)

    def _get_values(self, epoch: int, name: str) -> dict[str, Cell]:
        values = ", ".join(
            f"{label} {run.trace.history[epoch - 1].get(name)!r}"
            for label, run in zip(self._labels, self._runs, strict=True)
            if epoch <= len(run.trace.history)
        )
        return {"first differs at epoch": epoch, name: values}


def _find_mismatch_epoch(first: Outcome, second: Outcome) -> int:
    """Return the epoch at which only one of `first` and `second` stops or has its best value."""
    last_epoch = min(first.stop_epoch, second.stop_epoch)
    if first.best_epoch == second.best_epoch:
        return last_epoch
    return min(last_epoch, max(first.best_epoch or 1, second.best_epoch or 1))
