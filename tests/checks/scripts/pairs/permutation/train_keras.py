"""Robust regression with the Huber loss and an L2 penalty."""

import numpy as np
from tensorflow import keras

keras.utils.set_random_seed(11)

rng = np.random.default_rng(11)
x = rng.uniform(0, 10, size=(230, 5))
y = np.sin(x[:, :1] / 2) + 0.3 * x[:, 1:2] + 0.4 * rng.standard_t(3, size=(230, 1))
mean, std = x[:170].mean(axis=0), x[:170].std(axis=0)
x = ((x - mean) / std).astype(np.float32)
y = y.astype(np.float32)

model = keras.Sequential(
    [
        keras.Input((5,)),
        keras.layers.Dense(24, activation="elu", kernel_regularizer=keras.regularizers.L2(0.002)),
        keras.layers.Dense(1, kernel_regularizer=keras.regularizers.L2(0.002)),
    ]
)
model.compile(
    keras.optimizers.SGD(0.05, momentum=0.8, nesterov=True), keras.losses.Huber(delta=1.0)
)
stop = keras.callbacks.EarlyStopping(min_delta=0.005, patience=4, restore_best_weights=True)
model.fit(
    x[:170],
    y[:170],
    batch_size=32,
    epochs=25,
    validation_data=(x[170:], y[170:]),
    callbacks=[stop],
    verbose=2,
)

print("MAE", np.abs(model.predict(x[170:], verbose=0) - y[170:]).mean())
