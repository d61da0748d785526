"""Write notebooks for tests."""

import json
from pathlib import Path


def write_notebook(name, *sources, **metadata):
    """Write a notebook whose cell 1 is Markdown, with a code cell for each of `sources`."""
    cells = [{"cell_type": "markdown", "metadata": {}, "source": ["# Title"]}]
    for source in sources:
        lines = source.splitlines(keepends=True)
        cells.append({"cell_type": "code", "metadata": {}, "outputs": [], "source": lines})
    path = Path(name)
    path.parent.mkdir(exist_ok=True)
    document = {"cells": cells, "metadata": metadata, "nbformat": 4, "nbformat_minor": 4}
    path.write_text(json.dumps(document))
    return path
