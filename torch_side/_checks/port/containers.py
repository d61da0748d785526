"""Traverse the nested containers that hold the arguments and results of torch calls."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import is_dataclass
from typing import Any

from torch import Tensor


def iterate_leaves(
    value: Any, leaf_type: Any, can_enter: Callable[[Any], bool] | None = None
) -> Iterator[Any]:
    """Yield each `leaf_type` instance in `value`, recursing into containers `can_enter` accepts."""
    if isinstance(value, leaf_type):
        yield value
    elif can_enter and not can_enter(value):
        return
    elif isinstance(value, tuple | list):
        for item in value:
            yield from iterate_leaves(item, leaf_type, can_enter)
    elif isinstance(value, Mapping):
        yield from iterate_leaves(list(value.values()), leaf_type, can_enter)
    elif is_dataclass(value):
        yield from iterate_leaves(getattr(value, "__dict__", None), leaf_type, can_enter)


def iterate_tensors(value: Any) -> Iterator[Tensor]:
    return iterate_leaves(value, Tensor)


def map_leaves(value: Any, leaf_type: type, function: Callable[[Any], Any]) -> Any:
    """Return `value` with `function` applied to each `leaf_type` in its tuples, lists and dicts."""
    if isinstance(value, leaf_type):
        return function(value)
    if isinstance(value, tuple | list):
        items = [map_leaves(item, leaf_type, function) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    if type(value) is dict:
        return {key: map_leaves(item, leaf_type, function) for key, item in value.items()}
    return value
