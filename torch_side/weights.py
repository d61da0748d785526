"""The state of one or several modules, under the names that the unwrapped modules use."""

import copy
import inspect
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from parity.core.errors import InputError
from torch_side import fsdp

Modules = nn.Module | Sequence[nn.Module] | Mapping[str, nn.Module]
StateDict = OrderedDict[str, Any]
"""A state dict, whose `_metadata` holds the module versions that some modules need for loading."""
Sample = list[list[float]]
"""A few entries of each parameter, to detect later whether the parameters have changed."""

_SAMPLED_ENTRIES = 8


def is_sharded(value: object) -> bool:
    """Return whether `value` is a DTensor, without the slow import of that class."""
    return hasattr(type(value), "to_local")


def make_state_dict(
    other: Mapping[str, Any], content: Mapping[str, Any] | None = None
) -> StateDict:
    """Return a new state dict with `content`, and with the `_metadata` of `other`."""
    state: StateDict = OrderedDict(content or {})
    vars(state)["_metadata"] = getattr(other, "_metadata", {})
    return state


def drop_lazy_weights(state: Mapping[str, Any]) -> StateDict:
    """Return `state` without the weights of lazy modules that have not run yet."""
    kept = {key: value for key, value in state.items() if value is not None or _is_extra_state(key)}
    return make_state_dict(state, kept)


