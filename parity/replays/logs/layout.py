"""Detect a table's header line and cell separator."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from parity.core.errors import InputError
from parity.replays.logs import names, numerals

Row = list[str]

_RULER = re.compile(r"[-=:+|~_*#\s\"]*")
_ALIGNED = "  "
_SPACED = " "
_SPACE_PATTERNS = {_ALIGNED: re.compile(r"\s{2,}"), _SPACED: re.compile(r"\s+")}


class Layout(NamedTuple):
    separator: str
    header_line: int
    header: Row
    first_row: Row

    @property
    def is_spaced(self) -> bool:
        return self.separator in _SPACE_PATTERNS

    def compute_score(self) -> tuple[bool, bool, bool, int]:
        """Return a sort key that is greater for a more plausible layout."""
        widths_match = len(self.first_row) == len(self.header)
        width = len([name for name in self.header if name])
        has_known_name = any(
            names.get_role(name) or names.infer_direction(name) for name in self.header
        )
        # Spaces also pad the cells of other tables, and occur in names, so are weaker evidence.
        is_log = has_known_name and (widths_match or not self.is_spaced)
        has_visible_separator = width > 1 and not self.is_spaced
        return is_log, has_visible_separator, widths_match, width


def split_rows(lines: Iterable[str], separator: str) -> Iterator[Row]:
    if spaces := _SPACE_PATTERNS.get(separator):
        lines = (spaces.sub("\t", line.strip()) for line in lines)
        separator = "\t"
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def is_empty(row: Row) -> bool:
    """Return whether `row` is blank or a horizontal rule, as in Markdown."""
    return bool(_RULER.fullmatch("".join(row)))


def find_layout(lines: list[str]) -> Layout:
    """Return the highest-scoring layout of `lines` that has a header above a numeric row."""
    # CSVLogger accepts any separator, and writes it after "epoch".
    custom = re.findall(r"^epoch([^\w\"\s])", "\n".join(lines), re.MULTILINE)[:1]
    separators = dict.fromkeys([";", "\t", ",", "|", *custom, _ALIGNED, _SPACED])
    layouts = [layout for separator in separators for layout in _generate_layouts(lines, separator)]
    if not layouts:
        raise InputError(
            "Found no curve in this log. Pass a table with a header and numbers, History as JSON, "
            "printed output, a notebook, TensorBoard events, MLflow metrics, or plain numbers."
        )
    return max(layouts, key=Layout.compute_score)


def _generate_layouts(lines: list[str], separator: str) -> Iterator[Layout]:
    try:
        rows = [next(split_rows([line], separator), []) for line in lines]
    except csv.Error:  # With the wrong separator, a wide table exceeds the field size limit.
        return
    nonempty = [(index, row) for index, row in enumerate(rows) if not is_empty(row)]
    for (index, header), (_, row) in itertools.pairwise(nonempty):
        if not any(map(numerals.is_number, header)) and any(map(numerals.is_number, row)):
            # pandas prints no name over its index.
            if separator in _SPACE_PATTERNS and len(row) == len(header) + 1 and row[0].isdigit():
                header = ["", *header]
            yield Layout(separator, index, header, row)
