"""Forecast the next value of a series with a GRU, and reload the best checkpoint."""

import keras
import numpy as np
from keras.callbacks import EarlyStopping, ModelCheckpoint

keras.utils.set_random_seed(9)

WINDOW = 10

rng = np.random.default_rng(9)
t = np.arange(260)
series = (np.sin(t / 5) + 0.5 * np.sin(t / 13) + rng.normal(scale=0.2, size=260)).astype("float32")
windows = np.stack([series[i : i + WINDOW] for i in range(250)])[..., None]
following = series[WINDOW:, None]

model = keras.Sequential([keras.Input((WINDOW, 1)), keras.layers.GRU(10), keras.layers.Dense(1)])
model.compile(optimizer=keras.optimizers.Adam(0.02), loss="mean_squared_error")
model.fit(
    windows[:180],
    following[:180],
    validation_data=(windows[180:], following[180:]),
    batch_size=32,
    epochs=20,
    shuffle=False,
    callbacks=[
        EarlyStopping(patience=3),
        ModelCheckpoint("best.weights.h5", save_best_only=True, save_weights_only=True),
    ],
    verbose=2,
)

model.load_weights("best.weights.h5")
print("Next value:", model.predict(series[None, -WINDOW:, None], verbose=0).item())
