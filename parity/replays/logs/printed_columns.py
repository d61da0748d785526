"""Reduce the printed values of one metric to one value per epoch."""

import bisect
import itertools
import math
import operator
import re
from array import array
from collections.abc import Sequence

from parity.replays.logs import final_evaluation, numerals
from parity.replays.logs.labels import Label
from parity.replays.logs.log_table import Column, LogTable

_MIN_VALUES = 3
_END_OF_TRAINING = re.compile(
    r"(?=[tfdeslr])(?:"  # The lookahead is only for speed.
    r"training (?:is |has )?(?:finished|complete|done|ended)|(?:finished|done) training"
    r"|early stopping(?: triggered| at |[.!]*$)|stopp(?:ed|ing) early"
    r"|(?:load|restor)\w* (?:the )?best|final (?:evaluation|validation|results))",
    re.IGNORECASE | re.MULTILINE,
)
_NO_EPOCHS_REMEDY = "Print the epoch with each value, or pass the curve with --values."


class Series:
    """The values of one metric in one line format. Arrays reduce memory use for long logs."""

    def __init__(self, label: Label, first_text: str) -> None:
        self.label = label
        self.lines = array("l")
        """The 0-based line index of each value."""
        self.values: list[float] = []
        self.first_text = first_text
        """The first value's unparsed text."""
        self.ambiguous_number = ""
        """A value with an ambiguous comma, such as 1,234, or ""."""

    def __len__(self) -> int:
        return len(self.values)

    def append_comma_number(self, text: str) -> None:
        if re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", text):
            self.ambiguous_number = text
        self.values.append(float(text.replace(",", "" if "." in text else ".")))


class EpochIndex:
    """Maps line indices to epochs. A heading is a line that contains the epoch number."""

    def __init__(self) -> None:
        self.numbers: Column = [None]
        """The epoch of each row. Row 0 holds the values before the first heading."""
        self.row_of_line = array("l")
        self.heading_lines = array("l")

    def get_rows(self, series: Series) -> Sequence[int]:
        return array("l", map(self.row_of_line.__getitem__, series.lines))

    def has_heading_between(self, earlier_line: int, line: int) -> bool:
        headings = self.heading_lines
        return bisect.bisect_right(headings, line) > bisect.bisect_right(headings, earlier_line)


def is_per_batch(series: Series, epochs: EpochIndex) -> bool:
    """Return whether `series` has several values in more than a third of its epochs."""
    rows = epochs.get_rows(series)
    if all(map(operator.ne, rows, rows[1:])):
        return False
    values = series.values
    multivalue_rows = {
        rows[index]
        for index in range(1, len(rows))
        if rows[index] == rows[index - 1] and not _is_equal(values[index], values[index - 1])
    }
    return len(multivalue_rows) > max(1, len(set(rows)) / 3)


def build_column(
    name: str, all_series: list[Series], epochs: EpochIndex, table: LogTable
) -> Column:
    """Return the longest per-epoch series in `all_series`, with gaps filled from the others."""
    per_epoch = [series for series in all_series if not is_per_batch(series, epochs)]
    if not per_epoch:
        table.errors[name] = (
            f"The log has several values of {name} in most epochs. Keep one for each epoch."
        )
        return [None] * len(epochs.numbers)
    _record_comma_errors(name, per_epoch, table)
    longest, *others = sorted(per_epoch, key=len, reverse=True)
    column = _align_to_rows(name, longest, epochs, table)
    for series in others:
        differing_rows = []
        for row, value in enumerate(_align_to_rows(name, series, epochs, table)):
            if column[row] is None:
                column[row] = value
            elif _differs_beyond_rounding(value, column[row]):
                differing_rows.append(row)
        if len(differing_rows) > max(1, len(column) / 3):
            epoch = epochs.numbers[max(differing_rows[0], 1)]
            table.errors[name] = (
                f"Epoch {epoch:g} has several values of {name}. Keep one for each epoch."
            )
    return column


