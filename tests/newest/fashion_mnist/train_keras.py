"""Usage: train_keras.py DATA_ROOT. The layout of DATA_ROOT is that of torchvision."""

import sys
from pathlib import Path

import keras
import numpy as np


def load_split(prefix, sample_count):
    directory = Path(sys.argv[1], "FashionMNIST", "raw")
    images = np.fromfile(directory / f"{prefix}-images-idx3-ubyte", np.uint8, offset=16)
    labels = np.fromfile(directory / f"{prefix}-labels-idx1-ubyte", np.uint8, offset=8)
    images = images.reshape(-1, 28, 28, 1)[:sample_count].astype("float32") / 255
    return (images - 0.286) / 0.353, labels[:sample_count].astype("int64")


model = keras.Sequential(
    [
        keras.Input((28, 28, 1)),
        keras.layers.Conv2D(8, 3, activation="relu"),
        keras.layers.MaxPooling2D(),
        keras.layers.Flatten(),
        keras.layers.Dropout(0.2),
        keras.layers.Dense(10, activation="softmax"),
    ]
)
model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
model.fit(
    *load_split("train", 1000),
    validation_data=load_split("t10k", 200),
    batch_size=64,
    epochs=6,
    callbacks=[keras.callbacks.EarlyStopping(patience=2, restore_best_weights=True)],
)
