# ruff: noqa: PTH103, PTH118
"""House prices, with a rate that drops on a plateau, a CSV log and a plot."""

import os

import keras
import matplotlib.pyplot as plt
import pandas as pd
from houses import load_houses
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler

OUT = "results_keras"
os.makedirs(OUT, exist_ok=True)
plt.switch_backend("Agg")
keras.utils.set_random_seed(6)

x, y = load_houses()
x_train, x_val, y_train, y_val = train_test_split(x, y, test_size=0.25, random_state=6)
scaler = StandardScaler().fit(x_train)
x_train, x_val = scaler.transform(x_train), scaler.transform(x_val)

model = keras.Sequential(
    [
        keras.Input((7,)),
        keras.layers.Dense(16, activation="relu"),
        keras.layers.BatchNormalization(momentum=0.8),
        keras.layers.Dense(1),
    ]
)
model.compile(optimizer=keras.optimizers.SGD(0.03, momentum=0.9), loss="mae")
model.fit(
    x_train,
    y_train,
    validation_data=(x_val, y_val),
    batch_size=36,
    epochs=25,
    callbacks=[
        keras.callbacks.ReduceLROnPlateau(factor=0.5, patience=2, min_lr=0.001),
        keras.callbacks.EarlyStopping(patience=5, restore_best_weights=True),
        keras.callbacks.CSVLogger(os.path.join(OUT, "history.csv")),
    ],
    verbose=2,
)

history = pd.read_csv(os.path.join(OUT, "history.csv"))
history.plot(x="epoch", y=["loss", "val_loss"])
plt.savefig(os.path.join(OUT, "loss.png"))
print("Best epoch:", history["val_loss"].idxmin() + 1)
