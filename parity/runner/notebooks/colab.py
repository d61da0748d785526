"""Emulate `google.colab`, for a notebook that imports it unconditionally."""

import sys
from collections.abc import Iterator, Mapping
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from parity.runner.script import NotebookFeatureError

_IGNORED_FUNCTIONS = (
    "data_table.enable_dataframe_formatter", "drive.flush_and_unmount", "drive.mount",
    "files.download", "files.view", "output.clear", "output.enable_custom_widget_manager",
    "patches.cv2_imshow", "runtime.unassign",
)  # fmt: skip


def emulate_colab() -> None:
    sys.meta_path.insert(0, _ColabFinder())


class _UploadedFiles(Mapping[str, bytes]):
    """The result of `files.upload()`: the files of the current directory, by name."""

    def __getitem__(self, name: str) -> bytes:
        return Path(name).read_bytes()

    def __iter__(self) -> Iterator[str]:
        _reject_call("files.upload() without the names of the files")

    def __len__(self) -> int:
        return len(list(self.__iter__()))


class _ColabFinder:
    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        is_missing_parent = name == "google" and not PathFinder.find_spec(name)
        if is_missing_parent or name.split(".")[:2] == ["google", "colab"]:
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if submodule := module.__name__.partition("google.colab.")[2]:
            vars(module)["__getattr__"] = partial(_get_function, submodule)


def _get_function(submodule: str, name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    function = f"{submodule}.{name}"
    if function == "files.upload":
        return lambda *_, **__: _UploadedFiles()
    return lambda *_, **__: None if function in _IGNORED_FUNCTIONS else _reject_call(function)


def _reject_call(function: str) -> NoReturn:
    raise NotebookFeatureError(f"google.colab.{function}, which needs Colab")
