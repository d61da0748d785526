"""Describe the values of a script's expressions, without importing Keras."""

import functools
import inspect
import os
import re
import sys
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from parity.core.ownership import is_user_code
from parity.equivalents.observed import DatasetState, ObjectKind, Site, Value

_MAX_ITEM_COUNT = 32
_MAX_DEPTH = 3
_MAX_STRING_LENGTH = 1000
_KERAS_PACKAGES = re.compile(r"(tf_|sci)?keras\w*|tensorflow\w*")
_GROUPS = (
    "schedules", "layers", "losses", "metrics", "optimizers", "callbacks", "regularizers",
    "initializers", "constraints", "activations", "ops", "backend",
)  # fmt: skip
_KINDS: dict[str, ObjectKind] = {
    "History": "history",
    "Model": "model",
    "Metric": "metric",
    "Layer": "layer",
    "LearningRateSchedule": "schedule",
    "Optimizer": "optimizer",
    "OptimizerV2": "optimizer",
    "Callback": "callback",
    "Loss": "loss",
    "Regularizer": "regularizer",
    "Initializer": "initializer",
    "KerasTensor": "tensor",
}
"""The kind of each base class. The first one that an object derives from counts."""
_IMAGE_ITERATORS = (
    "keras.NumpyArrayIterator", "keras.DirectoryIterator", "keras.DataFrameIterator",
)  # fmt: skip
"""The classes whose `Value.data` is the batch count and whether they shuffle."""
_UNGROUPED_NAMES = ("Input", "clear_session", "set_random_seed")


class ValueDescriber:
    """Converts values to `Value`s, and remembers where each Keras object was created."""

    def __init__(self) -> None:
        self.objects: dict[int, tuple[Any, Site]] = {}
        """Each object with its origin, by `id`. The reference prevents a reuse of the `id`."""

    def get_origin(self, value: Any) -> Site | None:
        return self.objects[id(value)][1] if id(value) in self.objects else None

    def record_origin(self, value: Any, site: Site) -> bool:
        """Record that the call at `site` returned `value`. Return whether that created it."""
        is_closure = type(value) is FunctionType and "<locals>" in value.__qualname__
        if id(value) in self.objects or not (is_closure or find_kind(type(value))):
            return False
        self.objects[id(value)] = value, site
        return True

    def describe(self, value: Any, depth: int = 0) -> Value:
        cls = type(value)  # `isinstance` would ask a proxy for its `__class__`.
        if value is None or cls in (bool, int, float):
            return Value("constant", data=value)
        if issubclass(cls, np.generic):
            return self.describe(value.item()) if value.dtype.kind in "bifuU" else Value("other")
        if cls is str:
            return Value("constant", data=value[:_MAX_STRING_LENGTH])
        if issubclass(cls, list | tuple | dict):
            return self._describe_container(value, depth)
        if issubclass(cls, ModuleType):
            is_keras = _is_keras_module(value.__name__)
            return Value("module", _name_module(value.__name__)) if is_keras else Value("other")
        if issubclass(cls, type) or inspect.isroutine(value):
            return self._describe_callable(value)
        if issubclass(cls, np.ndarray) or cls.__name__ in ("DataFrame", "Series"):
            return Value("array", data=tuple(value.shape[1:]))
        if issubclass(cls, os.PathLike):
            return Value("other", data=os.fspath(value))
        return self._describe_object(value)

    def _describe_container(self, container: Any, depth: int) -> Value:
        if len(container) > _MAX_ITEM_COUNT or depth == _MAX_DEPTH:
            return Value("other")
        if isinstance(container, dict):
            items = {key: item for key, item in container.items() if type(key) in (str, int)}
            described = {key: self.describe(item, depth + 1) for key, item in items.items()}
            return Value("mapping", data=described)
        values = [self.describe(item, depth + 1) for item in container]
        if all(value.kind == "constant" for value in values):
            sequence_type = list if isinstance(container, list) else tuple
            return Value("constant", data=sequence_type(value.data for value in values))
        return Value("sequence", data=values)

    def _describe_callable(self, value: Any) -> Value:
        if _is_keras_module(getattr(value, "__module__", None)):
            return describe_api(getattr(value, "__func__", value))
        if is_user_code(value):
            count = len(inspect.signature(value).parameters) if type(value) is FunctionType else 0
            return Value("user", value.__qualname__, count, self.get_origin(value))
        module = getattr(value, "__module__", None) or "builtins"
        return Value("library", module.partition(".")[0])

    def _describe_object(self, value: Any) -> Value:
        cls = type(value)
        kind = find_kind(cls)
        if kind is None:
            return Value("other")
        if cls.__name__ == "DType":
            return Value("api", f"dtype.{value.name}")
        if cls.__name__ in ("EagerTensor", "SymbolicTensor", "Tensor"):
            return Value("eager", value.dtype.name)
        shape = tuple(value.shape[1:]) if kind == "tensor" else None
        if kind == "initializer":
            shape = np.shape(getattr(value, "value", 0))  # That of a `Constant`.
        name = f"user.{cls.__name__}" if is_user_code(cls) else name_api(cls)
        if kind == "object" and name in _IMAGE_ITERATORS:
            return Value(kind, name, (len(value), bool(value.shuffle)), self.get_origin(value))
        if kind == "object" and hasattr(cls, "from_tensor_slices"):
            return Value(kind, name, _describe_dataset(value), self.get_origin(value))
        return Value(kind, name, shape, self.get_origin(value))


