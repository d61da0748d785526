"""Snapshot all state that the user's functions can change, and restore it in place."""

import array
import csv
import dis
import gc
import io
import itertools
import logging
import os
import queue
import random
import socket
import stat
import sys
import threading
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import Enum
from functools import lru_cache, partial
from pathlib import PurePath
from types import NoneType
from typing import IO, Any, Protocol

import numpy as np

from parity.core.ownership import is_user_code
from parity.isolation import saved_values
from parity.isolation.open_files import list_file_handlers
from parity.isolation.saved_values import Saved
from parity.isolation.scratch_files import Redirect, ScratchFiles

MAX_CONTAINER_SIZE = 100_000
"""The maximum size of a traversed container. A larger container is only restored shallowly."""

_IMMUTABLE_TYPES = {NoneType, bool, int, float, complex, str, bytes, range, object, types.CodeType}
_CONCURRENCY_TYPES = (
    threading.Thread,
    threading.Condition,
    threading.Event,
    type(threading.Lock()),
    type(threading.RLock()),
    queue.Queue,
    queue.SimpleQueue,
    socket.socket,
)
_SKIPPED_TYPES = (
    *_CONCURRENCY_TYPES,
    *(logging.Logger, logging.Handler, Redirect, ScratchFiles),
    *(Enum, PurePath, np.generic, np.dtype, random.SystemRandom),
)
_SKIPPED_MODULES = (
    *("_pytest.", "pytest.", "pluggy.", "unittest.case.", "pandas.", "matplotlib.", "logging."),
    *("threading.", "_thread.", "multiprocessing.", "concurrent.", "asyncio.", "subprocess."),
    *("os.", "typing.", "contextlib.", "weakref.", "_weakrefset.", "importlib."),
)
_METHODS = (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType)
_WRAPPER_TYPES: tuple[type, ...] = (
    *(partial, staticmethod, classmethod, property, types.MappingProxyType),
    *(type({}.keys()), type({}.values()), type({}.items()), type(csv.writer(io.StringIO()))),
)
_RANDOM = (random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator)


class ValueKind(Protocol):
    """Recognizes and saves framework-specific values, such as tensors."""

    def is_supported(self, value: object) -> bool: ...

    def save_value(self, value: Any) -> Callable[[], None] | None:
        """Save `value`. Return a function that restores it in place, or `None` to skip it."""


class ReachableState:
    """A snapshot of the object graph of `roots`, excluding objects for which `skip` is true.

    `values` lists the values that `kinds` recognized, and `open_files` the files that
    `scratch_files` must protect. An iterator cannot be rewound, so each reference to an iterator is
    replaced with an `itertools.tee` copy, on construction and at each `restore`.
    """

    def __init__(
        self,
        roots: Iterable[object],
        kinds: Sequence[ValueKind] = (),
        skip: Callable[[object], bool] = lambda _: False,
        largest_array: int = 1_000_000,
    ) -> None:
        self.values: list[Any] = []
        self.open_files: list[IO[Any]] = []
        self._kinds = kinds
        self._skip = skip
        self._largest_array = largest_array
        self._restorers: list[Callable[[], None]] = []
        self._iterators: dict[int, Iterator[Any]] = {}
        self._pending: list[Any] = [*roots, *(handler.stream for handler in list_file_handlers())]
        self._saved: list[Saved] = []

        # A reference to each value prevents the reuse of its id.
        seen: dict[int, object] = {id(sys.modules): sys.modules}
        while self._pending:
            value = self._pending.pop()
            if type(value) not in _IMMUTABLE_TYPES and id(value) not in seen:
                seen[id(value)] = value
                self._visit(value)
        self._iterator_setters = list(self._find_iterator_setters())
        self._install_iterator_copies()

    def restore(self) -> None:
        for restore in self._restorers:
            restore()
        self._install_iterator_copies()

    def _add_saved(self, saved: Saved) -> None:
        self._restorers.append(saved.restore)
        if len(saved.values) <= MAX_CONTAINER_SIZE:
            self._saved.append(saved)
            self._pending.extend(saved.values)

    def _visit(self, value: Any) -> None:
        for kind in self._kinds:
            if kind.is_supported(value):
                self.values.append(value)
                restore = kind.save_value(value)
                if restore is not None:
                    self._restorers.append(restore)
                return
        cls: type = type(value)  # `isinstance` would ask a proxy for its `__class__`.
        if _is_skipped_type(cls) or self._skip(value):
            return
        if cls is types.FunctionType:
            self._visit_function(value)
        elif cls in _METHODS:
            self._pending += [value.__self__, getattr(value, "__func__", None)]
        elif issubclass(cls, types.ModuleType):
            if is_user_code(value):
                self._add_saved(saved_values.save_module(vars(value)))
        elif issubclass(cls, type):
            if is_user_code(value):
                self._add_saved(saved_values.save_class(value))
                self._pending.extend(value.__bases__)
        elif issubclass(cls, io.IOBase):
            self._visit_file(value)
        elif _is_native_iterator(value):
            self._iterators[id(value)] = _copy_iterator(value)
        else:
            self._visit_contents(value)
            self._visit_attributes(value)

    def _visit_function(self, function: types.FunctionType) -> None:
        if function.__closure__:
            self._add_saved(saved_values.save_cells(function.__closure__))
        self._pending.append(function.__dict__)
        if not is_user_code(function):
            return
        if function.__defaults__:
            self._add_saved(saved_values.save_defaults(function))
        self._pending.append(function.__kwdefaults__)
        names = _collect_names(function.__code__)
        self._add_saved(saved_values.save_globals(function.__globals__, names))
        # A module that the function imports for itself is not among its globals.
        package = function.__globals__.get("__package__")
        for name in names:
            self._pending += [sys.modules.get(name), sys.modules.get(f"{package}.{name}")]

    def _visit_contents(self, value: Any) -> None:
        cls = type(value)
        if cls is dict and "__builtins__" in value:
            if is_user_code(value.get("__file__") or "<globals>"):
                self._add_saved(saved_values.save_module(value))
        elif issubclass(cls, dict):
            saved = saved_values.save_dict(value)
            self._add_saved(saved)
            self._enqueue_values(saved.keys)
        elif issubclass(cls, (list, set, deque)):
            self._add_saved(saved_values.save_collection(value))
        elif issubclass(cls, (tuple, frozenset, *_WRAPPER_TYPES)):
            self._enqueue_values(gc.get_referents(value))
        elif issubclass(cls, np.ndarray):
            if value.size <= self._largest_array and value.flags.writeable:
                self._add_saved(saved_values.save_array(value))
        elif issubclass(cls, _RANDOM):
            self._add_saved(saved_values.save_random(value))
        elif cls in (bytearray, array.array):
            self._add_saved(saved_values.save_buffer(value))
        elif cls is weakref.ref:
            self._pending.append(value())

    def _enqueue_values(self, values: Sequence[object]) -> None:
        if len(values) <= MAX_CONTAINER_SIZE:
            self._pending.extend(values)

    def _visit_attributes(self, instance: object) -> None:
        cls: type = type(instance)
        attributes = _get_attributes(instance)
        slots = _get_slots(cls)
        has_state = bool(attributes or slots)
        if not has_state and cls.__module__ in ("builtins", "collections"):
            return
        if attributes and _has_concurrent_members(attributes) and not is_user_code(cls):
            self._pending.append(attributes.get("__wrapped__"))
            return
        self._pending += [cls, attributes]
        self._add_saved(saved_values.save_type(instance))
        if slots:
            self._add_saved(saved_values.save_slots(instance, slots))

    def _visit_file(self, file: Any) -> None:
        if any(file is stream for stream in (sys.stdin, sys.stdout, sys.stderr)):
            return
        if isinstance(file, io.StringIO | io.BytesIO):
            if not file.closed:
                self._add_saved(saved_values.save_memory_file(file))
        elif _is_regular_file(file):
            if file.writable():
                self.open_files.append(file)
            else:
                self._add_saved(saved_values.save_position(file))
        elif is_user_code(type(file)):
            self._visit_attributes(file)

    def _find_iterator_setters(self) -> Iterator[tuple[Callable[[Any], None], int]]:
        if not self._iterators:
            return
        for saved in self._saved:
            if saved.put is None:
                continue
            for key, value in zip(saved.keys, saved.values, strict=True):
                if id(value) in self._iterators:
                    yield partial(saved.put, key), id(value)

    def _install_iterator_copies(self) -> None:
        # One copy for all of an iterator's holders, so that they keep a common position.
        copies = {key: _copy_iterator(iterator) for key, iterator in self._iterators.items()}
        for put, key in self._iterator_setters:
            put(copies[key])


