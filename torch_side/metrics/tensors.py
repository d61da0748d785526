"""Conversions of a metric's arguments that do not synchronize with the GPU."""

from typing import Any

import torch


def to_high_precision(values: Any) -> torch.Tensor:
    on_apple_gpu = getattr(values, "is_mps", False)  # MPS has no float64.
    return convert_to_tensor(values, torch.float32 if on_apple_gpu else torch.float64)


def convert_to_tensor(values: Any, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Return `values` as a detached tensor. Non-tensors go to the CPU, not the default device."""
    device = values.device if isinstance(values, torch.Tensor) else "cpu"
    return torch.as_tensor(values, dtype=dtype, device=device).detach()


def move_to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Move `tensor` to `device`. A copy from the CPU to CUDA does not synchronize."""
    if tensor.is_cpu and device.type == "cuda":
        # The clone is pageable, so CUDA has read it on return. The caller may reuse a pinned one.
        return tensor.clone().to(device, non_blocking=True)
    return tensor.to(device)
