"""Replacements for the TensorFlow functions that substituting one path does not redirect.

Each replacement receives a `PathMapper`, the original function, and then the call's arguments. Most
replacements call Python's file functions, which are already redirected.
"""

import glob
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from parity.core.patching import find_imported

TF_FILE_IO = "tensorflow.python.lib.io._pywrap_file_io"
_DATASETS = "tensorflow.python.data.ops.dataset_ops"
_SUMMARIES = "tensorflow.python.ops.gen_summary_ops"
_CHECKPOINTS = "tensorflow.python.checkpoint.checkpoint"
_CHECKPOINT_READER = "tensorflow.python.training.py_checkpoint_reader"


class PathMapper(Protocol):
    """The methods of `ScratchFiles` that the replacements of native calls use."""

    def applies(self) -> bool: ...
    def map_path(self, path: Any, writing: bool) -> str: ...
    def map_directory(self, path: Any) -> str: ...


def is_on_disk(path: Any) -> bool:
    """Return whether `path` is a local path, not a URL, a tensor or an in-memory database."""
    if not isinstance(path, str | bytes | os.PathLike):
        return False
    name = os.fsdecode(path)
    return bool(name) and not name.startswith(":memory:") and "://" not in name


def _make_directories(_: PathMapper, original: Any, path: bytes) -> None:
    Path(os.fsdecode(path)).mkdir(parents=True, exist_ok=True)


def _delete_file(_: PathMapper, original: Any, path: bytes) -> None:
    if is_on_disk(path):
        _require_existing(path).unlink()
    else:
        original(path)


def _delete_tree(_: PathMapper, original: Any, path: bytes) -> None:
    if not is_on_disk(path):
        original(path)
        return
    target = _require_existing(path)
    if target.is_dir() and not target.is_symlink():
        shutil.rmtree(target)
    else:
        target.unlink()


def _rename_file(_: PathMapper, original: Any, src: bytes, dst: bytes, overwrite: bool) -> None:
    if not is_on_disk(src):
        original(src, dst, overwrite)
        return
    target = Path(os.fsdecode(dst))
    if target.exists() and not overwrite:
        raise _create_error("AlreadyExistsError", f"{target} already exists")
    _require_existing(src).replace(target)


def _copy_file(scratch: PathMapper, original: Any, src: Any, dst: Any, overwrite: bool) -> None:
    if is_on_disk(src):
        src = scratch.map_path(src, writing=False)
    if is_on_disk(dst):
        dst = scratch.map_path(dst, writing=True)
    original(src, dst, overwrite)


def _glob_files(_: PathMapper, original: Any, pattern: bytes) -> Any:
    """Return TensorFlow's matches for `pattern`, adjusted for the overlay's changes."""
    if not is_on_disk(pattern):
        return original(pattern)
    matches = [path for path in original(pattern) if os.path.lexists(path)]
    known = {Path(path) for path in matches}
    seen_by_python = glob.glob(os.fsdecode(pattern))  # noqa: PTH207
    return matches + [path for path in seen_by_python if Path(path) not in known]


def _read_directory(scratch: PathMapper, original: Any, *args: Any, **options: Any) -> Any:
    """Call `original` with its input directory replaced by the overlay's view of that directory."""
    if args and is_on_disk(args[0]):
        args = scratch.map_directory(args[0]), *args[1:]
    for keyword in ("path", "export_dir"):
        if is_on_disk(options.get(keyword)):
            options[keyword] = scratch.map_directory(options[keyword])
    return original(*args, **options)


def _write_directory(
    _: PathMapper, original: Any, saved: Any, path: Any, *args: Any, **options: Any
) -> Any:
    """Save to a temporary directory, then move the files that native code named to `path`."""
    if not is_on_disk(path):
        return original(saved, path, *args, **options)
    directory = tempfile.mkdtemp()
    result = original(saved, directory, *args, **options)
    _move_content(directory, os.fsdecode(path))
    return result


