"""Load `keras_side` or `torch_side`. No other module of `parity` imports a framework."""

import gc
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, Literal

from parity.core.errors import MissingLibraryError

Side = Literal["keras", "torch"]

_LIBRARY: dict[Side, str] = {"keras": "tensorflow", "torch": "torch"}


def require_frameworks(*sides: Side) -> None:
    """Raise `MissingLibraryError` if a framework is not installed, without importing any."""
    missing = [side for side in sides if importlib.util.find_spec(_LIBRARY[side]) is None]
    if missing:
        libraries = " and ".join(_LIBRARY[side] for side in missing)
        extra = missing[0] if len(missing) == 1 else "all"
        raise MissingLibraryError(
            f"Cannot find {libraries}. Install stop-parity with its '{extra}' extra: "
            f'pip install ".[{extra}]" in a checkout.'
        )


def load_module(side: Side, module: str, once_imported: Callable[[], None] = lambda: None) -> Any:
    """Import and return `module` from the package of `side`. Callers annotate it with a protocol.

    If this call imports the framework, `once_imported` runs before the framework starts any thread.
    """
    require_frameworks(side)
    library = _LIBRARY[side]
    if library not in sys.modules:
        try:
            with _disable_gc(), _suppress_stderr() if side == "keras" else nullcontext():
                imported = importlib.import_module(library)
                once_imported()
                if side == "keras":
                    imported.config.list_logical_devices()  # Emits the last start-up messages.
        except Exception as error:
            raise MissingLibraryError(
                f"{library} is installed but fails to import ({error!r}). Install stop-parity with "
                f"its '{side}' extra in a new environment."
            ) from error
    return importlib.import_module(f"{side}_side.{module}")


@contextmanager
def _disable_gc() -> Iterator[None]:
    """Disable garbage collection, which slows an import and frees almost nothing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def _suppress_stderr() -> Iterator[None]:
    """Redirect descriptor 2 to the null device: TensorFlow logs at start-up at any log level."""
    level_was_set = "TF_CPP_MIN_LOG_LEVEL" in os.environ
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    standard_error = os.dup(2)
    try:
        with Path(os.devnull).open("w") as null_device:
            os.dup2(null_device.fileno(), 2)
            yield
    finally:
        os.dup2(standard_error, 2)
        os.close(standard_error)
        if not level_was_set:
            del os.environ["TF_CPP_MIN_LOG_LEVEL"]
