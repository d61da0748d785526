"""Functions that save the state of an object of a builtin type, and restore it in place.

All access uses the builtin base class and compares by identity, so that no user-defined
`__setattr__`, `__setitem__` or `__eq__` runs.
"""

import random
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from operator import is_
from types import CellType, MemberDescriptorType, ModuleType
from typing import IO, Any, NamedTuple

import numpy as np

from parity.isolation.scratch_files import unwrap_redirect

MISSING = object()


class Saved(NamedTuple):
    """An object's restore function and contents. `put(keys[i], new)` replaces `values[i]`."""

    restore: Callable[[], None]
    keys: Sequence[Any] = ()
    values: Sequence[Any] = ()
    put: Callable[[Any, Any], None] | None = None


def _is_same(current: Iterable[object], before: Iterable[object]) -> bool:
    return all(map(is_, current, before))


def save_dict(mapping: dict[Any, Any]) -> Saved:
    base: Any = OrderedDict if issubclass(type(mapping), OrderedDict) else dict
    keys = list(base.keys(mapping))
    values = list(base.values(mapping))

    def restore() -> None:
        if base.__len__(mapping) != len(keys):
            base.clear(mapping)
        elif not keys:
            return
        elif not _is_same(base.keys(mapping), keys):
            base.clear(mapping)
        elif _is_same(base.values(mapping), values):
            return
        for key, value in zip(keys, values, strict=True):
            base.__setitem__(mapping, key, value)

    return Saved(restore, keys, values, partial(base.__setitem__, mapping))


def save_collection(collection: Any) -> Saved:
    """Save the items of `collection`, which is a list, deque or set."""
    base: Any = next(cls for cls in (list, deque, set) if issubclass(type(collection), cls))
    values = list(base.__iter__(collection))
    fill = set.update if base is set else base.extend

    def restore() -> None:
        if base.__len__(collection) == len(values) and _is_same(base.__iter__(collection), values):
            return
        base.clear(collection)
        fill(collection, values)

    if base is set:
        return Saved(restore, values=values)
    return Saved(restore, range(len(values)), values, partial(base.__setitem__, collection))


def _save_bindings(
    keys: Sequence[Any],
    get: Callable[[Any], Any],
    put: Callable[[Any, Any], None],
    delete: Callable[[Any], None],
) -> Saved:
    """Save the variables, cells or slots in `keys`. `get` returns `MISSING` for an unset key."""
    values = [get(key) for key in keys]

    def restore() -> None:
        for key, value in zip(keys, values, strict=True):
            current = get(key)
            # A global such as `remove` belongs to `scratch_files` while that redirects it.
            if current is value or unwrap_redirect(current) is unwrap_redirect(value):
                continue
            if value is MISSING:
                delete(key)
            else:
                put(key, value)

    return Saved(restore, keys, values, put)


def save_globals(namespace: dict[str, Any], names: Sequence[str]) -> Saved:
    return _save_bindings(
        names, lambda name: namespace.get(name, MISSING), namespace.__setitem__, namespace.pop
    )


def save_module(namespace: dict[str, Any]) -> Saved:
    names = [name for name in namespace if not name.startswith("__")]
    return _add_name_cleanup(save_globals(namespace, names), namespace, namespace.pop)


def save_class(cls: type) -> Saved:
    namespace = vars(cls)
    put = partial(type.__setattr__, cls)
    delete = partial(type.__delattr__, cls)
    saved = _save_bindings(list(namespace), lambda name: namespace.get(name, MISSING), put, delete)
    return _add_name_cleanup(saved, namespace, delete)


def _add_name_cleanup(
    saved: Saved, namespace: Mapping[str, Any], delete: Callable[[str], None]
) -> Saved:
    known = set(namespace)

    def restore() -> None:
        saved.restore()
        for name in namespace.keys() - known:
            # Python binds a submodule to its package only once, at the first import.
            if not name.startswith("__") and type(namespace[name]) is not ModuleType:
                delete(name)

    return saved._replace(restore=restore)


def save_type(instance: object) -> Saved:
    """Save the class of `instance`, which a lazy torch module changes on its first call."""
    cls = type(instance)

    def restore() -> None:
        if type(instance) is not cls:
            object.__setattr__(instance, "__class__", cls)

    return Saved(restore)


def save_cells(cells: Sequence[CellType]) -> Saved:
    def get(cell: CellType) -> Any:
        try:
            return cell.cell_contents
        except ValueError:
            return MISSING

    def put(cell: CellType, value: Any) -> None:
        cell.cell_contents = value

    return _save_bindings(cells, get, put, lambda cell: delattr(cell, "cell_contents"))


def save_slots(instance: object, slots: Collection[MemberDescriptorType]) -> Saved:
    def get(slot: MemberDescriptorType) -> Any:
        try:
            return slot.__get__(instance)
        except AttributeError:
            return MISSING

    return _save_bindings(
        list(slots),
        get,
        lambda slot, value: slot.__set__(instance, value),
        lambda slot: slot.__delete__(instance),
    )


def save_defaults(function: Any) -> Saved:
    defaults = function.__defaults__

    def put(index: int, value: Any) -> None:
        changed = list(function.__defaults__)
        changed[index] = value
        function.__defaults__ = tuple(changed)

    restore = partial(setattr, function, "__defaults__", defaults)
    return Saved(restore, range(len(defaults)), defaults, put)


def save_array(array: Any) -> Saved:
    view = np.asarray(array)
    holds_objects = view.dtype == object
    # As integers, NaN equals itself and -0.0 differs from 0.0.
    as_bits = not view.dtype.hasobject and view.itemsize in (1, 2, 4, 8)
    if as_bits:
        view = view.view(f"u{view.itemsize}")
    copy = view.copy()

    def restore() -> None:
        same = (view == copy).all() if as_bits else view.tobytes() == copy.tobytes()
        if not same:
            view[...] = copy

    return Saved(restore, values=list(copy.flat) if holds_objects else ())


def save_buffer(buffer: Any) -> Saved:
    """Save the content of `buffer`, which is a `bytearray` or an `array.array`."""
    copy = buffer[:]

    def restore() -> None:
        if bytes(buffer) != bytes(copy):
            buffer[:] = copy

    return Saved(restore)


def save_random(generator: Any) -> Saved:
    if isinstance(generator, random.Random):
        return Saved(partial(random.Random.setstate, generator, random.Random.getstate(generator)))
    if isinstance(generator, np.random.RandomState):
        return Saved(partial(generator.set_state, generator.get_state(legacy=False)))
    bits = getattr(generator, "bit_generator", generator)
    return Saved(partial(setattr, bits, "state", bits.state))


def save_memory_file(file: Any) -> Saved:
    content = file.getvalue()
    position = file.tell()

    def restore() -> None:
        if file.closed:
            return
        if file.getvalue() != content:
            file.seek(0)
            file.truncate()
            file.write(content)
        file.seek(position)

    return Saved(restore)


def save_position(file: IO[Any]) -> Saved:
    """Save the read offset of `file`, unless `tell` fails, as while iterating a text file."""
    position = None
    with suppress(OSError):
        position = file.tell()

    def restore() -> None:
        if position is not None and not file.closed:
            file.seek(position)

    return Saved(restore)
