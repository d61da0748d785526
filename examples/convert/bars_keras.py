"""Classify noisy 8 x 8 images of bars with a small convolutional network."""

import argparse

import keras
import numpy as np
from keras import layers

parser = argparse.ArgumentParser()
parser.add_argument("--patience", type=int, default=3)
parser.add_argument("--filters", type=int, default=8)
args = parser.parse_args()

# The class is the row that has a bar.
rng = np.random.default_rng(0)
labels = rng.integers(0, 8, size=320)
images = rng.normal(size=(320, 8, 8, 1))
images[np.arange(320), labels] += 1

model = keras.Sequential(
    [
        keras.Input(images.shape[1:]),
        layers.Conv2D(args.filters, 3, padding="same", activation="relu"),
        layers.MaxPooling2D(2),
        layers.Flatten(),
        layers.Dropout(0.2),  # The data is small.
        layers.Dense(8, activation="softmax"),
    ]
)
model.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy", metrics=["accuracy"])
stopper = keras.callbacks.EarlyStopping(patience=args.patience, restore_best_weights=True)
history = model.fit(images, labels, validation_split=0.2, epochs=12, callbacks=[stopper])

print("lowest val_loss", min(history.history["val_loss"]))
print("first predictions", model.predict(images[:5]).argmax(axis=1))
