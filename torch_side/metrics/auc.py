"""The area under the ROC or precision-recall curve, as Keras approximates it."""

from typing import Any

import torch

from parity.core.errors import InputError
from parity.stopping.settings import validate_integer
from torch_side.cuda_graphs import raise_if_capturing
from torch_side.metrics.tensors import convert_to_tensor, move_to_device

_OUT_OF_RANGE = "probabilities must be between 0 and 1. Apply sigmoid() to logits."


class AUC:
    """A port of `keras.metrics.AUC`: the area under a curve sampled at evenly spaced thresholds.

    scikit-learn and torchmetrics compute the exact area, which is close to Keras's value but may
    rank two epochs differently.

        val_auc = AUC()
        for x, y in batches:
            val_auc.update(y, model(x).sigmoid())
        val_auc.result()

    CUDA probabilities are counted on their device, so `update` does not synchronize with the GPU.
    A CUDA probability outside [0, 1] therefore raises `InputError` in `result`, not in `update`.

    Args:
        num_thresholds: the number of thresholds from 0 to 1.
        curve: "ROC", or "PR" for precision against recall.
    """

    def __init__(self, num_thresholds: int = 200, curve: str = "ROC") -> None:
        self._thresholds = validate_integer("num_thresholds", num_thresholds, least=2)
        if curve not in ("ROC", "PR"):
            raise InputError(f"curve must be 'ROC' or 'PR', not {curve!r}.")
        self._curve = curve
        self._counts: dict[torch.device, torch.Tensor] = {}
        """A histogram per device: negative samples and then positive samples, binned by the highest
        threshold that their probability exceeds. The last bin counts values outside [0, 1]."""

    def update(self, labels: Any, probabilities: Any) -> None:
        """Add a batch of binary `labels` and the predicted `probabilities` of label 1."""
        raise_if_capturing("AUC.update()", "the counts")
        scores = convert_to_tensor(probabilities).flatten().float()
        if not scores.is_cuda:
            scores = scores.cpu()
        is_positive = move_to_device(convert_to_tensor(labels).flatten() != 0, scores.device)
        if len(is_positive) != len(scores):
            raise InputError(
                f"labels has length {len(is_positive)}, but probabilities has {len(scores)}. "
                "Pass one probability per label."
            )
        is_out_of_range = (scores < 0) | (scores > 1)
        if scores.is_cpu and is_out_of_range.any():
            raise InputError(_OUT_OF_RANGE)
        exceeded = (scores * (self._thresholds - 1)).ceil().nan_to_num().long() - 1
        bins = exceeded.clamp(min=0).add(is_positive, alpha=self._thresholds)
        bins.masked_fill_(is_out_of_range, 2 * self._thresholds)
        counts = self._counts.get(bins.device)
        if counts is None:
            counts = bins.new_zeros(2 * self._thresholds + 1)
        # `bincount` would synchronize. In-place addition would fail after `inference_mode`.
        self._counts[bins.device] = counts.index_add(0, bins, torch.ones_like(bins))

    def result(self) -> float:
        """Return the area under the curve, or 0 as in Keras if a required class has no samples."""
        counts = torch.zeros(2 * self._thresholds + 1, dtype=torch.float64, device="cpu")
        for device_counts in self._counts.values():
            counts += device_counts.cpu()
        if counts[-1]:
            raise InputError(_OUT_OF_RANGE)
        false_positives, true_positives = counts[:-1].view(2, -1).flip(1).cumsum(1)
        if self._curve == "ROC":
            area = torch.trapezoid(true_positives, false_positives) / false_positives[-1]
        else:
            area = _integrate_precision(true_positives, true_positives + false_positives)
        return float((area / true_positives[-1]).nan_to_num())


def _integrate_precision(true_positives: torch.Tensor, predicted: torch.Tensor) -> torch.Tensor:
    """Integrate precision over `true_positives`, with `predicted` linear between thresholds."""
    increments = true_positives.diff()
    slope = (increments / predicted.diff()).nan_to_num()
    intercept = true_positives[:-1] - slope * predicted[:-1]
    growth = torch.where(predicted[:-1] > 0, predicted[1:] / predicted[:-1], 1)
    return (slope * (increments + intercept * growth.log())).sum()
