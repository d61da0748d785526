"""Bind the arguments of a Keras call in the source to its parameters."""

import ast
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import libcst as cst

from parity.conversion import syntax
from parity.conversion.formatting import format_literal
from parity.conversion.rewriter import Rewriter
from parity.conversion.syntax import NOT_LITERAL, get_text
from parity.core.errors import UnconvertibleError
from parity.equivalents.observed import LiveShape, Value
from parity.equivalents.sizes import UNKNOWN, Size, parenthesize

_PURE_FUNCTIONS = re.compile(r"len|int|min|max|round|abs|sum|(np|math)\.(?!random).*|.*\.get")
_TRAILING_AXES = re.compile(r"(.*\.shape)\[1:\]")
_LAYER_DEFAULTS = {"trainable": True, "dtype": "float32"}
_ASSERTION_MESSAGE = "The port was converted for this value."


class _Argument(NamedTuple):
    node: cst.BaseExpression
    key: str | None = None
    """The argument's key, if `node` is a dict that the call unpacks."""


class KerasCall:
    """Implements `converters.interface.Call` for `node`. `defaults` has the parameters in order."""

    def __init__(
        self, rewriter: Rewriter, node: cst.Call, defaults: Mapping[str, Any] | None = None
    ) -> None:
        self.node = node
        self._rewriter = rewriter
        self._source = source = rewriter.source
        self.is_keras_2 = source.trace.is_keras_2
        api = source.get_value(node.func)
        if defaults is None and not source.get_api(node.func):
            raise UnconvertibleError(f"{get_text(node.func)} is not one built-in Keras class")
        self.name = api.name.rpartition(".")[2] or get_text(node.func)
        self._defaults: Mapping[str, Any] = (api.data or {}) if defaults is None else defaults
        self._arguments = dict(self._bind_arguments())
        self._read = {"name"}
        self._inner_calls: list[KerasCall] = []

    def is_given(self, parameter: str) -> bool:
        argument = self._arguments.get(parameter)
        is_none = argument is not None and get_text(argument.node) == "None"
        if is_none:
            self._read.add(parameter)
        return argument is not None and not is_none

    def is_literal(self, parameter: str) -> bool:
        return self._evaluate_literal(parameter) is not NOT_LITERAL

    def get_node(self, parameter: str) -> cst.BaseExpression | None:
        self._read.add(parameter)
        if not self.is_given(parameter):
            return None
        if self._arguments[parameter].key:
            raise UnconvertibleError(f"{parameter} is passed in a dict")
        return self._arguments[parameter].node

    def get_code(self, parameter: str) -> str:
        self._read.add(parameter)
        if parameter not in self._arguments:
            return format_literal(self._defaults.get(parameter))
        node, key = self._arguments[parameter]
        code = self._rewriter.get_code(node)
        return f"{parenthesize(code)}[{key!r}]" if key else code

    def get_value(self, parameter: str) -> Any:
        self._read.add(parameter)
        if (literal := self._evaluate_literal(parameter)) is not NOT_LITERAL:
            return literal
        values = self.list_values(parameter)
        if len(values) != 1 or values[0].kind != "constant":
            state = "did not run" if not values else "has no single constant value"
            raise UnconvertibleError(f"the argument {parameter} of {self.name} {state}")
        self.assert_value(parameter, values[0].data)
        return values[0].data

    def assert_value(self, parameter: str, value: Any) -> None:
        """Make the port fail if the argument is ever not `value`, for which it was written."""
        code = self.get_code(parameter)
        code = code if re.fullmatch(r"[\w.\[\]'\"]+", code) else parenthesize(code)
        condition = f"{code} {'is' if value is None else '=='} {format_literal(value)}"
        if isinstance(value, bool):
            condition = code if value else f"not {code}"
        self._rewriter.pending.append(f"assert {condition}, {_ASSERTION_MESSAGE!r}")

    def list_values(self, parameter: str) -> Sequence[Value]:
        if parameter not in self._arguments:
            return [Value("constant", data=self._defaults.get(parameter))]
        node, key = self._arguments[parameter]
        values = self._source.list_values(node)
        items = [value.data[key] for value in values if key in value.data] if key else values
        return [item for index, item in enumerate(items) if item not in items[index + 1 :]]

    def get_size(self, parameter: str) -> Size:
        return self._create_size(self.get_code(parameter), parameter)

    def get_sizes(self, parameter: str, count: int | None = None) -> tuple[Size, ...]:
        argument = self._arguments.get(parameter)
        if argument and not argument.key and (items := syntax.get_items(argument.node)) is not None:
            self._read.add(parameter)
            return tuple(self._convert_item(item, parameter) for item in items)
        values = [value.data for value in self.list_values(parameter)]
        if not values or not isinstance(values[-1], int | tuple | list):
            raise UnconvertibleError(f"the argument {parameter} of {self.name} did not run")
        if isinstance(values[-1], int):
            return (self.get_size(parameter),) * (count or 1)
        if self.is_literal(parameter):
            return tuple(map(Size.from_live, self.get_value(parameter)))
        code = self.get_code(parameter)
        shape = _TRAILING_AXES.fullmatch(code)
        sequence, start = (shape[1], 1) if shape else (parenthesize(code), 0)
        return tuple(
            UNKNOWN if length is None else Size.parse(f"{sequence}[{index}]")
            for index, length in enumerate(values[-1], start)
        )

    def get_call(self, parameter: str) -> "KerasCall":
        node = self.get_node(parameter)
        if node is None:
            raise UnconvertibleError(f"{self.name} has no {parameter}")
        self._inner_calls.append(KerasCall(self._rewriter, find_construction(self._rewriter, node)))
        self._inner_calls[-1].ignore("input_shape")
        return self._inner_calls[-1]

    def get_live_shapes(self) -> tuple[LiveShape, LiveShape]:
        shapes = self._source.trace.layer_shapes.get(self._source.get_site(self.node))
        if shapes is None:
            raise UnconvertibleError(
                f"this {self.name} did not run, so its output shape is unknown"
            )
        return shapes

    def ignore(self, *parameters: str) -> None:
        self._read.update(parameters)

    def finish(self) -> None:
        """Raise if an argument that was not read differs from its default."""
        for parameter in self._arguments:
            if parameter in self._read:
                continue
            default = _LAYER_DEFAULTS.get(parameter, self._defaults.get(parameter))
            values = list(self.list_values(parameter))
            if values == [Value("constant", data=default)]:
                self.get_value(parameter)
            elif values != [Value("api", f"dtype.{default}")]:
                raise UnconvertibleError(
                    f"the argument {parameter} of {self.name} has no converter"
                )
        for call in self._inner_calls:
            call.finish()

    def _bind_arguments(self) -> Iterator[tuple[str, _Argument]]:
        parameters = iter(self._defaults)
        for argument in self.node.args:
            value = self._source.get_value(argument.value) if argument.star else None
            if argument.keyword:
                yield argument.keyword.value, _Argument(argument.value)
            elif argument.star == "**" and value and value.kind == "mapping":
                yield from ((key, _Argument(argument.value, key)) for key in value.data)
            elif not argument.star and (parameter := next(parameters, None)):
                yield parameter, _Argument(argument.value)
            else:
                raise UnconvertibleError(f"the arguments of {self.name} cannot be told apart")

    def _evaluate_literal(self, parameter: str) -> Any:
        if parameter not in self._arguments:
            return self._defaults.get(parameter)
        node, key = self._arguments[parameter]
        return NOT_LITERAL if key else syntax.evaluate_literal(node)

    def _convert_item(self, item: cst.BaseExpression, parameter: str) -> Size:
        if [value.data for value in self._source.list_values(item)] == [None]:
            return UNKNOWN
        return self._create_size(self._rewriter.get_code(item), parameter)

    def _create_size(self, code: str, parameter: str) -> Size:
        """Return the size for `code`. A call that may not repeat its result is assigned first."""
        calls = (node for node in ast.walk(ast.parse(f"({code})")) if isinstance(node, ast.Call))
        if all(_PURE_FUNCTIONS.fullmatch(ast.unparse(call.func)) for call in calls):
            return Size.parse(code)
        name = self._rewriter.create_name(parameter)
        self._rewriter.pending.append(f"{name} = {code}")
        return Size.parse(name)


@contextmanager
def open_call(
    rewriter: Rewriter, node: cst.Call, defaults: Mapping[str, Any] | None = None
) -> Iterator[KerasCall]:
    """Yield the `KerasCall` for `node`, and then verify that no argument was overlooked."""
    call = KerasCall(rewriter, node, defaults)
    yield call
    call.finish()


def find_construction(rewriter: Rewriter, node: cst.BaseExpression) -> cst.Call:
    """Return the call that creates the layer `node`. A variable's assignment is removed."""
    source = rewriter.source
    if isinstance(node, cst.Call):
        return node
    origins = {value.origin for value in source.list_values(node)}
    call = source.find_call(origins.pop()) if len(origins) == 1 else None
    statement = call and source.get_statement(call)
    assignment = statement and syntax.split_assignment(statement)
    if not call or not statement or assignment != (get_text(node), call):
        raise UnconvertibleError(f"{get_text(node)} is not assigned one layer in this file")
    if source.get_scope(call) is not source.get_scope(node) and not source.is_global(call):
        raise UnconvertibleError(f"the layer {get_text(node)} is created in another function")
    rewriter.edits[statement] = ""
    return call
