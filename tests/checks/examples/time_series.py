"""Example ports that forecast, classify and reconstruct time series."""

import keras
import numpy as np
from keras import layers
from torch import nn
from torch.nn import functional

import torch_side
from tests.checks.examples.common import (
    build_port_arguments,
    compute_accuracy,
    freeze_second_biases,
    seed_frameworks,
)


def build_weather_lstm(faulty):
    """Build an LSTM forecaster on float64 windows, with EarlyStopping and ModelCheckpoint.

    Fault: the head reads the first time step, not the last.
    """
    rng = seed_frameworks(1)
    series = np.sin(np.arange(150)[:, None] / [3, 5, 7, 11]) + rng.normal(0, 0.1, (150, 4))

    def build_windows(part):
        return keras.utils.timeseries_dataset_from_array(
            part[:-1], part[10:, :1], sequence_length=10, batch_size=16
        )

    inputs = keras.Input((10, 4))
    original = keras.Model(inputs, layers.Dense(1)(layers.LSTM(12)(inputs)))
    original.compile(keras.optimizers.Adam(0.002), "mse")

    class Forecaster(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(4, 12, batch_first=True)
            self.head = nn.Linear(12, 1)

        def forward(self, x):
            states, _ = self.lstm(x)
            return self.head(states[:, 0 if faulty else -1])

    model = torch_side.init_like_keras(Forecaster())
    freeze_second_biases(model.lstm)

    def compute_logs(x, y):
        return {"loss": functional.mse_loss(model(x), y)}

    return {
        "keras_model": original,
        **build_port_arguments(model, torch_side.Adam(model.parameters(), lr=0.002), compute_logs),
        "train": build_windows(series[:100]),
        "validation": build_windows(series[100:]),
        "epochs": 3,
        "callbacks": [
            keras.callbacks.EarlyStopping(patience=2),
            keras.callbacks.ModelCheckpoint(
                "best.weights.h5", save_best_only=True, save_weights_only=True
            ),
        ],
    }


def build_sensor_convnet(faulty):
    """Build a fully convolutional classifier, with validation_split and ReduceLROnPlateau.

    Fault: the global pooling takes the maximum, not the average.
    """
    rng = seed_frameworks(2)
    y = rng.integers(0, 3, 110)
    x = np.sin(np.arange(24) / (y[:, None] + 1))[..., None] + rng.normal(0, 0.5, (110, 24, 1))

    inputs = h = keras.Input((24, 1))
    for _ in range(2):
        h = layers.Conv1D(8, 3, padding="same", use_bias=False)(h)
        h = layers.ReLU()(layers.BatchNormalization()(h))
    outputs = layers.Dense(3, activation="softmax")(layers.GlobalAveragePooling1D()(h))
    original = keras.Model(inputs, outputs)
    original.compile(
        "adam", "sparse_categorical_crossentropy", metrics=["sparse_categorical_accuracy"]
    )

    def build_block(channels):
        convolution = nn.Conv1d(channels, 8, 3, padding="same", bias=False)
        return nn.Sequential(convolution, torch_side.BatchNormalization(8), nn.ReLU())

    pool = nn.AdaptiveMaxPool1d(1) if faulty else nn.AdaptiveAvgPool1d(1)
    model = nn.Sequential(build_block(1), build_block(8), pool, nn.Flatten(), nn.Linear(8, 3))
    torch_side.init_like_keras(model)
    optimizer = torch_side.Adam(model.parameters())
    settings = {"factor": 0.5, "patience": 1, "min_delta": 0.1, "min_lr": 1e-4}
    plateau = torch_side.ReduceLROnPlateau(optimizer, **settings)

    def compute_logs(x, y):
        logits = model(x.transpose(1, 2))
        return {
            "loss": functional.cross_entropy(logits, y),
            "sparse_categorical_accuracy": compute_accuracy(logits, y),
        }

    port_arguments = build_port_arguments(model, optimizer, compute_logs)

    def validate(batches):
        logs = port_arguments["validate"](batches)
        plateau.step(logs)
        return logs

    return {
        "keras_model": original,
        **port_arguments,
        "validate": validate,
        "train": (x, y),
        "validation": None,
        "validation_split": 0.2,
        "batch_size": 16,
        "epochs": 3,
        "callbacks": [keras.callbacks.ReduceLROnPlateau(**settings)],
    }


def build_anomaly_autoencoder(faulty):
    """Build an autoencoder of strided and transposed 1D convolutions, all with "same" padding.

    Fault: a strided convolution is padded evenly, where Keras pads more on the right.
    """
    rng = seed_frameworks(3)
    series = np.sin(np.arange(115) / 4) + rng.normal(0, 0.2, 115)
    x = np.stack([series[start : start + 16, None] for start in range(100)]).astype("float32")

    original = keras.Sequential(
        [
            keras.Input((16, 1)),
            layers.Conv1D(8, 7, strides=2, padding="same", activation="relu"),
            layers.Dropout(0.2),
            layers.Conv1D(4, 7, strides=2, padding="same", activation="relu"),
            layers.Conv1DTranspose(4, 7, strides=2, padding="same", activation="relu"),
            layers.Conv1DTranspose(1, 7, strides=2, padding="same"),
        ]
    )
    original.compile(keras.optimizers.Adam(0.001), "mse")

    class Autoencoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.down1 = nn.Conv1d(1, 8, 7, stride=2)
            self.dropout = nn.Dropout(0.2)
            self.down2 = nn.Conv1d(8, 4, 7, stride=2)
            self.up1 = nn.ConvTranspose1d(4, 4, 7, stride=2, padding=2)
            self.up2 = nn.ConvTranspose1d(4, 1, 7, stride=2, padding=2)

        def forward(self, x):
            padding = (3, 3) if faulty else (2, 3)
            x = self.down1(functional.pad(x.transpose(1, 2), padding)).relu()
            x = self.down2(functional.pad(self.dropout(x), padding)).relu()
            x = self.up1(x)[..., :-1].relu()
            return self.up2(x)[..., :-1].transpose(1, 2)

    model = torch_side.init_like_keras(Autoencoder())

    def compute_logs(x, y):
        return {"loss": functional.mse_loss(model(x), y)}

    return {
        "keras_model": original,
        **build_port_arguments(model, torch_side.Adam(model.parameters()), compute_logs),
        "train": (x, x),
        "validation": None,
        "validation_split": 0.1,
        "batch_size": 16,
        "epochs": 2,
        "callbacks": [keras.callbacks.EarlyStopping(patience=5, mode="min")],
    }


def build_patient_visits_gru(faulty):
    """Build a masked GRU with Nadam, fed zero-padded sequences by infinite generators.

    Fault: the mask is lost, so the state is read after the padding.
    """
    seed_frameworks(4)

    def generate_visits(seed):
        rng = np.random.default_rng(seed)
        while True:
            x = rng.normal(size=(12, 8, 5)).astype("float32")
            x[np.arange(8) >= rng.integers(2, 9, (12, 1))] = 0
            yield x, (x[..., :1].sum(1) > 0).astype("float32")

    original = keras.Sequential(
        [
            keras.Input((8, 5)),
            layers.Masking(),
            layers.GRU(10),
            layers.Dense(1, activation="sigmoid"),
        ]
    )
    original.compile(keras.optimizers.Nadam(0.002), "binary_crossentropy")

    class Readmission(nn.Module):
        def __init__(self):
            super().__init__()
            self.gru = nn.GRU(5, 10, batch_first=True)
            self.head = nn.Linear(10, 1)

        def forward(self, x):
            lengths = (x != 0).any(-1).sum(1)
            states, _ = self.gru(x)
            return self.head(states[:, -1] if faulty else states[range(len(x)), lengths - 1])

    model = torch_side.init_like_keras(Readmission())

    def compute_logs(x, y):
        return {"loss": functional.binary_cross_entropy_with_logits(model(x), y)}

    return {
        "keras_model": original,
        **build_port_arguments(model, torch_side.Nadam(model.parameters(), lr=0.002), compute_logs),
        "train": generate_visits(0),
        "validation": generate_visits(1),
        "steps_per_epoch": 6,
        "validation_steps": 2,
        "epochs": 2,
    }
