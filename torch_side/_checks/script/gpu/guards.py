"""Find GPU guards: statements in the user's source that abort a script that has no GPU.

A guard is an `assert`, or an `if` with a branch that raises or exits, whose condition tests for
a GPU.
"""

import ast
import functools
from collections.abc import Iterator
from typing import NamedTuple

from parity.runner.script import parse_user_file
from parity.runner.statements import get_identifier
from torch_side._checks.script.gpu.devices import GPU_TYPES, is_gpu

_BACKEND_NAMES = (*GPU_TYPES, "accelerator", "cudnn")
_QUERY_NAMES = ("is_available", "is_built", "device_count", "current_accelerator")
_EXIT_FUNCTION_NAMES = ("exit", "_exit", "quit", "abort", "error")
_DEVICE_ATTRIBUTES = ("device", "is_cuda", "is_mps")


class GpuGuards(NamedTuple):
    requires_gpu: bool = False
    """Whether the file has a GPU guard, or a `GradScaler`, which a CPU fallback may bypass."""
    calls_is_available: bool = False
    tensor_guard_lines: frozenset[int] = frozenset()
    """The lines of conditions that abort the script depending on a tensor's device."""


@functools.cache
def find_gpu_guards(filename: str) -> GpuGuards:
    """Return the guards in `filename`, or an empty `GpuGuards` if reading or parsing fails."""
    try:
        tree = parse_user_file(filename)
    except (OSError, SyntaxError, ValueError):
        return GpuGuards()
    result_names = _find_query_result_names(tree)
    identifiers = set(map(get_identifier, ast.walk(tree)))
    requires_gpu = "GradScaler" in identifiers
    tensor_guard_lines: set[int] = set()
    for condition in _find_required_conditions(tree):
        nodes = list(ast.walk(condition))
        constants = [node.value for node in nodes if isinstance(node, ast.Constant)]
        names = set(map(get_identifier, nodes))
        if "cpu" in constants and any(map(_is_gpu_name, constants)):
            continue  # It accepts both.
        if not names.isdisjoint(_DEVICE_ATTRIBUTES) and "cpu" not in constants:
            tensor_guard_lines.update(range(condition.lineno, (condition.end_lineno or 0) + 1))
        requires_gpu |= (
            _contains_query(condition)
            or not names.isdisjoint(result_names)
            or any(map(_is_gpu_name, constants))
        )
    return GpuGuards(requires_gpu, "is_available" in identifiers, frozenset(tensor_guard_lines))


def _find_required_conditions(tree: ast.AST) -> Iterator[ast.expr]:
    """Yield the conditions that can abort the script, except those that reject a GPU."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Assert):
            condition, required_value = node.test, True
        elif isinstance(node, ast.If) and _ends_with_abort(node.body):
            condition, required_value = node.test, False
        elif isinstance(node, ast.If) and _ends_with_abort(node.orelse):
            condition, required_value = node.test, True
        else:
            continue
        while isinstance(condition, ast.UnaryOp) and isinstance(condition.op, ast.Not):
            condition, required_value = condition.operand, not required_value
        if required_value or not _implies_gpu(condition):
            yield condition


def _implies_gpu(condition: ast.expr) -> bool:
    """Return whether `condition` is of a kind that is true with a GPU, like `gpu_count > 1`."""
    if isinstance(condition, ast.Compare):
        return isinstance(condition.ops[0], ast.Gt | ast.GtE)
    return not isinstance(condition, ast.BoolOp)


def _ends_with_abort(statements: list[ast.stmt]) -> bool:
    match statements[-1:]:
        case [ast.Raise()]:
            return True
        case [ast.Expr(ast.Call(function))]:
            return get_identifier(function) in _EXIT_FUNCTION_NAMES
        case [ast.Return(ast.Constant(1))]:  # The exit status that `main` returns.
            return True
    return False


def _find_query_result_names(tree: ast.AST) -> set[str]:
    """Return the names of the variables that are assigned from an availability query."""
    targets: list[ast.expr] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign) and _contains_query(node.value):
            targets += node.targets
        elif isinstance(node, ast.AnnAssign) and node.value and _contains_query(node.value):
            targets.append(node.target)
    return set(filter(None, map(get_identifier, targets)))


def _contains_query(expression: ast.expr) -> bool:
    for node in ast.walk(expression):
        match node:
            case ast.Call(ast.Attribute(backend, name)) if name in _QUERY_NAMES:
                if get_identifier(backend) in _BACKEND_NAMES:
                    return True
            case ast.Call(ast.Name(name)) if name in _QUERY_NAMES:
                return True
    return False


def _is_gpu_name(value: object) -> bool:
    return isinstance(value, str) and is_gpu(value)
