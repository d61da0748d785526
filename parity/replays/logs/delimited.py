"""Parse delimited text: CSVLogger, pandas, Lightning, Ultralytics, fastai, W&B, spreadsheets."""

import collections
import csv
import itertools
import re
from collections.abc import Iterator, Sequence

from parity.core.errors import InputError
from parity.replays.logs import grouping, names, numerals
from parity.replays.logs.layout import Layout, Row, find_layout, is_empty, split_rows
from parity.replays.logs.log_table import (
    INDEX,
    TABLE,
    TRUNCATION_NOTE,
    Column,
    LogTable,
    check_cell_count,
    iterate_lines,
)

_SAMPLE_LINES = 100
_CHUNK_ROWS = 2000


def read_delimited(text: str) -> list[LogTable]:
    layout = find_layout(list(itertools.islice(iterate_lines(text), _SAMPLE_LINES)))
    data_lines = itertools.islice(iterate_lines(text), layout.header_line + 1, None)
    try:
        return _TableReader(layout).read(split_rows(data_lines, layout.separator))
    except csv.Error as error:
        raise InputError(f"The table is malformed or truncated: {error}. Re-export it.") from error


def has_epoch_header(text: str) -> bool:
    """Return whether `text` has a line that starts with `epoch` and contains no digit."""
    return bool(
        re.search(r"^\W*epoch\W+[a-z][^\d\n]*$", text[:10_000], re.IGNORECASE | re.MULTILINE)
    )


class _TableReader:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._line_number = layout.header_line + 1
        self._header = [name.strip() for name in layout.header]
        for name, occurrences in collections.Counter(filter(None, self._header)).items():
            if occurrences > 1:
                raise InputError(f"Two columns are named {name!r}. Rename or remove one.")
        self._run_columns = [
            i for i, name in enumerate(self._header) if names.get_role(name) == "run"
        ]
        self._mark: numerals.DecimalMark | None = None
        self._columns: list[Column] = [[] for _ in self._header]
        self._flaws: dict[int, str] = {}
        self._run_keys: list[grouping.RunKey] = []
        self._header_count = 0
        self._short_lines: list[int] = []

    def read(self, rows: Iterator[Row]) -> list[LogTable]:
        while chunk := list(itertools.islice(rows, _CHUNK_ROWS)):
            self._add_chunk(chunk)
            check_cell_count(len(self._run_keys) * len(self._header))
        # Some programs drop a row's empty last cells, but then they do so in many rows.
        is_truncated = self._short_lines == [self._line_number]
        if is_truncated:
            self._run_keys.pop()
            for column in self._columns:
                column.pop()
        elif len(self._short_lines) == 1:
            raise InputError(
                f"Line {self._short_lines[0]} has fewer cells than the header, so the log is "
                "malformed. Fix or remove that line."
            )
        if len(self._short_lines) > 1 and self._layout.is_spaced:
            raise InputError(
                f"Line {self._short_lines[0]} has fewer cells than the header, and spaces do not "
                "show which are empty. Save the table with commas or tabs."
            )
        table = self._build_table()
        table.notes = {"": TRUNCATION_NOTE} if is_truncated else {}
        return grouping.split_runs(table, self._run_keys)

    def _add_chunk(self, chunk: list[Row]) -> None:
        lines: Sequence[int] = range(self._line_number + 1, self._line_number + 1 + len(chunk))
        self._line_number += len(chunk)
        is_uniform = (
            set(map(len, chunk)) == {len(self._header)}
            and not self._run_columns
            and all(row[0][:1].isdigit() for row in chunk)
        )
        if is_uniform:  # Fast path without per-row checks.
            self._run_keys += [(self._header_count, "")] * len(chunk)
        else:
            numbered = list(self._filter_data_rows(zip(lines, chunk, strict=True)))
            lines = [line for line, _ in numbered]
            chunk = [row for _, row in numbered]
        if chunk and self._mark is None:
            self._mark = numerals.detect_decimal_mark(
                itertools.islice(itertools.chain(*chunk), 5000)
            )
        for index, cells in enumerate(zip(*chunk, strict=True)):
            self._columns[index] += self._parse_cells(index, cells, lines)

    def _filter_data_rows(self, numbered: Iterator[tuple[int, Row]]) -> Iterator[tuple[int, Row]]:
        """Yield data rows and record their run keys. Skip empty rows, messages and headers."""
        for line, row in numbered:
            if self._is_header(row):
                # A resumed run repeats it too. Epoch numbers, if any, delimit the runs.
                if not names.find_role(self._header, "epoch"):
                    self._header_count += 1
            elif self._has_data(row):
                if len(row) != len(self._header):
                    row = self._resize_row(row, line)
                parts = [f"{self._header[i]} {row[i].strip()}" for i in self._run_columns]
                self._run_keys.append((self._header_count, ", ".join(parts)))
                yield line, row

    def _has_data(self, row: Row) -> bool:
        if row and row[0][:1].isdigit():
            return True
        return not is_empty(row) and not self._is_message(row)

    def _is_header(self, row: Row) -> bool:
        """Return whether `row` equals the header after name normalization."""
        header = self._layout.header
        if len(row) != len(header) or row[0][:1].isdigit():
            return False
        names_match = list(map(names.normalize, row)) == list(map(names.normalize, header))
        return names_match and not is_empty(row)

    def _is_message(self, row: Row) -> bool:
        """Return whether `row` is a log message, such as fastai's "Better model found"."""
        starts_with_word = row[0][:1].isalpha() and names.get_role(self._header[0]) == "epoch"
        return starts_with_word and len(row) != len(self._header)

    def _resize_row(self, row: Row, line: int) -> Row:
        """Return `row` padded or trimmed to the width of the header."""
        width = len(self._header)
        if "".join(row[width:]).strip():
            remedy = "Fix or remove it."
            if self._layout.separator == ",":
                remedy = "If commas also mark decimals, save the table with semicolons."
            raise InputError(
                f"Line {line} has {len(row)} cells and the header has {width}. {remedy}"
            )
        if any(self._header[len(row) :]):
            self._short_lines.append(line)
        return row[:width] + [""] * (width - len(row))

    def _parse_cells(self, index: int, cells: Sequence[str], lines: Sequence[int]) -> Column:
        try:
            if self._mark == ".":
                return [float(cell) if cell else None for cell in cells]
            if "." not in "".join(cells):
                return [float(cell.replace(",", ".")) if cell else None for cell in cells]
        except ValueError:
            pass  # Fall back to `numerals.parse_number`.
        if index in self._flaws:
            return [None] * len(cells)
        numbers: Column = []
        for cell, line in zip(cells, lines, strict=True):
            try:
                numbers.append(numerals.parse_number(cell, self._mark or "."))
            except ValueError:
                name = self._header[index]
                self._flaws[index] = (
                    f"Line {line} has {cell[:40]!r} for {name}, which is not a number. "
                    "Fix or remove that line."
                )
                break
        return numbers + [None] * (len(cells) - len(numbers))

    def _build_table(self) -> LogTable:
        table = LogTable(TABLE, {})
        for index, (name, column) in enumerate(zip(self._header, self._columns, strict=True)):
            if name and not name.startswith("Unnamed: "):
                table.columns[name] = column
                if index in self._flaws:
                    table.errors[name] = self._flaws[index]
            elif index == 0 and column and None not in column:
                table.columns[INDEX] = column  # An unnamed first column is a pandas index.
                table.blank_is_nan = True
        return table
