"""Rewrite user code so that a statement that fails on a blocked operation can be skipped.

`response = post(url)` becomes the following, on the same line:

    try:
        response = post(url)
    except:
        if not __parity_can_skip__(7): raise
        response = __parity_blocked_value__()
"""

import ast
import copy
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from parity.runner.statements import Statement, describe_statements

CAN_SKIP = "__parity_can_skip__"
BLOCKED_VALUE = "__parity_blocked_value__"
WRAP_HOOK = "__parity_wrap_hook__"
RECORD_ERROR = "__parity_record_error__"
_CONTEXT_MANAGER = "__parity_context_manager__"

_BYTECODE_COMPILERS = re.compile("jit|vectorize|stencil|cfunc")
"""Matches the names of Numba's decorators, which reject a `try` calling an unknown function."""
_MAXIMUM_HEIGHT = 5
"""The maximum nesting depth of a statement wrapped in `try`. Python allows 20 nested blocks."""
_COMPOUND = ast.If, ast.For, ast.While, ast.With, ast.Try
_SCOPES = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda
_COMPREHENSIONS = ast.ListComp, ast.SetComp, ast.GeneratorExp, ast.DictComp


class SkipTransformer(ast.NodeTransformer):
    """Wraps skippable statements in `try`, and appends their descriptions to `statements`."""

    def __init__(self, statements: list[Statement]) -> None:
        self._statements = statements

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.stmt:
        if any(_BYTECODE_COMPILERS.search(ast.unparse(name)) for name in node.decorator_list):
            return node
        # Skipping a statement that may return also skips the rest of the function.
        remainders = {
            index: describe_statements(node.body[index:])
            for index, statement in enumerate(node.body)
            if isinstance(statement, _COMPOUND) and _contains(statement, ast.Return)
        }
        if _contains(ast.Module(node.body, []), (ast.Yield, ast.YieldFrom)):
            remainders = {}
        body = []
        for index, statement in enumerate(node.body):
            rewritten = self._visit_block([statement])
            if index in remainders:
                result = ast.Return(_create_call(BLOCKED_VALUE))
                rewritten = [self._wrap(rewritten, remainders[index], [result], statement)]
            body += rewritten
        docstring_count = int(ast.get_docstring(node) is not None)
        node.body = [*body[:docstring_count], *_record_escaping_errors(body[docstring_count:])]
        return node

    def visit_keyword(self, node: ast.keyword) -> ast.keyword:
        """Wrap a lambda passed as an `on_*` argument, since a lambda has no statement to skip."""
        if (node.arg or "").startswith("on_") and isinstance(node.value, ast.Lambda):
            index = self._register(describe_statements([ast.Expr(node.value.body)]))
            node.value = ast.copy_location(_create_call(WRAP_HOOK, index, node.value), node.value)
        return node

    def visit_ExceptHandler(self, node: ast.ExceptHandler) -> ast.ExceptHandler:
        record = ast.copy_location(ast.Expr(_create_call(RECORD_ERROR)), node)
        node.body = [record, *self._visit_block(node.body)]
        return node

    def visit_Expr(self, node: ast.Expr | ast.Assign | ast.AnnAssign | ast.Assert) -> ast.stmt:
        can_fail = isinstance(node, ast.Assert) or _contains(
            node, (ast.Call, ast.Compare, ast.JoinedStr)
        )
        if not can_fail or _contains(node, (ast.Yield, ast.YieldFrom)):
            return node
        statement = describe_statements([node])
        self.generic_visit(node)
        return self._wrap([node], statement, _assign_blocked_values(node), node)

    visit_Assign = visit_AnnAssign = visit_Assert = visit_Expr  # noqa: N815

    def visit_Return(self, node: ast.Return) -> ast.stmt:
        if not _contains(node, (ast.Call, ast.Compare, ast.BoolOp, ast.UnaryOp)):
            return node
        result = ast.Return(_create_call(BLOCKED_VALUE))
        return self._wrap([node], describe_statements([node]), [result], node)

    def visit_If(self, node: ast.If | ast.For | ast.While | ast.With | ast.Try) -> list[ast.stmt]:
        is_skippable = _measure_height(node) <= _MAXIMUM_HEIGHT and not _transfers_control(node)
        statement = describe_statements([node]) if is_skippable else None
        recovery = _assign_blocked_values(node) if is_skippable else []
        self.generic_visit(node)
        block: list[ast.stmt] = [node]
        if isinstance(node, ast.With):
            block = self._hoist_context_managers(node)
        return [self._wrap(block, statement, recovery, node)] if statement else block

    visit_For = visit_While = visit_With = visit_Try = visit_If  # noqa: N815

    def _hoist_context_managers(self, node: ast.With) -> list[ast.stmt]:
        """Assign the context managers of `node` first, so the body runs even if one is blocked."""
        block = node.body
        if any("suppress" in ast.unparse(item.context_expr) for item in node.items):
            block = _record_escaping_errors(block)
        for item in reversed(node.items):
            target = ast.Name(_CONTEXT_MANAGER, ast.Store())
            assignment = ast.copy_location(ast.Assign([target], item.context_expr), node)
            manager = ast.withitem(ast.Name(_CONTEXT_MANAGER, ast.Load()), item.optional_vars)
            with_statement = ast.copy_location(ast.With([manager], block), node)
            block = [self.visit_Expr(assignment), with_statement]
        return block

    def _visit_block(self, block: Sequence[ast.stmt]) -> list[ast.stmt]:
        module: Any = self.generic_visit(ast.Module(list(block), []))
        return list(module.body)

    def _register(self, statement: Statement) -> ast.Constant:
        self._statements.append(statement)
        return ast.Constant(len(self._statements) - 1)

    def _wrap(
        self, block: list[ast.stmt], statement: Statement, recovery: list[ast.stmt], node: ast.stmt
    ) -> ast.stmt:
        can_skip = _create_call(CAN_SKIP, self._register(statement))
        reraise = ast.If(ast.UnaryOp(ast.Not(), can_skip), [ast.Raise()], [])
        handler = ast.ExceptHandler(None, None, [reraise, *recovery])
        return ast.copy_location(ast.Try(block, [handler], [], []), node)


