"""Instrument the loops and expressions of the user's code, as pytest rewrites asserts.

No file is changed, and each line keeps its number. `total / n` becomes
`__parity_value__(7, total / n)`, and `for x in xs` becomes `for x in __parity_loop__(8, xs)`.
"""

import ast
import builtins
import copy
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from parity.protocol.torch_records import SourceLocation
from parity.runner.condition_rewriting import HOOKS, VALUE_HOOKS

_VALUE = "__parity_value__"
_LOOP = "__parity_loop__"
_FOREVER = "__parity_forever__"
_ARITHMETIC = ast.Add, ast.Sub, ast.Mult, ast.Div, ast.Pow
_NOT_CODE = ("annotation", "returns", "pattern", "type_params")


class Site(NamedTuple):
    """An instrumented expression or loop in the user's code."""

    location: SourceLocation
    last_line: int
    is_arithmetic: bool
    is_sequence_literal: bool
    """Whether the expression is a list or tuple literal."""


class Rewriter:
    def __init__(
        self,
        value: Callable[[int, Any], Any],
        loop: Callable[[int, Iterable[Any]], Iterator[Any]],
    ) -> None:
        """Install the hooks `value` and `loop`, which receive a site's index and its value."""
        self.sites: list[Site] = []
        vars(builtins).update({_VALUE: value, _LOOP: loop, _FOREVER: itertools.repeat(None)})

    def transform(self, tree: ast.Module, file: str) -> ast.Module:
        transformed: ast.Module = _Transformer(file, self.sites).visit(tree)
        return transformed


class _Transformer(ast.NodeTransformer):
    def __init__(self, file: str, sites: list[Site]) -> None:
        self._file = file
        self._sites = sites

    def generic_visit(self, node: ast.AST) -> Any:
        excluded = {name: vars(node).pop(name) for name in _NOT_CODE if name in vars(node)}
        for name in excluded:
            setattr(node, name, None)
        super().generic_visit(node)
        vars(node).update(excluded)
        return node

    def visit_Call(self, node: ast.Call) -> ast.expr:
        if getattr(node.func, "id", "").startswith("__parity_"):  # From another transform.
            return node
        is_hook = getattr(getattr(node.func, "value", None), "id", "") == HOOKS
        self.generic_visit(node)
        if is_hook and ast.unparse(node.func) not in VALUE_HOOKS:
            return node
        return self._wrap_in_hook(_VALUE, node, node)

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        return self._wrap_in_hook(_VALUE, self.generic_visit(node), node)

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        self.generic_visit(node)
        return self._wrap_in_hook(_VALUE, node, node) if isinstance(node.op, _ARITHMETIC) else node

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        self.generic_visit(node)
        return self._wrap_in_hook(_VALUE, node, node) if isinstance(node.ctx, ast.Load) else node

    def visit_AugAssign(self, node: ast.AugAssign) -> list[ast.stmt]:
        target = copy.deepcopy(node.target)
        self.generic_visit(node)
        if any(isinstance(child, ast.Call) for child in ast.walk(target)):
            return [node]
        result = copy.deepcopy(target)
        result.ctx = ast.Load()
        reassignment = ast.Assign([target], self._wrap_in_hook(_VALUE, result, node))
        return [node, ast.copy_location(reassignment, node)]

    def visit_For(self, node: ast.For) -> ast.stmt:
        self.generic_visit(node)
        if not _has_yield(node):
            node.iter = self._wrap_in_hook(_LOOP, node.iter, node)
        return node

    def visit_comprehension(self, node: ast.comprehension) -> ast.comprehension:
        self.generic_visit(node)
        if not node.is_async:
            node.iter = self._wrap_in_hook(_LOOP, node.iter, node.iter)
        return node

    def visit_While(self, node: ast.While) -> ast.stmt:
        self.generic_visit(node)
        if node.orelse or _has_yield(node):
            return node
        exit_check = ast.If(ast.UnaryOp(ast.Not(), node.test), [ast.Break()], [])
        iterations = self._wrap_in_hook(_LOOP, ast.Name(_FOREVER, ast.Load()), node)
        body = [ast.copy_location(exit_check, node.test), *node.body]
        loop = ast.For(ast.Name("__parity_turn__", ast.Store()), iterations, body, [])
        return ast.copy_location(loop, node)

    def _wrap_in_hook(self, function: str, value: ast.expr, node: ast.expr | ast.stmt) -> ast.expr:
        is_arithmetic = isinstance(node, ast.BinOp | ast.AugAssign)
        is_a_list = isinstance(value, ast.List | ast.Tuple)
        location = SourceLocation(self._file, node.lineno)
        self._sites.append(Site(location, node.end_lineno or 0, is_arithmetic, is_a_list))
        arguments = [ast.Constant(len(self._sites) - 1), value]
        call = ast.Call(ast.Name(function, ast.Load()), arguments, [])
        return ast.copy_location(call, value if hasattr(value, "lineno") else node)


def _has_yield(loop: ast.AST) -> bool:
    """Return whether `loop` can suspend. Such a loop spans unrelated code, and is not traced."""
    return any(isinstance(child, ast.Yield | ast.YieldFrom | ast.Await) for child in ast.walk(loop))
