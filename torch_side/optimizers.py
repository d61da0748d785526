"""Optimizers with Keras's equations, defaults and option names, except `lr` for `learning_rate`.

On TensorFlow, Keras rounds some constants to float32 even in a float64 model. This module rounds
the same constants; otherwise float64 runs would differ by 1e-2 instead of 1e-13.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from parity.stopping.rule import float32
from torch_side.clipping import Group
from torch_side.fused_kernels import apply_adagrad, apply_adam, apply_sgd
from torch_side.keras_optimizer import KerasOptimizer
from torch_side.weight_batch import WeightBatch

Tensors = list[Tensor] | tuple[Tensor, ...]

_MIN_FUSED_SGD_LR = 1e-8
"""The minimum `lr` for `apply_sgd`, whose rounding error matters at lower rates and in float64."""


def _average_squares(averages: list[Tensor], values: Tensors, decay: float) -> None:
    """Update `averages` in place: `average = decay * average + (1 - decay) * value**2`."""
    torch._foreach_add_(averages, averages, alpha=decay - 1)
    torch._foreach_addcmul_(averages, values, values, 1 - decay)


def _make_scalar_operand(tensors: Tensors, number: float) -> Any:
    """Return `number` as a `_foreach` operand for `tensors`, converted only once on the CPU."""
    first = tensors[0]
    if not first.is_cpu or type(first) is not Tensor:
        return number
    dtype = torch.promote_types(first.dtype, torch.float32)
    return [first.new_full((), number, dtype=dtype)] * len(tensors)


def _add_scalar(tensors: Tensors, number: float) -> Tensors:
    return torch._foreach_add(tensors, _make_scalar_operand(tensors, number))


def _add_to_sqrt(tensors: Tensors, epsilon: float) -> Tensors:
    """Return `sqrt(tensor) + epsilon` for each of `tensors`."""
    roots = torch._foreach_sqrt(tensors)
    torch._foreach_add_(roots, _make_scalar_operand(roots, epsilon))
    return roots


def _compute_sqrt_of_sum(tensors: Tensors, epsilon: float) -> Tensors:
    sums = _add_scalar(tensors, epsilon)
    torch._foreach_sqrt_(sums)
    return sums


class SGD(KerasOptimizer):
    """Keras's SGD, which multiplies the gradient by `lr` before accumulating the velocity.
    `torch.optim.SGD` multiplies the velocity by `lr`, so its updates differ once `lr` changes."""

    _slots = ("velocity",)

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.01,
        momentum: float = 0.0,
        nesterov: bool = False,
        **decay_and_clipping: float | None,
    ) -> None:
        options = {"lr": lr, "momentum": momentum, "nesterov": nesterov}
        super().__init__(params, options, **decay_and_clipping)

    def _update(self, batch: WeightBatch, lr: float, group: Group) -> None:
        if not group["momentum"]:
            torch._foreach_add_(batch.weights, batch.grads, alpha=-lr)
            return
        momentum = float32(group["momentum"])
        velocities = batch.get_slot("velocity")
        is_precise = batch.weights[0].dtype != torch.float64 and lr > _MIN_FUSED_SGD_LR
        is_faster = not batch.weights[0].is_cpu or batch.has_large_weights
        can_fuse = is_precise and is_faster and batch.can_fuse(apply_sgd, velocities)
        velocity_factor = momentum if group["nesterov"] else 1.0
        for weights, grads, velocity in batch.iter_chunks(velocities):
            if can_fuse:
                apply_sgd(
                    weights,
                    grads,
                    velocity,
                    lr=lr,
                    momentum=momentum,
                    velocity_factor=velocity_factor,
                )
            else:
                torch._foreach_add_(velocity, velocity, alpha=momentum - 1)
                torch._foreach_add_(velocity, grads, alpha=-lr)
                torch._foreach_add_(weights, velocity, alpha=velocity_factor)
            if group["nesterov"]:
                torch._foreach_add_(weights, grads, alpha=-lr)


class Adam(KerasOptimizer):
    """Keras's Adam, which adds `epsilon` before the bias correction.
    `torch.optim.Adam` adds `eps` after the correction, so no constant `eps` is equivalent."""

    _slots = ("mean", "square", "largest_square")

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        amsgrad: bool = False,
        **decay_and_clipping: float | None,
    ) -> None:
        options = {"lr": lr, "betas": (beta_1, beta_2), "epsilon": epsilon, "amsgrad": amsgrad}
        super().__init__(params, options, **decay_and_clipping)

    def _decay_and_update(self, batch: WeightBatch, lr: float, decay: float, group: Group) -> None:
        beta_1, beta_2 = map(float, group["betas"])
        steps = group["iterations"]
        rate = lr * math.sqrt(1 - float32(beta_2) ** steps) / (1 - float32(beta_1) ** steps)
        max_squares = batch.get_slot("largest_square") if group["amsgrad"] else []
        slots = batch.get_slot("mean"), batch.get_slot("square"), max_squares
        if batch.can_fuse(apply_adam, *slots):
            apply_adam(
                batch.weights,
                batch.grads,
                *slots,
                lr=rate,
                betas=(beta_1, beta_2),
                epsilon=group["epsilon"],
                decay=decay,
            )
            return
        batch.apply_decay(decay)
        chunks = batch.iter_chunks(batch.compute_magnitudes(), *slots)
        for weights, grads, magnitudes, mean, square, maximum in chunks:
            torch._foreach_lerp_(mean, grads, 1 - beta_1)
            _average_squares(square, magnitudes, beta_2)
            if maximum:
                torch._foreach_maximum_(maximum, square)
            roots = _add_to_sqrt(maximum or square, group["epsilon"])
            torch._foreach_addcdiv_(weights, mean, roots, -rate)


class AdamW(Adam):
    """Keras's AdamW: `Adam` with a default `weight_decay` of 0.004, where torch uses 0.01."""

    def __init__(
        self, params: ParamsT, lr: float = 0.001, weight_decay: float = 0.004, **options: Any
    ) -> None:
        super().__init__(params, lr, weight_decay=weight_decay, **options)


