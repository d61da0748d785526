"""The outcomes of the real runs, and their comparison for each training."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from parity.checks.seeds.intervals import Interval, estimate_difference
from parity.protocol.seeds import TrainingPlan
from parity.report.blocks import (
    Block,
    Cell,
    Facts,
    Heading,
    Paragraph,
    Table,
    format_cell,
    format_count,
)
from parity.report.figures import SeedCurves

FALSE_ALARM_RATE = 0.05
"""The probability that any interval of a report excludes 0 although the scripts are equivalent."""
_SIDE_NAMES = {"keras": "Keras", "torch": "the port"}
_MEASURES_PER_TRAINING = 2

Curve = Sequence[float | None]


class Run(NamedTuple):
    side: str
    seed: int
    curves: Mapping[int, Curve]
    """The monitored values of each training that finished, by the index of its plan."""
    error: str | None = None


@dataclass(frozen=True)
class TrainingComparison:
    plan: TrainingPlan
    curves: Mapping[str, Mapping[int, Curve]]
    """The monitored values by side and seed."""
    confidence: float

    def list_stop_epochs(self, side: str) -> list[int]:
        return list(map(len, self.curves[side].values()))

    def list_best_values(self, side: str) -> list[float]:
        values = map(self._find_best_value, self.curves[side].values())
        return [value for value in values if value is not None]

    @cached_property
    def stop_epoch_difference(self) -> Interval | None:
        keras, torch = map(self.list_stop_epochs, _SIDE_NAMES)
        return estimate_difference(keras, torch, self.confidence)

    @cached_property
    def best_value_difference(self) -> Interval | None:
        keras, torch = map(self.list_best_values, _SIDE_NAMES)
        return estimate_difference(keras, torch, self.confidence)

    @property
    def differs(self) -> bool | None:
        """Whether an interval excludes 0, or `None` if none does and values are missing."""
        intervals = self.stop_epoch_difference, self.best_value_difference
        if any(interval and interval.excludes_zero for interval in intervals):
            return True
        has_all_values = not any(map(self._count_missing_values, _SIDE_NAMES))
        return False if all(intervals) and has_all_values else None

    def render_blocks(self) -> Iterator[Block]:
        best = f"best {self.plan.monitor}"
        rows = [
            _build_row("stop epoch", self.list_stop_epochs, self.stop_epoch_difference),
            _build_row(best, self.list_best_values, self.best_value_difference),
        ]
        interval = f"{100 * self.confidence:.4g}% interval"
        yield Table(["", "keras", "torch", "torch - keras", interval], rows)
        yield Facts(list(self._list_outcomes()))
        yield Paragraph(f"{self._describe_best_values()} {self._describe_stop_epochs()}")
        yield from (Paragraph(note, "quiet") for note in self._generate_notes())

    def build_figure(self, title: str) -> SeedCurves:
        curves = {side: list(by_seed.values()) for side, by_seed in self.curves.items()}
        return SeedCurves(title, self.plan.monitor, curves)

    def as_dict(self) -> dict[str, Any]:
        runs = {
            side: [
                {
                    "seed": seed,
                    "stop_epoch": len(curve),
                    "best_value": self._find_best_value(curve),
                    "curve": list(curve),
                }
                for seed, curve in by_seed.items()
            ]
            for side, by_seed in self.curves.items()
        }
        stop_epoch, best_value = self.stop_epoch_difference, self.best_value_difference
        return {
            "training": self.plan.fit_number,
            "monitor": self.plan.monitor,
            "differs": self.differs,
            "confidence": self.confidence,
            "stop_epoch_difference": stop_epoch and stop_epoch._asdict(),
            "best_value_difference": best_value and best_value._asdict(),
            **runs,
            "notes": list(self._generate_notes()),
        }

    def _find_best_value(self, curve: Curve) -> float | None:
        finite = (value for value in curve if value is not None and math.isfinite(value))
        return (max if self.plan.maximizes else min)(finite, default=None)

    def _count_missing_values(self, side: str) -> int:
        return len(self.curves[side]) - len(self.list_best_values(side))

    def _list_outcomes(self) -> Iterator[tuple[str, Cell]]:
        for side in self.curves:
            yield f"{side} stop epochs", " ".join(map(str, self.list_stop_epochs(side))) or None
        for side, by_seed in self.curves.items():
            values = map(self._find_best_value, by_seed.values())
            yield f"{side} best values", " ".join(map(format_cell, values)) or None

    def _describe_best_values(self) -> str:
        subject, interval = f"best {self.plan.monitor}", self.best_value_difference
        if not self.plan.scalars:
            return (
                f"The check did not identify the port's {self.plan.monitor}, so only the stop "
                "epochs are compared."
            )
        words = ("worse", "better") if self.plan.maximizes else ("better", "worse")
        return _describe_interval(subject, interval, *words)

    def _describe_stop_epochs(self) -> str:
        return _describe_interval("stop epoch", self.stop_epoch_difference, "earlier", "later")

    def _generate_notes(self) -> Iterator[str]:
        monitor = self.plan.monitor
        if not self.plan.has_same_samples:
            yield (
                "The scripts do not validate on the same samples, which can cause or hide a "
                "difference. Give both the same data and split."
            )
        if self.plan.scalars and not self.plan.has_same_metric:
            yield f"The port's {monitor} is not computed as Keras's, which can cause a difference."
        for side, name in _SIDE_NAMES.items():
            curves = list(self.curves[side].values())
            if side == "torch" and not self.plan.scalars:
                continue
            if count := sum(map(_has_non_finite_value, curves)):
                yield f"{monitor} became NaN or infinite in {format_count(count, 'run')} of {name}."
            if count := self._count_missing_values(side):
                yield f"{format_count(count, 'run')} of {name} had no finite {monitor} to compare."
            elif len(curves) > 1 and all(curve == curves[0] for curve in curves):
                yield f"All runs of {name} have the same curve, so the seed had no effect on it."


@dataclass(frozen=True)
class SeedsReport:
    """The result of `--seeds`. It has no effect on the verdict."""

    seed_count: int
    trainings: Sequence[TrainingComparison]
    failures: Sequence[Run] = ()

    @property
    def differs(self) -> bool | None:
        """Whether any training differs, or `None` if none does and results are missing."""
        results = [training.differs for training in self.trainings]
        is_complete = results and None not in results and not self.failures
        return any(results) or (False if is_complete else None)

    def render_blocks(self) -> Iterator[Block]:
        if not self.trainings:
            yield Heading("seeds: no real runs")
            yield Paragraph("--seeds needs a training that the check can follow in both scripts.")
            return
        result = {
            True: "a difference shows",
            False: "no difference shows",
            None: "not fully compared",
        }
        yield Heading(
            f"seeds: {result[self.differs]}, with {self.seed_count} seeds for each script"
        )
        for training in self.trainings:
            if len(self.trainings) > 1:
                yield Paragraph(f"Training {training.plan.fit_number}:")
            yield from training.render_blocks()
        seeds_by_error = defaultdict(list)
        for run in self.failures:
            seeds_by_error[run.side, run.error].append(str(run.seed))
        for (side, error), seeds in seeds_by_error.items():
            runs = f"{format_count(len(seeds), 'run')} of {_SIDE_NAMES[side]}"
            yield Paragraph(f"{runs} failed (seed {', '.join(seeds)}): {error}", "inconclusive")

    def build_figures(self) -> Iterator[SeedCurves]:
        for training in self.trainings:
            suffix = f" of training {training.plan.fit_number}" if len(self.trainings) > 1 else ""
            if any(training.curves.values()):
                yield training.build_figure(f"Real runs{suffix}, one curve for each seed")

    def as_dict(self) -> dict[str, Any]:
        return {
            "count": self.seed_count,
            "differs": self.differs,
            "trainings": [training.as_dict() for training in self.trainings],
            "failures": [
                {"side": run.side, "seed": run.seed, "error": run.error} for run in self.failures
            ],
        }


def compare_runs(
    seed_count: int, plans: Sequence[TrainingPlan], runs: Sequence[Run]
) -> SeedsReport:
    """Return the report on `runs`, with Bonferroni's correction for the number of intervals."""
    trainings = []
    for index, plan in enumerate(plans):
        curves: dict[str, dict[int, Curve]] = {side: {} for side in _SIDE_NAMES}
        for run in runs:
            if index in run.curves:
                curves[run.side][run.seed] = run.curves[index]
        confidence = 1 - FALSE_ALARM_RATE / (_MEASURES_PER_TRAINING * len(plans))
        trainings.append(TrainingComparison(plan, curves, confidence))
    return SeedsReport(seed_count, trainings, [run for run in runs if run.error])


