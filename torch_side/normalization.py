"""Batch normalization with Keras's statistics."""

import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from parity.core.errors import InputError
from torch_side.cuda_graphs import raise_if_capturing


# torch's tools, such as `update_bn`, detect a batch normalization by this base class.
class BatchNormalization(_BatchNorm):
    """A port of `keras.layers.BatchNormalization`, over dimension 1 of an input of any rank.

    `nn.BatchNorm*d` differs in three ways: its running variance is unbiased, its `momentum` is the
    weight of the new batch (0.01 corresponds to Keras's 0.99), and its `eps` defaults to 1e-5.

    Args:
        num_features: the size of dimension 1.
        momentum: the fraction of the running statistics that is kept. `None` averages all batches.
        epsilon: the constant that is added to the variance.
        center: whether the layer has a `bias` parameter.
        scale: whether the layer has a `weight` parameter.
        synchronized: whether batch statistics are computed over all `torch.distributed` ranks.
    """

    running_mean: Tensor
    running_var: Tensor
    synchronized = False
    track_running_stats = True
    num_batches_tracked: Any = 0
    """The number of training batches seen while `momentum` is `None`. Not in the state dict."""

    def __init__(
        self,
        num_features: int,
        momentum: float | None = 0.99,
        epsilon: float = 1e-3,
        center: bool = True,
        scale: bool = True,
        synchronized: bool = False,
    ) -> None:
        nn.Module.__init__(self)
        self.num_features = num_features
        self.momentum = momentum
        self.epsilon = epsilon
        self.synchronized = synchronized
        self.register_parameter("weight", nn.Parameter(torch.ones(num_features)) if scale else None)
        self.register_parameter("bias", nn.Parameter(torch.zeros(num_features)) if center else None)
        self.register_buffer("running_mean", torch.zeros(num_features))
        self.register_buffer("running_var", torch.ones(num_features))

    @property
    def eps(self) -> float:
        return self.epsilon

    @eps.setter
    def eps(self, value: float) -> None:
        self.epsilon = value

    @property
    def affine(self) -> bool:  # type: ignore[override]
        # `convert_sync_batchnorm` has no hook, but reads `affine`. It would interpret `momentum`
        # as torch's, which is `1 - momentum`.
        if sys._getframe(1).f_code.co_name == "convert_sync_batchnorm":
            raise InputError(
                "convert_sync_batchnorm would give torch_side.BatchNormalization torch's "
                "statistics. Build it with synchronized=True instead."
            )
        return self.weight is not None and self.bias is not None

    def reset_running_stats(self) -> None:
        self.running_mean.zero_()
        self.running_var.fill_(1)
        self.num_batches_tracked = 0

    def reset_parameters(self) -> None:
        self.reset_running_stats()
        if self.weight is not None:
            nn.init.ones_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim < 2 or x.shape[1] != self.num_features:
            raise InputError(
                f"x has shape {tuple(x.shape)}, expected size {self.num_features} in dimension 1."
            )
        mean = self.running_mean
        variance = self.running_var
        if not self.training:
            return self._normalize(x, mean, variance, 0.0)
        if self.synchronized and dist.is_initialized():
            return self._normalize_across_ranks(x)
        count = x.numel() // self.num_features
        if not count:
            return self._normalize(x, None, None, 0.0)
        rate = self._compute_update_rate()
        variance_update = torch.zeros_like(variance)
        if count == 1:
            mean.lerp_(x.detach().reshape(-1).to(mean.dtype), rate)
            # A single sample equals the mean. torch's kernel would leave rounding noise.
            output = self._normalize(x * 0, None, None, 0.0)
        else:
            output = self._normalize(x, mean, variance_update, rate)
        # The kernel has put the unbiased variance into `variance_update`.
        variance.add_(variance, alpha=-rate).add_(variance_update, alpha=(count - 1) / count)
        return output

    def extra_repr(self) -> str:
        return f"{self.num_features}, momentum={self.momentum}, epsilon={self.epsilon}"

    def _normalize(
        self, x: Tensor, mean: Tensor | None, variance: Tensor | None, rate: float
    ) -> Tensor:
        use_cudnn = x.is_cuda and torch.backends.cudnn.enabled
        # `F.batch_norm` rejects a batch of one sample, which Keras accepts.
        return torch.batch_norm(
            x, self.weight, self.bias, mean, variance, self.training, rate, self.epsilon, use_cudnn
        )

    def _compute_update_rate(self) -> float:
        if not self.track_running_stats:
            return 0.0
        if self.momentum is not None:
            return 1 - self.momentum
        raise_if_capturing("BatchNormalization(momentum=None)", "the batch count")
        self.num_batches_tracked += 1
        return 1 / float(self.num_batches_tracked)

    def _normalize_across_ranks(self, x: Tensor) -> Tensor:
        values = x.movedim(1, -1).to(self.running_var.dtype)
        rows = values.reshape(-1, self.num_features)
        count = _sum_over_ranks(rows.new_full((), len(rows)))
        mean = _sum_over_ranks(rows.sum(0)) / count.clamp(min=1)
        variance = _sum_over_ranks((rows - mean).square().sum(0)) / count.clamp(min=1)
        rate = self._compute_update_rate() * count.clamp(max=1)
        self.running_mean.lerp_(mean.detach(), rate)
        self.running_var.lerp_(variance.detach(), rate)
        output: Tensor = (values - mean) * torch.rsqrt(variance + self.epsilon)
        if self.weight is not None:
            output = output * self.weight
        if self.bias is not None:
            output = output + self.bias
        return output.movedim(-1, 1).to(x.dtype)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        """Load `state_dict`, ignoring the `num_batches_tracked` key that `nn.BatchNorm*d` saves."""
        state_dict.pop(f"{prefix}num_batches_tracked", None)
        nn.Module._load_from_state_dict(self, state_dict, prefix, *args)


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, local: Tensor) -> Tensor:
        total = local.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> Tensor:
        return _SumOverRanks.forward(context, grads[0])


_sum_over_ranks: Callable[[Tensor], Tensor] = _SumOverRanks.apply
