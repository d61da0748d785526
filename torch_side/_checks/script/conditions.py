"""Record the outcomes of a script's conditions during its training, or force one outcome."""

import ast
import builtins
import datetime
import math
import operator
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from parity.protocol.conditions import Approach, Branch, Condition, ConditionTrace
from parity.runner.condition_rewriting import HOOKS, ConditionTransformer
from torch_side._checks.port.optimizers import get_learning_rates
from torch_side._checks.script.numbers import as_number
from torch_side._checks.script.switch import HookSwitch
from torch_side._checks.script.training import Training

_ORDERINGS = {"Lt": operator.lt, "LtE": operator.le, "Gt": operator.gt, "GtE": operator.ge}
_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    **_ORDERINGS,
    "Eq": operator.eq,
    "NotEq": operator.ne,
    "Is": operator.is_,
    "IsNot": operator.is_not,
    "In": lambda item, container: item in container,
    "NotIn": lambda item, container: item not in container,
}
_CONTAINERS = list, tuple, set, frozenset, range
_MAX_MEMBER_COUNT = 64
_NAN_TEST = re.compile(r"isnan|isfinite")
"""Matches the predicates that the NaN curve decides, if their argument depends on the model."""
_FLOAT_TEST = re.compile(r"(isinf|isclose|allclose|equal)\(|\.item\(\)$")
_MAX_FORCED_COUNT = 64
"""The number of forced evaluations per step, which bounds a forced `while` loop."""


class ConditionRecorder:
    """Implements the hooks that `ConditionTransformer` inserts."""

    def __init__(self, switch: HookSwitch, get_training: Callable[[], Training]) -> None:
        self._switch = switch
        self._get_training = get_training
        self._conditions: list[Condition] = []
        self._operands: dict[int, Any] = {}
        vars(builtins)[HOOKS] = self

    def transform(self, tree: ast.Module, file: str) -> ast.Module:
        transformed: ast.Module = ConditionTransformer(file, self._conditions).visit(tree)
        return transformed

    def compare(self, index: int, name: str, left: Any, right: Any) -> Any:
        return self._resolve(index, _OPERATORS[name](left, right), name, left, right)

    def test(self, index: int, value: Any) -> Any:
        return self._resolve(index, value, "NotEq", value, 0)

    def select(self, index: int, function: Any, first: Any, second: Any) -> Any:
        if function is not min and function is not max:
            return function(first, second)
        name = "Lt" if function is min else "Gt"
        return second if self.compare(index, name, second, first) else first

    def store_operand(self, index: int, value: Any) -> Any:
        self._operands[index] = value
        return value

    def load_operand(self, index: int) -> Any:
        return self._operands[index]

    def _resolve(self, index: int, result: Any, name: str, left: Any, right: Any) -> Any:
        """Record `result`, and return it, or the forced outcome instead."""
        training = self._get_training()
        if not training.epoch or not self._switch.is_script_thread():
            return result
        condition = self._conditions[index]
        trace = training.conditions.setdefault(condition, ConditionTrace())
        trace.is_in_step |= training.is_in_step
        forced = training.forced_branch
        if forced and forced.condition == condition:
            training.step.forced_count += 1
            if training.step.forced_count <= _MAX_FORCED_COUNT:
                return _force_outcome(result, forced)
        if len(trace.outcomes) < 2:
            with torch._C.DisableTorchFunction():
                _record_evaluation(trace, training, condition, result, (name, left, right))
        return result


def _force_outcome(result: Any, branch: Branch) -> Any:
    if isinstance(result, Tensor):
        return torch.full_like(result, branch.outcome)
    is_numpy = isinstance(result, np.ndarray | np.generic)
    return np.full_like(result, branch.outcome)[()] if is_numpy else branch.outcome


def _record_evaluation(
    trace: ConditionTrace,
    training: Training,
    condition: Condition,
    result: Any,
    comparison: tuple[str, Any, Any],
) -> None:
    name, left, right = comparison
    is_array = issubclass(type(result), Tensor | np.ndarray | np.generic)
    if is_array and as_number(result) is None:
        # A mask in a step is a branch for each element.
        if name in _ORDERINGS and trace.is_in_step and not getattr(result, "is_meta", False):
            trace.kind = "array" if _is_floating(left) or _is_floating(right) else "flag"
            trace.outcomes |= {bool(result.any()), bool(result.all())}
        return
    if not is_array and type(result) not in (bool, int, float):
        return  # Taking the truth value of an unknown object can have side effects.
    outcome = bool(result)
    operands = _convert_operands(name, left, right)
    if operands and name in _ORDERINGS and any(map(math.isnan, operands)):
        return  # NaN would take this branch without showing its effect on finite values.
    trace.outcomes.add(outcome)
    if operands is None:
        is_predicate = is_array or _FLOAT_TEST.search(condition.text)
        if is_predicate and not _NAN_TEST.search(condition.text):
            trace.kind = "array"
        return
    distance = abs(operands[0] - operands[1])
    if math.isnan(distance):
        return
    if trace.kind != "float":
        trace.kind = "integer" if type(distance) is int else "float"
    if trace.kind == "integer" and name in _ORDERINGS and _ORDERINGS[name](0, 0) == outcome:
        distance += 1  # Equal operands give the same outcome.
    trace.operands = operands
    closest = trace.approaches.get(training.epoch)
    if closest is None or distance < closest.distance:
        optimizer = training.trained.optimizer
        rate = get_learning_rates(optimizer)[0] if optimizer else 0.0
        trace.approaches[training.epoch] = Approach(distance, rate)


def _convert_operands(name: str, left: Any, right: Any) -> tuple[float, float] | None:
    """Return both operands as numbers, if they are. A container becomes its nearest member."""
    if name in ("Is", "IsNot"):
        return None
    if type(left) is type(right) and type(left) in (datetime.datetime, datetime.timedelta):
        return ((left - right).total_seconds(), 0.0) if name in _ORDERINGS else None
    members = [right]
    if name in ("In", "NotIn"):
        is_small = type(right) in _CONTAINERS and len(right) <= _MAX_MEMBER_COUNT
        members = list(right) if is_small else []
    numbers: list[Any] = [as_number(value) for value in (left, *members)]
    if not members or not all(type(number) in (int, float) for number in numbers):
        return None
    return numbers[0], min(numbers[1:], key=lambda number: abs(number - numbers[0]))


def _is_floating(value: Any) -> bool:
    return "float" in str(getattr(value, "dtype", ""))