def sample_tensor(tensor: Tensor) -> list[float]:
    """Return a few evenly spaced entries of `tensor`, to distinguish it from other tensors."""
    is_dense = tensor.layout is torch.strided and not tensor.is_quantized
    if is_lazy(tensor) or tensor.is_meta or not is_dense:
        return []
    if is_sharded(tensor):
        tensor = cast(Any, tensor).to_local()
    flat = tensor.detach().reshape(-1)
    entries = flat[:: len(flat) // _SAMPLED_ENTRIES + 1]
    if entries.is_complex():
        entries = entries.abs()
    return entries.float().nan_to_num().tolist()


class Weights:
    """Reads and writes a model's state, without the prefixes that `torch.compile` and DDP add.

    In a list or dict of modules, each module's names get its index or key as a prefix.
    """

    def __init__(self, model: Modules) -> None:
        named: dict[str, object] = {"": model}
        if isinstance(model, Mapping):
            named = {f"{name}.": module for name, module in model.items()}
        elif isinstance(model, list | tuple):
            named = {f"{index}.": module for index, module in enumerate(model)}
        self._modules: dict[str, nn.Module] = {}
        self.ddp_wrappers: list[DistributedDataParallel] = []
        for prefix, module in (named or {"": model}).items():
            if not isinstance(module, nn.Module):
                raise InputError(
                    "model must be an nn.Module, or a list or dict of them, "
                    f"not a {type(module).__name__}."
                )
            self._modules[prefix] = self._unwrap(module)

    def modules(self) -> Iterator[nn.Module]:
        for root in self._modules.values():
            yield from root.modules()

    def named_parameters(self) -> Iterator[tuple[str, Tensor]]:
        for prefix, root in self._modules.items():
            for key, parameter in root.named_parameters(remove_duplicate=False):
                yield _unwrap_name(prefix, key), parameter

    @property
    def is_sharded(self) -> bool:
        parameters = (param for _, param in self.named_parameters())
        return any(is_sharded(param) or fsdp.is_flattened(param) for param in parameters)

    @property
    def has_local_shards(self) -> bool:
        """Whether the model has DTensor parameters, which make its state dict differ by rank."""
        return any(is_sharded(param) for _, param in self.named_parameters())

    def read(self) -> StateDict:
        """Return the live tensors and extra state without copying. Tied weights are one object.

        The weights of a lazy module that has not run are `None`.
        """
        merged = make_state_dict({})
        for prefix, module in self._resolve_roots():
            state = _get_module_state(module)
            for key, value in state.items():
                merged[_unwrap_name(prefix, key)] = None if is_lazy(value) else value
            for path, version in getattr(state, "_metadata", {}).items():
                vars(merged)["_metadata"][_unwrap_name(prefix, f"{path}.").strip(".")] = version
        return merged

    @torch.no_grad()
    def write(self, saved: Mapping[str, Any]) -> None:
        """Copy `saved` into the model's tensors in place, so optimizer references stay valid."""
        self._replace_changed_buffers(saved)
        self.check(saved)
        for prefix, module in self._resolve_roots():
            state = _get_module_state(module)
            for key, live in list(state.items()):
                value = saved[_unwrap_name(prefix, key)]
                if _is_extra_state(key):  # The module may keep it, and mutate it later.
                    state[key] = copy.deepcopy(value)
                    if isinstance(value, Tensor) and isinstance(live, Tensor):
                        state[key] = state[key].to(live.device)
                elif value is None:
                    del state[key]
                elif is_sharded(live):
                    live.to_local().copy_(value)
                else:
                    state[key] = value
            _load_module_state(module, state)

    def check(self, saved: Mapping[str, Any], include_buffers: bool = True) -> StateDict:
        """Return the model's state. Raise `InputError` if `saved` has other names or shapes."""
        live = self.read()
        names = live.keys() | saved.keys()
        if not include_buffers:
            names -= {name for name, _, _ in self._iter_buffers()}
        for name in sorted(names):
            live_shape = _get_shape(live, name)
            saved_shape = _get_shape(saved, name)
            if not _are_shapes_compatible(live_shape, saved_shape):
                raise InputError(
                    f"The best weights are for another model: {name} is {live_shape} in the model "
                    f"and {saved_shape} in the saved state. Rebuild the original model, and load "
                    "stopper.best_weights into it."
                )
        return live

    def matches(self, state: Mapping[str, Any]) -> bool:
        """Return whether the model's weights equal `state`, comparing a sample of each tensor."""
        for name, live in self.check(state).items():
            other = state[name]
            are_tensors = isinstance(live, Tensor) and isinstance(other, Tensor)
            if are_tensors and sample_tensor(live) != sample_tensor(other):
                return False
        return True

    def sample_parameters(self) -> Sample:
        return [sample_tensor(param) for _, param in self.named_parameters()]

    def broadcast_buffers(self) -> None:
        """Broadcast the first rank's buffers to all DDP ranks, as the next forward pass would."""
        for wrapper in self.ddp_wrappers:
            first = dist.get_global_rank(wrapper.process_group, 0)
            for name, buffer in wrapper.module.named_buffers():
                if wrapper.broadcast_buffers and name not in wrapper.parameters_to_ignore:
                    dist.broadcast(buffer, first, wrapper.process_group)

    def _resolve_roots(self) -> Iterable[tuple[str, nn.Module]]:
        """Return `(prefix, module)` for each root module, resolved to its FSDP wrapper if any."""
        for prefix, module in self._modules.items():
            self._modules[prefix] = fsdp.resolve_wrapper(module)
        return self._modules.items()

    def _iter_buffers(self) -> Iterator[tuple[str, nn.Module, str]]:
        for prefix, root in self._modules.items():
            for path, module in root.named_modules():
                for key, _ in list(module._buffers.items()):
                    yield _unwrap_name(prefix, f"{path}.{key}".lstrip(".")), module, key

    def _replace_changed_buffers(self, saved: Mapping[str, Any]) -> None:
        """Replace the buffers that were reassigned and can no longer hold the values in `saved`."""
        live_names = self.read().keys()
        saved_by_buffer: dict[int, Any] = {}
        for name, module, key in list(self._iter_buffers()):
            live = module._buffers[key]
            value = saved.get(name)
            if name in live_names and name not in saved:  # It was `None` when saved.
                if any(saved_name.startswith(name.removesuffix(key)) for saved_name in saved):
                    setattr(module, key, None)
            elif isinstance(value, Tensor) and live is None:
                device = _find_device([module, *self._modules.values()]) or value.device
                setattr(module, key, value.to(device, copy=True))
            elif isinstance(value, Tensor) and live is not None:
                # Two names may share a buffer now that had one each when they were saved.
                is_newly_shared = saved_by_buffer.setdefault(id(live), value) is not value
                if is_newly_shared or not _can_hold(live, value):
                    setattr(module, key, value.to(live.device, copy=True))

    def _unwrap(self, module: nn.Module) -> nn.Module:
        if "_orig_mod" in module._modules:
            return self._unwrap(module.get_submodule("_orig_mod"))
        if isinstance(module, DistributedDataParallel):
            self.ddp_wrappers.append(module)
        if isinstance(module, DistributedDataParallel | nn.DataParallel):
            return self._unwrap(module.module)
        return module


def _unwrap_name(prefix: str, key: str) -> str:
    return prefix + key.replace("_orig_mod.", "")


def _find_device(modules: list[nn.Module]) -> torch.device | None:
    """Return the device of the first parameter or buffer in `modules` that has data."""
    for module in modules:
        for tensor in chain(module.parameters(), module.buffers()):
            if not tensor.is_meta:
                return tensor.device
    return None


def _is_extra_state(name: str) -> bool:
    return name.endswith("_extra_state")


def _get_module_state(module: nn.Module) -> dict[str, Any]:
    """Return the state dict of `module`. Pass `keep_vars` unless `state_dict` is overridden."""
    if type(module).state_dict is nn.Module.state_dict:
        with _use_full_state_dict(module):
            return module.state_dict(keep_vars=True)
    return module.state_dict()


def _load_module_state(module: nn.Module, state: dict[str, Any]) -> None:
    """Load `state` into `module`, with `strict=False` if supported: `state` may omit tensors."""
    arguments = inspect.signature(module.load_state_dict).parameters.values()
    takes_strict = any(arg.name == "strict" or arg.kind is arg.VAR_KEYWORD for arg in arguments)
    options = {"strict": False} if takes_strict else {}
    with _use_full_state_dict(module):
        module.load_state_dict(state, **options)


def _use_full_state_dict(module: nn.Module) -> AbstractContextManager[None]:
    return fsdp.use_full_state_dict(module) if fsdp.is_wrapper(module) else nullcontext()


def _can_hold(live: Tensor, value: Tensor) -> bool:
    if is_sharded(live) or is_lazy(live):
        return True
    if live.layout is not torch.strided or value.layout is not torch.strided:
        return False
    same_kind = (live.shape, live.dtype) == (value.shape, value.dtype)
    return same_kind and 0 not in live.stride() and not live.is_inference()


def _are_shapes_compatible(first: object, second: object) -> bool:
    if first == second:
        return True
    if "missing" in (first, second):
        return False
    return first is None or second is None


def _get_shape(state: Mapping[str, Any], name: str) -> tuple[int, ...] | str | None:
    """Return the shape of `state[name]`, "missing", or `None` if any shape is valid."""
    if name not in state:
        return "missing"
    value = state[name].to_local() if is_sharded(state[name]) else state[name]
    return tuple(value.shape) if isinstance(value, Tensor) and not _is_extra_state(name) else None
