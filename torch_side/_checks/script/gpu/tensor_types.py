"""Replace the legacy tensor types, such as `torch.cuda.FloatTensor`."""

from typing import Any

import torch

from parity.core.patching import intercept_calls


class CudaTensorType(type):
    """The metaclass of the emulated CUDA tensor types, which delegate to their `cpu_type`."""

    cpu_type: Any

    def __call__(cls, *args: Any, device: Any = None, **kwargs: Any) -> Any:
        return cls.cpu_type(*args, **kwargs).cuda(device)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, cls.cpu_type)

    def __getattr__(cls, name: str) -> Any:
        return getattr(cls.cpu_type, name)


def patch_tensor_types() -> None:
    for name, tensor_type in list(vars(torch.cuda).items()):
        if type(tensor_type) is type(torch.FloatTensor):
            namespace = {"__module__": "torch.cuda", "cpu_type": getattr(torch, name)}
            vars(torch.cuda)[name] = CudaTensorType(name, (), namespace)
    has_set_default_device = False

    def set_default_type(original: Any, tensor_type: Any, /) -> None:
        nonlocal has_set_default_device
        cpu_type = find_cpu_type(tensor_type)
        original(cpu_type or tensor_type)
        if cpu_type or has_set_default_device:
            torch.set_default_device("cuda" if cpu_type else None)
        has_set_default_device = bool(cpu_type)

    intercept_calls(torch, "set_default_tensor_type", set_default_type)


def find_cpu_type(tensor_type: Any) -> Any:
    """Return the CPU equivalent of `tensor_type`, a CUDA tensor type or its name, else `None`."""
    if isinstance(tensor_type, str) and tensor_type.startswith("torch.cuda."):
        return tensor_type.replace(".cuda", "")
    return tensor_type.cpu_type if isinstance(tensor_type, CudaTensorType) else None
