"""Encode the epoch in each weight tensor, so that a simulation shows which weights are kept."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from torch_side._checks.script.trained_model import TrainedModel

Epochs = tuple[int | None, int | None]
"""The epoch of the parameters, and the epoch of the running statistics."""

_EPOCH_UNIT = 2**-20  # Epoch n is encoded as 1 + n * _EPOCH_UNIT.
_PRECISE_DTYPES = (torch.float32, torch.float64)


class WeightStamps:
    def __init__(self, trained: TrainedModel) -> None:
        model = trained.model
        self._trained_model = trained
        parameters = _strip_compile_prefixes(model.named_parameters()).items()
        self._trained_names = [name for name, tensor in parameters if tensor.requires_grad]
        buffers = _strip_compile_prefixes(model.named_buffers())
        self._statistics = [name for name in buffers if "running_" in name]
        self._shapes = _get_shapes(model)

    def write_epoch(self, epoch: int) -> None:
        tensors = _get_tensors(self._trained_model.model)
        for name in (*self._trained_names, *self._statistics):
            tensors[name].detach().numpy().flat[:1] = 1 + epoch * _EPOCH_UNIT

    def read_epochs(self, container: Any) -> Epochs | None:
        """Return the epochs in `container`, or `None` if it has no float32 or float64 weights."""
        tensors = self._find_weights(container)
        if tensors is None or not self._has_all_weights(tensors):
            return None
        if any(tensors[name].dtype not in _PRECISE_DTYPES for name in self._trained_names):
            return None
        parameters = _decode_epoch(tensors[name] for name in self._trained_names)
        statistics = _decode_epoch(tensors[name] for name in self._statistics)
        return parameters, statistics if self._statistics else parameters

    def _has_all_weights(self, tensors: Mapping[str, Any]) -> bool:
        return all(name in tensors for name in (*self._trained_names, *self._statistics))

    def _find_weights(self, container: Any) -> Mapping[str, Tensor] | None:
        if isinstance(container, nn.Module):
            if self._trained_model.is_trained(container):
                return _get_tensors(self._trained_model.model)
            matches = (part for part in container.modules() if _get_shapes(part) == self._shapes)
            return next(map(_get_tensors, matches), None)
        if not isinstance(container, Mapping):
            return None
        tensors = _strip_compile_prefixes(container.items())
        if self._has_all_weights(tensors):
            return tensors
        # `model.module.state_dict()` lacks the prefix that the `nn.DataParallel` wrapper adds.
        prefixed = {f"module.{name}": value for name, value in tensors.items()}
        if self._has_all_weights(prefixed):
            return prefixed
        return next(filter(None, map(self._find_weights, container.values())), None)


def read_tensor_epochs(tensors: Iterable[Tensor], last_epoch: int) -> frozenset[int]:
    """Return the epochs, from 1 to `last_epoch`, that any of `tensors` is stamped with."""
    stamped = (tensor for tensor in tensors if not is_lazy(tensor))
    epochs = (_decode_epoch([tensor]) for tensor in stamped if tensor.dtype in _PRECISE_DTYPES)
    return frozenset(epoch for epoch in epochs if epoch and 0 < epoch <= last_epoch)


def _strip_compile_prefixes(items: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
    return {str(name).replace("_orig_mod.", ""): value for name, value in items}


def _get_tensors(model: nn.Module) -> dict[str, Tensor]:
    return _strip_compile_prefixes([*model.named_parameters(), *model.named_buffers()])


def _get_shapes(model: nn.Module) -> list[tuple[str, torch.Size]]:
    return [(name, parameter.shape) for name, parameter in model.named_parameters()]


def _decode_epoch(tensors: Iterable[Tensor]) -> int | None:
    entries = {float(tensor.detach().numpy().flat[0]) for tensor in tensors if tensor.numel()}
    if len(entries) != 1:
        return None
    epoch = (entries.pop() - 1) / _EPOCH_UNIT
    return int(epoch) if epoch.is_integer() else None
