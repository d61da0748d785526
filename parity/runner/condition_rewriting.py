"""Instrument the conditions of the user's code, for branch coverage.

`a < b` becomes `__parity_conditions__.compare(7, "Lt", a, b)`, `if flag` becomes
`if __parity_conditions__.test(8, flag)`, and `min(a, b)` becomes
`__parity_conditions__.select(9, min, a, b)`. The number is an index into the list of conditions.
"""

import ast
import itertools
from typing import Any

from parity.protocol.conditions import Condition
from parity.protocol.torch_records import SourceLocation

HOOKS = "__parity_conditions__"
VALUE_HOOKS = f"{HOOKS}.compare", f"{HOOKS}.select"
"""The hooks that compute the value of an expression. The others return their argument."""
_BOOLEAN_OPERATIONS = ast.Compare, ast.BoolOp


class ConditionTransformer(ast.NodeTransformer):
    """Routes each condition through `HOOKS`, and appends it to `conditions`."""

    def __init__(self, file: str, conditions: list[Condition]) -> None:
        self._file = file
        self._conditions = conditions
        self._definitions: dict[str, list[Condition]] = {}
        """For each variable, the conditions in the latest expression that was assigned to it."""

    def visit_Assert(self, node: ast.Assert) -> ast.stmt:
        return node  # Its other branch only raises.

    def visit_If(self, node: ast.If | ast.While | ast.IfExp) -> ast.AST:
        test, node.test = self._instrument_test(node.test), ast.Constant(True)
        self.generic_visit(node)
        node.test = test
        return node

    visit_While = visit_IfExp = visit_If  # noqa: N815

    def visit_comprehension(self, node: ast.comprehension) -> ast.comprehension:
        node.iter = self.visit(node.iter)
        node.ifs = list(map(self._instrument_test, node.ifs))
        return node

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        node.values = [*map(self._instrument_test, node.values[:-1]), self.visit(node.values[-1])]
        return node

    def visit_Assign(self, node: ast.Assign) -> ast.stmt:
        first_index = len(self._conditions)
        is_boolean = isinstance(node.value, _BOOLEAN_OPERATIONS) or _is_negation(node.value)
        self.generic_visit(node)
        for target in node.targets if is_boolean else ():
            self._definitions[ast.unparse(target)] = self._conditions[first_index:]
        return node

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        """Instrument each link of a chain. As in Python, an inner operand is evaluated once."""
        operands = itertools.pairwise([node.left, *node.comparators])
        indices = [
            self._register(ast.copy_location(ast.Compare(left, [operator], [right]), left))
            for operator, (left, right) in zip(node.ops, operands, strict=True)
        ]
        self.generic_visit(node)
        links, left = [], node.left
        for index, operator, right in zip(indices, node.ops, node.comparators, strict=True):
            name = ast.Constant(type(operator).__name__)
            if right is not node.comparators[-1]:
                right = _call_hook("store_operand", node, index, right)
            links.append(_call_hook("compare", node, index, name, left, right))
            left = _call_hook("load_operand", node, index)
        return ast.copy_location(ast.BoolOp(ast.And(), links), node) if links[1:] else links[0]

    def visit_Call(self, node: ast.Call) -> ast.expr:
        is_selection = getattr(node.func, "id", "") in ("min", "max") and len(node.args) == 2
        if not is_selection or node.keywords or ast.Starred in map(type, node.args):
            self.generic_visit(node)
            return node
        index = self._register(node, is_selection=True)
        self.generic_visit(node)
        return _call_hook("select", node, index, node.func, *node.args)

    def _instrument_test(self, node: Any) -> ast.expr:
        """Instrument `node`, whose truth value decides a branch."""
        if isinstance(node, ast.BoolOp):
            node.values = list(map(self._instrument_test, node.values))
        elif _is_negation(node):
            node.operand = self._instrument_test(node.operand)
        elif isinstance(node, ast.Compare):
            return self.visit_Compare(node)
        elif not isinstance(node, ast.Constant) and "__parity_" not in ast.unparse(node):
            index = self._register(node)
            condition = self._conditions[index]
            value = self.visit(node)
            is_aggregate = condition.text.startswith(("all(", "any("))
            nested = self._conditions[index + 1 :] if is_aggregate else []
            sources = self._definitions.get(condition.text, nested)
            self._conditions[index] = condition._replace(sources=tuple(sources))
            return _call_hook("test", node, index, value)
        result: ast.expr = node
        return result

    def _register(self, node: ast.expr, is_selection: bool = False) -> int:
        location = SourceLocation(self._file, node.lineno)
        condition = Condition(location, node.col_offset, ast.unparse(node), is_selection)
        self._conditions.append(condition)
        return len(self._conditions) - 1


def _is_negation(node: ast.expr) -> bool:
    return isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not)


def _call_hook(name: str, node: ast.expr, index: int, *arguments: ast.expr) -> ast.expr:
    function = ast.Attribute(ast.Name(HOOKS, ast.Load()), name, ast.Load())
    return ast.copy_location(ast.Call(function, [ast.Constant(index), *arguments], []), node)
