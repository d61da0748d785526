"""Read a path, a stream or Python data into tables. The format is detected from the content."""

import io
import os
import re
from pathlib import Path
from typing import IO, Any

from parity.core.errors import InputError
from parity.replays.logs import (
    console,
    delimited,
    directories,
    events,
    names,
    notebooks,
    plain,
    printed,
    structured,
)
from parity.replays.logs.log_table import MAX_BYTES, PLAIN, PRINTED, LogTable, check_byte_count

_TRAILING_NUMBER = re.compile(r"(?<![\w.])-?\d+(?:\.\d*)?\Z")
_TITLE = re.compile(r"\s*([^\d\n]+)\n *\n(?=\s*-?\d)")
_COLOUR = re.compile(r"\[\d{1,3}(?:;\d{1,3})*m")
_FENCE = re.compile(r"^[ \t]*```\w*[ \t\r]*$", re.MULTILINE)
_JSON_START = re.compile(r"\s*(?:(?:#|//)[^\n]*\n\s*){0,20}(?=\{|\[\s*[\[{])")
_CONTROL_CHARACTER = re.compile("[\x00-\x06\x0e-\x19]")


def read_log(source: Any) -> list[LogTable]:
    if isinstance(source, io.TextIOBase):
        return read_text(source.read(MAX_BYTES))
    if isinstance(source, io.IOBase):
        return _read_stream(source)  # type: ignore[arg-type]
    if not isinstance(source, str | os.PathLike):
        return structured.read_data(source)
    path = Path(source)
    try:
        if path.is_dir() or (path.is_file() and directories.is_tracker_file(path)):
            return directories.read_directory(path)
        check_byte_count(path.stat().st_size)
        with path.open("rb") as file:
            return _read_stream(file)
    except OSError as error:
        raise InputError(
            f"Cannot read {str(path)[:200]}: {error.strerror}. Pass the path of a log."
        ) from error


def read_text(text: str) -> list[LogTable]:
    if "```" in text[:1000]:  # A Markdown code fence.
        text = _FENCE.sub("", text)
    if not text.strip():
        raise InputError("The log is empty. Pass a log with at least one value.")
    start = _JSON_START.match(text)
    if start is None:
        return _read_lines(text)
    try:
        document = structured.parse_json(text[start.end() :])
    except InputError:
        if "}\n" in text[:10_000] and printed.is_printed_log(text):  # Dicts among other lines.
            return _read_lines(text)
        raise
    if isinstance(document, dict) and "cells" in document:
        return _read_notebook(document)
    return structured.read_data(document)


def _read_lines(text: str) -> list[LogTable]:
    text = _COLOUR.sub("", text).replace("\x1b", "")
    # Word processors insert no-break spaces and dashes.
    text = text.replace("\u00a0", " ").replace(" \u2013 ", " - ")
    if console.looks_like_console(text):
        return [console.read_console(text if "\n" in text else text.replace("\r", "\n"))]
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    title = _TITLE.match(text)
    if title and not re.search(r"[,;|\t]", title[1]) and not names.infer_direction(title[1]):
        text = text[title.end() :]
    if not delimited.has_epoch_header(text) and printed.is_printed_log(text):
        tables = [printed.read_printed(text)]
    elif plain.looks_like_numbers(text):
        tables = [plain.read_numbers(text)]
    else:
        tables = delimited.read_delimited(text)
    end = _TRAILING_NUMBER.search(text, max(len(text) - 40, 0))
    if end and ("\n" in text or end[0].endswith(".")):
        tables[-1].unterminated_number = end[0]
    return tables


def _read_notebook(notebook: Any) -> list[LogTable]:
    """Return the tables of the cells of `notebook` that print metrics, epochs or steps."""
    tables = []
    for number, text in notebooks.extract_cell_outputs(notebook):
        try:
            cell_tables = read_text(text)
        except InputError:
            if console.looks_like_console(text):
                raise
            continue
        for table in cell_tables:
            has_counter = not {"epoch", "step"}.isdisjoint(map(names.get_role, table.columns))
            if table.format == PRINTED or (has_counter and table.format != PLAIN):
                table.label = f"cell {number}"
                tables.append(table)
    if not tables:
        raise InputError("No cell of this notebook prints a curve. Save it with its outputs.")
    return tables


def _read_stream(stream: IO[bytes]) -> list[LogTable]:
    content = stream.read(MAX_BYTES + 1)
    check_byte_count(len(content))
    if events.looks_like_events(content):
        return [events.build_table([("", list(events.read_scalars(content)))])]
    text = _decode_text(content)
    del content
    return read_text(text)


def _decode_text(content: bytes) -> str:
    from charset_normalizer import from_bytes

    # Progress bars look like noise to the default threshold, and like UTF-16 without a BOM.
    encodings = ["utf_8", "utf_16", "utf_32", "cp1252", "latin_1"]
    best = from_bytes(content, threshold=100, cp_isolation=encodings).best()
    text = "\0" if best is None else str(best)
    if _CONTROL_CHARACTER.search(text, 0, 100_000):
        raise InputError(
            "This is a binary file, not a log. Save a spreadsheet as CSV, a pickled History as JSON"
            " and text as UTF-8, and unpack an archive."
        )
    return text
