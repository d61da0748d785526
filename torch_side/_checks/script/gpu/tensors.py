"""Create and keep on the CPU the tensors that a script creates on, or moves to, a GPU.

A transfer between devices copies, and scripts rely on the copy: `weight.cpu()` is a snapshot, and
`batch.cuda().sub_(mean)` leaves the dataset unchanged. So the storages that would be on the GPU
are tagged, and a transfer that changes the tag copies too.
"""

import functools
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext, _device_constructors

from parity.core.patching import intercept_calls, stub_calls
from torch_side._checks.port.calls import Args, Kwargs
from torch_side._checks.script.gpu.availability import is_called_from_tensor_guard
from torch_side._checks.script.gpu.devices import (
    EMULATED_DEVICE,
    is_device_index,
    is_gpu,
    replace_gpu,
)
from torch_side._checks.script.gpu.tensor_types import find_cpu_type

_STORAGE_TAG = "_is_on_emulated_gpu"
# `tensor.device` returns one of these. Their identity tells `to(tensor.device)` from `to("cpu")`.
_TAGGED_DEVICE = torch.device("cpu")
_UNKNOWN_DEVICE = torch.device("cpu")
"""The device of an untagged tensor, which may have been computed from tagged ones."""


def redirect_tensors() -> None:
    """Redirect GPU tensors to the CPU in this thread, and in every thread that starts later."""
    mode = _CpuRedirectMode()
    mode.__enter__()  # type: ignore[no-untyped-call]
    intercept_calls(threading.Thread, "start", mode.start_thread)
    intercept_calls(torch.autograd, "_engine_run_backward", mode.run_in_mode)
    intercept_calls(DeviceContext, "__init__", mode.init_device_context)
    intercept_calls(nn.Module, "_apply", _convert_module)
    stub_calls(Tensor, "record_stream")  # Its argument parser runs before the mode.


