"""Adapt the training features that require a GPU: mixed precision, `capturable`, `DataParallel`."""

from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from parity.core.patching import intercept_calls
from torch_side._checks.script.gpu.devices import EMULATED_DEVICE, replace_gpu


def patch_training_features() -> None:
    intercept_calls(torch.autocast, "__init__", _init_autocast)
    intercept_calls(GradScaler, "__init__", _init_scaler)
    intercept_calls(Optimizer, "add_param_group", _disable_capture)
    intercept_calls(Optimizer, "__setstate__", _disable_capture)  # `load_state_dict` calls it.
    intercept_calls(torch.nn.DataParallel, "__init__", _init_data_parallel)
    intercept_calls(torch.nn.DataParallel, "forward", _forward_data_parallel)
    intercept_calls(torch.nn.parallel, "data_parallel", _run_module)


def _init_autocast(
    original: Any, autocast: Any, /, device_type: str, *args: Any, **kwargs: Any
) -> None:
    """Initialize `autocast` for the CPU instead of a GPU, so the check detects mixed precision."""
    original(autocast, replace_gpu(device_type), *args, **kwargs)


def _init_scaler(
    original: Any, scaler: GradScaler, /, device: Any = "cuda", *args: Any, **kwargs: Any
) -> None:
    """Initialize `scaler` for the CPU, because it disables itself if its GPU is missing."""
    original(scaler, replace_gpu(device), *args, **kwargs)


def _disable_capture(original: Any, optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> None:
    """Call `original`, then disable `capturable`, which needs a GPU but gives the same update."""
    original(optimizer, *args, **kwargs)
    for group in optimizer.param_groups:
        if group.get("capturable"):
            group["capturable"] = False


def _init_data_parallel(
    original: Any,
    wrapper: Any,
    /,
    module: torch.nn.Module,
    device_ids: Any = None,
    output_device: Any = None,
    dim: int = 0,
) -> None:
    """Initialize `wrapper`, adding the attributes that `DataParallel` omits without a GPU."""
    original(wrapper, module)
    vars(wrapper).update(
        device_ids=list(device_ids or [0]),
        output_device=output_device or 0,
        src_device_obj=EMULATED_DEVICE,
        dim=dim,
    )


def _forward_data_parallel(original: Any, wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    return wrapper.module(*args, **kwargs)


def _run_module(
    original: Any,
    module: torch.nn.Module,
    inputs: Any,
    device_ids: Any = None,
    output_device: Any = None,
    dim: int = 0,
    module_kwargs: dict[str, Any] | None = None,
) -> Any:
    """Call `module` as `data_parallel` does on a single GPU."""
    if not isinstance(inputs, tuple):
        inputs = () if inputs is None else (inputs,)
    return module(*inputs, **(module_kwargs or {}))
