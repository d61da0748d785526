"""Digits with a rate that halves every four epochs, stopped on accuracy."""

import keras
import numpy as np
from sklearn.datasets import load_digits

keras.utils.set_random_seed(7)

digits = load_digits()
order = np.random.default_rng(7).permutation(len(digits.data))[:400]
pixels = (digits.data[order] / 16).astype("float32")
targets = digits.target[order]


def step_decay(epoch):
    return 0.4 * 0.5 ** (epoch // 4)


model = keras.Sequential(
    [
        keras.Input((64,)),
        keras.layers.Dense(32, activation="relu", kernel_initializer="he_normal"),
        keras.layers.Dense(10),
    ]
)
model.compile(
    optimizer=keras.optimizers.SGD(0.4),
    loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    metrics=["accuracy"],
)
callbacks = [
    keras.callbacks.LearningRateScheduler(step_decay),
    keras.callbacks.EarlyStopping(monitor="val_accuracy", patience=4, restore_best_weights=True),
]
history = model.fit(
    pixels[:300],
    targets[:300],
    batch_size=50,
    epochs=20,
    validation_data=(pixels[300:], targets[300:]),
    callbacks=callbacks,
    verbose=2,
)
print("Best val accuracy:", max(history.history["val_accuracy"]))