def _align_to_rows(name: str, series: Series, epochs: EpochIndex, table: LogTable) -> Column:
    """Return `series` as one value per row. Row 0 holds a value from before an epoch 1 restart."""
    rows = epochs.get_rows(series)
    last_row = len(epochs.numbers) - 1
    # A loop may print each epoch's number after its values.
    precedes_heading = len(rows) > 1 and rows[0] == 0 and rows[-1] == last_row - 1
    shift = 1 if precedes_heading else 0
    # The values of row 0 are from before the training, except one that precedes its heading.
    start = bisect.bisect_right(rows, 0) - shift

    column: Column = [None] * len(epochs.numbers)
    for index in range(start, len(rows)):
        row = rows[index] + shift
        value = series.values[index]
        previous = column[row]
        if previous is None:
            column[row] = value
        elif not _is_equal(previous, value):
            has_new_heading = epochs.has_heading_between(*series.lines[index - 1 : index + 1])
            is_rerun = has_new_heading and row < last_row
            if is_rerun:
                column[row] = value
            if is_rerun and row == 1:
                column[0] = previous
            else:
                which = "last" if is_rerun else "first"
                table.notes[name] = f"An epoch has several values of {name}. The {which} is used."
    return column


def build_raw_column(
    name: str,
    all_series: list[Series],
    training: list[Series],
    markers: dict[int, str],
    table: LogTable,
) -> Column:
    """Return the longest of `all_series`, without evaluations after the last `training` loss."""
    *others, longest = sorted(all_series, key=len)
    _record_comma_errors(name, [longest], table)
    training_lines = sorted(
        itertools.chain(*(series.lines for series in training if series is not longest))
    )
    training_counts = final_evaluation.count_training_values(longest.lines, training_lines)
    excluded = final_evaluation.count_evaluations(training_counts)
    epoch_count = len(longest) - excluded

    table.notes[name] = f"The log has no epoch numbers, so each value of {name} counts as an epoch."
    if excluded:
        table.notes[name] += f" {final_evaluation.format_note(name, excluded)}"
    ambiguity = (
        _check_curve_shape(name, longest, others)
        or _check_extra_validation(name, longest, training_counts, training_lines)
        or _check_values_after_end(name, longest.lines[:epoch_count], markers)
    )
    if ambiguity:
        table.errors[name] = f"The log has no epoch numbers, and {ambiguity}. {_NO_EPOCHS_REMEDY}"
    return list(longest.values[:epoch_count])


def _check_curve_shape(name: str, longest: Series, others: list[Series]) -> str | None:
    has_integer_format = bool(re.fullmatch(r"\d+(\.0)?", longest.first_text))
    are_counts = has_integer_format and all(value.is_integer() for value in longest.values)
    if len(longest) < _MIN_VALUES or are_counts:
        return f"its values of {name} do not look like a curve"
    if others:
        known = set(map(repr, longest.values))
        unknown = [
            value for series in others for value in series.values if repr(value) not in known
        ]
        if len(unknown) > 1:
            return f"it prints {name} in several line formats"
    return None


def _check_extra_validation(
    name: str, series: Series, training_counts: list[int], training_lines: list[int]
) -> str | None:
    """Return an error if `series` alternates with training, and both starts and ends the log."""
    if len(training_counts) < _MIN_VALUES or training_counts[0] or not all(training_counts[1:-1]):
        return None
    if training_counts[-1] and training_lines[-1] > series.lines[-1]:
        return None
    return (
        f"it has more values of {name} than training phases. The one in line "
        f"{series.lines[0] + 1} may be from before the training, or the one in line "
        f"{series.lines[-1] + 1} from after it"
    )


def find_end_markers(text: str) -> dict[int, str]:
    """Return the phrases such as `Training finished` in `text`, by line index."""
    markers = {}
    line = 0
    offset = 0
    for match in _END_OF_TRAINING.finditer(text):
        line += text.count("\n", offset, match.start())
        offset = match.start()
        markers[line] = match[0].strip()
    return markers


def _check_values_after_end(name: str, lines: Sequence[int], markers: dict[int, str]) -> str | None:
    for line, marker in markers.items():
        values_before = bisect.bisect_right(lines, line)
        if values_before == 0:  # For example, a resumed run that loads a checkpoint.
            continue
        # A marker directly after the first value is a message that is printed in each epoch.
        if values_before == 1 or values_before == len(lines):
            return None
        return (
            f"{name} occurs again after {marker!r} in line {line + 1}. That may be a "
            "final evaluation or another run"
        )
    return None


def _record_comma_errors(name: str, all_series: list[Series], table: LogTable) -> None:
    for series in all_series:
        if series.ambiguous_number:
            table.errors[name] = numerals.format_comma_error(series.ambiguous_number)


def _is_equal(first: float, second: float) -> bool:
    return first == second or (math.isnan(first) and math.isnan(second))


def _differs_beyond_rounding(first: float | None, second: float | None) -> bool:
    if first is None or second is None or math.isnan(first):
        return False
    decimals = min(numerals.count_decimals(first), numerals.count_decimals(second))
    return abs(first - second) > 10.0**-decimals