def _record_escaping_errors(block: list[ast.stmt]) -> list[ast.stmt]:
    """Wrap `block` to record escaping errors, which a thread or a future may discard."""
    handler = ast.ExceptHandler(None, None, [ast.Expr(_create_call(RECORD_ERROR)), ast.Raise()])
    return [ast.copy_location(ast.Try(block, [handler], [], []), block[0])] if block else []


def _assign_blocked_values(statement: ast.stmt) -> list[ast.stmt]:
    """Return an assignment to each variable that `statement` would have set."""
    is_simple = not isinstance(statement, _COMPOUND)
    kinds = (ast.Name, ast.Attribute, ast.Subscript) if is_simple else (ast.Name,)
    targets = [
        node
        for node in _walk_scope([statement], excluded=_SCOPES + _COMPREHENSIONS)
        if isinstance(node, kinds) and isinstance(node.ctx, ast.Store)
    ]
    unique: list[ast.expr] = list(
        {ast.dump(node): copy.deepcopy(node) for node in targets}.values()
    )
    return [ast.Assign(unique, _create_call(BLOCKED_VALUE))] if unique else []


def _measure_height(node: ast.AST) -> int:
    """Return the number of compound statements on the longest path down from `node`."""
    children = (child for child in ast.iter_child_nodes(node) if not isinstance(child, ast.expr))
    return isinstance(node, _COMPOUND) + max(map(_measure_height, children), default=0)


def _transfers_control(statement: ast.stmt) -> bool:
    """Return whether `return`, `yield`, `break` or `continue` can exit `statement`."""
    outside_loops = _walk_scope([statement], excluded=(*_SCOPES, ast.For, ast.While))
    leaves_loop = any(isinstance(node, ast.Break | ast.Continue) for node in outside_loops)
    return leaves_loop or _contains(statement, (ast.Return, ast.Yield, ast.YieldFrom))


def _contains(root: ast.AST, kinds: type | tuple[type, ...]) -> bool:
    return any(isinstance(node, kinds) for node in _walk_scope([root], excluded=_SCOPES))


def _walk_scope(nodes: Iterable[ast.AST], excluded: tuple[type, ...]) -> Iterator[ast.AST]:
    """Yield `nodes` and their descendants, except the subtrees of `excluded` nodes."""
    for node in nodes:
        if not isinstance(node, excluded):
            yield node
            yield from _walk_scope(ast.iter_child_nodes(node), excluded)


def _create_call(name: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(name, ast.Load()), list(arguments), [])
