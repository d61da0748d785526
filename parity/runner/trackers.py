"""Disable a script's experiment trackers and interactive windows."""

import os
import sys
import types
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from typing import Any

from parity.core.import_hooks import call_on_import
from parity.core.patching import intercept_calls, stub_calls

_TRACKERS = (
    "aim", "clearml", "comet_ml", "dagshub", "dvclive", "livelossplot", "mlflow", "neptune",
    "swanlab", "tensorboardX", "trackio", "visdom",
)  # fmt: skip


def disable_trackers_and_windows() -> None:
    os.environ.update(MPLBACKEND="agg", WANDB_MODE="disabled", BROWSER="true")
    os.environ["JOBLIB_MULTIPROCESSING"] = "0"  # Idle workers would force an early checkpoint.
    sys.meta_path.insert(0, _TrackerFinder())
    call_on_import("wandb", _disable_wandb)
    call_on_import("matplotlib", lambda matplotlib: stub_calls(matplotlib, "use"))
    call_on_import("matplotlib.pyplot", _disable_windows)
    call_on_import("torch.utils.tensorboard.writer", _discard_events)


def _discard_events(writer: Any) -> None:
    """Stub `add_event` in the module `writer`, since a fork has no thread to drain the queue."""
    stub_calls(writer.FileWriter, "add_event")


def _disable_wandb(wandb: Any) -> None:
    """Force the disabled mode of `wandb`. A stub would break scripts that read `wandb.config`."""

    def init_disabled(original: Any, /, *args: Any, **options: Any) -> Any:
        return original(*args, **options | {"mode": "disabled"})

    intercept_calls(wandb, "init", init_disabled)
    stub_calls(wandb, "login", result=True)


def _disable_windows(pyplot: Any) -> None:
    for name in ("show", "pause", "waitforbuttonpress"):
        stub_calls(pyplot, name)


class _TrackerStub:
    """A stub for any object of an experiment tracker. Every call is a no-op."""

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: Any, **options: Any) -> Any:
        is_decorating = len(args) == 1 and isinstance(args[0], types.FunctionType)
        return args[0] if is_decorating else self

    def connect(self, settings: Any, *_: Any, **__: Any) -> Any:
        """Return `settings`, as ClearML's `Task.connect` does."""
        return settings

    def __mro_entries__(self, bases: Any) -> tuple[type, ...]:
        return (type(self),)

    def __getitem__(self, key: Any) -> "_TrackerStub":
        return self

    def __setitem__(self, key: Any, value: Any) -> None:
        pass

    def __iter__(self) -> Iterator[Any]:
        return iter(())

    def __enter__(self) -> "_TrackerStub":
        return self

    def __exit__(self, *_: object) -> None:
        pass


class _TrackerFinder:
    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name.partition(".")[0] not in _TRACKERS:
            return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: types.ModuleType) -> None:
        stub = type("Idle", (_TrackerStub,), {"__module__": module.__name__})()
        vars(module)["__getattr__"] = stub.__getattr__
