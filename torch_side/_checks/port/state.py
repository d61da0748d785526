"""Save and restore the state that the user's code can change."""

import functools
import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from parity.core.errors import InputError
from parity.isolation.reachable_state import ReachableState
from torch_side.keras_optimizer import STEP_STATE_KEYS

_MAX_STATE_SIZE = 1_000_000
"""The element count above which a tensor that is also larger than the model is not saved."""


class _TorchValues:
    def __init__(self, max_size: int) -> None:
        self._max_size = max_size

    def is_supported(self, value: object) -> bool:
        return issubclass(type(value), Tensor | torch.Generator)

    def save_value(self, value: Any) -> Callable[[], Any] | None:
        if isinstance(value, torch.Generator):
            return functools.partial(value.set_state, value.get_state())
        if is_lazy(value) or value.is_meta or value.layout is not torch.strided:
            return None
        return _save_tensor(value) if value.numel() <= self._max_size else None


def save_state(model: nn.Module, roots: Sequence[object]) -> ReachableState:
    """Save the state of `model` and of all objects that `roots` reference, transitively."""
    weight_count = sum(weight.numel() for weight in model.parameters() if not is_lazy(weight))
    max_size = max(_MAX_STATE_SIZE, weight_count)
    return ReachableState([model, *roots], [_TorchValues(max_size)], _is_skipped, max_size)


def find_reachable_tensors(roots: Sequence[object]) -> list[Tensor]:
    values = ReachableState(roots, [_TorchValues(max_size=0)], _is_skipped, 0).values
    return [value for value in values if isinstance(value, Tensor) and not is_lazy(value)]


def check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise InputError(f"torch_model must be an nn.Module, not a {type(model).__name__}.")
    if any(parameter.dtype in (torch.float16, torch.bfloat16) for parameter in model.parameters()):
        raise InputError("torch_model has weights in half precision. Call model.float() first.")


@contextmanager
def preserve_random_state(model: nn.Module) -> Iterator[None]:
    """Seed the Python, NumPy and torch RNGs for reproducible reports, and restore them on exit."""
    check_model(model)
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        devices = {parameter.device for parameter in model.parameters() if parameter.is_cuda}
        stack.enter_context(torch.random.fork_rng(devices))
        random.seed(0)
        np.random.seed(0)
        torch.default_generator.manual_seed(0)
        yield


def has_stepped(optimizer: Optimizer) -> bool:
    """Return whether `optimizer` has taken a step. Initial state with `step == 0` is ignored."""
    if any(group.get("iterations") for group in optimizer.param_groups):
        return True
    return any(state and float(state.get("step", 1)) for state in optimizer.state.values())


def reset_optimizer(optimizer: Optimizer) -> None:
    optimizer.state = defaultdict(dict)
    for group in optimizer.param_groups:
        clear_step_state(group)


def clear_step_state(group: dict[str, Any]) -> None:
    for key in STEP_STATE_KEYS:
        group.pop(key, None)


def _save_tensor(tensor: Tensor) -> Callable[[], None]:
    storage = tensor.data
    values = storage.clone()
    requires_grad = tensor.requires_grad
    grad = tensor.grad if tensor.is_leaf else None
    restore_grad: Callable[[], object] | None = None
    if grad is not None and grad.is_sparse:
        restore_grad = functools.partial(grad.copy_, grad.detach().clone())
    elif grad is not None:
        restore_grad = _save_tensor(grad)

    def restore() -> None:
        if tensor.data_ptr() != storage.data_ptr():
            tensor.data = storage
        if not torch.equal(storage, values):
            with torch.inference_mode(storage.is_inference()):
                storage.copy_(values)
        if tensor.is_leaf and (requires_grad or tensor.requires_grad or grad is not None):
            tensor.requires_grad_(requires_grad)
            tensor.grad = grad
        if restore_grad:
            restore_grad()

    return restore


def _is_skipped(value: object) -> bool:
    """Return whether `value` is a lazy module or a Keras object, which `keras_side` restores."""
    if issubclass(type(value), LazyModuleMixin):
        return True
    libraries = {cls.__module__.partition(".")[0] for cls in type(value).__mro__}
    return not libraries.isdisjoint(("keras", "tf_keras", "tensorflow"))
