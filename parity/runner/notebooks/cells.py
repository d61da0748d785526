"""Convert cells to Python with IPython's transformer, and keep the origin of each line.

IPython passes the code under `%time` or `%%capture` to the magic as a string. Here that code stays
in the source, so that it is instrumented like any other.
"""

import ast
import inspect
import io
import re
from collections.abc import Iterator
from typing import Any

from IPython.core import inputtransformer2

from parity.protocol.notebooks import SourceLine

_TRANSFORMER: Any = inputtransformer2.TransformerManager()  # type: ignore[no-untyped-call]
_WRAPPING_CELL_MAGIC = re.compile(r"%%(time|timeit|prun|capture)(?:\s+|$)(.*)")
_WRAPPING_LINE_MAGIC = re.compile(
    r"(.*?)get_ipython\(\)\.run_line_magic\('(?:time|timeit|prun)', (.*)\)\n"
)
_MAGIC_OPTIONS = re.compile(r"^\s*(?:(?:-[nrp] *\d+|-[lsTD] +\S+|-[tcqor]|--[a-z-]+)(?:\s+|$))*")
_AUTOMAGIC = re.compile(
    r"(cat|cd|conda|cp|load_ext|ls|matplotlib|mkdir|mv|pip|pwd|rm|rmdir|run)(?: +[^ =(,].*)?"
)
"""Matches a magic without its `%`, which IPython accepts in a cell of one line."""
_SCOPES = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef


class CellConverter:
    """Concatenates cells to the source of one module, which behaves like Jupyter's "Run All"."""

    def __init__(self) -> None:
        self.lines: list[SourceLine] = []
        self.statements: list[ast.stmt] = []
        """The top-level statements of the cells. Their line numbers are not those of `lines`."""

    def add_cell(self, index: int, source: str) -> None:
        """Append the cell `source`. An invalid cell raises its error only when it is executed."""
        texts = _split_lines(source)
        lines = [SourceLine(text, index, number, text) for number, text in enumerate(texts, 1)]
        try:
            lines = self._transform(lines)
            lines = self._adapt_to_module(lines)
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            failed = lines[min(getattr(error, "lineno", None) or 1, len(lines)) - 1]
            message = getattr(error, "msg", str(error))
            lines = [failed._replace(code=f"raise SyntaxError({message!r})\n")]
        self.statements += _parse(lines).body
        self.lines += lines

    def _transform(self, lines: list[SourceLine]) -> list[SourceLine]:
        """Replace IPython's syntax in `lines` with Python."""
        codes = [line.code for line in lines]
        for cleanup in _TRANSFORMER.cleanup_transforms:
            codes = cleanup(codes)
        codes = _split_lines("".join(codes))
        # The cleanup removes only leading lines.
        origins = lines[len(lines) - len(codes) :]
        lines = [line._replace(code=code) for line, code in zip(origins, codes, strict=True)]
        nonblank = [line for line in lines if line.code.strip()]
        code_lines = [line for line in nonblank if not line.code.startswith("#")]
        if not code_lines:
            return lines
        first = code_lines[0]
        if first.code.startswith("%%"):  # Colab allows comments before a cell magic.
            return self._transform_cell_magic(first, lines[lines.index(first) + 1 :])
        automagic = _AUTOMAGIC.fullmatch(first.code.rstrip())
        if automagic and len(code_lines) == 1 and not self._is_defined(automagic[1]):
            lines = [first._replace(code=f"%{first.code}")]
        return _transform_escapes(lines)

    def _transform_cell_magic(self, magic: SourceLine, body: list[SourceLine]) -> list[SourceLine]:
        match = _WRAPPING_CELL_MAGIC.fullmatch(magic.code.rstrip())
        if not match:
            code = _TRANSFORMER.transform_cell("".join(line.code for line in [magic, *body]))
            return [magic._replace(code=code)]
        argument = _MAGIC_OPTIONS.sub("", match[2]).partition("#")[0].strip()
        body = self._transform(body)
        if not argument:
            return body
        if match[1] != "capture":
            return [magic._replace(code=f"{argument}\n"), *body]
        start = magic._replace(code=f"{argument} = get_ipython().start_capture()\n")
        return [start, *body, magic._replace(code="get_ipython().stop_capture()\n")]

    def _adapt_to_module(self, lines: list[SourceLine]) -> list[SourceLine]:
        """Move or remove the statements of `lines` that are invalid in the middle of a module."""
        lines = list(lines)
        for node in reversed(list(_walk_module_scope(_parse(lines)))):
            if isinstance(node, ast.ImportFrom) and node.module == "__future__":
                self.lines.insert(0, lines[node.lineno - 1]._replace(code=f"{ast.unparse(node)}\n"))
                _replace_with_pass(lines, node)
            elif isinstance(node, ast.Global):
                _replace_with_pass(lines, node)
        flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        code = compile(_parse(lines), "<cell>", "exec", flags, dont_inherit=True)
        if code.co_flags & inspect.CO_COROUTINE:
            return [lines[0]._replace(code="get_ipython().reject_feature('top-level await')\n")]
        return lines

    def _is_defined(self, name: str) -> bool:
        nodes = _walk_module_scope(ast.Module(self.statements, []))
        return any(
            name in (getattr(node, "id", None), getattr(node, "name", None)) for node in nodes
        )


def _transform_escapes(lines: list[SourceLine]) -> list[SourceLine]:
    """Replace the line magics and shell escapes in `lines`, one at a time to track the origins."""
    lines = list(lines)
    for _ in range(inputtransformer2.TRANSFORM_LOOP_LIMIT):
        before = [line.code for line in lines]
        _, after = _TRANSFORMER.do_one_token_transform(before)
        changes = (index for index, code in enumerate(after) if code != before[index])
        if (index := next(changes, None)) is None:
            return lines
        code = after[index]
        if match := _WRAPPING_LINE_MAGIC.fullmatch(code):
            statement = _MAGIC_OPTIONS.sub("", ast.literal_eval(match[2]))
            code = f"{match[1]}{statement if statement.partition('#')[0] else None}\n"
        continuation_count = len(before) - len(after)
        lines[index : index + 1 + continuation_count] = [lines[index]._replace(code=code)]
    raise SyntaxError("the cell has more magics and shell escapes than IPython allows")


def _replace_with_pass(lines: list[SourceLine], statement: ast.stmt) -> None:
    """Replace `statement` in `lines`, and keep the number of lines."""
    first, last = statement.lineno - 1, (statement.end_lineno or statement.lineno) - 1
    prefix = lines[first].code.encode()[: statement.col_offset].decode()
    suffix = lines[last].code.encode()[statement.end_col_offset :].decode()
    for index in range(first, last + 1):
        code = f"{prefix}pass{suffix}" if index == first else "\n"
        lines[index] = lines[index]._replace(code=code)


def _walk_module_scope(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, _SCOPES):
            yield from _walk_module_scope(child)


def _parse(lines: list[SourceLine]) -> ast.Module:
    return ast.parse("".join(line.code for line in lines))


def _split_lines(text: str) -> list[str]:
    """Split `text` where Python's parser does. `str.splitlines` also splits at U+2028."""
    return [line.removesuffix("\n") + "\n" for line in io.StringIO(text, newline=None)]
