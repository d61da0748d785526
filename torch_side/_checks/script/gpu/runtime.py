"""Replace the device management of `torch.cuda`, `torch.accelerator` and the other backends."""

import os
from collections import defaultdict
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from parity.core.patching import Interceptor, intercept_calls, stub_calls
from torch_side._checks.script.gpu.devices import GPU_TYPES, replace_gpu
from torch_side._checks.script.gpu.streams import Event, Stream


class UnsupportedGpuCallError(RuntimeError):
    """Raised for a call that needs a physical GPU: a limit of the check, not a script bug."""


@dataclass(frozen=True)
class _DeviceProperties:
    name: str = "CPU (emulated GPU)"
    major: int = 8
    minor: int = 0
    total_memory: int = 16 * 2**30
    multi_processor_count: int = 1
    max_threads_per_multi_processor: int = 2048
    max_threads_per_block: int = 1024
    regs_per_multiprocessor: int = 2**16
    shared_memory_per_block: int = 48 * 2**10
    warp_size: int = 32
    L2_cache_size: int = 2**20
    is_integrated: int = 0
    is_multi_gpu_board: int = 0
    uuid: str = "00000000-0000-0000-0000-000000000000"


_VISIBILITY_VARIABLE = "CUDA_VISIBLE_DEVICES"
_PROPERTIES = _DeviceProperties()
_DEFAULT_STREAM = Stream()

_NAMES_BY_RESULT: dict[Any, tuple[str, ...]] = {
    None: (
        "init", "synchronize", "set_device", "set_device_index", "set_device_idx", "set_stream",
        "empty_cache", "empty_host_cache", "ipc_collect", "set_sync_debug_mode",
        "set_per_process_memory_fraction", "reset_peak_memory_stats",
        "reset_accumulated_memory_stats", "reset_max_memory_allocated", "reset_max_memory_cached",
        "reset_peak_host_memory_stats", "reset_accumulated_host_memory_stats",
    ),
    0: (
        "current_device", "current_device_index", "current_device_idx", "get_sync_debug_mode",
        "memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved",
        "memory_cached", "max_memory_cached", "current_allocated_memory", "driver_allocated_memory",
        "device_memory_used", "memory_usage", "utilization", "temperature", "power_draw",
        "clock_rate",
    ),
    1.0: ("get_per_process_memory_fraction",),
    "": ("memory_summary", "list_gpu_processes"),
    _PROPERTIES: ("get_device_properties",),
    _PROPERTIES.name: ("get_device_name",),
    _PROPERTIES.total_memory: ("recommended_max_memory",),
    (_PROPERTIES.total_memory, _PROPERTIES.total_memory): ("mem_get_info", "get_memory_info"),
    _DEFAULT_STREAM: ("current_stream", "default_stream"),
    nullcontext(): ("device", "device_of", "device_index", "stream", "StreamContext"),
}  # fmt: skip
"""The names of the stubbed functions, by constant result. Each backend and release has a subset."""


def patch_runtime() -> None:
    _hide_gpus_from_native_code()
    for backend in (*GPU_TYPES, "accelerator"):
        _patch_backend(getattr(torch, backend))
    if hasattr(torch.accelerator, "random"):  # Since torch 2.14.
        _patch_backend(torch.accelerator.random)
    intercept_calls(torch, "Stream", _INTERCEPTORS["Stream"])
    intercept_calls(torch, "Event", _INTERCEPTORS["Event"])
    intercept_calls(torch, "Generator", _create_generator)
    vars(torch.cuda)["default_generators"] = (torch.default_generator,)
    stub_calls(torch.cuda, "get_device_capability", (_PROPERTIES.major, _PROPERTIES.minor))
    stub_calls(torch.cuda, "is_current_stream_capturing", False)
    stub_calls(torch.cuda, "can_device_access_peer", False)
    for name in ("range_push", "range_pop", "range_start", "range_end", "mark"):
        stub_calls(torch.cuda.nvtx, name, 0)
    for name in ("start", "stop"):
        stub_calls(torch.cuda.profiler, name)
    for name in ("_record_memory_history", "_dump_snapshot"):  # Both are documented.
        stub_calls(torch.cuda.memory, name)
    stub_calls(torch.cuda, "get_allocator_backend", "native")
    stub_calls(torch.cuda, "_sleep")
    stub_calls(torch.mps, "seed")


def _hide_gpus_from_native_code() -> None:
    """Keep `CUDA_VISIBLE_DEVICES` empty for native code. `os.environ` keeps the script's value."""

    def set_variable(original: Any, name: Any, *value: Any) -> None:
        if os.fsdecode(name) != _VISIBILITY_VARIABLE:
            original(name, *value)

    os.putenv(_VISIBILITY_VARIABLE, "")
    intercept_calls(os, "putenv", set_variable)
    intercept_calls(os, "unsetenv", set_variable)


def _patch_backend(module: Any) -> None:
    for result, names in _NAMES_BY_RESULT.items():
        for name in names:
            if hasattr(module, name):
                stub_calls(module, name, result)
    for name, interceptor in _INTERCEPTORS.items():
        if hasattr(module, name):
            intercept_calls(module, name, interceptor)


def _reject_call(original: Any, /, *_: Any, **__: Any) -> NoReturn:
    raise UnsupportedGpuCallError(
        "this call needs a real GPU, and parity check runs the script on the CPU. "
        "Disable it for the check, for example with an argument in --torch-args"
    )


def _create_generator(original: Any, device: Any = "cpu") -> Any:
    return original(replace_gpu(device))


def _set_rng_state(original: Any, new_state: Tensor, device: Any = None) -> None:
    """Set the CPU RNG state to `new_state`, unless `new_state` has a GPU generator's format."""
    if new_state.shape == torch.get_rng_state().shape:
        torch.set_rng_state(new_state)


_INTERCEPTORS: dict[str, Interceptor] = {
    "Stream": lambda *_, **__: Stream(),
    "Event": lambda *_, **__: Event(),
    "memory_stats": lambda *_, **__: defaultdict(int),
    "memory_snapshot": lambda *_, **__: [],
    "initial_seed": lambda _: torch.initial_seed(),
    "get_rng_state": lambda *_, **__: torch.get_rng_state(),
    "get_rng_state_all": lambda _: [torch.get_rng_state()],
    "set_rng_state": _set_rng_state,
    "CUDAGraph": _reject_call,
    # torch calls this before its first use of the device, also from C++.
    "_lazy_init": _reject_call,
}
