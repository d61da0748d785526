"""Patch torch's GPU availability queries to return results that do not depend on the machine.

The queries report a GPU to a script that has a GPU guard or a `GradScaler`. They report no GPU to
libraries, and to any other script that has a CPU fallback.
"""

import functools
import sys
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from parity.core import patching
from parity.core.patching import find_imported, intercept_calls
from parity.runner.script import is_user_file, iterate_user_frames
from torch_side._checks.script.gpu.devices import EMULATED_DEVICE, GPU_TYPES
from torch_side._checks.script.gpu.guards import GpuGuards, find_gpu_guards

_INTERCEPTOR_PATHS = (str(Path(__file__).parents[1]), patching.__file__)

_calling_files: set[str] = set()
"""The user's files that were on the stack during any query."""


def patch_availability_queries() -> None:
    for backend in (*GPU_TYPES, "accelerator"):
        module = getattr(torch, backend)
        intercept_calls(module, "is_available", _is_available)
        intercept_calls(module, "device_count", _count_devices)
    intercept_calls(torch.backends.mps, "is_available", _is_available)
    intercept_calls(torch.cuda, "is_bf16_supported", _is_available)
    intercept_calls(torch.accelerator, "current_accelerator", _get_accelerator)
    for name in ("mps.is_built", "cuda.is_built", "cudnn.is_available"):
        backend, _, function_name = name.partition(".")
        intercept_calls(find_imported("torch.backends", backend), function_name, _is_built)


def is_called_from_tensor_guard() -> bool:
    """Return whether the caller is a condition that requires a tensor to be on a GPU."""
    caller = _find_user_caller()
    if caller is None:
        return False
    return caller.f_lineno in find_gpu_guards(caller.f_code.co_filename).tensor_guard_lines


def _is_available(original: Any, *_: Any, **__: Any) -> bool:
    return any(guards.requires_gpu for guards in _collect_guards())


def _is_built(original: Any) -> bool:
    return _is_available(original) or original()


def _count_devices(original: Any) -> int:
    """Return 1 if the script has a GPU guard or never calls `is_available`, and otherwise 0.

    A script that does not call `is_available` may multiply by the count. A library always gets 0.
    """
    all_guards = list(_collect_guards())
    has_fallback = any(guards.calls_is_available for guards in all_guards)
    return int(bool(all_guards) and (not has_fallback or _is_available(original)))


def _get_accelerator(original: Any, check_available: bool = False) -> torch.device | None:
    if _find_user_caller() and (not check_available or _is_available(original)):
        return torch.device(EMULATED_DEVICE.type)
    return None if check_available else original()


def _collect_guards() -> Iterator[GpuGuards]:
    """Yield the guards of each calling file, or nothing if the caller is a library."""
    if _find_user_caller():
        _calling_files.update(frame.f_code.co_filename for frame in iterate_user_frames())
        yield from map(find_gpu_guards, list(_calling_files))


def _find_user_caller() -> FrameType | None:
    """Return the frame that made the intercepted call, or `None` if it is not in user code."""
    frame: FrameType | None = sys._getframe(1)
    while frame and _is_interceptor(frame.f_code.co_filename, frame.f_code.co_name):
        frame = frame.f_back
    return frame if frame and is_user_file(frame.f_code.co_filename) else None


@functools.lru_cache(maxsize=4096)
def _is_interceptor(filename: str, function_name: str) -> bool:
    return function_name == "__torch_function__" or filename.startswith(_INTERCEPTOR_PATHS)
