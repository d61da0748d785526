"""Load checkpoints on the CPU, whichever device they were saved on or are mapped to."""

from typing import Any

import torch

from parity.core.import_hooks import call_on_import
from parity.core.patching import intercept_calls
from torch_side._checks.script.gpu.devices import is_gpu, replace_gpu

_DESERIALIZER_PRIORITY = 1
"""The priority of `_restore_storage`, which runs before torch's deserializers (10 and above)."""


def patch_checkpoint_loaders() -> None:
    torch.serialization.register_package(_DESERIALIZER_PRIORITY, lambda _: None, _restore_storage)
    # A callable `map_location` moves the storage itself.
    for name in ("cuda", "mps", "pin_memory"):
        intercept_calls(torch.UntypedStorage, name, lambda _, storage, *args, **kwargs: storage)
    intercept_calls(torch.UntypedStorage, "to", _move_storage)
    intercept_calls(torch.jit, "load", _load_torchscript)
    call_on_import("safetensors", lambda module: intercept_calls(module, "safe_open", _open_file))
    call_on_import("safetensors.torch", lambda api: intercept_calls(api, "load_file", _load_file))


def _restore_storage(storage: Any, location: str) -> Any:
    return storage if is_gpu(location) else None


def _move_storage(original: Any, storage: Any, *, device: Any, **kwargs: Any) -> Any:
    return storage if is_gpu(device) else original(storage, device=device, **kwargs)


def _load_torchscript(
    original: Any, f: Any, map_location: Any = None, *args: Any, **kwargs: Any
) -> Any:
    """Call `torch.jit.load` with a CPU `map_location`, as it ignores registered deserializers."""
    device = "cpu" if map_location is None else replace_gpu(map_location)
    return original(f, device, *args, **kwargs)


def _open_file(
    original: Any, filename: Any, framework: str, device: Any = "cpu", **kwargs: Any
) -> Any:
    return original(filename, framework, replace_gpu(device), **kwargs)


def _load_file(original: Any, filename: Any, device: Any = "cpu", **kwargs: Any) -> Any:
    return original(filename, replace_gpu(device), **kwargs)
