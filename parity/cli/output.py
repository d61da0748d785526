"""Write a report to standard output and files, and set the exit code."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import NoReturn

import typer

from parity.core.errors import InputError
from parity.report.base import CheckReport, Report
from parity.report.blocks import Block
from parity.report.findings import Verdict

_EXIT_CODES: dict[Verdict, int] = {"same": 0, "rounding": 0, "different": 1, "inconclusive": 3}


def emit_report(
    report: Report, json: bool, html: Path | None = None, plot: Path | None = None
) -> NoReturn:
    """Print `report`, save its files, and exit. Printing first keeps the result if a save fails."""
    if json:
        print(report.to_json())
    else:
        print_blocks([report.render_title(), *report.render_blocks()])
    if html:
        report.save_html(html)
    if plot:
        report.save_plot(plot)
    if isinstance(report, CheckReport):
        raise typer.Exit(_EXIT_CODES[report.verdict])
    raise typer.Exit(0 if report else 1)


def check_output_paths(inputs: list[Path | None], outputs: list[Path | None]) -> None:
    read = {path.resolve() for path in inputs if path}
    for path in outputs:
        if path and path.resolve() in read:
            raise InputError(
                f"Output path {path} is an input of this command. Choose another path."
            )


def print_blocks(blocks: Iterable[Block]) -> None:
    from rich.console import Console

    from parity.report.terminal import render_to_console, to_text

    if sys.stdout.isatty():
        render_to_console(blocks, Console())
    else:
        print(to_text(blocks))