@lru_cache(maxsize=1024)
def _is_skipped_type(cls: type) -> bool:
    if issubclass(cls, _SKIPPED_TYPES):
        return True
    return not issubclass(cls, type) and f"{cls.__module__}.".startswith(_SKIPPED_MODULES)


def _has_concurrent_members(attributes: dict[str, Any]) -> bool:
    """Return whether `attributes` holds a thread, lock or socket, which makes restoring unsafe."""
    return any(issubclass(cls, _CONCURRENCY_TYPES) for cls in set(map(type, attributes.values())))


def _get_attributes(instance: object) -> dict[str, Any] | None:
    try:
        attributes = object.__getattribute__(instance, "__dict__")
    except (AttributeError, TypeError):
        return None
    return attributes if isinstance(attributes, dict) else None


@lru_cache(maxsize=1024)
def _get_slots(cls: type) -> list[types.MemberDescriptorType]:
    return [
        member
        for base in cls.__mro__
        if "__slots__" in vars(base)
        for member in vars(base).values()
        if type(member) is types.MemberDescriptorType
    ]


@lru_cache(maxsize=1024)
def _collect_names(code: types.CodeType) -> list[str]:
    """Return the names that may be globals in `code` and its nested functions."""
    names = list(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            names += _collect_names(constant)
        elif isinstance(constant, str) and "globals" in code.co_names:
            names.append(constant)
    return [name for name in dict.fromkeys(names) if name != "__builtins__"]


def _is_native_iterator(value: Any) -> bool:
    """Return whether `value` is a native iterator, whose position no attribute exposes."""
    cls = type(value)
    if cls is types.GeneratorType:
        return not value.gi_running and not _takes_sent_values(value.gi_code)
    return cls.__module__ in ("builtins", "itertools", "_collections") and hasattr(cls, "__next__")


def _takes_sent_values(code: types.CodeType) -> bool:
    """Return whether the generator `code` uses values from `send`, which a `tee` copy lacks."""
    steps = [step.opname for step in dis.get_instructions(code) if step.opname != "RESUME"]
    return any(
        step == "YIELD_VALUE" and following not in ("POP_TOP", "JUMP_BACKWARD_NO_INTERRUPT")
        for step, following in itertools.pairwise(steps)
    )


def _copy_iterator(iterator: Iterator[Any]) -> Iterator[Any]:
    return itertools.tee(iterator)[1]  # The first of the pair can be the iterator itself.


def _is_regular_file(file: Any) -> bool:
    try:
        buffer = getattr(file, "buffer", file)
        raw = getattr(buffer, "raw", buffer)
        if not isinstance(raw, io.FileIO) or raw.fileno() <= 2:
            return False
        return stat.S_ISREG(os.fstat(raw.fileno()).st_mode)
    except (OSError, ValueError):  # It is closed.
        return False
