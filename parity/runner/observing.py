"""Rewrite user code so that it passes the value of each expression through a function."""

import ast
import builtins
import re
from collections.abc import Callable, Iterator
from typing import Any

from parity.equivalents.observed import Site

_HOOK = "__parity_observe__"
_OBSERVED_NODES = (
    ast.Name, ast.Attribute, ast.Call, ast.Subscript, ast.BinOp, ast.UnaryOp, ast.BoolOp,
    ast.Compare, ast.IfExp, ast.ListComp, ast.Lambda,
)  # fmt: skip
_UNOBSERVED_FIELDS = ("annotation", "returns", "pattern", "decorator_list")
_BYTECODE_COMPILERS = re.compile("jit|vectorize|stencil|cfunc")
_MAX_OBSERVATIONS = 256
"""The number of evaluations of one expression that are reported."""


class ExpressionObserver:
    """Calls `on_value(site, value, is_call)` after each evaluation of an expression."""

    def __init__(self, on_value: Callable[[Site, Any, bool], None]) -> None:
        self.dotted_names: dict[Site, list[str]] = {}
        """The parts of each expression such as `keras.layers.Dense`, also if it never runs."""
        self.files: list[str] = []
        self._sites: list[tuple[Site, bool]] = []
        remaining: list[int] = []
        self._remaining = remaining

        def observe_value(index: int, value: Any) -> Any:
            if remaining[index]:
                remaining[index] -= 1
                site, is_call = self._sites[index]
                on_value(site, value, is_call)
            return value

        vars(builtins)[_HOOK] = observe_value

    def transform(self, tree: ast.Module, file: str) -> ast.Module:
        self.files.append(file)
        for node in ast.walk(tree):
            is_name = isinstance(node, ast.Name | ast.Attribute) and _is_read(node)
            if is_name and isinstance(node, ast.expr) and (parts := _split_name(node)):
                self.dotted_names[_get_site(node, file)] = parts
        self._wrap_children(tree, file)
        return tree

    def _wrap_children(self, node: ast.AST, file: str) -> None:
        for name, child in _iterate_observed_fields(node):
            if isinstance(child, list):
                child[:] = [self._wrap(item, file) for item in child]
            else:
                setattr(node, name, self._wrap(child, file))

    def _wrap(self, node: Any, file: str) -> Any:
        if not isinstance(node, ast.AST):
            return node
        self._wrap_children(node, file)
        if not _is_read(node) or not isinstance(node, _OBSERVED_NODES):
            return node
        self._sites.append((_get_site(node, file), isinstance(node, ast.Call)))
        self._remaining.append(_MAX_OBSERVATIONS)
        arguments: list[ast.expr] = [ast.Constant(len(self._sites) - 1), node]
        return ast.copy_location(ast.Call(ast.Name(_HOOK, ast.Load()), arguments, []), node)


def _iterate_observed_fields(node: ast.AST) -> Iterator[tuple[str, Any]]:
    decorators = getattr(node, "decorator_list", ())
    if not any(_BYTECODE_COMPILERS.search(ast.unparse(name)) for name in decorators):
        yield from (item for item in ast.iter_fields(node) if item[0] not in _UNOBSERVED_FIELDS)


def _is_read(node: ast.AST) -> bool:
    return isinstance(getattr(node, "ctx", ast.Load()), ast.Load)


def _get_site(node: ast.expr, file: str) -> Site:
    return Site(file, node.lineno, node.col_offset, node.end_lineno or 0, node.end_col_offset or 0)


def _split_name(node: ast.expr) -> list[str] | None:
    if isinstance(node, ast.Attribute) and (parts := _split_name(node.value)):
        return [*parts, node.attr]
    return [node.id] if isinstance(node, ast.Name) else None
