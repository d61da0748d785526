"""Weights that an optimizer updates together, with one call of torch for each operation."""

from collections.abc import Iterator
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from torch_side import fused_kernels, sparse

_CHUNK_ELEMENTS = 2**17
_LARGE_WEIGHT_ELEMENTS = 2**14


class WeightBatch:
    """Weights of one type, dtype and device, and their gradients, as real-valued tensors."""

    def __init__(self, state: Any, parameters: list[Tensor], grads: list[Tensor]) -> None:
        self.weights = parameters
        self._sparse_grads = grads if grads[0].is_sparse else []
        self.grads = [grad.to_dense() for grad in grads] if self._sparse_grads else grads
        self._parameters = parameters
        self._state = state
        self._is_complex = parameters[0].is_complex()
        if self._is_complex:
            self.weights = list(map(torch.view_as_real, parameters))

    def get_slot(self, name: str, initial: float = 0.0) -> list[Tensor]:
        """Return each weight's state tensor `name`, filled with `initial` at first use."""
        states = [self._state[parameter] for parameter in self._parameters]
        for parameter, state in zip(self._parameters, states, strict=True):
            if name not in state:
                fill_value = complex(initial, initial) if self._is_complex else initial
                state[name] = torch.full_like(parameter, fill_value)
        slots = [state[name] for state in states]
        return list(map(torch.view_as_real, slots)) if self._is_complex else slots

    @property
    def is_sparse(self) -> bool:
        return bool(self._sparse_grads)

    def compute_magnitudes(self, order: int = 2) -> list[Tensor]:
        """Return the tensors to square (`order=2`) or to take the absolute value of (`order=1`).

        Keras applies both operations to each row of a sparse gradient, and sums the results.
        """
        return [sparse.compute_row_norms(grad, order) for grad in self._sparse_grads] or self.grads

    def apply_decay(self, fraction: float) -> None:
        if fraction:
            torch._foreach_add_(self.weights, self.weights, alpha=-fraction)

    @property
    def has_large_weights(self) -> bool:
        return sum(map(Tensor.numel, self.weights)) > len(self.weights) * _LARGE_WEIGHT_ELEMENTS

    def can_fuse(self, kernel: fused_kernels.Kernel, *slots: list[Tensor]) -> bool:
        """Return whether `kernel` supports `self.weights`, `self.grads` and `slots`."""
        first = self.weights[0]
        if self.is_sparse or type(first) not in (Tensor, nn.Parameter):
            return False
        if not fused_kernels.is_supported(kernel, first):
            return False
        operands = [self.grads, *filter(None, slots)]
        if first.is_cuda:  # These kernels accept any common dense layout, and check the sizes.
            layouts = _get_layouts(self.weights)
            return all(_get_layouts(tensors) == layouts for tensors in operands)
        # The CPU kernels check neither the layouts nor the sizes.
        sizes = _get_sizes(self.weights)
        return all(_get_sizes(tensors) == sizes for tensors in operands[1:]) and all(
            all(map(Tensor.is_contiguous, tensors)) for tensors in (self.weights, *operands)
        )

    def iter_chunks(self, *slots: list[Tensor]) -> Iterator[list[list[Tensor]]]:
        """Yield weights, gradients and `slots`, in chunks that fit into a CPU's cache."""
        columns = [self.weights, self.grads, *slots]
        if not self.weights[0].is_cpu:
            yield columns
            return
        start = 0
        element_count = 0
        for end, weight in enumerate(self.weights, 1):
            element_count += weight.numel()
            if element_count >= _CHUNK_ELEMENTS or end == len(self.weights):
                yield [column[start:end] for column in columns]
                start = end
                element_count = 0


def _get_layouts(tensors: list[Tensor]) -> list[tuple[int, ...] | None]:
    """Return each tensor's strides, or `None` if it is contiguous."""
    return [None if tensor.is_contiguous() else tensor.stride() for tensor in tensors]


def _get_sizes(tensors: list[Tensor]) -> list[int]:
    return list(map(attrgetter("nbytes"), tensors))