class RMSprop(KerasOptimizer):
    """Keras's RMSprop, which adds `epsilon` inside the square root and defaults `rho` to 0.9.
    `torch.optim.RMSprop` adds `eps` outside the square root and defaults `alpha` to 0.99."""

    _slots = ("square", "mean", "velocity")

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.001,
        rho: float = 0.9,
        momentum: float = 0.0,
        epsilon: float = 1e-7,
        centered: bool = False,
        **decay_and_clipping: float | None,
    ) -> None:
        options = {
            "lr": lr,
            "rho": rho,
            "momentum": momentum,
            "epsilon": epsilon,
            "centered": centered,
        }
        super().__init__(params, options, **decay_and_clipping)

    def _update(self, batch: WeightBatch, lr: float, group: Group) -> None:
        means = batch.get_slot("mean") if group["centered"] else []
        velocities = batch.get_slot("velocity") if group["momentum"] else []
        squares = batch.get_slot("square")
        chunks = batch.iter_chunks(batch.compute_magnitudes(), squares, means, velocities)
        for weights, grads, magnitudes, square, mean, velocity in chunks:
            _average_squares(square, magnitudes, group["rho"])
            variance = square
            if mean:
                torch._foreach_lerp_(mean, grads, 1 - group["rho"])
                variance = list(torch._foreach_addcmul(square, mean, mean, -1))
            roots = _compute_sqrt_of_sum(variance, group["epsilon"])
            if velocity:
                torch._foreach_add_(velocity, velocity, alpha=group["momentum"] - 1)
                torch._foreach_addcdiv_(velocity, grads, roots, lr)
                torch._foreach_sub_(weights, velocity)
            else:
                torch._foreach_addcdiv_(weights, grads, roots, -lr)


class Nadam(KerasOptimizer):
    """Keras's Nadam, whose momentum warms up with `0.96 ** step`.
    `torch.optim.NAdam` multiplies `step` by `momentum_decay=0.004`, a 250 times slower warmup."""

    _slots = ("mean", "square")

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        **decay_and_clipping: float | None,
    ) -> None:
        options = {"lr": lr, "betas": (beta_1, beta_2), "epsilon": epsilon, "momentum_product": 1.0}
        super().__init__(params, options, **decay_and_clipping)

    def _begin_step(self, group: Group) -> None:
        super()._begin_step(group)
        # Keras rounds neither constant here, and both of them in the update.
        momentum = _compute_momentum(group["betas"][0], 0.96, group["iterations"])
        group["momentum_product"] = group.get("momentum_product", 1.0) * momentum

    def _update(self, batch: WeightBatch, lr: float, group: Group) -> None:
        beta_1, beta_2 = map(float32, group["betas"])
        steps = group["iterations"]
        product = group["momentum_product"]
        momentum = _compute_momentum(beta_1, float32(0.96), steps)
        next_momentum = _compute_momentum(beta_1, float32(0.96), steps + 1)
        mean_factor = next_momentum / (1 - product * next_momentum)
        grad_factor = (1 - momentum) / (1 - product)
        # The bias correction of the squares is taken out of the root.
        correction = math.sqrt(1 - beta_2**steps)
        slots = batch.get_slot("mean"), batch.get_slot("square")
        chunks = batch.iter_chunks(batch.compute_magnitudes(), *slots)
        for weights, grads, magnitudes, mean, square in chunks:
            torch._foreach_lerp_(mean, grads, 1 - beta_1)
            _average_squares(square, magnitudes, beta_2)
            roots: Tensors
            if weights[0].dtype == torch.float16:  # `epsilon * correction` would underflow to 0.
                roots = torch._foreach_sqrt(square)
                torch._foreach_div_(roots, correction)
                torch._foreach_add_(roots, group["epsilon"])
                rate = lr
            else:
                roots = _add_to_sqrt(square, group["epsilon"] * correction)
                rate = lr * correction
            torch._foreach_addcdiv_(weights, mean, roots, -rate * mean_factor)
            torch._foreach_addcdiv_(weights, grads, roots, -rate * grad_factor)