def _save_checkpoint(
    _: PathMapper, original: Any, saver: Any, file_prefix: Any, *args: Any, **options: Any
) -> Any:
    """Save a checkpoint to a temporary directory, then move its files to `file_prefix`."""
    if not is_on_disk(file_prefix):
        return original(saver, file_prefix, *args, **options)
    target_directory, name = os.path.split(os.fsdecode(file_prefix))
    directory = tempfile.mkdtemp()
    written = original(saver, f"{directory}/{name}", *args, **options)
    _move_content(directory, target_directory or os.curdir)
    if not hasattr(written, "numpy"):  # In a graph.
        return written
    # It returns the prefix, with any checkpoint number added.
    number = os.fsdecode(written.numpy()).removeprefix(f"{directory}/{name}")
    return find_imported("tensorflow", "constant")(os.fsdecode(file_prefix) + number)


def _read_checkpoint(
    scratch: PathMapper, original: Any, reader: Any, save_path: Any, *args: Any, **options: Any
) -> Any:
    if is_on_disk(save_path):
        directory, name = os.path.split(os.fsdecode(save_path))
        save_path = f"{scratch.map_directory(directory or os.curdir)}/{name}"
    return original(reader, save_path, *args, **options)


def _redirect_cache(
    _: PathMapper, original: Any, dataset: Any, filename: Any = "", name: Any = None
) -> Any:
    is_in_memory = isinstance(filename, str) and not filename
    return original(dataset, "" if is_in_memory else f"{tempfile.mkdtemp()}/cache", name)


def _redirect_snapshot(
    _: PathMapper, original: Any, dataset: Any, path: Any, *args: Any, **options: Any
) -> Any:
    return original(dataset, tempfile.mkdtemp(), *args, **options)


def _redirect_events(_: PathMapper, original: Any, *args: Any, **options: Any) -> Any:
    options["logdir"] = tempfile.mkdtemp()
    return original(*args, **options)


def _move_content(source: str, target: str) -> None:
    shutil.copytree(source, target, copy_function=shutil.move, dirs_exist_ok=True)


def _require_existing(path: bytes) -> Path:
    """Return `path` if it exists. Otherwise raise the `NotFoundError` that TensorFlow catches."""
    if not os.path.lexists(path):
        raise _create_error("NotFoundError", f"{os.fsdecode(path)}; No such file or directory")
    return Path(os.fsdecode(path))


def _create_error(name: str, message: str) -> Exception:
    error: Exception = find_imported("tensorflow", f"errors.{name}")(None, None, message)
    return error


TF_REPLACEMENTS: dict[tuple[str, str], Callable[..., Any]] = {
    (TF_FILE_IO, "CreateDir"): _make_directories,
    (TF_FILE_IO, "RecursivelyCreateDir"): _make_directories,
    (TF_FILE_IO, "DeleteFile"): _delete_file,
    (TF_FILE_IO, "DeleteRecursively"): _delete_tree,
    (TF_FILE_IO, "RenameFile"): _rename_file,
    (TF_FILE_IO, "CopyFile"): _copy_file,
    (TF_FILE_IO, "GetMatchingFiles"): _glob_files,
    (TF_FILE_IO, "GetChildren"): _read_directory,
    (_DATASETS, "DatasetV2.cache"): _redirect_cache,
    (_DATASETS, "DatasetV2.snapshot"): _redirect_snapshot,
    (_DATASETS, "DatasetV2.save"): _write_directory,
    (_DATASETS, "DatasetV2.load"): _read_directory,
    (_CHECKPOINTS, "TrackableSaver.save"): _save_checkpoint,
    (_CHECKPOINTS, "TrackableSaver.restore"): _read_checkpoint,
    (_CHECKPOINT_READER, "CheckpointReader.__init__"): _read_checkpoint,
    ("tensorflow.python.saved_model.save", "save_and_return_nodes"): _write_directory,
    ("tensorflow.python.saved_model.load", "load_partial"): _read_directory,
    (_SUMMARIES, "create_summary_file_writer"): _redirect_events,
}
