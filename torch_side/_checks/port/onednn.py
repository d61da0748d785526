"""Work around a buffer overflow in oneDNN's weight gradient of strided 1x1 convolutions.

With channels-last operands and fewer channels than one SIMD block, oneDNN writes past its
scratchpad (https://github.com/uxlfoundation/oneDNN/issues/6035). The process then crashes, hangs,
or computes wrong gradients.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

_MAX_SIMD_BLOCK_SIZE = 16
"""The largest SIMD block size in float32 channels. It is 16 with AVX-512, and 8 with AVX2."""

_active_guard_count = 0


@contextmanager
def guard_convolution_backward() -> Iterator[None]:
    """Run convolution backward passes that can overflow in float64, which never uses oneDNN.

    The guard is a kernel in torch's dispatcher, so it applies to all threads, and to modules,
    functional calls and TorchScript alike. All other convolutions keep their usual kernels.
    """
    global _active_guard_count
    library: Any = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
    if not _active_guard_count:  # A second registration for one dispatch key is an error.
        # Every call passes BackendSelect, after autograd and just before the device's kernel.
        library.impl("convolution_backward", _run_backward, "BackendSelect", with_keyset=True)
    _active_guard_count += 1
    try:
        yield
    finally:
        _active_guard_count -= 1
        library._destroy()


def _run_backward(
    keyset: Any,
    grad_output: Tensor,
    input: Tensor,
    weight: Tensor,
    bias_sizes: Sequence[int] | None,
    stride: Sequence[int],
    *options: Any,
) -> tuple[Tensor | None, ...]:
    operands = [grad_output, input, weight]
    use_float64 = _can_overflow(input, weight, stride)
    if use_float64:
        operands = [operand.double() for operand in operands]
    gradients: tuple[Tensor | None, ...] = torch.ops.aten.convolution_backward.default.redispatch(
        keyset.remove(torch.DispatchKey.BackendSelect), *operands, bias_sizes, stride, *options
    )
    if not use_float64:
        return gradients
    return tuple(None if gradient is None else gradient.to(input.dtype) for gradient in gradients)


def _can_overflow(input: Tensor, weight: Tensor, stride: Sequence[int]) -> bool:
    """Return whether oneDNN's backward pass for `input`, `weight` and `stride` can overflow.

    The memory format is ignored, because `is_contiguous` is ambiguous for dimensions of size 1.
    """
    if not input.is_cpu or input.layout is not torch.strided or not input.is_floating_point():
        return False
    # These are the input channels, or the output channels of a transposed convolution.
    _, channel_count, *kernel_size = weight.shape
    return channel_count < _MAX_SIMD_BLOCK_SIZE and max(kernel_size) == 1 and max(stride) > 1
