"""The classes and functions that a PyTorch port uses in place of their Keras equivalents."""

from torch_side.atomic import save
from torch_side.checkpoint import ModelCheckpoint
from torch_side.initialization import init_like_keras
from torch_side.metrics import (
    AUC,
    F1Score,
    FalseNegatives,
    FalsePositives,
    Mean,
    MeanIoU,
    Precision,
    R2Score,
    Recall,
    RootMeanSquaredError,
    TrueNegatives,
    TruePositives,
)
from torch_side.normalization import BatchNormalization
from torch_side.optimizers import SGD, Adadelta, Adagrad, Adam, Adamax, AdamW, Nadam, RMSprop
from torch_side.plateau import ReduceLROnPlateau
from torch_side.recurrent import GRU, LSTM, SimpleRNN
from torch_side.stopper import EarlyStopping

__all__ = [
    "AUC",
    "GRU",
    "LSTM",
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "BatchNormalization",
    "EarlyStopping",
    "F1Score",
    "FalseNegatives",
    "FalsePositives",
    "Mean",
    "MeanIoU",
    "ModelCheckpoint",
    "Nadam",
    "Precision",
    "R2Score",
    "RMSprop",
    "Recall",
    "ReduceLROnPlateau",
    "RootMeanSquaredError",
    "SimpleRNN",
    "TrueNegatives",
    "TruePositives",
    "init_like_keras",
    "save",
]
