"""The block types of a report. Their strings are rendered as text, never as markup."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

Tone = Literal["plain", "quiet", "same", "rounding", "inconclusive", "different"]
Cell = str | int | float | None


@dataclass(frozen=True)
class Heading:
    text: str
    tone: Tone = "plain"


@dataclass(frozen=True)
class Paragraph:
    text: str
    tone: Tone = "plain"


@dataclass(frozen=True)
class Table:
    """A table. Numbers are aligned, floats rounded to `digits`, and `None` shown as a dash."""

    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    digits: int = 4

    def find_numeric_columns(self) -> list[bool]:
        return [
            not any(isinstance(row[index], str) for row in self.rows)
            for index in range(len(self.columns))
        ]


@dataclass(frozen=True)
class Facts:
    """A block of (label, value) pairs, rendered one per line."""

    items: Sequence[tuple[str, Cell]]


@dataclass(frozen=True)
class Code:
    """A block of fixed-width lines that are never wrapped."""

    text: str


class TextPlot(Code):
    """A plot made of characters. HTML pages omit it, because they have images."""


Block = Heading | Paragraph | Table | Facts | Code


def format_cell(cell: Cell, digits: int = 4) -> str:
    if cell is None:
        return "-"
    return f"{cell:.{digits}g}" if isinstance(cell, float) else str(cell)


def format_curve(values: Sequence[float]) -> str:
    """Format `values` at full precision, with long runs of one value abbreviated."""
    words = []
    for text, group in itertools.groupby(map(repr, values)):
        repeats = list(group)
        words += [f"{text} ({len(repeats)} times)"] if len(repeats) > 4 else repeats
    return " ".join(words)


def format_count(number: int, noun: str) -> str:
    """Format `number` with a pluralized `noun`, as in "1,200 epochs"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
