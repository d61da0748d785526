"""One copy of the weights, in buffers that are reused from epoch to epoch."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from parity.core.errors import ParityError
from torch_side.tensor_copy import copy_tensors
from torch_side.weights import StateDict, Weights, is_sharded, make_state_dict


@dataclass
class _Buffers:
    tensors: dict[str, Tensor] = field(default_factory=dict)
    are_handed_out: bool = False
    are_half_written: bool = False


class Snapshot:
    """A copy of a state dict, which `take` creates and `restore` writes back into the model."""

    def __init__(self, weights: Weights, on_cpu: bool) -> None:
        self._weights = weights
        self._device = "cpu" if on_cpu else None
        self._saved = make_state_dict({})
        self._buffers = _Buffers()

    def take(self, live: Mapping[str, Any]) -> None:
        """Copy `live` into the buffers. A signal handler may re-enter with the same `live`."""
        buffers = _Buffers() if self._buffers.are_handed_out else self._buffers
        saved = make_state_dict(live)
        targets: dict[str, Tensor] = {}
        sources: list[Tensor] = []
        first_name: dict[int, str] = {}
        # Allocate first, so that running out of memory leaves the last snapshot intact.
        with torch.inference_mode(False), torch.no_grad():
            for name, value in live.items():
                tied_to = first_name.setdefault(id(value), name)
                if tied_to != name:
                    saved[name] = saved[tied_to]
                    continue
                if is_sharded(value):
                    value = value.to_local()
                if _is_dense_tensor(value):
                    targets[name] = self._get_buffer(buffers.tensors.get(name), value)
                    saved[name] = targets[name]
                    sources.append(value)
                else:
                    saved[name] = self._copy_value(value)
            buffers.are_half_written = True
            copy_tensors(list(targets.values()), sources)
        buffers.tensors = targets
        buffers.are_half_written = False
        self._buffers = buffers
        self._saved = saved

    def view(self) -> StateDict:
        """Return the saved state without copying. The next `take` may overwrite its tensors."""
        if self._buffers.are_half_written:
            raise ParityError("The last snapshot is incomplete, so there are no best weights.")
        return self._saved

    def restore(self) -> None:
        self._weights.write(self.view())

    def export(self) -> StateDict:
        """Return the saved state, and make the next `take` allocate new buffers to preserve it."""
        self._buffers.are_handed_out = True
        return make_state_dict(self.view(), self.view())

    def load(self, saved: Mapping[str, Any]) -> None:
        """Use `saved`, a result of `export()` with the model's shapes, as the snapshot."""
        live = self._weights.check(saved, include_buffers=False)
        self._saved = make_state_dict(live, saved)
        self._buffers = _Buffers()

    def clear(self) -> None:
        self._saved = make_state_dict({})
        self._buffers.are_half_written = False

    def _get_buffer(self, old: Tensor | None, like: Tensor) -> Tensor:
        if old is None or old.shape != like.shape or old.dtype != like.dtype:
            return torch.empty_like(like, device=self._device)
        return old

    def _copy_value(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return copy.deepcopy(value)
        clone = value.detach().clone()
        return clone.cpu() if self._device and not value.is_meta else clone


def _is_dense_tensor(value: Any) -> bool:
    """Return whether `value` is a dense tensor that a buffer of its shape and dtype can hold."""
    if type(value) is not nn.Parameter and type(value) is not Tensor:
        return False
    is_special = value.is_quantized or value.is_meta or value.is_nested
    return value.layout is torch.strided and not is_special
