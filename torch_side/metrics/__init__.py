"""Epoch metrics as Keras computes them."""

from torch_side.metrics.auc import AUC
from torch_side.metrics.confusion import (
    F1Score,
    FalseNegatives,
    FalsePositives,
    MeanIoU,
    Precision,
    Recall,
    TrueNegatives,
    TruePositives,
)
from torch_side.metrics.mean import Mean
from torch_side.metrics.regression import R2Score, RootMeanSquaredError

__all__ = [
    "AUC",
    "F1Score",
    "FalseNegatives",
    "FalsePositives",
    "Mean",
    "MeanIoU",
    "Precision",
    "R2Score",
    "Recall",
    "RootMeanSquaredError",
    "TrueNegatives",
    "TruePositives",
]
