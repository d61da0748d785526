"""Every example in the docs, `examples` and the help runs and prints the documented output."""

import doctest
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import parity
import torch_side
from scripts import generate_tables
from tests.helpers.data import FASHION_MNIST

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CODE_BLOCK_PATTERN = re.compile(
    r"^```(\w+)\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?", re.DOTALL | re.MULTILINE
)
# Relative errors caused by rounding differ between processors.
UNSTABLE_OUTPUT_PATTERN = re.compile(r"\d(\.\d+)?e-(0[6-9]|1\d)|0e\+00|─+")


def assert_output_matches(expected_output, actual_output):
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    assert doctest.OutputChecker().check_output(
        UNSTABLE_OUTPUT_PATTERN.sub("~", expected_output),
        UNSTABLE_OUTPUT_PATTERN.sub("~", actual_output),
        flags,
    ), actual_output


def run_command(cli, line, expected_output=""):
    program, *arguments = shlex.split(line, comments=True)
    if program in ("make", "pip"):  # Covered by the test run and `scripts/try_installs.sh`.
        return ""
    assert program == "parity"
    result = cli(*arguments)
    assert result.code == int(expected_output.startswith("different")), result.err
    return result.out


def apply_diff(diff):
    header, _, hunks = diff.partition("\n")
    file = Path(header.removeprefix("--- "))
    text = file.read_text()
    for hunk in hunks.split("\n\n"):
        lines = hunk.splitlines()
        old, new = ("".join(f"{line[1:]}\n" for line in lines if line[0] == sign) for sign in "-+")
        assert text.count(old) == 1
        text = text.replace(old, new)
    file.write_text(text)


@pytest.fixture
def checkout_directory(tmp_path, monkeypatch, preloaded):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)


@pytest.mark.third_party_warnings
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_examples_print_the_documented_output(page, cli, capsys, checkout_directory):
    text, namespace = (
        page.read_text().replace("/usr/share/datasets/fashion-mnist", str(FASHION_MNIST)),
        {"__name__": "example"},
    )
    for language, code, expected_output in CODE_BLOCK_PATTERN.findall(text):
        actual_output = ""
        if language == "python":
            exec(compile(code, "example.py", "exec"), namespace)
            actual_output = capsys.readouterr().out
        elif language == "sh":
            actual_output = "".join(
                run_command(cli, line, expected_output) for line in code.splitlines()
            )
        elif language == "diff":
            apply_diff(code)
        if expected_output:
            assert_output_matches(expected_output, actual_output)
    for link in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / link).exists()
    assert generate_tables.fill_generated_blocks(text) == text, "Run `make docs`."


def test_help_example_of_each_command_runs(cli, checkout_directory, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    for command in ([], ["check"], ["run"], ["replay"], ["translate"], ["record"], ["verify"]):
        example = " ".join(
            re.search(r"Example: (.*?)\n\s*\n", cli(*command, "--help").out, re.DOTALL)[1].split()
        )
        assert run_command(cli, example)


def test_reference_documents_every_public_name():
    text = (ROOT / "docs" / "reference.md").read_text()
    assert [name for name in (*parity.__all__, *torch_side.__all__) if f"`{name}" not in text] == []
    assert all(getattr(parity, name) for name in parity.__all__)


def test_example_script_and_its_port_print_the_same_output():
    scripts = ("keras_original.py", "torch_port.py")
    original, port = (
        subprocess.check_output([sys.executable, ROOT / "examples" / name], text=True)
        for name in scripts
    )
    assert original == port
    stop, best = map(int, re.findall(r"\d+", port)[:2])
    assert 1 < best == stop - 5
