"""Small trainable problems. Each covers a different source of mismatch between frameworks."""

from pathlib import Path

import numpy as np

from parity.core.arrays import Array
from parity.protocol.layers import (
    Activation,
    BatchNormalization,
    Conv2D,
    Dense,
    Dropout,
    Flatten,
    MaxPooling2D,
)
from parity.protocol.problem import Problem

_RELU = Activation("relu")


def build_quadratic(seed: int | None) -> Problem:
    """Build a network that overfits ten noisy samples of x², validated on noise-free samples."""
    with np.load(Path(__file__).with_name("quadratic.npz")) as file:
        arrays = dict(file)
    if seed is not None:
        rng = _make_rng(seed)
        arrays["y"] = _to_float32(arrays["x"] ** 2 + 0.3 * rng.randn(10, 1))
        for index, fan_in in enumerate((1, 32, 32)):
            for name in (f"kernel_{index}", f"bias_{index}"):  # nn.Linear's initialization.
                arrays[name] = _to_float32(rng.uniform(-1, 1, arrays[name].shape) / np.sqrt(fan_in))
    return Problem(
        "quadratic",
        train=(arrays["x"], arrays["y"]),
        validation=(arrays["x_val"], arrays["y_val"]),
        layers=[Dense(32), _RELU, Dense(32), _RELU, Dense(1)],
        weights=[arrays[f"{kind}_{index}"] for index in range(3) for kind in ("kernel", "bias")],
        loss="mse",
        optimizer_options={"learning_rate": 0.01},
        epochs=300,
        seed=seed or 0,
    )


def build_diverging(seed: int | None) -> Problem:
    """Build a float32-only problem whose loss overflows within three epochs."""
    return Problem(
        "diverging",
        train=(np.arange(100).reshape(5, 20), np.zeros(5)),
        validation=None,
        layers=[Dense(10)],
        loss="mse",
        optimizer="SGD",
        batch_size=1,
        epochs=10,
        float32_only=True,
        seed=seed or 0,
    )


def build_classifier(seed: int | None) -> Problem:
    """Build a classifier with dropout, batch normalization, weight decay and partial batches."""
    rng = _make_rng(seed)
    centres = rng.randn(3, 12) * 0.55
    y = rng.randint(3, size=220)
    x = _to_float32(centres[y] + rng.randn(220, 12))
    return Problem(
        "classifier",
        train=(x[:110], y[:110]),
        validation=(x[110:], y[110:]),
        layers=[Dense(32), BatchNormalization(momentum=0.9), _RELU, Dropout(0.25), Dense(3)],
        loss="crossentropy",
        optimizer_options={"learning_rate": 0.01, "weight_decay": 0.02},
        epochs=30,
        seed=seed or 0,
    )


def build_convnet(seed: int | None) -> Problem:
    """Build an RMSprop convnet that classifies noisy images by a horizontal or vertical bar."""
    rng = _make_rng(seed)
    x = rng.randn(150, 8, 6, 2)
    y = rng.randint(2, size=150)
    for image, is_horizontal, line in zip(x, y, rng.randint(6, size=150), strict=True):
        if is_horizontal:
            image[line] += 1.5
        else:
            image[:, line] += 1.5
    return Problem(
        "convnet",
        train=(_to_float32(x[:90]), y[:90]),
        validation=(_to_float32(x[90:]), y[90:]),
        layers=[
            Conv2D(6, 3, "same"),
            _RELU,
            MaxPooling2D(),
            Conv2D(8, 2),
            _RELU,
            Flatten(),
            Dense(2),
        ],
        loss="crossentropy",
        optimizer="RMSprop",
        optimizer_options={"learning_rate": 0.01},
        epochs=25,
        seed=seed or 0,
    )


def build_plateau(seed: int | None) -> Problem:
    """Build an SGD problem with momentum, whose high learning rate `ReduceLROnPlateau` reduces."""
    rng = _make_rng(seed)
    x = rng.uniform(-1, 1, (110, 3))
    y = x[:, 0] * x[:, 1] + x[:, 2] + 0.3 * rng.randn(110)
    return Problem(
        "plateau",
        train=(_to_float32(x[:60]), _to_float32(y[:60])),
        validation=(_to_float32(x[60:]), _to_float32(y[60:])),
        layers=[Dense(16), Activation("tanh"), Dense(1)],
        loss="mse",
        optimizer="SGD",
        optimizer_options={"learning_rate": 0.1, "momentum": 0.9, "clipnorm": 1.0},
        plateau={"factor": 0.5, "patience": 2, "cooldown": 1, "min_lr": 0.005},
        batch_size=16,
        epochs=35,
        seed=seed or 0,
    )


def _make_rng(seed: int | None) -> np.random.RandomState:
    return np.random.RandomState(seed or 0)


def _to_float32(array: Array) -> Array:
    """Round `array` to float32, so that float32 and float64 runs start from equal values."""
    return array.astype(np.float32)
