"""The conversion of a notebook to one module, and the map from its lines to cells."""

import json
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from parity import InputError
from parity.protocol.notebooks import register_notebooks
from parity.protocol.torch_records import SourceLocation
from parity.runner.notebooks import reader
from parity.runner.notebooks.cells import CellConverter
from parity.runner.notebooks.reader import read_notebook
from tests.helpers.notebooks import write_notebook


@pytest.mark.parametrize(
    ("source", "line", "text"),
    [
        ("\n\n  a = 1\n  marker = 1", 4, "marker = 1"),
        ("%%time\n\na = 1\nmarker = 1", 4, "marker = 1"),
        ("#@title Train\n%%capture --no-stderr log\n%%time\nmarker = 1", 4, "marker = 1"),
        ("!echo a \\\n b \\\n c\nfiles = !ls \\\n -a\nmarker = 1", 6, "marker = 1"),
        ("if True:\n    %time marker = 1", 2, "%time marker = 1"),
        ("marker = %time 1", 1, "marker = %time 1"),
        ("%timeit -n 10 -r2 marker = 1", 1, "%timeit -n 10 -r2 marker = 1"),
        ("a = '\u2028\x0c'\r\nb = '''\n%time'''\r\nmarker = 1", 4, "marker = 1"),
        ("from __future__ import (\n    annotations)\nmarker = 1", 3, "marker = 1"),
        ("global first\nmarker = 1", 2, "marker = 1"),
    ],
)
def test_generated_line_maps_to_its_cell_and_line(source, line, text):
    notebook = read_notebook(write_notebook("a.ipynb", "first = 1", source, "last = 1"))
    compile(notebook.source, notebook.path, "exec")
    register_notebooks([notebook])
    number = [code.strip() for code in notebook.source.split("\n")].index("marker = 1") + 1
    location = SourceLocation(notebook.path, number)
    assert (location.label, location.text) == (f"a.ipynb:cell 3:{line}", text)


FRAGMENTS = [
    *"%!?/,;\\\n\n\n ()'\"=#:\0a",
    "%%",
    "time ",
    "%%capture ",
    "if a:",
    "global a",
    "await ",
]


@given(st.lists(st.lists(st.sampled_from(FRAGMENTS)).map("".join), max_size=3))
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@pytest.mark.filterwarnings("ignore")
def test_any_cells_give_a_valid_module(sources):
    converter = CellConverter()
    for index, source in enumerate(sources, 1):
        converter.add_cell(index, source)
    source = "".join(line.code for line in converter.lines)
    compile(source, "a.ipynb", "exec")
    assert source.count("\n") == len(converter.lines)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_format_3_is_read_in_each_json_encoding(encoding):
    cell = {"cell_type": "code", "input": ["a = 'é'"], "metadata": {}, "outputs": []}
    document = {"worksheets": [{"cells": [cell]}], "metadata": {}, "nbformat": 3}
    Path("a.ipynb").write_text(json.dumps(document, ensure_ascii=False), encoding=encoding)
    assert read_notebook(Path("a.ipynb")).source == "a = 'é'\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b'{"cells": [\n<<<<<<< HEAD', "not a valid notebook.*line 2"),
        (b"\x80\x81\x82", "not a valid notebook"),
        (b"[]", "not a valid notebook"),
        (b'{"nbformat": 9}', "Unsupported nbformat version 9"),
        (b'{"nbformat": 4, "metadata": {}, "cells": [{"metadata": {}}]}', "not a valid notebook"),
        (b'{"nbformat": 4, "metadata": {}, "cells": []}', "has no code"),
    ],
)
def test_damaged_notebook_is_rejected(content, message):
    Path("a.ipynb").write_bytes(content)
    with pytest.raises(InputError, match=f"a.ipynb.*{message}"):
        read_notebook(Path("a.ipynb"))


def test_other_language_is_rejected():
    with pytest.raises(InputError, match=r"language of a\.ipynb is R"):
        read_notebook(write_notebook("a.ipynb", "a <- 1", kernelspec={"language": "R"}))


@pytest.mark.parametrize(
    ("limit", "message"), [("MAX_FILE_BYTES", "Clear its outputs"), ("MAX_CODE_CHARACTERS", "Move")]
)
def test_oversized_notebook_is_rejected(monkeypatch, limit, message):
    monkeypatch.setattr(reader, limit, 4)
    with pytest.raises(InputError, match=message):
        read_notebook(write_notebook("a.ipynb", "a = 1"))
