"""Run a script on Keras 2, and recognize the errors that Keras 3 may have caused."""

import importlib
import importlib.util
import os
import sys
import traceback
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

LEGACY_VARIABLE = "TF_USE_LEGACY_KERAS"
_PACKAGES = ("keras", "tensorflow")


def redirect_keras_imports() -> None:
    """Make `import keras` give tf-keras if `LEGACY_VARIABLE` selects that for `tf.keras`."""
    is_selected = os.environ.get(LEGACY_VARIABLE) in ("1", "true", "True")
    if is_selected and (spec := importlib.util.find_spec("tf_keras")) and spec.origin:
        sys.meta_path.insert(0, _AliasFinder(spec.origin))


def may_need_keras_2(error: BaseException) -> bool:
    """Return whether this process uses Keras 3, and `error` may be its rejection of an old API."""
    if not str(getattr(sys.modules.get("keras"), "__version__", "")).startswith("3."):
        return False
    frames = traceback.walk_tb(error.__traceback__)
    modules = [frame.f_globals.get("__name__") for frame, _ in frames]
    if isinstance(error, ImportError):
        modules = [error.name, *(modules if error.name is None else ())]
    elif isinstance(error, AttributeError):
        modules += [cls.__module__ for cls in type(error.obj).__mro__]
        modules.append(error.obj.__name__ if isinstance(error.obj, ModuleType) else None)
    is_from_keras = any(str(name).partition(".")[0] in _PACKAGES for name in modules)
    # The `TypeError` for an unknown argument has no frame of the called function.
    return isinstance(error, TypeError) or (is_from_keras and not isinstance(error, OSError))


def is_raised_in_fit(error: BaseException) -> bool:
    """Return whether `error` propagated through Keras's `fit`, and is no I/O error."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    # Keras removes its frames from a traceback, except that of a decorator of the function `fn`.
    names = (
        getattr(frame.f_locals.get("fn"), "__name__", frame.f_code.co_name)
        for frame in frames
        if frame.f_globals.get("__name__", "").partition(".")[0] in ("keras", "tf_keras")
    )
    return not isinstance(error, OSError) and "fit" in names


class _AliasFinder:
    """Imports each module of `tf_keras` under its name in `keras`, without executing it twice.

    Keras 2.13 moved its internal modules, such as `keras.utils.np_utils`, into the package `src`.
    """

    def __init__(self, origin: str) -> None:
        self._origin = origin

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if self._resolve_alias(name) in (None, name):
            return None
        return ModuleSpec(name, self, origin=self._origin)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        sys.modules[name] = importlib.import_module(self._resolve_alias(name) or name)

    def _resolve_alias(self, name: str) -> str | None:
        package, *parts = name.split(".")
        for candidate in (parts, ["src", *parts]) if package in ("keras", "tf_keras") else ():
            path = Path(self._origin).parent.joinpath(*candidate)
            if path.is_dir() or path.with_suffix(".py").is_file():
                return ".".join(["tf_keras", *candidate])
        return None