def _compute_momentum(momentum: float, decay: float, steps: int) -> float:
    return momentum * (1 - 0.5 * decay**steps)


class Adamax(KerasOptimizer):
    """Keras's Adamax, which adds `epsilon` to the running maximum in the denominator.
    `torch.optim.Adamax` adds `eps` to `abs(grad)` before the maximum, and has `lr=0.002`."""

    _slots = ("mean", "largest")

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        **decay_and_clipping: float | None,
    ) -> None:
        options = {"lr": lr, "betas": (beta_1, beta_2), "epsilon": epsilon}
        super().__init__(params, options, **decay_and_clipping)

    def _update(self, batch: WeightBatch, lr: float, group: Group) -> None:
        beta_1, beta_2 = group["betas"]
        rate = lr / (1 - float32(beta_1) ** group["iterations"])
        slots = batch.get_slot("mean"), batch.get_slot("largest")
        chunks = batch.iter_chunks(batch.compute_magnitudes(order=1), *slots)
        for weights, grads, magnitudes, mean, maximum in chunks:
            torch._foreach_lerp_(mean, grads, 1 - beta_1)
            torch._foreach_add_(maximum, maximum, alpha=beta_2 - 1)
            torch._foreach_maximum_(maximum, torch._foreach_abs(magnitudes))
            torch._foreach_addcdiv_(weights, mean, _add_scalar(maximum, group["epsilon"]), -rate)


class Adagrad(KerasOptimizer):
    """Keras's Adagrad, which adds `epsilon` inside the square root and starts the sum at 0.1.
    `torch.optim.Adagrad` adds `eps` outside the root, starts the sum at 0, and has `lr=0.01`."""

    _slots = ("square_sum",)

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.001,
        initial_accumulator_value: float = 0.1,
        epsilon: float = 1e-7,
        **decay_and_clipping: float | None,
    ) -> None:
        options = {
            "lr": lr,
            "initial_accumulator_value": initial_accumulator_value,
            "epsilon": epsilon,
        }
        super().__init__(params, options, **decay_and_clipping)

    def _update(self, batch: WeightBatch, lr: float, group: Group) -> None:
        # With epsilon in the sum from the start, torch's kernel has Keras's equation.
        start = float32(group["initial_accumulator_value"]) + group["epsilon"]
        sums = batch.get_slot("square_sum", start)
        if batch.can_fuse(apply_adagrad, sums):
            apply_adagrad(batch.weights, batch.grads, sums, lr=lr)
            return
        chunks = batch.iter_chunks(batch.compute_magnitudes(), sums)
        for weights, grads, magnitudes, square_sum in chunks:
            torch._foreach_addcmul_(square_sum, magnitudes, magnitudes)
            torch._foreach_addcdiv_(weights, grads, torch._foreach_sqrt(square_sum), -lr)


class Adadelta(KerasOptimizer):
    """Keras's Adadelta. torch's differs only in its defaults: `lr=1`, `rho=0.9`, `eps=1e-6`."""

    _slots = ("grad_square", "change_square")

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.001,
        rho: float = 0.95,
        epsilon: float = 1e-7,
        **decay_and_clipping: float | None,
    ) -> None:
        super().__init__(params, {"lr": lr, "rho": rho, "epsilon": epsilon}, **decay_and_clipping)

    def _update(self, batch: WeightBatch, lr: float, group: Group) -> None:
        slots = batch.get_slot("grad_square"), batch.get_slot("change_square")
        chunks = batch.iter_chunks(batch.compute_magnitudes(), *slots)
        for weights, grads, magnitudes, grad_square, change_square in chunks:
            _average_squares(grad_square, magnitudes, group["rho"])
            factors = _compute_sqrt_of_sum(change_square, group["epsilon"])
            torch._foreach_div_(factors, _compute_sqrt_of_sum(grad_square, group["epsilon"]))
            torch._foreach_addcmul_(weights, factors, grads, -lr)
            torch._foreach_mul_(factors, magnitudes)
            _average_squares(change_square, factors, group["rho"])