class _CpuRedirectMode(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._requested_device: torch.device | None = None
        """The GPU that the script last used, or None if it has used none."""
        self._handlers: dict[Any, Callable[..., Any]] = {
            Tensor.to: self._convert_tensor,
            Tensor.cuda: self._move_to_gpu,
            Tensor.xpu: self._move_to_gpu,
            Tensor.cpu: self._move_to_cpu,
            Tensor.type: self._convert_type,
            Tensor.pin_memory: lambda _, tensor, /, *args, **kwargs: tensor,
            Tensor.device.__get__: self._get_device,
            Tensor.is_cuda.__get__: self._get_gpu_flag,  # type: ignore[attr-defined]
            Tensor.is_mps.__get__: self._get_gpu_flag,  # type: ignore[attr-defined]
            torch.device: _parse_device,
            torch._C._nn._parse_to: _parse_conversion,
        }
        for name in ("clone", "__deepcopy__", "float", "double", "half", "bfloat16"):
            self._handlers[getattr(Tensor, name)] = self._propagate_tag

    def __torch_function__(
        self, function: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        if handler := self._handlers.get(function):
            return handler(function, *args, **(kwargs or {}))
        if not kwargs:
            return function(*args)
        if kwargs.get("pin_memory"):
            kwargs = kwargs | {"pin_memory": False}
        if not _is_emulated_gpu(kwargs.get("device")):
            return function(*args, **kwargs)
        self._record_request(kwargs["device"])
        result = function(*args, **kwargs | {"device": "cpu"})
        if function in (torch.as_tensor, torch.asarray) and not (args and _is_tagged(args[0])):
            result = result.clone()  # On the CPU, it shares memory with its argument.
        return _tag_storage(result)

    def run_in_mode(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call `function` in this mode, which torch disables in new threads and in `backward`."""
        with self:
            return function(*args, **kwargs)

    def start_thread(self, original: Any, thread: threading.Thread) -> None:
        run = thread.run

        @functools.wraps(run)
        def run_thread() -> None:
            vars(thread).pop("run", None)  # It is a reference cycle.
            self.run_in_mode(run)

        vars(thread)["run"] = run_thread
        original(thread)

    def init_device_context(self, original: Any, context: DeviceContext, device: Any) -> None:
        """Initialize the default-device `context` with the CPU in place of a GPU `device`."""
        original(context, replace_gpu(device))
        if is_gpu(device):
            self._record_request(device)
            context.__class__ = _TaggingDeviceContext

    def _record_request(self, device: Any) -> None:
        if is_device_index(device):
            self._requested_device = torch.device("cuda", max(int(device), 0))
        elif device is not _TAGGED_DEVICE:
            parsed = torch.device(device)
            self._requested_device = torch.device(parsed.type, parsed.index or 0)

    def _convert_tensor(self, function: Any, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        device = args[0] if args else kwargs.get("device")
        if _is_emulated_gpu(device):
            self._record_request(device)
            if args:
                args = ("cpu", *args[1:])
            else:
                kwargs["device"] = "cpu"
            return _finish_transfer(tensor, function(tensor, *args, **kwargs), to_gpu=True)
        result = function(tensor, *args, **kwargs)
        if self._requested_device is None or not _is_tagged(tensor):
            return result
        if isinstance(device, str | torch.device) and device is not _UNKNOWN_DEVICE:
            return _finish_transfer(tensor, result, to_gpu=False)
        return _tag_storage(result)

    def _move_to_gpu(
        self, function: Any, tensor: Tensor, /, device: Any = None, *_: Any, **kwargs: Any
    ) -> Any:
        kwargs.pop("non_blocking", None)
        target = device if is_gpu(device) else EMULATED_DEVICE
        return self._convert_tensor(Tensor.to, tensor, target, **kwargs)

    def _move_to_cpu(self, function: Any, tensor: Tensor, /, **kwargs: Any) -> Any:
        result = function(tensor, **kwargs)
        return _finish_transfer(tensor, result, to_gpu=False) if self._requested_device else result

    def _convert_type(
        self, function: Any, tensor: Tensor, /, dtype: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        if cpu_type := find_cpu_type(dtype):
            return self._move_to_gpu(function, function(tensor, cpu_type, *args, **kwargs))
        return function(tensor, dtype, *args, **kwargs)

    def _propagate_tag(self, function: Any, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        result = function(tensor, *args, **kwargs)
        return _tag_storage(result) if self._requested_device and _is_tagged(tensor) else result

    def _get_device(self, function: Any, tensor: Tensor) -> Any:
        if self._requested_device and is_called_from_tensor_guard():
            return self._requested_device
        device = function(tensor)
        if self._requested_device is None or device.type != "cpu":
            return device
        return _TAGGED_DEVICE if _is_tagged(tensor) else _UNKNOWN_DEVICE

    def _get_gpu_flag(self, function: Any, tensor: Tensor) -> Any:
        return bool(self._requested_device and is_called_from_tensor_guard()) or function(tensor)


class _TaggingDeviceContext(DeviceContext):
    """Tags the tensors that are created while the default device is a GPU."""

    def __torch_function__(
        self, function: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        uses_default = function in _device_constructors() and not (kwargs or {}).get("device")
        result = super().__torch_function__(function, types, args, kwargs)  # type: ignore[no-untyped-call]
        return _tag_storage(result) if uses_default else result


def _convert_module(original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Call `Module._apply`, preserving the identity of the buffers, which the check references."""
    buffers = dict(module._buffers)
    result = original(module, *args, **kwargs)
    for name, old_buffer in buffers.items():
        new_buffer = module._buffers.get(name)
        if old_buffer is None or new_buffer is None:
            continue
        is_transferred = _is_tagged(old_buffer) != _is_tagged(new_buffer)
        if is_transferred and old_buffer.is_cpu and new_buffer.is_cpu:
            old_buffer.data = new_buffer
            module._buffers[name] = old_buffer
    return result


def _parse_device(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Replace an integer `device` with `"cuda:<index>"`, so torch skips its accelerator lookup."""
    if args and is_device_index(args[0]):
        args = (f"cuda:{max(int(args[0]), 0)}", *args[1:])
    if is_device_index(kwargs.get("device")):
        kwargs["device"] = f"cuda:{max(int(kwargs['device']), 0)}"
    return function(*args, **kwargs)


def _parse_conversion(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Parse the arguments of `Module.to`, and keep the identity of a tensor's device."""
    device, *options = _parse_device(function, *args, **kwargs)
    argument = args[0] if args else kwargs.get("device")
    return argument if isinstance(argument, torch.device) else device, *options


def _is_emulated_gpu(device: Any) -> bool:
    return device is _TAGGED_DEVICE or is_gpu(device)


def _finish_transfer(source: Tensor, result: Tensor, to_gpu: bool) -> Any:
    """Return `result`, copied if the transfer of `source` would cross devices."""
    is_copy_missing = result is source and _is_tagged(source) != to_gpu
    if is_copy_missing and not is_lazy(source) and _get_storage(source) is not None:
        result = source.clone()
    return _tag_storage(result) if to_gpu else result


def _is_tagged(value: Any) -> bool:
    return hasattr(_get_storage(value), _STORAGE_TAG)


def _tag_storage(value: Any) -> Any:
    storage = _get_storage(value)
    if storage is not None:
        setattr(storage, _STORAGE_TAG, True)
    return value


def _get_storage(value: Any) -> torch.UntypedStorage | None:
    """Return the storage of `value`, or `None` if it has none, like a sparse tensor."""
    if isinstance(value, Tensor):
        with suppress(RuntimeError), torch._C.DisableTorchFunction():
            return value.untyped_storage()
    return None
