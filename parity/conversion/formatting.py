"""Lay out generated statements with ruff. The user's other statements keep their layout."""

import functools
import subprocess
from collections.abc import Sequence
from typing import Any

import libcst as cst
from ruff import find_ruff_bin

from parity.conversion.syntax import Statement, get_body

LINE_LENGTH = 100
_MIN_LINE_LENGTH = 60


def format_code(code: str, line_length: int = LINE_LENGTH) -> str:
    return _run_ruff(code, "format", f"--line-length={max(line_length, _MIN_LINE_LENGTH)}")


def sort_imports(code: str) -> str:
    return _run_ruff(f"{code}\n", "check", "--select=I001", "--fix-only", "--quiet")


@functools.lru_cache(maxsize=1024)
def _run_ruff(code: str, *arguments: str) -> str:
    command = [find_ruff_bin(), *arguments, "--isolated", "--no-cache", "-"]
    # ruff would take the modules in the working directory for first-party ones.
    options: dict[str, Any] = {"cwd": "/", "capture_output": True, "encoding": "utf-8"}
    return str(subprocess.run(command, input=code, check=True, **options).stdout)


def parse_statements(code: str, indentation: int = 0) -> list[Statement]:
    """Return the formatted statements in `code`. Comments at its end go above the last one."""
    module = (
        cst.parse_module(format_code(code, LINE_LENGTH - indentation)) if code else cst.Module([])
    )
    statements = list(get_body(module))
    if statements:
        statements[-1] = prepend_lines(statements[-1], module.footer)
        statements[0] = prepend_lines(statements[0], module.header)
    return statements


def prepend_lines(statement: Statement, lines: Sequence[cst.EmptyLine]) -> Statement:
    return statement.with_changes(leading_lines=[*lines, *statement.leading_lines])


def set_blank_lines(statement: Statement, count: int) -> Statement:
    """Return `statement` with `count` blank lines above its comments."""
    lines = list(statement.leading_lines)
    while lines and not lines[0].comment:
        del lines[0]
    return statement.with_changes(leading_lines=[*[cst.EmptyLine(indent=False)] * count, *lines])


def format_literal(value: object) -> str:
    """Return the code of a constant. A string stays a string, whatever it contains."""
    if isinstance(value, float) and value - value != 0:
        return f'float("{value}")'
    return repr(value)
