"""Render blocks to a terminal."""

import io
import re
from collections.abc import Iterable

import rich.box
import rich.table
from rich.console import Console
from rich.text import Text

from parity.report.blocks import Block, Cell, Code, Facts, Heading, Paragraph, Table, format_cell

_STYLES = {
    "plain": "",
    "quiet": "dim",
    "same": "green",
    "rounding": "yellow",
    "inconclusive": "magenta",
    "different": "red",
}
_CONTROL_CHARACTERS = re.compile(
    "[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
)


def escape_control_characters(text: str) -> str:
    """Replace control characters in `text` by their escape sequences."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def render_to_console(blocks: Iterable[Block], console: Console) -> None:
    for index, block in enumerate(blocks):
        if index and isinstance(block, Heading | Table | Code):
            console.print()
        match block:
            case Heading(text, tone):
                console.print(_render_text(text, f"bold {_STYLES[tone]}"), soft_wrap=True)
            case Paragraph(text, tone):
                console.print(_render_text(text, _STYLES[tone]))
            case Code(text):
                console.print(_render_text(text), soft_wrap=True)
            case Facts():
                console.print(_render_facts(block))
            case Table():
                console.print(_render_table(block))


def to_text(blocks: Iterable[Block]) -> str:
    buffer = io.StringIO()
    console = Console(file=buffer, width=100, color_system=None, force_jupyter=False)
    render_to_console(blocks, console)
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())


def _render_text(cell: Cell, style: str = "") -> Text:
    return Text(escape_control_characters(format_cell(cell)), style, overflow="fold")


def _render_facts(facts: Facts) -> rich.table.Table:
    grid = rich.table.Table.grid(padding=(0, 0, 0, 2), pad_edge=True, collapse_padding=False)
    for label, value in facts.items:
        grid.add_row(_render_text(label, "dim"), _render_text(value))
    return grid


def _render_table(table: Table) -> rich.table.Table:
    grid = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0))
    for name, numeric in zip(table.columns, table.find_numeric_columns(), strict=True):
        grid.add_column(_render_text(name), justify="right" if numeric else "left", overflow="fold")
    for row in table.rows:
        grid.add_row(*(_render_text(format_cell(cell, table.digits)) for cell in row))
    return grid
