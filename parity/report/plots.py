"""Render figures with Matplotlib, without `pyplot` or its global state."""

import io
import math
import textwrap
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import matplotlib
import matplotlib.figure
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from parity.core.distances import compute_relative_error
from parity.core.errors import InputError
from parity.core.files import FilePath, atomic_write
from parity.report.figures import (
    Curves,
    Figure,
    SeedCurves,
    StepErrors,
    StopCell,
    StopMap,
    get_plot_format,
)
from parity.report.terminal import escape_control_characters

# A colour-blind-safe palette. The line styles also distinguish the curves.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7")
_LINE_STYLES = ("-", "--", ":", "-.")
_STYLE: Any = {
    "text.parse_math": False,
    "text.usetex": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "stop-parity",
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_LABELLED_TICKS = 12
_FLOAT32_FLOOR = 1e-10
_FLOAT64_FLOOR = 1e-17
"""The position of an error of 0 on the log scale, below the resolution of float64."""


def save_plot(figure: Figure | None, path: FilePath) -> None:
    if figure is None:
        raise InputError(f"Cannot write {path}: this report has no curves to plot.")
    content = render_figure(figure, get_plot_format(path))
    with atomic_write(path) as file:
        file.write(content)


def render_figure(figure: Figure, format: str) -> bytes:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # A viewer of SVG has other fonts.
        canvas = matplotlib.figure.Figure((6.2, 5.2), layout="constrained")
        if isinstance(figure, Curves):
            _draw_curves(canvas, figure)
        elif isinstance(figure, StepErrors):
            _draw_step_errors(canvas, figure)
        elif isinstance(figure, SeedCurves):
            _draw_seed_curves(canvas, figure)
        else:
            _draw_map(canvas, figure)
        buffer = io.BytesIO()
        canvas.savefig(buffer, format=format, dpi=150, metadata={"Date": None})
    return buffer.getvalue()


def _draw_curves(canvas: matplotlib.figure.Figure, figure: Curves) -> None:
    curves = list(figure.curves.values())
    is_pair = len(curves) > 1
    if is_pair:
        axes, lowest_axes = canvas.subplots(2, sharex=True, height_ratios=[3, 1])
    else:
        axes = lowest_axes = canvas.subplots()
    _set_title(axes, figure.title, str(figure.settings) or "default settings")
    _draw_values(axes, figure)
    _mark_outcomes(axes, figure)
    canvas.legend(loc="outside lower center", fontsize=9, ncols=4 if is_pair else 2, frameon=False)
    if is_pair:
        _draw_relative_error(lowest_axes, *curves)
    lowest_axes.set_xlabel("epoch")
    lowest_axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def _draw_values(axes: Axes, figure: Curves) -> None:
    finite_values = []
    for index, (label, curve) in enumerate(figure.curves.items()):
        epochs, values = _to_points(curve)
        is_first = index == 0
        axes.plot(
            epochs,
            values,
            _LINE_STYLES[index],
            color=_COLOURS[index] if len(figure.curves) > 1 else "0.25",
            lw=2.2 if is_first else 1.4,
            label=_shorten(label),
            marker="." if is_first and len(epochs) < 40 else None,
        )
        finite_values += values[np.isfinite(values)].tolist()
    if figure.settings.baseline is not None:
        axes.axhline(figure.settings.baseline, color="0.45", ls="-.", lw=1, label="baseline")
    _select_scale(axes, finite_values)
    axes.set_ylabel(_shorten(figure.settings.monitor))


def _mark_outcomes(axes: Axes, figure: Curves) -> None:
    first_stop = next((run for run in figure.outcomes.values() if run.stopped_early), None)
    for index, (label, outcome) in enumerate(figure.outcomes.items()):
        colour = _COLOURS[index]
        name = _shorten(label)
        end = "stop" if outcome.stopped_early else "end"
        axes.axvline(
            outcome.stop_epoch,
            color=colour,
            ls=_LINE_STYLES[index],
            lw=1,
            label=f"{name}: {end} {outcome.stop_epoch}",
        )
        if outcome.best_epoch and outcome.best_value is not None:
            axes.plot(
                outcome.best_epoch,
                _to_plottable(outcome.best_value),
                "o",
                mfc="none",
                mew=1.6,
                ms=8 + 4 * index,
                color=colour,
                label=f"{name}: best {outcome.best_epoch}",
            )
        if outcome is first_stop:
            patience = max(figure.settings.patience, 1)
            start = max(outcome.stop_epoch - patience, 0) + 0.5
            axes.axvspan(
                start, outcome.stop_epoch, color=colour, alpha=0.09, lw=0, label="patience window"
            )


def _draw_relative_error(
    axes: Axes, first: Sequence[float | None], second: Sequence[float | None]
) -> None:
    errors = [
        None if a is None or b is None else max(compute_relative_error(a, b), _FLOAT64_FLOOR)
        for a, b in zip(first, second, strict=False)
    ]
    axes.plot(*_to_points(errors), ".-", color="0.3", lw=1, ms=3)
    _set_log_scale(axes)
    axes.set_ylim(bottom=_FLOAT64_FLOOR / 3)
    axes.yaxis.set_major_formatter(lambda y, _: f"{y:.0e}" if y > 2 * _FLOAT64_FLOOR else "0")
    axes.set_ylabel("relative gap")


def _draw_step_errors(canvas: matplotlib.figure.Figure, figure: StepErrors) -> None:
    axes = canvas.subplots()
    _set_title(axes, figure.title, "Rounding in float32 gives about 1e-07 to 1e-04.")
    for (label, errors), colour in zip(figure.errors.items(), _COLOURS, strict=False):
        shown = [max(error, _FLOAT32_FLOOR) for error in errors]
        axes.plot(*_to_points(shown), ".", color=colour, ms=3, label=label, rasterized=True)
    _set_log_scale(axes)
    axes.yaxis.set_major_formatter(lambda y, _: f"{y:.0e}" if y > _FLOAT32_FLOOR else "0")
    axes.set_xlabel("step")
    axes.set_ylabel("relative gap")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    canvas.legend(loc="outside lower center", fontsize=9, ncols=3, frameon=False, markerscale=3)


def _draw_seed_curves(canvas: matplotlib.figure.Figure, figure: SeedCurves) -> None:
    axes, stop_axes = canvas.subplots(2, sharex=True, height_ratios=[4, 1])
    _set_title(axes, figure.title, "The area of a dot is the number of runs that stop there.")
    finite_values = []
    for index, (label, curves) in enumerate(figure.curves.items()):
        style: Any = {"color": _COLOURS[index], "ls": _LINE_STYLES[index]}
        axes.plot([], [], label=label, **style)
        for epochs, values in map(_to_points, curves):
            axes.plot(epochs, values, lw=1, alpha=0.6, marker=".", ms=2, **style)
            finite_values += values[np.isfinite(values)].tolist()
        counts = Counter(map(len, curves))
        sizes = [200 * count / len(curves) for count in counts.values()]
        stop_axes.scatter(list(counts), [index] * len(counts), sizes, color=_COLOURS[index])
    _select_scale(axes, finite_values)
    axes.set_ylabel(_shorten(figure.monitor))
    stop_axes.set_yticks(range(len(figure.curves)), list(figure.curves))
    stop_axes.set_ylim(len(figure.curves) - 0.4, -0.6)
    stop_axes.set_ylabel("stop")
    stop_axes.set_xlabel("epoch")
    stop_axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    canvas.legend(loc="outside lower center", fontsize=9, ncols=2, frameon=False)


def _draw_map(canvas: matplotlib.figure.Figure, figure: StopMap) -> None:
    cells = _select_slice(figure.cells)
    patiences = sorted({cell.settings.patience for cell in cells})
    deltas = sorted({cell.settings.min_delta for cell in cells})
    columns = {patience: index for index, patience in enumerate(patiences)}
    rows = {min_delta: index for index, min_delta in enumerate(deltas)}
    stops = np.full((len(deltas), len(patiences)), np.nan)
    for cell in cells:
        stops[rows[cell.settings.min_delta], columns[cell.settings.patience]] = cell.stop_epoch

    axes = canvas.subplots()
    detail = str(replace(cells[0].settings, patience=0, min_delta=0))
    _set_title(axes, f"{figure.title}: stop epochs", detail or "other settings at their defaults")
    image = axes.imshow(
        stops, origin="lower", aspect="auto", cmap="Blues", interpolation="none", vmin=0
    )
    canvas.colorbar(image, ticks=MaxNLocator(integer=True), label="stop epoch")
    labelled = max(stops.shape) <= _LABELLED_TICKS
    for (row, column), stop in np.ndenumerate(stops):
        if labelled and not math.isnan(stop):
            colour = "white" if stop > 0.6 * np.nanmax(stops) else "black"
            axes.text(column, row, f"{stop:.0f}", ha="center", va="center", color=colour)
    disagreeing = [cell.settings for cell in cells if not cell.agreed]
    if disagreeing:
        size = min(700, 40_000 / max(stops.shape) ** 2 + 4)
        axes.scatter(
            [columns[settings.patience] for settings in disagreeing],
            [rows[settings.min_delta] for settings in disagreeing],
            s=size,
            marker="s",
            facecolors="none",
            edgecolors=_COLOURS[1],
            linewidths=2 if labelled else 0.7,
            label="the two disagree",
        )
        canvas.legend(loc="outside lower right", markerscale=math.sqrt(70 / size), frameon=False)
    for axis, values, name in (
        (axes.xaxis, patiences, "patience"),
        (axes.yaxis, deltas, "min_delta"),
    ):
        shown = range(0, len(values), math.ceil(len(values) / _LABELLED_TICKS))
        axis.set_ticks(shown, [f"{values[index]:.4g}" for index in shown])
        axis.set_label_text(name)


def _select_slice(cells: Sequence[StopCell]) -> list[StopCell]:
    """Return one group of `cells` that differ only in `patience` and `min_delta`.

    Prefer a group with a disagreement, and then the largest group.
    """
    slices: dict[tuple[Any, ...], list[StopCell]] = {}
    for cell in cells:
        others = cell.settings.as_dict() | {"patience": None, "min_delta": None}
        slices.setdefault(tuple(others.values()), []).append(cell)
    return max(slices.values(), key=lambda row: (not all(cell.agreed for cell in row), len(row)))


def _to_points(curve: Sequence[float | None]) -> tuple[Any, Any]:
    """Return the epochs and values of `curve`, omitting `None`. Non-finite values become NaN."""
    pairs = [(epoch, _to_plottable(y)) for epoch, y in enumerate(curve, 1) if y is not None]
    epochs, values = np.array(pairs).reshape(-1, 2).T
    return epochs, values


def _to_plottable(value: float) -> float:
    return value if abs(value) < 1e150 else math.nan


def _select_scale(axes: Axes, finite_values: Sequence[float]) -> None:
    if finite_values and min(finite_values) > 0 and max(finite_values) > 50 * min(finite_values):
        _set_log_scale(axes)


def _set_log_scale(axes: Axes) -> None:
    axes.set_yscale("log")
    axes.yaxis.set_major_formatter("{x:.0e}")  # The default is mathematical text, which is off.
    axes.yaxis.set_minor_formatter("")


def _set_title(axes: Axes, title: str, detail: str) -> None:
    detail_lines = textwrap.wrap(escape_control_characters(detail), 70, max_lines=2)
    axes.set_title("\n".join([_shorten(title, 70), *detail_lines]), loc="left", fontsize=10)


def _shorten(text: str, width: int = 36) -> str:
    # The legend leaves out a label that starts with an underscore.
    text = escape_control_characters(text).lstrip("_")
    return text if len(text) <= width else text[: width - 1] + "…"
