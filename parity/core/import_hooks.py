"""Run callbacks when a script imports a library, without importing the library."""

import importlib.util
import sys
from collections import defaultdict
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Finder:
    """A meta path finder that delegates the search, and runs `callbacks` after an import."""

    def __init__(self) -> None:
        self.callbacks: dict[str, list[Callable[[Any], object]]] = defaultdict(list)
        self._searching: set[str] = set()

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name not in self.callbacks or name in self._searching:
            return None
        self._searching.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching.discard(name)
        if spec and spec.loader:
            self._add_callbacks(name, spec.loader)
        return spec

    def _add_callbacks(self, name: str, loader: Any) -> None:
        execute = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            execute(module)
            for callback in self.callbacks.pop(name, ()):
                callback(module)

        loader.exec_module = exec_module


_FINDER = _Finder()


def call_if_imported(name: str, callback: Callable[[Any], object]) -> None:
    """Call `callback` with the module `name` if that module is already imported."""
    if name in sys.modules:
        callback(sys.modules[name])


def call_on_import(name: str, callback: Callable[[Any], object]) -> None:
    """Call `callback` with the module `name`, immediately or after its first import."""
    if name in sys.modules:
        callback(sys.modules[name])
        return
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
    _FINDER.callbacks[name].append(callback)
