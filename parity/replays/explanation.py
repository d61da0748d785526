"""Build the per-epoch table and the text plot of one replay."""

import itertools
import math
from collections.abc import Sequence

from parity.replays.logs import Curve
from parity.replays.result import Result
from parity.report.blocks import Cell, Table, TextPlot
from parity.stopping.outcome import Outcome
from parity.stopping.rule import Rule, State

_FIRST_ROWS = 15
_LAST_ROWS = 45
_PLOT_WIDTH = 60
_PLOT_HEIGHT = 7
_SKIP_REASONS = {
    "no value": "no value: not counted",
    "warm-up": "before start_from_epoch: ignored",
    "skipped": "NaN: skipped",
    "not finite": "not finite",
}


def build_epoch_table(result: Result, curve: Curve) -> Table:
    rule = result.rule
    values = curve.values
    first = itertools.pairwise(
        [rule.create_initial_state(), *rule.iterate_states(values[:_FIRST_ROWS])]
    )
    last = [
        (before, after)
        for before, after in result.get_transitions(curve)
        if after.epoch > _FIRST_ROWS
    ]
    transitions = [*first, *last[-_LAST_ROWS:]]
    rows: list[list[Cell]] = []
    previous = 0
    for before, after in transitions:
        if before.epoch > previous:
            rows.append([None, None, None, None, f"... {before.epoch - previous:,} more epochs"])
        previous = after.epoch
        value = values[before.epoch]
        reason = _explain_transition(rule, before, after, value)
        if after.stopped:
            reason += "; stop"
        rows.append([after.epoch, value, after.best_value, after.wait, reason])
    return Table(["epoch", "value", "best", "wait", "why"], rows, digits=6)


def _explain_transition(rule: Rule, before: State, after: State, value: float | None) -> str:
    if value is None or after.event not in ("improved", "missed"):
        return _SKIP_REASONS[after.event]
    gain = math.nan if before.best_value is None else rule.sign * (before.best_value - value)
    if after.event == "improved":
        text = f"improved by {gain:.3g}" if math.isfinite(gain) else "new best"
        return f"{text}, but short of the baseline" if after.wait else text
    if math.isnan(gain):
        return "no improvement, because of a NaN or an infinity"
    if gain < 0:
        return f"worse by {-gain:.3g}"
    if gain == 0:
        return "a tie is no improvement"
    if rule.min_delta and gain <= rule.min_delta * (1 + 1e-6):
        return f"a gain of {gain:.3g} does not exceed min_delta"
    return f"a gain of {gain:.3g} is lost in float32"


def build_text_plot(values: Sequence[float | None], outcome: Outcome) -> TextPlot:
    """Plot `values` up to twice the stop epoch (at least 30). Mark the best B and the stop S."""
    plotted = values[: max(2 * outcome.stop_epoch, 30)]
    epochs_per_column = max(math.ceil(len(plotted) / _PLOT_WIDTH), 1)
    column_width = max(min(_PLOT_WIDTH // len(plotted), 3), 1)
    width = math.ceil(len(plotted) / epochs_per_column) * column_width
    marks = dict.fromkeys(range(1, len(plotted) + 1, epochs_per_column), "·")
    if outcome.stopped_early:
        marks[outcome.stop_epoch] = "S"
    if outcome.best_epoch:
        marks[outcome.best_epoch] = "B"
    points = {}
    for epoch in marks:
        value = plotted[epoch - 1]
        if value is not None and math.isfinite(value):
            points[epoch] = value
    low = min(points.values(), default=0.0)
    high = max(points.values(), default=0.0)

    canvas = [[" "] * width for _ in range(_PLOT_HEIGHT)]
    for epoch in sorted(points, key=lambda epoch: marks[epoch] != "·"):  # Draw B and S last.
        # Halving keeps the difference of two huge values from overflowing.
        depth = (high / 2 - points[epoch] / 2) / (high / 2 - low / 2 or 1)
        row = round(depth * (_PLOT_HEIGHT - 1))
        column = (epoch - 1) // epochs_per_column * column_width
        canvas[row][column] = marks[epoch]
    labels = [f"{high:.4g}", *[""] * (_PLOT_HEIGHT - 2), f"{low:.4g}"]
    lines = [
        f"{label:>9} │{''.join(row)}".rstrip() for label, row in zip(labels, canvas, strict=True)
    ]
    return TextPlot("\n".join([*lines, f"{'':>9} └{'─' * width} epochs 1 to {len(plotted):,}"]))
