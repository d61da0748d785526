"""torch's fused optimizer kernels, called with arguments that give Keras's equations."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_side import cuda_fast_paths

Kernel = Callable[..., None]


def apply_sgd(
    weights: list[Tensor],
    grads: list[Tensor],
    velocities: list[Tensor],
    *,
    lr: float,
    momentum: float,
    velocity_factor: float,
) -> None:
    """Set `velocity = momentum * velocity - lr * grad; weight += velocity_factor * velocity`.

    The kernel computes `-lr` as `1 - dampening`, with an absolute error of 1e-16.
    """
    torch._fused_sgd_(
        weights,
        grads,
        velocities,
        weight_decay=0.0,
        momentum=momentum,
        lr=-velocity_factor,
        dampening=1 + lr,
        nesterov=False,
        maximize=False,
        is_first_step=False,
    )
    torch.autograd.graph.increment_version(weights)  # No fused kernel does this itself.


def apply_adam(
    weights: list[Tensor],
    grads: list[Tensor],
    means: list[Tensor],
    squares: list[Tensor],
    max_squares: list[Tensor] | None = None,
    *,
    lr: float,
    betas: tuple[float, float],
    epsilon: float,
    decay: float,
) -> None:
    """Apply `weight -= decay * weight`, then an Adam step. `lr` must include bias correction."""
    torch._fused_adamw_(
        weights,
        grads,
        means,
        squares,
        max_squares or [],
        _make_step_counts(weights, math.inf),  # This disables the kernel's bias correction.
        lr=lr,
        beta1=betas[0],
        beta2=betas[1],
        weight_decay=decay / lr if decay else 0.0,
        eps=epsilon,
        amsgrad=bool(max_squares),
        maximize=False,
    )
    torch.autograd.graph.increment_version(weights)


def apply_adagrad(
    weights: list[Tensor], grads: list[Tensor], square_sums: list[Tensor], *, lr: float
) -> None:
    """Apply Adagrad in place: `square_sum += grad**2; weight -= lr * grad / sqrt(square_sum)`."""
    torch._fused_adagrad_(
        weights,
        grads,
        square_sums,
        _make_step_counts(weights, 1.0),
        lr=lr,
        lr_decay=0.0,
        weight_decay=0.0,
        eps=0.0,
        maximize=False,
    )
    torch.autograd.graph.increment_version(weights)


_SELF_TESTS: dict[Kernel, tuple[int, dict[str, Any]]] = {
    apply_sgd: (1, {"lr": 1e-3, "momentum": 0.5, "velocity_factor": 1.0}),
    apply_adam: (2, {"lr": 0.5, "betas": (0.5, 0.75), "epsilon": 0.125, "decay": 0.25}),
    apply_adagrad: (1, {"lr": 0.5}),
}
"""The number of state lists and the options with which `_passes_self_test` calls each kernel."""


def is_supported(kernel: Kernel, weight: Tensor) -> bool:
    """Return whether `kernel` is correct for the device and dtype of `weight`."""
    if weight.is_cpu:
        # The CPU kernel of SGD does not write bfloat16 and float16 weights back.
        return kernel is not apply_sgd or weight.dtype.itemsize > 2
    if not (weight.is_cuda and cuda_fast_paths.enabled):
        return False
    # float32 shows a loss of precision that half-precision rounding would hide.
    dtypes = torch.float32, weight.dtype
    return all(_passes_self_test(kernel, weight.device, dtype) for dtype in dtypes)


@functools.cache
def _passes_self_test(kernel: Kernel, device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether `kernel` gives the same result on `device` in `dtype` as on a CPU in float64.

    The test synchronizes `device` once. It is needed because the CUDA kernels differ between torch
    versions, and this module passes them unusual arguments.
    """
    expected = _run_self_test(kernel, torch.device("cpu"), torch.float64)
    try:
        actual = _run_self_test(kernel, device, dtype)
    except NotImplementedError:  # Older versions have no CUDA kernel for Adagrad.
        return False
    tolerance = max(4 * torch.finfo(dtype).eps, 1e-12)
    return torch.allclose(actual, expected, rtol=tolerance, atol=0)


def _run_self_test(kernel: Kernel, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Return the weight and state after two `kernel` steps from zero, as a float64 CPU tensor."""
    state_count, options = _SELF_TESTS[kernel]
    grad = torch.full((64,), 0.75, device=device, dtype=dtype)
    weight = torch.zeros_like(grad)
    states = [torch.zeros_like(grad) for _ in range(state_count)]
    for _ in range(2):
        kernel([weight], [grad], *([state] for state in states), **options)
    return torch.stack([weight, *states]).to("cpu", torch.float64)


def _make_step_counts(weights: list[Tensor], count: float) -> list[Tensor]:
    return [weights[0].new_full((), count, dtype=torch.float32)] * len(weights)
