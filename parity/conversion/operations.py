"""Convert the tensor functions of `keras.ops`, `keras.backend` and TensorFlow."""

import re

import libcst as cst

from parity.conversion.calls import KerasCall, open_call
from parity.conversion.rewriter import Rewriter
from parity.core.errors import UnconvertibleError
from parity.equivalents.converters.operations import (
    BACKEND_OPERATIONS,
    DTYPES,
    OPERATIONS,
    Operation,
)
from parity.equivalents.observed import Value
from parity.equivalents.sizes import parenthesize

_GROUPS = ("tf", "ops", "backend", "activations")
_COMPARISON = re.compile(r"torch\.(eq|ne|gt|ge|lt|le)\(")
"""Keras 2 compiles a metric from its source, so the trace lacks the values in that function."""
_VERSION_SUFFIX = re.compile(r"_v\d.*")


def convert_operation(rewriter: Rewriter, node: cst.BaseExpression) -> str | None:
    source = rewriter.source
    is_call = isinstance(node, cst.Call)
    group, _, name = (
        source.get_api(node.func if isinstance(node, cst.Call) else node) or ""
    ).partition(".")
    if group == "dtype" and not is_call:
        return DTYPES.get(name)
    operations = BACKEND_OPERATIONS if group == "backend" else OPERATIONS
    operation = operations.get(_VERSION_SUFFIX.sub("", name)) if group in _GROUPS else None
    if not operation or not isinstance(node, cst.Call):
        return None
    if group == "ops":  # There, `axis=None` always stands for all axes.
        operation = operation._replace(default_axis=None)
    with open_call(rewriter, node) as call:
        return _format_operation(call, operation, list(source.get_value(node.func).data))


def _format_operation(call: KerasCall, operation: Operation, parameters: list[str]) -> str:
    """The libraries name the leading parameters differently, so those go by position."""
    arguments = []
    for index, parameter in enumerate(parameters[: operation.positional_count]):
        if not call.is_given(parameter) and call.get_code(parameter) == "None":
            raise UnconvertibleError(f"{call.name} without {parameter} has no converter")
        code, values = call.get_code(parameter), call.list_values(parameter)
        is_raw = any(value.kind in ("array", "constant") for value in values)
        if is_raw and index < operation.tensor_count:
            code = f"torch.as_tensor({code})"
        elif call.name == "mean" and (Value("eager", "bool") in values or _COMPARISON.match(code)):
            code = f"{parenthesize(code)}.float()"
        arguments.append(_convert_dtype(call, parameter) if parameter == "dtype" else code)
    keywords = ""
    for keras, torch in operation.keywords.items():
        if keras == "dtype" and call.is_given(keras):
            keywords += f", dtype={_convert_dtype(call, keras)}"
        elif call.is_given(keras) or (keras == "axis" and call.get_code(keras) != "None"):
            keywords += f", {torch}={call.get_code(keras)}"
        elif keras == "axis" and operation.default_axis is not None:
            keywords += f", {torch}={operation.default_axis}"
        elif keras == "axis" and call.is_given("keepdims"):
            keywords += f", {torch}=None"
    return operation.code.format(*arguments, keywords=keywords)


def _convert_dtype(call: KerasCall, parameter: str) -> str:
    if not call.is_literal(parameter):
        return call.get_code(parameter)
    if (name := call.get_value(parameter)) not in DTYPES:
        raise UnconvertibleError(f"the dtype {name!r} has no converter")
    return DTYPES[name]
