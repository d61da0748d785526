"""Classification metrics that are a function of the confusion matrix."""

import math

import torch

from parity.core.errors import InputError
from parity.stopping.settings import validate_finite, validate_integer
from torch_side.choices import validate_choice
from torch_side.metrics.base import Metric, align_shapes

_EPSILON = 1e-7
"""The default of `keras.config.epsilon()`."""


class _BinaryMetric(Metric):
    """A metric of one 2x2 confusion matrix over all elements, indexed by label and prediction.

    Args:
        thresholds: the probability above which a prediction is positive. The default is 0.5, or
            no threshold with `top_k`.
        top_k: if set, only the `top_k` highest predictions along the last axis can be positive.
        class_id: if set, only this index of the last axis is counted.
    """

    def __init__(
        self, thresholds: float | None = None, top_k: int | None = None, class_id: int | None = None
    ) -> None:
        super().__init__()
        default = 0.5 if top_k is None else -math.inf
        self._threshold = default if thresholds is None else _validate_threshold(thresholds)
        self._top_k = None if top_k is None else validate_integer("top_k", top_k, least=1)
        self._class_id = class_id

    def _sum_batch(self, labels: torch.Tensor, predictions: torch.Tensor) -> torch.Tensor:
        labels, predictions = align_shapes(labels != 0, predictions.float())
        is_positive = predictions > self._threshold
        if self._top_k is not None:
            # Keras breaks ties by the lower index, which `topk` does not guarantee.
            ranks = predictions.argsort(descending=True, stable=True).argsort()
            is_positive &= ranks < self._top_k
        if self._class_id is not None:
            if labels.ndim < 2 or not -labels.shape[-1] <= self._class_id < labels.shape[-1]:
                raise InputError(
                    f"class_id={self._class_id} is not a column of predictions, which has shape "
                    f"{tuple(labels.shape)}. Pass predictions of shape (batch, classes)."
                )
            labels = labels.select(-1, self._class_id)
            is_positive = is_positive.select(-1, self._class_id)
        return _count_outcomes(labels.flatten(), is_positive.flatten())


class TruePositives(_BinaryMetric):
    """A port of `keras.metrics.TruePositives`, with one threshold."""

    def _compute_result(self, totals: torch.Tensor) -> torch.Tensor:
        return totals[1, 1]


class FalsePositives(_BinaryMetric):
    """A port of `keras.metrics.FalsePositives`, with one threshold."""

    def _compute_result(self, totals: torch.Tensor) -> torch.Tensor:
        return totals[0, 1]


class TrueNegatives(_BinaryMetric):
    """A port of `keras.metrics.TrueNegatives`, with one threshold."""

    def _compute_result(self, totals: torch.Tensor) -> torch.Tensor:
        return totals[0, 0]


class FalseNegatives(_BinaryMetric):
    """A port of `keras.metrics.FalseNegatives`, with one threshold."""

    def _compute_result(self, totals: torch.Tensor) -> torch.Tensor:
        return totals[1, 0]


class Precision(_BinaryMetric):
    """A port of `keras.metrics.Precision`, with one threshold. Without positives it is 0."""

    def _compute_result(self, totals: torch.Tensor) -> torch.Tensor:
        return totals[1, 1] / totals[:, 1].sum().clamp(min=1)


class Recall(_BinaryMetric):
    """A port of `keras.metrics.Recall`, with one threshold. Without positive labels it is 0."""

    def _compute_result(self, totals: torch.Tensor) -> torch.Tensor:
        return totals[1, 1] / totals[1].sum().clamp(min=1)


