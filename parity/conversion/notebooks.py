"""Convert a notebook as one module, and put the result back into its cells."""

import difflib
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import nbformat

from parity.protocol.notebooks import Notebook, SourceLine

_MARKER = "__parity_cell__ = {}\n"
_MARKER_PATTERN = re.compile(r"^__parity_cell__ = (\d+)\n", re.MULTILINE)


def insert_markers(notebook: Notebook) -> Notebook:
    """Return `notebook` with a statement before each cell that shows where it starts."""
    futures = list(itertools.takewhile(lambda line: "__future__" in line.code, notebook.lines))
    lines = list(futures)
    for cell, cell_lines in itertools.groupby(
        notebook.lines[len(futures) :], lambda line: line.cell
    ):
        lines += [SourceLine(_MARKER.format(cell), cell, 0, ""), *cell_lines]
    return replace(notebook, lines=lines)


def write_notebook(notebook: Notebook, converted: str) -> bytes:
    """Return the file of `notebook` with the `converted` code, and without outputs."""
    library: Any = nbformat
    document = library.convert(library.reader.reads(Path(notebook.path).read_bytes()), 4)
    header, *parts = _MARKER_PATTERN.split(converted)
    codes = dict(zip(map(int, parts[::2]), parts[1::2], strict=True))
    if codes and "__future__" not in header:
        codes[min(codes)] = header + codes[min(codes)]
    cells = []
    for index, cell in enumerate(document.cells, 1):
        if index in codes:
            lines = [line for line in notebook.lines if line.cell == index and line.line]
            cell.source = _restore_cell("".join(cell.source), lines, codes[index])
        if cell.cell_type == "code":
            cell.update(outputs=[], execution_count=None)
        if cell.source or index not in codes:
            cells.append(cell)
    document.cells = cells
    return f"{library.v4.writes(document)}\n".encode()


def _restore_cell(original: str, lines: Sequence[SourceLine], converted: str) -> str:
    """Return the cell for `converted`. Its unchanged `lines` keep their magics and escapes."""
    before = [line.code for line in lines]
    if "".join(before).strip() == converted.strip():
        return original
    texts = [f"{text}\n" for text in original.splitlines()]
    magics = [text for text in texts if text.startswith("%%")]
    restored = _restore_lines(texts, lines, converted.splitlines(keepends=True))
    return "".join([*magics, *(text for text in restored if text not in magics)]).strip("\n")


def _restore_lines(
    texts: Sequence[str], lines: Sequence[SourceLine], converted: Sequence[str]
) -> Iterator[str]:
    matcher = difflib.SequenceMatcher(
        None, [line.code for line in lines], converted, autojunk=False
    )
    starts = [line.line - 1 for line in lines]
    for operation, first, last, start, end in matcher.get_opcodes():
        if operation != "equal":
            yield from converted[start:end]
            continue
        for line in lines[first:last]:
            following = min((index for index in starts if index >= line.line), default=len(texts))
            is_escape = "get_ipython()" in line.code
            yield from texts[line.line - 1 : following] if is_escape else [line.code]
