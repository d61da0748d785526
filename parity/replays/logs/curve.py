"""The monitored value of each epoch of one run, with access to the run's other metrics."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from parity.core.errors import InputError
from parity.replays.logs import names, numerals
from parity.replays.logs.log_table import PRINTED, TRUNCATION_NOTE, Column, LogTable
from parity.replays.logs.numbering import map_epochs_to_rows
from parity.replays.logs.runs import Run, select_run
from parity.report.blocks import format_count


@dataclass
class Curve:
    run: Run
    values: Column
    rows: Sequence[int | None]
    """The table row index of each epoch's value, or `None` for an epoch without a row."""
    notes: list[str] = field(default_factory=list)
    """The assumptions made during parsing."""

    @property
    def column(self) -> str:
        return self.run.column

    def get_metric_names(self) -> list[str]:
        errors = self.run.table.errors
        columns = self.run.get_aligned_columns()
        return [name for name in columns if not names.get_role(name) and name not in errors]

    def get_logs(self, epoch: int | None, metrics: Sequence[str]) -> dict[str, float]:
        """Return the last value of each of `metrics` in the rows of `epoch`."""
        row = self.rows[epoch - 1] if epoch else None
        if row is None:
            return {}
        first = row
        while self._is_unmonitored(first - 1) and not self._is_in_earlier_epoch(first - 1, row):
            first -= 1
        last = row
        counter = self.run.epochs or self.run.steps
        while counter and self._is_unmonitored(last + 1) and counter[last + 1] == counter[row]:
            last += 1
        logs = {}
        for name in metrics:
            for value in self.run.table.columns[name][first : last + 1]:
                if value is not None:
                    logs[name] = value
        return logs

    def _is_unmonitored(self, row: int) -> bool:
        return row in self.run.rows and self.run.values[row] is None

    def _is_in_earlier_epoch(self, row: int, later_row: int) -> bool:
        if not self.run.epochs:
            return False
        epoch = self.run.epochs[row]
        later_epoch = self.run.epochs[later_row]
        if epoch is None or later_epoch is None:
            return False
        return math.ceil(epoch) < math.ceil(later_epoch)


def find_curve(tables: Sequence[LogTable], monitor: str, run_number: int | None = None) -> Curve:
    run = select_run(tables, monitor, run_number)
    _drop_truncated_value(run)
    notes = [note for name, note in run.table.notes.items() if name in ("", run.column)]
    rows = map_epochs_to_rows(run, notes)
    column = run.values
    curve = Curve(run, [None if row is None else column[row] for row in rows], rows, notes)
    while TRUNCATION_NOTE in notes and curve.values[-1] is None:
        curve.values.pop()
    if None in curve.values:
        _resolve_missing_values(curve)
    return curve


def _drop_truncated_value(run: Run) -> None:
    """Remove the last value of `run` if it is truncated, such as the `0.` of a killed process."""
    text = run.table.unterminated_number
    if not text or run.rows.stop < len(run.values):
        return
    rows = run.get_value_rows()
    if len(rows) < 2 or run.values[rows[-1]] != float(text):
        return
    typical_decimals = min(numerals.count_decimals(run.values[row] or 0.0) for row in rows[-10:-1])
    decimals = len(text.partition(".")[2])
    lacks_decimals = text.endswith(".") or (decimals == 0 and typical_decimals > 1)
    if lacks_decimals or decimals + 3 <= typical_decimals:
        run.values[rows[-1]] = None
        run.table.notes[""] = TRUNCATION_NOTE


def _resolve_missing_values(curve: Curve) -> None:
    """Classify the missing values of `curve` as unvalidated epochs, NaN or a truncated log."""
    table = curve.run.table
    values = curve.values
    name = curve.column
    value_epochs = [epoch for epoch, value in enumerate(values, 1) if value is not None]
    start = _find_first_logged_epoch(curve, value_epochs[0])
    blanks = [epoch for epoch in range(start, len(values) + 1) if values[epoch - 1] is None]
    period = math.gcd(*value_epochs)
    if not blanks:
        return
    blank_epochs = format_count(len(blanks), "epoch")
    if period > 1 and all(epoch % period for epoch in blanks):
        note = (
            f"{name} has a value every {period} epochs. As in Keras, only those count for patience."
        )
    elif table.format == PRINTED and len(blanks) > 1:
        if not _is_periodic(value_epochs, start):
            raise InputError(
                f"The log has no {name} for epochs {blanks[0]} and {blanks[1]}. Its label may "
                "differ in those epochs. Print the same label in each epoch, or pass a table."
            )
        note = f"{name} is printed in only some epochs. Only those count for patience here."
    elif table.has_every_validation and blanks != [len(values)]:
        raise InputError(
            f"The log has no {name} for epoch {blanks[0]}, so it is truncated or its lines are "
            "wrapped. Pass the complete output."
        )
    elif table.blank_is_nan and not curve.run.steps:
        for epoch in blanks:
            values[epoch - 1] = math.nan
        note = f"{name} is blank in {blank_epochs}, which is how pandas writes NaN."
    else:
        note = (
            f"{name} has no value in {blank_epochs}, from epoch {blanks[0]}. Those "
            "do not count for patience. If they stand for NaN, write nan."
        )
    curve.notes.append(note)


def _find_first_logged_epoch(curve: Curve, first_value_epoch: int) -> int:
    """Return the first logged epoch of `curve`, which is greater than 1 for a resumed run."""
    epochs = curve.run.epochs
    if not epochs:
        return 1
    row = curve.rows[first_value_epoch - 1] or 0
    epochs_before = int((epochs[row] or 0) - curve.run.get_first_epoch_number())
    return max(first_value_epoch - epochs_before, 1)


def _is_periodic(epochs: list[int], start: int) -> bool:
    """Return whether the intervals of `epochs`, except the first and last, are equal and over 1."""
    intervals = [second - first for first, second in itertools.pairwise(epochs)]
    period = max(intervals, default=1)
    inner_intervals = intervals[1:-1] or intervals[-1:]
    is_aligned = epochs[0] - start < period and epochs[0] % period <= 1
    return period > 1 and is_aligned and all(interval == period for interval in inner_intervals)
