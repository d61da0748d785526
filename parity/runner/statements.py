"""Describe which variables a block of statements uses, and how."""

import ast
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

CallPosition = tuple[int | None, int | None]
"""The end line and end column of a call. On Python 3.10, the start line and `None`."""

_OUTPUT_FUNCTIONS = (
    "critical", "debug", "display", "error", "exception", "info", "log", "pprint", "print",
    "set_description", "set_postfix", "warn", "warning", "write",
)  # fmt: skip


class Reference(NamedTuple):
    name: str
    is_receiver: bool
    """Whether the variable is called, or one of its attributes or items is called or assigned."""
    enclosing_calls: frozenset[CallPosition]


class Statement(NamedTuple):
    """The data that determines whether skipping a block can affect the training."""

    references: list[Reference]
    """The block's references, except in code that only prints, logs, reads a file or raises."""
    assigned_names: frozenset[str]
    function_names: dict[CallPosition, str]


def describe_statements(block: Sequence[ast.stmt]) -> Statement:
    nodes = [node for statement in block for node in ast.walk(statement)]
    positions = _locate_calls([node for node in nodes if isinstance(node, ast.Call)])
    # The targets of a skipped assignment get a `BlockedValue`, so that they are not lost.
    is_assignment = len(block) == 1 and isinstance(block[0], ast.Assign | ast.AnnAssign)
    roots = [getattr(block[0], "value", block[0])] if is_assignment else block
    references = [item for root in roots for item in _find_references(root, positions, frozenset())]
    stores = (node for node in nodes if isinstance(node, ast.Name))
    return Statement(
        references,
        frozenset(node.id for node in stores if isinstance(node.ctx, ast.Store)),
        {position: get_identifier(call.func) for call, position in positions.items()},
    )


def _locate_calls(calls: Sequence[ast.Call]) -> dict[ast.Call, CallPosition]:
    if sys.version_info >= (3, 11):
        return {call: (call.end_lineno, call.end_col_offset) for call in calls}
    # A line identifies a call only if it has a single chain, such as `post(url).json()`.
    chain_starts = (call for call in calls if not isinstance(_get_receiver(call.func), ast.Call))
    counts = Counter(call.lineno for call in chain_starts)
    return {call: (call.lineno, None) for call in calls if counts[call.lineno] == 1}


def _get_receiver(node: ast.AST | None) -> ast.AST | None:
    """Return the base of the attribute and subscript chain `node`: `a` for `a.b[c].d`."""
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node


def _find_references(
    node: ast.AST, positions: dict[ast.Call, CallPosition], calls: frozenset[CallPosition]
) -> Iterator[Reference]:
    children = list(ast.iter_child_nodes(node))
    receiver: ast.AST | None = None
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
        yield Reference(node.id, False, calls)
    elif isinstance(node, ast.Raise):
        if not _raises_an_error(node):  # It may be caught to end the training.
            yield Reference("raise", True, calls)
        return
    elif isinstance(node, ast.Call):
        calls |= {positions[node]} if node in positions else set()
        if _is_harmless_call(node):
            children = [node.func] if isinstance(node.func, ast.Attribute) else []
        else:
            receiver = node.func
    elif isinstance(node, ast.Attribute | ast.Subscript):
        receiver = None if isinstance(node.ctx, ast.Load) else node
        if isinstance(node.value, ast.Name):  # Reading `config.url` does not expose `config`.
            children.remove(node.value)
    if isinstance(receiver := _get_receiver(receiver), ast.Name):
        yield Reference(receiver.id, True, calls)
    for child in children:
        yield from _find_references(child, positions, calls)


def _is_harmless_call(call: ast.Call) -> bool:
    name = get_identifier(call.func)
    if name == "exit":  # With an error status or a message.
        return bool(call.args) and getattr(call.args[0], "value", True) not in (0, None)
    if name == "open" and isinstance(call.func, ast.Name):
        modes = [*call.args[1:2], *(item.value for item in call.keywords if item.arg == "mode")]
        return all(getattr(mode, "value", None) in ("r", "rb") for mode in modes)
    return name in _OUTPUT_FUNCTIONS


def _raises_an_error(statement: ast.Raise) -> bool:
    raised = statement.exc.func if isinstance(statement.exc, ast.Call) else statement.exc
    return raised is None or ast.unparse(raised).endswith(("Error", "Exception"))


def get_identifier(node: ast.AST) -> str:
    """Return "b" if `node` is the expression `b` or `a.b`, and "" for any other node."""
    return str(getattr(node, "attr", getattr(node, "id", "")))
