"""A notebook as the source of one Python module, with the cell and line of each source line.

Until a report is complete, a line number in a notebook refers to that generated source.
"""

import linecache
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple


class SourceLine(NamedTuple):
    code: str
    """The generated Python code, with its newline."""
    cell: int
    """The 1-based index of the cell. Markdown cells count too."""
    line: int
    """The 1-based line number in the cell."""
    text: str
    """The line as the user wrote it."""


@dataclass(frozen=True)
class Notebook:
    path: str
    lines: Sequence[SourceLine]
    requires_colab: bool = False
    """Whether the notebook imports `google.colab` unconditionally."""

    @property
    def source(self) -> str:
        return "".join(line.code for line in self.lines)


_registered: dict[str, Notebook] = {}


def register_notebooks(notebooks: Iterable[Notebook]) -> None:
    """Serve the source of `notebooks` through `linecache`, `get_notebook` and `get_source_line`."""
    for notebook in notebooks:
        _registered[notebook.path] = notebook
        lines = [line.code for line in notebook.lines]
        # `checkcache` keeps an entry that has no modification time.
        linecache.cache[notebook.path] = len(notebook.source), None, lines, notebook.path


def get_notebook(file: str | None) -> Notebook | None:
    return _registered.get(file or "")


def get_source_line(file: str | None, line: int | None) -> SourceLine | None:
    """Return the generated `line` of `file`, or `None` if `file` is not a registered notebook."""
    notebook = get_notebook(file)
    if notebook is None or line is None or not 0 < line <= len(notebook.lines):
        return None
    return notebook.lines[line - 1]


def format_location(file: str, line: int | None, cell: int | None = None) -> str:
    """Return `train.py:12`, or `train.ipynb:cell 3:12` for line 12 of cell 3."""
    parts = Path(file).name, cell and f"cell {cell}", line
    return ":".join(str(part) for part in parts if part)
