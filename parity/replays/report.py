"""The result of `parity replay`."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from parity.replays import advice, explanation
from parity.replays.logs import Curve, names
from parity.replays.result import Result
from parity.report.base import Report
from parity.report.blocks import Block, Cell, Heading, Paragraph, Table, format_count
from parity.report.figures import Curves, Figure, StopCell, StopMap
from parity.stopping import traits
from parity.stopping.behaviours import DEFAULT, RELEASES
from parity.stopping.outcome import Outcome
from parity.stopping.settings import Settings, get_varied_names

_MAX_LISTED_RESULTS = 60
_MAX_LISTED_EPOCHS = 6
_MAX_LISTED_METRICS = 12
_MAX_PLOTTED_OUTCOMES = 4
_OUTCOME_HEADER = ("stop", "best", "best value", "kept")


class ReplayReport(Report):
    """The replay report. `results` has a `like`, `settings` and `outcome` per combination."""

    def __init__(
        self, curve: Curve, results: Sequence[Result], rejections: Mapping[str, str]
    ) -> None:
        self._curve = curve
        self._rejections = rejections
        self.results = list(results)

    @cached_property
    def notes(self) -> list[str]:
        return advice.build_notes(self._curve, self.results)

    def format_headline(self) -> str:
        if len(self.results) == 1:
            [result] = self.results
            subject = "Training" if result.like == DEFAULT.name else result.like
            if result.outcome.stopped_early:
                return f"{subject} {result.outcome}"
            return f"No stop within the log: {subject.lower()} {result.outcome}"
        outcomes = len({result.outcome.decision for result in self.results})
        return f"{format_count(len(self.results), 'replay')}, {format_count(outcomes, 'outcome')}"

    def render_body(self) -> Iterator[Block]:
        curve = self._curve
        first = self.results[0]
        table = curve.run.table
        source = ", ".join(filter(None, (table.format, table.label)))
        yield Paragraph(
            f"Read {format_count(len(curve.values), 'epoch')} of {curve.column!r} ({source}).",
            "quiet",
        )
        if len(self.results) == 1:
            yield explanation.build_text_plot(curve.values, first.outcome)
            yield explanation.build_epoch_table(first, curve)
        elif len({result.like for result in self.results}) > 3:
            yield from self._build_group_blocks()
        else:
            yield self._build_results_table()
        if len(self.results) > _MAX_LISTED_RESULTS:
            yield Paragraph(
                f"These are the first {_MAX_LISTED_RESULTS}. The JSON report has all.", "quiet"
            )
        yield from self._build_metrics_table()
        lines = [*self._rejections.values(), *self.notes]
        if lines:
            yield Heading("Notes")
            yield from map(Paragraph, lines)

    def build_figures(self) -> Iterator[Figure]:
        distinct = {result.outcome.decision: result for result in reversed(self.results)}
        shown = list(distinct.values())[::-1][:_MAX_PLOTTED_OUTCOMES]
        varied = self._get_varied_names()
        outcomes = {_format_label(result, varied): result.outcome for result in shown}
        yield Curves(
            "Replay", shown[0].settings, {self._curve.column: self._curve.values}, outcomes
        )
        if {"patience", "min_delta"} & set(varied):
            yield StopMap(
                "Replay",
                [StopCell(result.settings, result.outcome.stop_epoch) for result in self.results],
            )

    def as_dict(self) -> dict[str, Any]:
        return {
            "format": self._curve.run.table.format,
            "column": self._curve.column,
            "epochs": len(self._curve.values),
            "results": [
                {
                    "like": result.like,
                    "settings": result.settings.as_dict(),
                    "outcome": result.outcome.as_dict(),
                }
                for result in self.results
            ],
            "refused": dict(self._rejections),
            "notes": self.notes,
        }

    def _get_varied_names(self) -> list[str]:
        varied = get_varied_names([result.settings for result in self.results])
        return ["like", *varied] if len({result.like for result in self.results}) > 1 else varied

    def _build_results_table(self) -> Table:
        varied = self._get_varied_names()
        rows = []
        for result in self.results[:_MAX_LISTED_RESULTS]:
            settings = [_get_setting(result, name) for name in varied]
            epochs_saved = len(self._curve.values) - result.outcome.stop_epoch
            rows.append([*settings, *_get_outcome_cells(result.outcome), epochs_saved])
        return Table([*varied, *_OUTCOME_HEADER, "epochs saved"], rows)

    def _build_group_blocks(self) -> Iterator[Block]:
        by_settings: dict[Settings, list[Result]] = {}
        for result in self.results[:_MAX_LISTED_RESULTS]:
            by_settings.setdefault(result.settings, []).append(result)
        for settings, results in by_settings.items():
            if len(by_settings) > 1:
                yield Heading(str(settings) or "defaults")
            yield self._build_group_table(results)

    def _build_group_table(self, results: list[Result]) -> Table:
        """Return a table of `results` by outcome, with each difference from the newest Keras."""
        newest = (result for result in results if result.rule.behaviour == RELEASES[-1])
        reference = next(newest, results[0])
        groups: dict[tuple[Any, str], list[Result]] = {(reference.outcome.decision, ""): []}
        for result in results:
            reason = ""
            if result.outcome.decision != reference.outcome.decision:
                reason = "; ".join(
                    traits.explain_difference(result.rule, reference.rule, self._curve.values)
                )
            groups.setdefault((result.outcome.decision, reason), []).append(result)
        rows = []
        for (_, reason), group in groups.items():
            labels = traits.join_labels([result.like for result in group])
            rows.append([labels, *_get_outcome_cells(group[0].outcome), reason])
        return Table(["who", *_OUTCOME_HEADER, f"unlike {reference.like}"], rows)

    def _build_metrics_table(self) -> Iterator[Block]:
        """Yield a table of the metrics at each kept epoch and at the last epoch."""
        curve = self._curve
        metrics = curve.get_metric_names()[:_MAX_LISTED_METRICS]
        if len(metrics) < 2:
            return
        all_kept = {
            result.outcome.kept_epoch for result in self.results if result.outcome.kept_epoch
        }
        kept = sorted(all_kept)[:_MAX_LISTED_EPOCHS]
        last = len(curve.rows)
        while curve.rows[last - 1] is None:
            last -= 1
        logs = [curve.get_logs(epoch, metrics) for epoch in (*kept, last)]
        rows: list[list[Cell]] = [[name, *(log.get(name) for log in logs)] for name in metrics]
        for name in metrics:
            if paired := names.find_training_metric(name, metrics):
                rows.append([f"{paired} - {name}", *(_subtract(log, paired, name) for log in logs)])
        header = ["metric", *(f"kept epoch {epoch}" for epoch in kept), f"last epoch {last}"]
        yield Table(header, rows)


def _get_setting(result: Result, name: str) -> Cell:
    return result.like if name == "like" else result.settings[name]


def _format_label(result: Result, varied: list[str]) -> str:
    labels = [
        result.like if name == "like" else f"{name}={result.settings[name]}" for name in varied
    ]
    return ", ".join(labels) or result.like


def _get_outcome_cells(outcome: Outcome) -> list[Cell]:
    stop = outcome.stop_epoch if outcome.stopped_early else None
    return [stop, outcome.best_epoch, outcome.best_value, outcome.kept_epoch]


def _subtract(logs: Mapping[str, float], first: str, second: str) -> float | None:
    return logs[first] - logs[second] if first in logs and second in logs else None
