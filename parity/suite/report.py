"""The result of `parity run` and `parity verify`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from parity.protocol.trace import Logs
from parity.report.base import CheckReport
from parity.report.blocks import Block, Paragraph, format_count
from parity.report.figures import Curves, Figure, StopCell, StopMap
from parity.report.findings import ReportedFinding
from parity.suite import default_grid, tables
from parity.suite.comparison import Comparison, Result

_MAX_LISTED_RESULTS = 24


class RunReport(CheckReport):
    """The report of a run or verification. `results` has an entry per problem and setting."""

    def __init__(
        self,
        comparisons: Sequence[Comparison],
        versions: Mapping[str, str],
        notes: Sequence[str] = (),
        labels: tuple[str, str] = ("keras", "torch"),
    ) -> None:
        self._comparisons = comparisons
        self._labels = labels
        self.versions = dict(versions)
        self.results: list[Result] = []
        self.findings: list[ReportedFinding] = []
        self.histories: dict[str, dict[str, list[Logs]]] = {}
        """The logs of each epoch, keyed by problem name and then by framework."""
        self.effects: dict[str, dict[str, bool]] = {}
        """Whether each varied setting changed an outcome, keyed by problem and setting name."""
        self.notes: list[str] = []
        for comparison in comparisons:
            self.results += comparison.results
            self.findings += _group_findings(comparison)
            histories = [run.trace.history for run in comparison.runs]
            self.histories[comparison.problem] = dict(zip(labels, histories, strict=True))
            outcomes = {result.settings: result.keras for result in comparison.results}
            self.effects[comparison.problem] = default_grid.compute_effects(outcomes)
            self.notes += [*comparison.notes, *_describe_weak_evidence(comparison)]
        self.notes += notes

    def format_headline(self) -> str:
        total = format_count(len(self.results), "setting")
        sides = " and ".join(self._labels)
        has_drifted = any(comparison.notes for comparison in self._comparisons)
        if self.verdict == "same" and has_drifted:
            return f"{sides} stop at the same epoch and keep the same epoch's weights in {total}"
        if self.verdict == "same":
            return f"{sides} stop at the same epoch and keep the same weights in {total}"
        affected_count = sum(result.verdict == self.verdict for result in self.results)
        if self.verdict == "inconclusive":
            return f"{sides} could not be compared in {affected_count:,} of {total}"
        return f"{sides} differ in {affected_count:,} of {total}"

    def render_body(self) -> Iterator[Block]:
        if len(self.results) <= _MAX_LISTED_RESULTS:
            yield from tables.build_settings_table(self.results, self._labels)
            yield Paragraph("")
            error = max(result.curve_gap for result in self.results)
            yield Paragraph(
                f"The largest relative difference between the two curves is {error:.1g}."
            )
        else:
            yield tables.build_problems_table(self._comparisons)
            yield Paragraph("")
        yield from map(Paragraph, self._describe_effects())
        yield from map(Paragraph, self.notes)
        yield Paragraph(self._describe_method(), "quiet")
        versions = [f"{name} {version}" for name, version in self.versions.items()]
        yield Paragraph(", ".join(versions), "quiet")

    def build_figures(self) -> Iterator[Figure]:
        for comparison in sorted(self._comparisons, key=_get_figure_sort_key):
            plotted = max(comparison.results, key=_get_plot_priority)
            outcomes = dict(zip(self._labels, (plotted.keras, plotted.torch), strict=True))
            curves = {}
            for label, run in zip(self._labels, comparison.runs, strict=True):
                curve = run.trace.get_curve(plotted.settings.monitor)
                curves[label] = curve[: outcomes[label].stop_epoch]
            yield Curves(comparison.problem, plotted.settings, curves, outcomes)
            cells = [
                StopCell(result.settings, result.keras.stop_epoch, result.verdict == "same")
                for result in comparison.results
            ]
            if len(cells) > 1:
                yield StopMap(comparison.problem, cells)

    def as_dict(self) -> dict[str, Any]:
        return super().as_dict() | {
            "versions": self.versions,
            "effects": self.effects,
            "notes": self.notes,
            "results": [
                {
                    "problem": result.problem,
                    "dtype": comparison.dtype,
                    "settings": result.settings.as_dict(),
                    self._labels[0]: result.keras.as_dict(),
                    self._labels[1]: result.torch.as_dict(),
                    "verdict": result.verdict,
                    "curve_gap": result.curve_gap,
                    "weights_gap": result.weights_gap,
                    "method": result.method,
                    "versions": self.versions,
                }
                for comparison in self._comparisons
                for result in comparison.results
            ],
        }

    def _describe_effects(self) -> Iterator[str]:
        any_effect: dict[str, bool] = {}
        for effects in self.effects.values():
            for name, has_effect in effects.items():
                any_effect[name] = any_effect.get(name, False) or has_effect
        with_effect = [name for name in any_effect if any_effect[name]]
        without_effect = [name for name in any_effect if not any_effect[name]]
        if with_effect:
            yield f"Seen to change the outcome: {', '.join(with_effect)}."
        if without_effect:
            yield f"Varied with no effect: {', '.join(without_effect)}."

    def _describe_method(self) -> str:
        direct = sum(result.method == "direct" for result in self.results)
        if direct == len(self.results):
            return "Each setting was trained separately, with its own stopper."
        shared = "Each framework trained a problem once, and every setting was applied to that run."
        if not direct:
            return shared
        settings = format_count(direct, "setting")
        return f"{shared} As a control, {settings} also had a separate training."


def _group_findings(comparison: Comparison) -> list[ReportedFinding]:
    """Return one finding per cause, with the simplest affected settings as its example."""
    by_name: dict[str, list[Result]] = {}
    for result in comparison.results:
        if result.finding:
            by_name.setdefault(result.finding.name, []).append(result)
    findings = []
    for results in by_name.values():
        simplest = min(
            results,
            key=lambda result: (len(result.settings.get_changed_names()), result.keras.stop_epoch),
        )
        assert simplest.finding
        scope = {
            "problem": f"{comparison.problem}, in {format_count(len(results), 'setting')}",
            "settings": str(simplest.settings) or "defaults",
        }
        findings.append(replace(simplest.finding, evidence={**scope, **simplest.finding.evidence}))
    return findings


def _describe_weak_evidence(comparison: Comparison) -> Iterator[str]:
    outcomes = [result.keras for result in comparison.results]
    if not any(outcome.stopped_early for outcome in outcomes):
        yield f"{comparison.problem} never stopped early, so it is no evidence about stopping."
    elif all((outcome.best_epoch or 1) == 1 for outcome in outcomes):
        yield f"{comparison.problem} never improved on its first epoch, so it is weak evidence."


def _get_figure_sort_key(comparison: Comparison) -> tuple[bool, bool]:
    """Return a sort key: problems with findings first, then problems that monitor `val_*`."""
    agrees = not any(result.finding for result in comparison.results)
    lacks_validation = not any(map(_monitors_validation, comparison.results))
    return agrees, lacks_validation


def _get_plot_priority(result: Result) -> tuple[int, ...]:
    """Return the plot priority of `result`: mismatches first, then late stops on `val_*`."""
    settings = result.settings
    outcome = result.keras
    return (
        result.verdict != "same",
        outcome.decision != result.torch.decision,
        _monitors_validation(result),
        outcome.stopped_early,
        settings.restore_best_weights and settings.mode != "max",
        outcome.best_epoch or 0,
    )


def _monitors_validation(result: Result) -> bool:
    return result.settings.monitor.startswith("val_")
