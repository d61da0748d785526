"""Extract the output text of each cell of a Jupyter notebook."""

import html
import re
from collections.abc import Iterator
from typing import Any

from parity.core.errors import InputError


def extract_cell_outputs(notebook: Any) -> Iterator[tuple[int, str]]:
    """Yield (cell number, output text) for `notebook`. HTML tables become tab-separated text."""
    try:
        for number, cell in enumerate(notebook["cells"], 1):
            outputs = cell.get("outputs", ())
            yield number, "".join(_merge_streams(outputs))
            for output in outputs:
                markup = "".join(output.get("data", {}).get("text/html", ""))
                yield number, _convert_html_tables(markup)
    except (TypeError, AttributeError) as error:
        raise InputError(f"The notebook is malformed: {error}. Save it again.") from error


def _convert_html_tables(markup: str) -> str:
    rows = (re.findall(r"<t[dh][^>]*>([^<]*)", row) for row in markup.split("<tr"))
    return html.unescape("".join("\t".join(cells) + "\n" for cells in rows))


def _merge_streams(outputs: Any) -> Iterator[str]:
    """Yield complete lines from `outputs`, where stderr may interrupt a line of stdout."""
    partial_lines: dict[str, str] = {}
    for output in outputs:
        stream = output.get("name", "")
        text = partial_lines.get(stream, "") + "".join(output.get("text", ""))
        lines, newline, remainder = text.rpartition("\n")
        partial_lines[stream] = remainder
        yield lines + newline
    yield "\n".join(filter(None, partial_lines.values()))
