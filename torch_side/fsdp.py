"""Support for `FullyShardedDataParallel` (FSDP), whose shards are tensors, not DTensors."""

import gc
import sys
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor, nn

from parity.core.errors import InputError

_MODULE = "torch.distributed.fsdp"


def is_wrapper(module: nn.Module) -> bool:
    """Return whether `module` is a `FullyShardedDataParallel`, avoiding the slow import."""
    fsdp = sys.modules.get(_MODULE)
    return fsdp is not None and isinstance(module, fsdp.FullyShardedDataParallel)


def is_flattened(parameter: Tensor) -> bool:
    return hasattr(parameter, "_fsdp_flattened")


def find_wrappers(parameters: Iterable[Tensor]) -> list[Any]:
    """Return the FSDP wrappers that hold any of `parameters`, innermost first.

    A parameter has no reference to its wrapper, so all objects that `gc` tracks are searched.
    """
    flattened = set(filter(is_flattened, parameters))
    if not flattened:
        return []
    wrapper_class = sys.modules[_MODULE].FullyShardedDataParallel
    wrappers = [obj for obj in gc.get_objects() if issubclass(type(obj), wrapper_class)]
    owners = [wrapper for wrapper in wrappers if not flattened.isdisjoint(wrapper.parameters())]
    return sorted(owners, key=lambda wrapper: len(list(wrapper.modules())))


def resolve_wrapper(module: nn.Module) -> nn.Module:
    """Return the FSDP wrapper of `module`, or `module` itself if FSDP does not wrap it."""
    if "_is_fsdp_managed_module" not in vars(module) or is_wrapper(module):
        return module
    if module._fsdp_use_orig_params and not any(map(is_flattened, module.parameters())):
        return module  # `fully_shard` sets the same attributes.
    candidates = (outer for outer in find_wrappers(module.parameters()) if outer.module is module)
    wrapper: nn.Module | None = next(candidates, None)
    if wrapper is None:
        raise InputError(
            f"model ({type(module).__name__}) is a submodule of a FullyShardedDataParallel "
            "wrapper, so it does not hold its own weights. Pass the wrapper."
        )
    return wrapper


def use_full_state_dict(wrapper: nn.Module) -> AbstractContextManager[None]:
    """Make `wrapper` use full state dicts, overriding the user's `state_dict_type`."""
    fsdp = sys.modules[_MODULE]
    context: AbstractContextManager[None] = fsdp.FullyShardedDataParallel.state_dict_type(
        wrapper, fsdp.StateDictType.FULL_STATE_DICT
    )
    return context
