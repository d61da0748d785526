"""Classify and convert the values that torch accepts as a device."""

from numbers import Integral
from typing import Any

import torch

GPU_TYPES = ("cuda", "mps", "xpu")
EMULATED_DEVICE = torch.device("cuda", 0)


def is_device_index(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def is_gpu(device: Any) -> bool:
    """Return whether `device` is a GPU's `torch.device`, name or index."""
    if isinstance(device, torch.device):
        return device.type in GPU_TYPES
    if isinstance(device, str):
        return device.partition(":")[0] in GPU_TYPES
    return is_device_index(device)


def replace_gpu(device: Any) -> Any:
    return "cpu" if is_gpu(device) else device
