"""`LogTable`, the output of every parser: numeric columns, not yet split into runs or epochs."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from parity.core.errors import InputError

Column = list[float | None]

MAX_BYTES = 250_000_000
MAX_CELLS = 30_000_000

# The formats that later stages special-case.
PLAIN = "plain numbers"
PRINTED = "printed lines"
TABLE = "table"

UNNAMED = "values"
"""The placeholder name of an unnamed column, which matches any `monitor`."""

TRUNCATION_NOTE = "The log ends in the middle of a record, which is left out."

INDEX = "(index)"
"""The name of the column that holds the row labels of pandas."""


@dataclass
class LogTable:
    format: str
    columns: dict[str, Column]
    label: str = ""
    """The name of this run in the log."""
    first_epoch: int | None = None
    """The number of the first epoch in this format, if known."""
    decimals: int | None = None
    """The number of decimal places that the format prints, if fixed."""
    has_every_validation: bool = False
    """Whether the format writes each validation, so that a missing value is an error."""
    blank_is_nan: bool = False
    """Whether the format writes NaN and a missing value alike, as pandas does."""
    errors: dict[str, str] = field(default_factory=dict)
    """The error message for each invalid column, raised only if that column is used."""
    notes: dict[str, str] = field(default_factory=dict)
    """The parsing assumptions by column name. The key "" applies to all columns."""
    unterminated_number: str = ""
    """The log's last number, possibly truncated, if the log lacks a final newline; else ""."""


def check_byte_count(size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(
            f"The log is over the limit of {MAX_BYTES // 10**6} MB. Keep only the rows and columns "
            "that you need."
        )


def check_cell_count(cell_count: int) -> None:
    if cell_count > MAX_CELLS:
        raise InputError(
            f"The log has over {MAX_CELLS:,} cells. Keep only the columns that you need."
        )


def build_columns(rows: Iterable[Mapping[str, float | None]]) -> dict[str, Column]:
    """Convert `rows` with arbitrary keys to columns of equal length."""
    columns: dict[str, Column] = {}
    remaining = iter(rows)
    length = 0
    while chunk := list(itertools.islice(remaining, 2000)):
        names = dict.fromkeys(itertools.chain(columns, *chunk))
        check_cell_count((length + len(chunk)) * len(names))
        for name in names:
            if name not in columns:
                columns[name] = [None] * length
            columns[name] += [row.get(name) for row in chunk]
        length += len(chunk)
    return columns


def iterate_lines(text: str) -> Iterator[str]:
    """Yield the lines of `text` lazily, since a list of lines would double the memory use."""
    start = 0
    while start < len(text):
        newline = text.find("\n", start + 100_000)
        end = len(text) if newline == -1 else newline + 1
        yield from text[start:end].removesuffix("\n").split("\n")
        start = end
