"""The torch code for the common functions of `keras.ops`, `keras.backend` and TensorFlow."""

from collections.abc import Mapping
from typing import NamedTuple


class Operation(NamedTuple):
    code: str
    """A template with a numbered field for each leading argument, and the field `keywords`."""
    positional_count: int = 1
    tensor_count: int = 1
    """The number of leading arguments that torch takes only as tensors."""
    keywords: Mapping[str, str] = {}
    """torch's name for each other parameter."""
    default_axis: str | None = None
    """The code of `dim` for TensorFlow's `axis=None`, if torch's default differs."""


_REDUCTION = {"axis": "dim", "keepdims": "keepdim"}
_UNARY = (
    "abs", "exp", "log", "log1p", "sqrt", "rsqrt", "square", "sin", "cos", "tanh", "sigmoid",
    "sign", "round", "floor", "ceil", "ones_like", "zeros_like", "flatten", "relu",
)  # fmt: skip
_BINARY = {
    "maximum": "maximum", "minimum": "minimum", "pow": "pow", "power": "pow", "matmul": "matmul",
    "add": "add", "subtract": "sub", "multiply": "mul", "divide": "div", "equal": "eq",
    "not_equal": "ne", "greater": "gt", "greater_equal": "ge", "less": "lt", "less_equal": "le",
}  # fmt: skip
_REDUCTIONS = {"mean": "mean", "sum": "sum", "max": "amax", "min": "amin"}

OPERATIONS = {
    **{name: Operation(f"torch.{name}({{0}})") for name in _UNARY},
    **{name: Operation(f"torch.{torch}({{0}}, {{1}})", 2, 2) for name, torch in _BINARY.items()},
    **{
        prefix + name: Operation(f"torch.{torch}({{0}}{{keywords}})", keywords=_REDUCTION)
        for name, torch in _REDUCTIONS.items()
        for prefix in ("", "reduce_")
    },
    **dict.fromkeys(
        ["std", "reduce_std"],
        Operation("torch.std({0}{keywords}, correction=0)", keywords=_REDUCTION),
    ),
    **dict.fromkeys(["clip", "clip_by_value"], Operation("torch.clamp({0}, {1}, {2})", 3)),
    **dict.fromkeys(
        ["concat", "concatenate"], Operation("torch.cat({0}{keywords})", 1, 0, {"axis": "dim"})
    ),
    **dict.fromkeys(
        ["constant", "convert_to_tensor"],
        Operation("torch.as_tensor({0}{keywords})", 1, 0, {"dtype": "dtype"}),
    ),
    "softmax": Operation("torch.softmax({0}{keywords})", 1, 1, {"axis": "dim"}, default_axis="-1"),
    "argmax": Operation("torch.argmax({0}{keywords})", 1, 1, {"axis": "dim"}, default_axis="0"),
    "l2_normalize": Operation(
        "F.normalize({0}{keywords}, eps=1e-6)", 1, 1, {"axis": "dim"}, "None"
    ),
    "softplus": Operation("F.softplus({0})"),
    "stack": Operation("torch.stack({0}{keywords})", 1, 0, {"axis": "dim"}),
    "squeeze": Operation("torch.squeeze({0}{keywords})", keywords={"axis": "dim"}),
    "expand_dims": Operation("torch.unsqueeze({0}, {1})", 2),
    "reshape": Operation("torch.reshape({0}, {1})", 2),
    "cast": Operation("torch.as_tensor({0}, dtype={1})", 2, 0),
    "where": Operation("torch.where({0}, {1}, {2})", 3),
    "shape": Operation("torch.as_tensor({0}).shape", 1, 0),
    "stop_gradient": Operation("torch.detach({0})"),
    "epsilon": Operation("1e-7", 0),
    "floatx": Operation("torch.float32", 0),
}
BACKEND_OPERATIONS = OPERATIONS | {"sqrt": Operation("torch.sqrt(torch.relu({0}))")}
"""The functions of `keras.backend`."""
DTYPES = {
    **{name: f"torch.{name}" for name in ("float32", "float64", "int32", "int64", "uint8", "bool")},
    "float": "torch.float32",
}
