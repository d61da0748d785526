"""Redirect library functions that open files in native code, bypassing Python's functions."""

import inspect
import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urlsplit

from parity.core.patching import find_imported
from parity.isolation.tensorflow_files import TF_FILE_IO, TF_REPLACEMENTS, PathMapper, is_on_disk


class NativeCall(NamedTuple):
    """A function that passes the path of one file to native code."""

    module: str
    name: str
    position: int
    keyword: str
    """The name of the path argument, used if the call has no argument at `position`."""
    writes: Callable[..., bool]
    """A predicate on the call's arguments that returns whether the call writes the file."""


def _always(*_: Any, **__: Any) -> bool:
    return True


def _never(*_: Any, **__: Any) -> bool:
    return False


def _h5py_writes(file: Any, name: Any, mode: str = "r", *_: Any, **__: Any) -> bool:
    return mode != "r"


def _is_shared(filename: Any, shared: bool | None = None, *_: Any, **__: Any) -> bool:
    """Return `shared`: changes to a tensor with a shared mapping are written to the file."""
    return bool(shared)


_TF_READERS = "tensorflow.python.data.ops.readers"
_TORCH_TENSORBOARD = "torch.utils.tensorboard.writer"
_NATIVE_CALLS = (
    NativeCall("torch._C", "PyTorchFileWriter.__init__", 1, "", _always),
    NativeCall("torch._C", "PyTorchFileReader.__init__", 1, "", _never),
    NativeCall("torch.jit._script", "RecursiveScriptModule.save", 1, "f", _always),
    NativeCall("torch._C", "import_ir_module", 1, "", _never),
    NativeCall("torch", "from_file", 0, "filename", _is_shared),
    NativeCall("torch.storage", "UntypedStorage.from_file", 0, "filename", _is_shared),
    NativeCall(TF_FILE_IO, "WritableFile", 0, "", _always),
    NativeCall(TF_FILE_IO, "BufferedInputStream", 0, "", _never),
    NativeCall(TF_FILE_IO, "FileExists", 0, "", _never),
    NativeCall(TF_FILE_IO, "IsDirectory", 0, "", _never),
    NativeCall(TF_FILE_IO, "Stat", 0, "", _never),
    NativeCall("tensorflow.python.lib.io.tf_record", "TFRecordWriter.__init__", 1, "path", _always),
    NativeCall(_TF_READERS, "TFRecordDatasetV2.__init__", 1, "filenames", _never),
    NativeCall("tensorflow._api.v2.io", "write_file", 0, "filename", _always),
    NativeCall("tensorflow._api.v2.io", "read_file", 0, "filename", _never),
    NativeCall("torch.profiler.profiler", "profile.export_chrome_trace", 1, "path", _always),
    NativeCall("sqlite3", "connect", 0, "database", _always),
    NativeCall("cv2", "imwrite", 0, "filename", _always),
    NativeCall("cv2", "imread", 0, "filename", _never),
    NativeCall("pyarrow.parquet", "write_table", 1, "where", _always),
    NativeCall("h5py", "File.__init__", 1, "name", _h5py_writes),
    NativeCall("safetensors.torch", "serialize_file", 1, "filename", _always),
    NativeCall("safetensors.torch", "safe_open", 0, "filename", _never),
    NativeCall("safetensors.numpy", "serialize_file", 1, "filename", _always),
    NativeCall("safetensors.numpy", "safe_open", 0, "filename", _never),
)


def redirect_native_calls(
    scratch: PathMapper, undo: ExitStack, register: Callable[[str, Callable[[Any], object]], None]
) -> None:
    """Redirect native file I/O to `scratch`, through the import hook function `register`."""

    def patch(module: str, name: str, replacement: Callable[..., Any]) -> None:
        register(module, lambda _: _patch_function(scratch, undo, module, name, replacement))

    for native in _NATIVE_CALLS:
        patch(native.module, native.name, partial(_call_with_scratch_path, scratch, native))
    for (module, name), replacement in TF_REPLACEMENTS.items():
        patch(module, name, partial(replacement, scratch))
    # TensorBoard's events go through TensorFlow's own file system, where that is installed.
    patch(_TORCH_TENSORBOARD, "FileWriter.add_event", lambda *_, **__: None)
    patch(_TORCH_TENSORBOARD, "FileWriter.__init__", _redirect_torch_events)


def _patch_function(
    scratch: PathMapper, undo: ExitStack, module: str, name: str, replacement: Callable[..., Any]
) -> None:
    """Route calls of `module.name` to `replacement`, passing the original function first."""
    original = find_imported(module, name)
    if original is None:
        return

    def call(*args: Any, **options: Any) -> Any:
        if scratch.applies():
            return replacement(original, *args, **options)
        return original(*args, **options)

    owner_name, _, attribute = name.rpartition(".")
    owner = find_imported(module, owner_name)
    undo.callback(setattr, owner, attribute, vars(owner).get(attribute, original))
    is_static = isinstance(inspect.getattr_static(owner, attribute, None), staticmethod)
    setattr(owner, attribute, staticmethod(call) if is_static else call)


def _call_with_scratch_path(
    scratch: PathMapper, native: NativeCall, original: Any, /, *args: Any, **options: Any
) -> Any:
    writing = native.writes(*args, **options)

    def redirect(path: Any) -> Any:
        if isinstance(path, list):
            return list(map(redirect, path))
        if not isinstance(path, str | bytes | os.PathLike):
            return path
        if options.get("uri") and os.fsdecode(path).startswith("file:"):  # sqlite3's option.
            parts = urlsplit(os.fsdecode(path))
            return f"file:{quote(redirect(unquote(parts.path)))}?{parts.query}"
        return scratch.map_path(path, writing) if is_on_disk(path) else path

    arguments = list(args)
    if native.position < len(arguments):
        arguments[native.position] = redirect(arguments[native.position])
    elif native.keyword in options:
        options[native.keyword] = redirect(options[native.keyword])
    return original(*arguments, **options)


def _redirect_torch_events(
    original: Any, writer: Any, log_dir: Any, *args: Any, **options: Any
) -> None:
    original(writer, tempfile.mkdtemp(), *args, **options)
