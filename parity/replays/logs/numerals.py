"""Parse numbers with decimal commas, digit grouping, percent signs or tensor wrappers."""

import re
from collections.abc import Iterable
from decimal import Decimal
from typing import Literal

from parity.core.errors import InputError

DecimalMark = Literal[".", ","]

_MISSING = {"", "na", "n/a", "#n/a", "none", "null", "-", "--"}
SCALAR_REPR = re.compile(r"(?:tensor|np\.float\d+|array)\(([^,()\[]+)(?:,[^()]*)?\)")
"""Matches the `repr` of a torch or NumPy scalar, such as `tensor(0.5)`."""
_GROUPED = {
    ".": re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?"),
    ",": re.compile(r"[-+]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?"),
}
_ASCII_TRANSLATION = str.maketrans({"\u2212": "-", "\u00a0": None, "\u202f": None})


def parse_number(cell: str, mark: DecimalMark = ".") -> float | None:
    """Return `cell` as a float, or `None` if empty or `NA`. Raise `ValueError` for other text."""
    text = cell.strip().translate(_ASCII_TRANSLATION)
    if text.lower() in _MISSING:
        return None
    if text.endswith((")", "]")):
        text = SCALAR_REPR.sub(r"\1", text).strip("[]")
    scale = 100 if text.endswith("%") else 1
    text = text.removesuffix("%")
    other = "," if mark == "." else "."
    if other in text:
        if not _GROUPED[mark].fullmatch(text):
            raise ValueError(cell)
        text = text.replace(other, "")
    return float(text.replace(",", ".")) / scale


def is_number(cell: str, marks: Iterable[DecimalMark] = (".", ",")) -> bool:
    for mark in marks:
        try:
            return parse_number(cell, mark) is not None
        except ValueError:
            continue
    return False


def detect_decimal_mark(cells: Iterable[str]) -> DecimalMark:
    """Return the decimal mark of the majority of the unambiguous `cells`."""
    comma_count = 0
    point_count = 0
    ambiguous = None
    for cell in cells:
        parses_with_point = is_number(cell, ["."])
        parses_with_comma = is_number(cell, [","])
        if parses_with_point and not parses_with_comma:
            point_count += 1
        elif parses_with_comma and not parses_with_point:
            comma_count += 1
        elif parses_with_point and "," in cell:
            ambiguous = cell
    if ambiguous and not (comma_count or point_count):
        raise InputError(format_comma_error(ambiguous.strip()))
    return "," if comma_count > point_count else "."


def format_comma_error(number: str) -> str:
    return (
        f"The comma in {number} is ambiguous: it may separate decimals or thousands. Write the "
        "numbers with a decimal point."
    )


def count_decimals(value: float) -> int:
    """Return the number of decimal places in the shortest representation of `value`."""
    exponent = Decimal(repr(value)).normalize().as_tuple().exponent
    return max(-exponent, 0) if isinstance(exponent, int) else 0
