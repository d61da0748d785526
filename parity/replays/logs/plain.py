"""Parse a line or a column of numbers without a header."""

import re
from collections.abc import Sequence

from parity.core.errors import InputError
from parity.replays.logs import numerals
from parity.replays.logs.log_table import PLAIN, UNNAMED, Column, LogTable

_SAMPLE_LENGTH = 2000
_COMMA_DECIMAL = re.compile(r"-?\d+,\d+(?:[eE][-+]?\d+)?")
_ARRAY = re.compile(r"\s*(?:array|tensor)\((\[[^\]]*\])[^)]*\)\s*")
_PUNCTUATION = str.maketrans('[]";', "    ")


def looks_like_numbers(text: str) -> bool:
    first_line = text[:_SAMPLE_LENGTH].strip().partition("\n")[0]
    cells = re.findall(r"[^\s,;\[\]\"]+", numerals.SCALAR_REPR.sub(r"\1", first_line))
    # The last cell may be truncated at `_SAMPLE_LENGTH`.
    first_cells = cells[: max(1, min(len(cells) - 1, 5))]
    return bool(_ARRAY.match(text) or (cells and all(map(numerals.is_number, first_cells))))


def read_numbers(text: str) -> LogTable:
    array = _ARRAY.fullmatch(text)
    text = array[1] if array else numerals.SCALAR_REPR.sub(r"\1", text)
    is_one_list = len(re.findall(r"\[[^\[\],\s]+[,\s]", text)) == 1
    text = text.translate(_PUNCTUATION)
    mark = _detect_decimal_mark(text[:_SAMPLE_LENGTH].split()[:50])
    text = re.sub(r",(?!\d)", " ", text) if mark == "," else text.replace(",", " ")

    values: Column = []
    for number, cell in enumerate(text.split(), 1):
        try:
            values.append(numerals.parse_number(cell, mark))
        except ValueError:
            raise InputError(
                f"Value {number} is {cell[:40]!r}, which is not a number. Fix or remove it."
            ) from None

    widths = [len(line.split()) for line in text[:_SAMPLE_LENGTH].split("\n") if line.strip()]
    if set(widths) == {1} and text.split(maxsplit=1)[0] == "0" and mark in text:
        raise InputError(
            "The first line, 0, may be the header that pandas gives an unnamed column. Replace "
            "it with val_loss or, if it is a value, with 0.0."
        )
    may_be_pairs = len(values) % 2 == 0 and (widths[:2] == [2, 2] or len(values) > 4)
    if may_be_pairs and _is_counter(values[::2]):
        return LogTable(PLAIN, {"epoch": values[::2], UNNAMED: values[1::2]})
    if is_one_list or len(widths) < 2 or set(widths) == {1}:
        return LogTable(PLAIN, {UNNAMED: values})
    raise InputError(
        "The numbers span several lines and several columns. Add a header that names the "
        "columns, or put a single curve on one line."
    )


def _detect_decimal_mark(words: list[str]) -> numerals.DecimalMark:
    """Return the decimal mark of `words`: "," for `0,59 0,51`; "." for `0.59,0.51` or `3, 2, 1`."""
    with_commas = [word for word in words if "," in word]
    complete = [word.rstrip(",") for word in with_commas[:-1] or with_commas]
    if not complete or not all(map(_COMMA_DECIMAL.fullmatch, complete)):
        return "."
    if _is_counter([float(word.partition(",")[0]) for word in complete]):
        raise InputError(
            f"{words[0]} is ambiguous: it may be one number or an epoch and a value. Use "
            "decimal points, or add a header such as epoch,val_loss."
        )
    return ","


def _is_counter(numbers: Sequence[float | None]) -> bool:
    sequences = (list(range(start, start + len(numbers))) for start in (0, 1))
    return len(numbers) > 1 and any(numbers == sequence for sequence in sequences)
