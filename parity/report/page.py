"""Render a report as HTML that needs no network and no JavaScript."""

import base64
from collections.abc import Iterable
from pathlib import Path

import jinja2

from parity.report import plots
from parity.report.blocks import Block, Heading, format_cell
from parity.report.figures import Curves, Figure, SeedCurves, StepErrors
from parity.report.terminal import escape_control_characters

_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
    undefined=jinja2.StrictUndefined,
)
_ENVIRONMENT.filters["text"] = lambda cell, digits=4: escape_control_characters(
    format_cell(cell, digits)
)
_ENVIRONMENT.filters["kind"] = lambda block: type(block).__name__


def to_html(
    title: Heading, figures: Iterable[Figure], blocks: Iterable[Block], whole_page: bool
) -> str:
    """Return an HTML page if `whole_page`, or else a notebook fragment with scoped styles."""
    pictures = [
        (_describe_figure(figure), base64.b64encode(plots.render_figure(figure, "svg")).decode())
        for figure in figures
    ]
    template = _ENVIRONMENT.get_template("page.html")
    return template.render(
        title=title, pictures=pictures, blocks=list(blocks), whole_page=whole_page
    )


def _describe_figure(figure: Figure) -> str:
    if isinstance(figure, StepErrors):
        return f"{figure.title}: {', '.join(figure.errors)}"
    if isinstance(figure, SeedCurves):
        return f"{figure.title}: {figure.monitor} by epoch, and the stop epochs"
    if not isinstance(figure, Curves):
        return f"{figure.title}: stop epochs by patience and min_delta"
    outcomes = "; ".join(f"{label} {outcome}" for label, outcome in figure.outcomes.items())
    return f"{figure.title}: {figure.settings.monitor} by epoch; {outcomes}"
