"""The mean of per-sample values over an epoch."""

from typing import Any

from parity.core.errors import InputError
from torch_side.cuda_graphs import raise_if_capturing
from torch_side.metrics.tensors import move_to_device, to_high_precision


class Mean:
    """A port of `keras.metrics.Mean`: a mean over samples, which weights each batch by its size.

        val_loss = Mean()
        for x, y in batches:
            val_loss.update(criterion(model(x), y), weight=len(x))
        val_loss.result()

    Tensors are summed without leaving their device, so `update` does not synchronize with the GPU.
    """

    def __init__(self) -> None:
        self._total: Any = 0.0
        self._weight: Any = 0.0

    def update(self, values: Any, weight: Any = None) -> None:
        """Add per-sample `values`, or a batch's mean with the batch's size as its `weight`."""
        raise_if_capturing("Mean.update()", "the totals")
        values = to_high_precision(values)
        if weight is None and values.ndim == 0:
            raise InputError(
                "values is a scalar and weight is None, which would give a mean of batch means. "
                "Pass the batch size: update(loss, weight=len(x))."
            )
        weights = to_high_precision(1.0 if weight is None else weight)
        if weights.ndim:
            weights = move_to_device(weights, values.device).reshape(-1)
        if values.ndim > 1:  # As in Keras, a row is one sample.
            values = values.flatten(1).mean(1)
        if weights.numel() not in (1, values.numel()):
            raise InputError(
                f"values has {values.numel()} samples, but weight has {weights.numel()} elements. "
                "Pass one weight, or one per sample."
            )
        self._total = self._total + (values * weights).sum()
        self._weight = self._weight + weights.sum() * (values.numel() / weights.numel())

    @property
    def weight(self) -> float:
        """The total sample weight, for `step(logs, weight=...)` in a distributed job."""
        return float(self._weight)

    def result(self) -> float:
        """Return the mean, or NaN without samples, where Keras's 0 would be the best loss."""
        return float(self._total) / self.weight if self.weight else float("nan")
