"""Benchmark `parity convert`, and the training speed of the scripts that it writes."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import PARITY, Cost, Row, time_command

SCRIPT = """\
import time

import keras
import numpy as np
from keras import layers

rng = np.random.default_rng(0)
x = rng.random((8000, {shape}), dtype="float32")
y = rng.integers(0, 10, len(x))
model = keras.Sequential([keras.Input(x.shape[1:]), {layers}, layers.Dense(10, "softmax")])
model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
model.fit(x[:320], y[:320], validation_split=0.1, verbose=0)
start = time.perf_counter()
model.fit(x, y, validation_split=0.1, epochs=2, verbose=0)
print(time.perf_counter() - start)
"""
MODELS = {
    "an MLP": ("784", "layers.Dense(128, 'relu'), layers.Dropout(0.2), layers.Dense(64, 'relu')"),
    "a CNN": (
        "28, 28, 1",
        "layers.Conv2D(16, 3, activation='relu'), layers.MaxPooling2D(), "
        "layers.Conv2D(32, 3, activation='relu'), layers.MaxPooling2D(), layers.Flatten()",
    ),
    "an LSTM": ("28, 28", "layers.LSTM(64)"),
}


def time_training(script: Path, backend: str = "tensorflow") -> Cost:
    """Return the time that `script` prints for its second training."""
    environment = os.environ | {"KERAS_BACKEND": backend}
    command = [sys.executable, script]
    return Cost(float(subprocess.check_output(command, env=environment, stderr=subprocess.DEVNULL)))


def measure_rows():
    with tempfile.TemporaryDirectory() as directory:
        original, port = Path(directory, "original.py"), Path(directory, "port.py")
        convert = PARITY, "convert", original, "--out", port, "--overwrite", "--no-check"
        for name, (shape, layers) in MODELS.items():
            original.write_text(SCRIPT.format(shape=shape, layers=layers))
            conversion = time_command(*convert, repeats=1)
            import_cost = time_command(sys.executable, "-c", "import tensorflow", repeats=1)
            yield Row(f"converting {name}", conversion, "`import tensorflow`", import_cost)
            cost = time_training(port)
            for backend in ("torch", "tensorflow"):
                baseline = time_training(original, backend)
                yield Row(f"the port of {name}", cost, f"Keras on {backend}", baseline)
