"""Distinguish user code from the standard library, installed packages and stop-parity."""

import os
import re
import sys
import sysconfig
import types
from functools import lru_cache
from pathlib import Path
from typing import Any

_PROJECT_ROOT = Path(__file__).resolve().parents[2]
_LIBRARY_DIRECTORIES = (
    *(_PROJECT_ROOT / name for name in ("parity", "keras_side", "torch_side")),
    *(Path(sysconfig.get_path(name)).resolve() for name in ("stdlib", "purelib", "platlib")),
)
_IMMUTABLE_TYPE = 1 << 8  # In `__flags__`. Only classes written in C have it.


def is_user_code(obj_or_filename: object) -> bool:
    """Return whether `obj_or_filename` is user code. An instance is classified by its class."""
    subject: Any = obj_or_filename
    cls = type(subject)
    if issubclass(cls, str | os.PathLike):
        return _is_user_file(os.fsdecode(subject))
    if cls is types.MethodType:
        return is_user_code(subject.__func__)
    if cls is types.FunctionType:
        # Generated code, such as a dataclass's `__init__`, has no file but that of its globals.
        filename = subject.__code__.co_filename
        if filename.startswith("<"):
            filename = subject.__globals__.get("__file__") or filename
        return _is_user_file(filename)
    if issubclass(cls, types.ModuleType):
        return _is_user_module(subject)
    return _is_user_class(subject if issubclass(cls, type) else cls)


def _is_user_class(cls: type) -> bool:
    if cls.__flags__ & _IMMUTABLE_TYPE:
        return False
    name = str(cls.__module__)
    module = sys.modules.get(name) or sys.modules.get(name.partition(".")[0])
    # A script that was run by its path is not in `sys.modules`, or has the name `__main__`.
    if module is None or name == "__main__":
        return not name.startswith("pybind11")
    return is_user_code(module)


def _is_user_module(module: types.ModuleType) -> bool:
    namespace = object.__getattribute__(module, "__dict__")  # Does not load a lazy module.
    filename = namespace.get("__file__")
    if isinstance(filename, str) and Path(filename).is_absolute():
        return _is_user_file(filename)
    package = str(namespace.get("__name__")).partition(".")[0]
    if package in sys.stdlib_module_names or package in sys.builtin_module_names:
        return False
    top = sys.modules.get(package, module)
    if top is not module:
        return is_user_code(top)
    return all(_is_user_file(directory) for directory in namespace.get("__path__", ()))


@lru_cache(maxsize=4096)
def _is_user_file(filename: str) -> bool:
    if filename.startswith("<"):
        return not filename.startswith("<frozen")
    path = Path(filename).resolve()
    if "site-packages" in path.parts or "dist-packages" in path.parts:
        return False
    if any(path.is_relative_to(directory) for directory in _LIBRARY_DIRECTORIES):
        return False
    entries = (path, *path.parents)
    return not any(entry.name in _list_installed_names(entry.parent) for entry in entries)


@lru_cache(maxsize=4096)
def _list_installed_names(directory: Path) -> frozenset[str]:
    """Return the modules and packages that `pip install --target` has put in `directory`."""
    try:
        records = [record.read_bytes() for record in directory.glob("*.dist-info/RECORD")]
    except OSError:
        return frozenset()
    names = (name for record in records for name in re.findall(rb"^[^/,]+", record, re.MULTILINE))
    return frozenset(map(os.fsdecode, set(names)))
