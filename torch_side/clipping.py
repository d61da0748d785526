"""Keras's `clipnorm`, `global_clipnorm` and `clipvalue`, applied without modifying `.grad`."""

from collections import defaultdict
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from parity.core.errors import InputError
from torch_side import cuda_fast_paths, fsdp, sparse
from torch_side.weights import is_sharded

OPTIONS = ("clipnorm", "clipvalue", "global_clipnorm")

Group = dict[str, Any]
Shards = dict[Any, list[Tensor]]
"""The parameters that `FullyShardedDataParallel` shards, by process group.

Unlike the norm of a DTensor, their squared norms must be summed over the ranks explicitly.
"""


class Clipping:
    """Clips the gradients of one optimizer step, using norms that are computed once."""

    def __init__(self, groups: list[Group], shards: Shards) -> None:
        self._squares: dict[Tensor, Tensor] = {}
        if any(group["clipnorm"] or group["global_clipnorm"] for group in groups):
            self._squares = _compute_squared_norms(groups, shards)
        if self._squares and any(group["global_clipnorm"] for group in groups):
            device = next(iter(self._squares.values())).device
            squares = [_to_full_tensor(square).to(device) for square in self._squares.values()]
            self._global_norm = torch.stack(squares).sum().sqrt()

    def clip_gradients(
        self, parameters: list[Tensor], grads: list[Tensor], group: Group
    ) -> list[Tensor]:
        """Return clipped copies of `grads`, which must have one type, device and dtype."""
        first = grads[0]
        if limit := group["clipnorm"]:
            if any(hasattr(parameter, "_is_flat_param") for parameter in parameters):
                raise InputError(
                    "clipnorm limits each weight separately, but FullyShardedDataParallel has "
                    "flattened them into one parameter. Pass it use_orig_params=True."
                )
            squares = [self._squares[parameter] for parameter in parameters]
            if _can_batch_on_cuda(first):
                factors = _compute_factor(torch.stack(squares).sqrt(), limit)
                return list(torch._foreach_mul(grads, factors.unbind()))
            pairs = zip(grads, squares, strict=True)
            return [grad * _compute_factor(square.sqrt(), limit) for grad, square in pairs]
        if limit := group["global_clipnorm"]:
            # Zero times an infinite norm makes every gradient NaN, as in Keras.
            factor = _compute_factor(self._global_norm, limit) + 0 * self._global_norm
            if _can_batch_on_cuda(first):
                return list(torch._foreach_mul(grads, factor.to(first)))
            return [grad.mul(factor.to(first.device)) for grad in grads]
        if limit := group["clipvalue"]:
            return [grad.clamp(-limit, limit) for grad in grads]
        return grads


def get_parameters(groups: list[Group]) -> list[Tensor]:
    return [parameter for group in groups for parameter in group["params"]]


def find_shards(groups: list[Group]) -> Shards:
    flattened = [param for param in get_parameters(groups) if fsdp.is_flattened(param)]
    owners: dict[Tensor, Any] = {}
    for wrapper in reversed(fsdp.find_wrappers(flattened)):
        owners |= dict.fromkeys(wrapper.parameters(), wrapper)
    shards = defaultdict(list)
    for parameter in flattened:
        if owners[parameter].sharding_strategy.name != "NO_SHARD":
            shards[owners[parameter].process_group].append(parameter)
    return shards


def _compute_squared_norms(groups: list[Group], shards: Shards) -> dict[Tensor, Tensor]:
    squares: dict[Tensor, Tensor] = {}
    cuda_batches: dict[Any, dict[Tensor, Tensor]] = defaultdict(dict)
    for parameter in get_parameters(groups):
        if parameter.grad is None:
            continue
        grad = sparse.get_values(parameter.grad)
        if _can_batch_on_cuda(grad) and not grad.is_complex() and grad.numel():
            cuda_batches[grad.device, _get_norm_dtype(grad), grad.dtype][parameter] = grad
        else:
            squares[parameter] = _compute_squared_norm(grad)
    for (_, norm_dtype, _), grads in cuda_batches.items():
        norms = torch._foreach_norm(list(grads.values()), dtype=norm_dtype)
        squares.update(zip(grads, torch.stack(norms).square().unbind(), strict=True))
    for process_group, parameters in shards.items():
        # A rank that holds no shard of a weight has no gradient for it.
        zeros = [shard.new_zeros((), dtype=_get_norm_dtype(shard)) for shard in parameters]
        totals = torch.stack(list(map(squares.get, parameters, zeros)))
        dist.all_reduce(totals, group=process_group)
        squares.update(zip(parameters, totals, strict=True))
    return squares


def _can_batch_on_cuda(tensor: Tensor) -> bool:
    return tensor.is_cuda and type(tensor) is Tensor and cuda_fast_paths.enabled


def _compute_factor(norm: Tensor, limit: float) -> Tensor:
    factor: Tensor = limit / norm.clamp(min=limit)
    return factor


def _to_full_tensor(scalar: Any) -> Tensor:
    """Return `scalar` as a regular tensor, because torch cannot add a DTensor to a tensor."""
    tensor: Tensor = scalar.full_tensor() if is_sharded(scalar) else scalar
    return tensor


def _compute_squared_norm(grad: Tensor) -> Tensor:
    return (grad.abs() if grad.is_complex() else grad).to(_get_norm_dtype(grad)).square().sum()


def _get_norm_dtype(tensor: Tensor) -> torch.dtype:
    """Return the dtype for the norm of `tensor`: at least float32, as 256**2 overflows float16."""
    return torch.promote_types(tensor.dtype.to_real(), torch.float32)
