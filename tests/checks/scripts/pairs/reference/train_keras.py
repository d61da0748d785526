"""A regression network, trained on one full batch."""

import keras
import numpy as np

keras.utils.set_random_seed(0)

rng = np.random.default_rng(0)
X = rng.normal(size=(200, 6)).astype("float32")
y = X[:, :1] - 2 * X[:, 1:2] * X[:, 2:3] + rng.normal(scale=0.5, size=(200, 1))
y = y.astype("float32")
X_train, X_val = X[:150], X[150:]
y_train, y_val = y[:150], y[150:]

model = keras.Sequential(
    [
        keras.Input(shape=(6,)),
        keras.layers.Dense(32, activation="relu"),
        keras.layers.Dense(16, activation="relu"),
        keras.layers.Dense(1),
    ]
)
model.compile(optimizer=keras.optimizers.Adam(learning_rate=0.01), loss="mse")

early_stopping = keras.callbacks.EarlyStopping(
    monitor="val_loss", patience=25, min_delta=1e-4, restore_best_weights=True
)
history = model.fit(
    X_train,
    y_train,
    validation_data=(X_val, y_val),
    epochs=300,
    batch_size=len(X_train),
    shuffle=False,
    callbacks=[early_stopping],
    verbose=0,
)

print("epochs:", len(history.history["loss"]))
print("validation MSE:", model.evaluate(X_val, y_val, verbose=0))