def find_kind(cls: Any) -> ObjectKind | None:
    """Return the kind of the instances of `cls`, or `None` if it has no Keras base class."""
    return _find_kind(cls)


@functools.cache
def _find_kind(cls: Any) -> ObjectKind | None:
    names = {base.__name__ for base in cls.__mro__ if _is_keras_module(base.__module__)}
    return next(
        (kind for name, kind in _KINDS.items() if name in names), "object" if names else None
    )


@functools.cache
def describe_api(function: Any) -> Value:
    """Return the `api` for a Keras class or function, with the default of each parameter."""
    try:
        # The signature of a layer's class is that of its generic `__new__`.
        callee = function.__init__ if isinstance(function, type) else function  # type: ignore[misc]
        parameters = list(inspect.signature(callee).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    defaults = {
        parameter.name: ValueDescriber().describe(parameter.default).data
        for parameter in parameters
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        and parameter.name != "self"
    }
    return Value("api", name_api(function), defaults)


def name_api(function: Any) -> str:
    """Return a name such as `layers.Dense`, which is the same in all Keras releases."""
    package, *parts = function.__module__.split(".")
    name = function.__name__
    if package not in ("keras", "tf_keras"):
        return f"tf.{name}" if package == "tensorflow" else f"{package}.{name}"
    if parts[1:2] in (["datasets"], ["applications"]):
        return f"{_name_module(function.__module__)}.{name}"
    if parts[1:3] == ["optimizers", "legacy"] and "schedule" not in parts[-1]:
        return f"legacy.{name}"
    if parts[-1:] == ["backend_config"]:  # Keras 2 defines `epsilon` and `floatx` there.
        return f"backend.{name}"
    groups = (group for group in _GROUPS if group in parts and name not in _UNGROUPED_NAMES)
    return f"{next(groups, 'layers' if name == 'InputLayer' else 'keras')}.{name}"


def resolve_dotted_name(parts: list[str], namespace: dict[str, Any]) -> Any:
    """Return the Keras module or module attribute that `parts` names in `namespace`, if any."""
    value: Any = namespace.get(parts[0])
    for name in parts[1:]:
        if not issubclass(type(value), ModuleType) or not _is_keras_module(value.__name__):
            return None
        value = getattr(value, name, None)
    return value


def find_namespace(file: str, main_file: str) -> dict[str, Any]:
    if file == main_file:
        return vars(sys.modules["__main__"])
    namespaces = (
        vars(module) for module in list(sys.modules.values()) if type(module) is ModuleType
    )
    return next((names for names in namespaces if names.get("__file__") == file), {})


def _describe_dataset(dataset: Any) -> DatasetState:
    names, pending = set(), [dataset]
    while pending:
        names.add(type(item := pending.pop()).__name__)
        pending += item._inputs()
    length = int(dataset.cardinality())
    is_shuffle = type(dataset).__name__ == "_ShuffleDataset"
    has_full_buffer = is_shuffle and 0 <= length <= int(dataset._buffer_size)
    is_batched = any(name.endswith("BatchDataset") for name in names)
    return DatasetState(length, is_batched, "_ShuffleDataset" in names, has_full_buffer)


def _is_keras_module(name: Any) -> bool:
    if not isinstance(name, str) or not _KERAS_PACKAGES.fullmatch(package := name.split(".")[0]):
        return False
    return package not in sys.modules or not is_user_code(sys.modules[package])


def _name_module(name: str) -> str:
    match = re.search(r"\b(datasets|applications)\.\w+", name)
    return match[0] if match else name
