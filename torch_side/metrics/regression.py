"""Regression metrics that are not a mean of per-sample values."""

import math

import torch

from parity.core.errors import InputError
from torch_side.metrics.base import Metric, align_shapes


class RootMeanSquaredError(Metric):
    """A port of `keras.metrics.RootMeanSquaredError`: one root per epoch, not one per batch."""

    def _sum_batch(self, labels: torch.Tensor, predictions: torch.Tensor) -> torch.Tensor:
        labels, predictions = align_shapes(labels, predictions, broadcast=True)
        errors = (predictions.double() - labels.double()).square()
        sample_errors = errors.unsqueeze(-1).flatten(1).mean(1)
        return torch.stack([sample_errors, torch.ones_like(sample_errors)]).sum(1)

    def _compute_result(self, totals: torch.Tensor) -> torch.Tensor:
        squared_error, sample_count = totals
        return torch.sqrt(squared_error / sample_count.clamp(min=1))


class R2Score(Metric):
    """A port of `keras.metrics.R2Score`: the mean coefficient of determination of the outputs.

    An output with constant labels scores 1 if it is predicted exactly, and otherwise 0.
    Without samples the result is NaN.
    """

    _EMPTY_RESULT = math.nan

    def _sum_batch(self, labels: torch.Tensor, predictions: torch.Tensor) -> torch.Tensor:
        labels, predictions = align_shapes(labels.double(), predictions.double())
        if labels.ndim not in (1, 2):
            raise InputError(f"labels must be (batch, outputs), not {tuple(labels.shape)}.")
        terms = [torch.ones_like(labels), labels, labels.square(), (labels - predictions).square()]
        return torch.stack(terms).sum(1)

    def _compute_result(self, totals: torch.Tensor) -> torch.Tensor:
        sample_count, label_sum, square_sum, squared_error = totals
        variation = square_sum - label_sum * (label_sum / sample_count)
        scores: torch.Tensor = 1 - squared_error / variation
        is_undefined = (variation == 0) | scores.isinf()
        return scores.masked_fill(is_undefined, 0).masked_fill(squared_error == 0, 1).mean()
