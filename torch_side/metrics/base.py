"""The base class of the metrics that are a function of sums over the batches."""

from abc import ABC, abstractmethod
from typing import Any

import torch

from parity.core.errors import InputError
from torch_side.cuda_graphs import raise_if_capturing
from torch_side.metrics.tensors import convert_to_tensor, move_to_device


class Metric(ABC):
    """A metric whose totals stay on the device of the predictions until `result` is called."""

    _EMPTY_RESULT = 0.0

    def __init__(self) -> None:
        self._totals: dict[torch.device, torch.Tensor] = {}

    def update(self, labels: Any, predictions: Any) -> None:
        """Add a batch of `labels` and `predictions`, which are probabilities for a classifier."""
        raise_if_capturing(f"{type(self).__name__}.update()", "the totals")
        predictions = convert_to_tensor(predictions)
        if not predictions.is_cuda:
            predictions = predictions.cpu()  # MPS has no float64.
        labels = move_to_device(convert_to_tensor(labels), predictions.device)
        totals = self._sum_batch(labels, predictions)
        # In-place addition would fail after `inference_mode`.
        self._totals[totals.device] = self._totals.get(totals.device, 0) + totals

    def result(self) -> float:
        """Return the metric over all batches."""
        if not self._totals:
            return self._EMPTY_RESULT
        totals = torch.stack([totals.cpu() for totals in self._totals.values()])
        return float(self._compute_result(totals.double().sum(0)))

    @abstractmethod
    def _sum_batch(self, labels: torch.Tensor, predictions: torch.Tensor) -> torch.Tensor:
        """Return the totals of one batch, without synchronizing."""

    @abstractmethod
    def _compute_result(self, totals: torch.Tensor) -> torch.Tensor:
        """Return the metric for the float64 `totals` of all batches."""


def align_shapes(
    labels: torch.Tensor, predictions: torch.Tensor, broadcast: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return `labels` and `predictions` with equal rank, by Keras's rule for a last axis of 1.

    The shapes must then be equal or, with `broadcast`, broadcastable.
    """
    aligned = _match_rank(labels, predictions), _match_rank(predictions, labels)
    shapes = [tensor.shape for tensor in aligned]
    if len(shapes[0]) != len(shapes[1]) or not all(
        sizes[0] == sizes[1] or (broadcast and 1 in sizes) for sizes in zip(*shapes, strict=True)
    ):
        raise InputError(
            f"labels has shape {tuple(labels.shape)}, but predictions has shape "
            f"{tuple(predictions.shape)}. Pass one label per prediction, one-hot for classes."
        )
    return aligned


def _match_rank(tensor: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    if tensor.ndim == 1 and other.shape[1:] == (1,):
        return tensor.unsqueeze(1)
    return tensor.squeeze(-1) if tensor.ndim - 1 == other.ndim != 1 else tensor
