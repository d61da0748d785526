"""Split a log into runs and select one. Runs are never merged."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from parity.core.errors import InputError
from parity.replays.logs import names
from parity.replays.logs.log_table import INDEX, TABLE, Column, LogTable
from parity.report.blocks import format_count
from parity.stopping.settings import validate_integer

_MAX_LISTED_RUNS = 20


@dataclass(frozen=True)
class Run:
    """The rows of a table that belong to one training run, and the monitored column."""

    table: LogTable
    column: str
    rows: range
    epochs: Column | None
    steps: Column | None

    @property
    def values(self) -> Column:
        return self.table.columns[self.column]

    def get_value_rows(self) -> list[int]:
        values = self.values
        return [row for row in self.rows if values[row] is not None]

    def get_aligned_columns(self) -> dict[str, Column]:
        """Return the columns that have the same length as the monitored column."""
        columns = self.table.columns.items()
        return {name: column for name, column in columns if len(column) == len(self.values)}

    def get_first_epoch_number(self) -> float:
        assert self.epochs
        return next(number for number in self.epochs[self.rows.start :] if number is not None)

    def get_step(self, row: int) -> float:
        assert self.steps
        return self.steps[row] or 0.0

    def __str__(self) -> str:
        rows = self.get_value_rows()
        first = self.values[rows[0]]
        last = self.values[rows[-1]]
        text = (
            f"{format_count(len(rows), 'value')} of {self.column}, from {first:.4g} to {last:.4g}"
        )
        return f"{self.table.label}, {text}" if self.table.label else text


def select_run(tables: Sequence[LogTable], monitor: str, number: int | None) -> Run:
    runs = [run for table in tables for run in _find_runs(table, monitor)]
    if not runs:
        raise InputError(_format_monitor_error(tables, monitor))
    if len(runs) > 1 and all(len(run.rows) == 1 for run in runs):
        raise InputError(
            "This log is not a curve: it has one row for each run, or its epochs count down. Pass "
            "one run's history, in ascending epoch order."
        )
    if number is None and len(runs) == 1:
        return runs[0]
    if number is not None and validate_integer("run", number, least=1) <= len(runs):
        return runs[number - 1]
    listing = "".join(f"\n  {index}: {run}" for index, run in enumerate(runs[:_MAX_LISTED_RUNS], 1))
    if len(runs) > _MAX_LISTED_RUNS:
        listing += "\n  ..."
    raise InputError(
        f"The log contains {format_count(len(runs), 'run')}. "
        "Choose with --run N, or run=N in Python:"
        f"{listing}"
    )


def _format_monitor_error(tables: Sequence[LogTable], monitor: str) -> str:
    columns = dict.fromkeys(name for table in tables for name in table.columns)
    metrics = [name for name in columns if not names.get_role(name)]
    if not metrics or any(names.find_column(monitor, table.columns) for table in tables):
        return f"The log has no value for monitor={monitor!r}. Pass a log that records it."
    return f"The log has no {monitor!r}. Monitor one of: {', '.join(metrics[:40])}."


def _find_runs(table: LogTable, monitor: str) -> Iterator[Run]:
    column = names.find_column(monitor, table.columns)
    if column is None:
        return
    values = table.columns[column]
    epoch_name = names.find_role(table.columns, "epoch")
    step_name = names.find_role(table.columns, "step")
    for name in (column, epoch_name, step_name):
        if name in table.errors:
            raise InputError(table.errors[name])
    if not (epoch_name or step_name):
        _reject_categorical_table(table)
        epoch_name = _find_counter_column(table, column)
    epochs = _get_aligned_column(table, epoch_name, len(values))
    steps = _get_aligned_column(table, step_name, len(values))
    for start, end in itertools.pairwise([0, *_find_restarts(values, epochs, steps), len(values)]):
        if any(values[row] is not None for row in range(start, end)):
            yield Run(table, column, range(start, end), epochs, steps)


def _get_aligned_column(table: LogTable, name: str | None, length: int) -> Column | None:
    if name and len(table.columns[name]) == length:
        return table.columns[name]
    return None


def _reject_categorical_table(table: LogTable) -> None:
    """Raise `InputError` if `table` has a text column, as with one row per optimizer."""
    if table.format != TABLE:
        return
    for name in table.errors:
        if names.get_role(name) is None:
            raise InputError(
                f"This table does not look like a curve: it has text under {name!r} and no epoch "
                "column. If its rows are epochs, add one."
            )


def _find_counter_column(table: LogTable, monitored: str) -> str | None:
    """Return the name of `table`'s first column if it is a row counter, else `INDEX` or `None`."""
    first = next(name for name in table.columns if name != INDEX)
    numbers = table.columns[first]
    if first != monitored and numbers[:2] in ([0, 1], [1, 2]) and not names.infer_direction(first):
        return first
    return INDEX if INDEX in table.columns and INDEX not in table.errors else None


def _find_restarts(values: Column, epochs: Column | None, steps: Column | None) -> list[int]:
    """Return the row indices at which the epoch or step counter restarts."""
    counts = epochs or []
    if steps and not epochs:  # Other metrics may use a different step counter.
        counts = [None if value is None else steps[row] for row, value in enumerate(values)]
    restarts = []
    repeats = []
    previous = -math.inf
    for row, number in enumerate(counts):
        if number is not None:
            if number < previous:
                restarts.append(row)
            elif number == previous:
                repeats.append(row)
            previous = number
    # With one row per epoch, a repeated number marks the boundary between two runs.
    if not (epochs and steps) and len(repeats) < len(counts) / 3:
        restarts += [row for row in repeats if None not in values[row - 1 : row + 1]]
    return sorted(restarts)