class F1Score(Metric):
    """A port of `keras.metrics.F1Score`, for labels and predictions of shape (batch, classes).

    Args:
        average: "micro", "macro" or "weighted". `None` is valid only for a single class, because
            Keras then returns a score for each class.
        threshold: the probability above which a prediction is positive. By default, the highest
            prediction of each sample is positive, unless it is 0.
    """

    def __init__(self, average: str | None = None, threshold: float | None = None) -> None:
        super().__init__()
        validate_choice("average", average, (None, "micro", "macro", "weighted"))
        self._average = average
        self._threshold = None if threshold is None else _validate_threshold(threshold)

    def _sum_batch(self, labels: torch.Tensor, predictions: torch.Tensor) -> torch.Tensor:
        labels, predictions = align_shapes(labels, predictions.float())
        if labels.ndim != 2:
            raise InputError(f"predictions must be (batch, classes), not {tuple(labels.shape)}.")
        if self._average is None and labels.shape[1] > 1:
            raise InputError(
                f"average=None would give {labels.shape[1]} scores, but result() returns one. "
                "Pass average='micro', 'macro' or 'weighted'."
            )
        if self._threshold is not None:
            return _count_outcomes(labels, predictions > self._threshold)
        is_highest = predictions >= predictions.amax(1, keepdim=True)
        return _count_outcomes(labels, is_highest & (predictions.abs() > 1e-9))

    def _compute_result(self, totals: torch.Tensor) -> torch.Tensor:
        if self._average == "micro":
            totals = totals.sum(-1)
        support = totals[1].sum(0)
        precision = totals[1, 1] / (totals[:, 1].sum(0) + _EPSILON)
        recall = totals[1, 1] / (support + _EPSILON)
        scores = 2 * precision * recall / (precision + recall + _EPSILON)
        if self._average == "weighted":
            return (scores * support).sum() / (support.sum() + _EPSILON)
        return scores.mean()


class MeanIoU(Metric):
    """A port of `keras.metrics.MeanIoU`: the mean intersection over union of the classes present.

    As in Keras, class indices are truncated to integers, and those out of range are not counted.

    Args:
        num_classes: the number of classes.
        ignore_class: a label whose elements are not counted.
        sparse_y_true: whether the labels are class indices. Otherwise they are scores along `axis`.
        sparse_y_pred: the same for the predictions.
        axis: the class axis of scores.
    """

    def __init__(
        self,
        num_classes: int,
        *,
        ignore_class: int | None = None,
        sparse_y_true: bool = True,
        sparse_y_pred: bool = True,
        axis: int = -1,
    ) -> None:
        super().__init__()
        self._class_count = validate_integer("num_classes", num_classes, least=1)
        self._ignored_class = ignore_class
        self._has_sparse_labels = sparse_y_true
        self._has_sparse_predictions = sparse_y_pred
        self._axis = axis

    def _sum_batch(self, labels: torch.Tensor, predictions: torch.Tensor) -> torch.Tensor:
        if not self._has_sparse_labels:
            labels = labels.float().argmax(self._axis)
        if not self._has_sparse_predictions:
            predictions = predictions.argmax(self._axis)
        labels, predictions = align_shapes(labels.flatten().long(), predictions.flatten().long())
        size = self._class_count
        is_counted = (labels.minimum(predictions) >= 0) & (labels.maximum(predictions) < size)
        if self._ignored_class is not None:
            is_counted &= labels != self._ignored_class
        cells = (labels * size + predictions) * is_counted
        return cells.new_zeros(size**2).index_add(0, cells, is_counted.long()).view(size, size)

    def _compute_result(self, totals: torch.Tensor) -> torch.Tensor:
        union = totals.sum(0) + totals.sum(1) - totals.diag()
        return (totals.diag() / (union + _EPSILON)).sum() / (union.count_nonzero() + _EPSILON)


def _count_outcomes(labels: torch.Tensor, is_positive: torch.Tensor) -> torch.Tensor:
    """Sum the 2x2 confusion matrices over axis 0. A fractional label is split between the rows."""
    labels, predicted = labels.double(), is_positive.double()
    rows, columns = torch.stack([1 - labels, labels]), torch.stack([1 - predicted, predicted])
    return (rows.unsqueeze(1) * columns).sum(2)


def _validate_threshold(threshold: float) -> float:
    if not 0 <= validate_finite("The threshold", threshold) <= 1:
        raise InputError(f"The threshold must be between 0 and 1, not {threshold!r}.")
    return float(threshold)
