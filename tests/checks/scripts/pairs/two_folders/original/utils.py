"""The signals, as (samples, time, channels), and the model."""

import keras
import numpy as np


def load_signals():
    rng = np.random.default_rng(8)
    labels = rng.integers(0, 2, size=220)
    phase = rng.uniform(0, 2 * np.pi, size=(220, 1, 2))
    steps = np.arange(16)[None, :, None] * (0.6 + 0.4 * labels[:, None, None])
    signals = (np.sin(steps + phase) + rng.normal(scale=0.8, size=(220, 16, 2))).astype("float32")
    return (signals[:160], labels[:160]), (signals[160:], labels[160:])


def build_model():
    return keras.Sequential(
        [
            keras.Input((16, 2)),
            keras.layers.Conv1D(8, 5, padding="same", activation="relu"),
            keras.layers.GlobalAveragePooling1D(),
            keras.layers.LayerNormalization(),
            keras.layers.Dense(2, activation="softmax"),
        ]
    )