def _has_non_finite_value(curve: Curve) -> bool:
    return any(value is not None and not math.isfinite(value) for value in curve)


def _build_row(
    label: str, list_values: Callable[[str], Sequence[float]], interval: Interval | None
) -> list[Cell]:
    summaries = [_summarize_values(list_values(side)) for side in _SIDE_NAMES]
    if interval is None:
        return [label, *summaries, "-", "-"]
    bounds = f"{interval.low:+.3g} to {interval.high:+.3g}"
    return [label, *summaries, f"{interval.estimate:+.3g}", bounds]


def _summarize_values(values: Sequence[float]) -> str:
    if len(values) < 2:
        return format_cell(values[0] if values else None)
    return f"{statistics.mean(values):.4g} ± {statistics.stdev(values):.2g}"


def _describe_interval(subject: str, interval: Interval | None, lower: str, higher: str) -> str:
    """Describe `interval`. `lower` and `higher` are the words for each sign."""
    if interval is None:
        return f"There are too few runs to compare the {subject}."
    if interval.low == interval.high == 0:
        return f"All runs have the same {subject}."
    if interval.excludes_zero:
        least, most = sorted(map(abs, (interval.low, interval.high)))
        word = higher if interval.estimate > 0 else lower
        return (
            f"The port's {subject} is {word} than Keras's, by {least:.3g} to {most:.3g} on average."
        )
    return (
        f"No difference shows in the {subject}: on average, the port's could still be up to "
        f"{-interval.low:.3g} {lower} or {interval.high:.3g} {higher}."
    )
