"""Queries on libcst nodes that need no knowledge of Keras."""

import ast
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import libcst as cst

Node = TypeVar("Node", bound=cst.CSTNode)
Statement = cst.SimpleStatementLine | cst.BaseCompoundStatement
NOT_LITERAL: Any = object()

_LEADING_FIELDS = ("leading_lines", "header", "lpar", "lbracket", "lbrace")
_NODE_TYPES = {
    item for item in vars(cst).values() if isinstance(item, type) and issubclass(item, cst.CSTNode)
} - {cst.SimpleWhitespace, cst.Newline}
_EMPTY_MODULE = cst.Module([])
_SCOPES = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda, ast.comprehension


@functools.lru_cache(maxsize=2**14)
def get_text(node: cst.CSTNode) -> str:
    return _EMPTY_MODULE.code_for_node(node)


def get_bare_text(statement: Statement) -> str:
    """Return the source of `statement` without the comments and blank lines above it."""
    return get_text(statement.with_changes(leading_lines=())).rstrip()


def list_children(node: cst.CSTNode) -> list[cst.CSTNode]:
    """Return the children of `node`. libcst's `children` would copy and validate the node."""
    children = []
    for name in _list_fields(type(node)):
        value = getattr(node, name)
        if type(value) in (list, tuple):
            children += value
        elif type(value) in _NODE_TYPES:
            children.append(value)
    return children


@functools.cache
def _list_fields(node_type: Any) -> list[str]:
    """Return the field names in source order, if the whitespace between them is ignored."""
    names = [field.name for field in dataclasses.fields(node_type)]
    return sorted(names, key=lambda name: name not in _LEADING_FIELDS)


def walk(node: cst.CSTNode) -> Iterator[cst.CSTNode]:
    """Yield `node` and its descendants, depth first."""
    pending = [node]
    while pending:
        yield (current := pending.pop())
        pending += reversed(list_children(current))


def find_all(node: cst.CSTNode, node_type: type[Node]) -> list[Node]:
    return [item for item in walk(node) if isinstance(item, node_type)]


def get_only_statement(line: cst.CSTNode) -> cst.BaseSmallStatement | None:
    is_single = isinstance(line, cst.SimpleStatementLine) and len(line.body) == 1
    return line.body[0] if is_single and isinstance(line, cst.SimpleStatementLine) else None


def split_assignment(line: cst.CSTNode) -> tuple[str, cst.BaseExpression] | None:
    """Return the target and the value of a line such as `model = ...` or `self.model = ...`."""
    match get_only_statement(line):
        case cst.Assign(targets=[cst.AssignTarget(target=target)], value=value):
            pass
        case cst.AnnAssign(target=target, value=cst.BaseExpression() as value):
            pass
        case _:
            return None
    return (get_text(target), value) if isinstance(target, cst.Name | cst.Attribute) else None


def split_method_call(node: cst.CSTNode | None) -> tuple[cst.BaseExpression, str, cst.Call] | None:
    """Return the receiver, the method name and the call, if `node` is or evaluates such a call."""
    small = get_only_statement(node) if node else None
    call = small.value if isinstance(small, cst.Expr) else node
    if isinstance(call, cst.Call) and isinstance(call.func, cst.Attribute):
        return call.func.value, call.func.attr.value, call
    return None


def get_items(node: cst.CSTNode | None) -> list[cst.BaseExpression] | None:
    """Return the items of a list or tuple display that has no starred item."""
    if not isinstance(node, cst.List | cst.Tuple):
        return None
    if any(isinstance(element, cst.StarredElement) for element in node.elements):
        return None
    return [element.value for element in node.elements]


def evaluate_literal(node: cst.CSTNode) -> Any:
    """Return the value of the literal `node`, or `NOT_LITERAL`."""
    try:
        return ast.literal_eval(f"({get_text(node)})")
    except (ValueError, SyntaxError, TypeError):
        return NOT_LITERAL


def list_comments(node: cst.CSTNode) -> list[str]:
    return [comment.value for comment in find_all(node, cst.Comment)]


def list_leading_comments(statement: Statement) -> list[str]:
    return [line.comment.value for line in statement.leading_lines if line.comment]


def get_body(block: cst.CSTNode) -> Sequence[Statement]:
    """Return the statements of a module, an indented block or a one-line suite."""
    if isinstance(block, cst.SimpleStatementSuite):
        return [cst.SimpleStatementLine(block.body)]
    return [item for item in getattr(block, "body", ()) if isinstance(item, Statement)]


@functools.lru_cache(maxsize=4096)
def list_bound_names(code: str) -> frozenset[str]:
    """Return the variables, and the attributes of `self`, that the statements in `code` assign."""
    names = set()
    pending: list[ast.AST] = list(ast.parse(code).body)
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store | ast.Del):
            names.add(ast.unparse(node))
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        if not isinstance(node, _SCOPES):
            pending += ast.iter_child_nodes(node)
    return frozenset(names)


def list_read_names(code: str) -> list[str]:
    """Return the variables that the statements in `code` read, in order of their first use."""
    nodes = list(ast.walk(ast.parse(code)))
    updated = [node.target for node in nodes if isinstance(node, ast.AugAssign)]
    names = [node for node in nodes if isinstance(node, ast.Name)]
    for function in (node for node in nodes if isinstance(node, ast.Lambda)):
        parameters = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
        body = set(ast.walk(function.body))
        names = [node for node in names if node.id not in parameters or node not in body]
    read = (node for node in names if isinstance(node.ctx, ast.Load) or node in updated)
    ordered = sorted(read, key=lambda node: (node.lineno, node.col_offset))
    return list(dict.fromkeys(node.id for node in ordered))


def list_local_names(function: cst.FunctionDef) -> set[str]:
    parameters = {parameter.name.value for parameter in find_all(function.params, cst.Param)}
    return parameters.union(*(list_bound_names(get_text(s)) for s in get_body(function.body)))


def get_imported_module(statement: cst.ImportFrom) -> str:
    return "." * len(statement.relative) + (get_text(statement.module) if statement.module else "")
