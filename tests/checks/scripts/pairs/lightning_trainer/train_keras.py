"""Three classes from twelve noisy features."""

import keras
import numpy as np


def make_data():
    rng = np.random.default_rng(4)
    x = rng.normal(size=(250, 12)).astype("float32")
    scores = x @ rng.normal(size=(12, 3)) + rng.normal(scale=1.5, size=(250, 3))
    return x, scores.argmax(axis=1)


def main():
    keras.utils.set_random_seed(4)
    x, y = make_data()
    model = keras.Sequential(
        [
            keras.Input((12,)),
            keras.layers.Dense(32, activation="relu"),
            keras.layers.Dropout(0.2),
            keras.layers.Dense(3, activation="softmax"),
        ]
    )
    model.compile(
        optimizer=keras.optimizers.SGD(0.08, momentum=0.9),
        loss="sparse_categorical_crossentropy",
        metrics=["accuracy"],
    )
    model.fit(
        x[:180],
        y[:180],
        validation_data=(x[180:], y[180:]),
        batch_size=32,
        epochs=18,
        callbacks=[keras.callbacks.EarlyStopping(patience=3, restore_best_weights=True)],
        verbose=2,
    )
    print(model.evaluate(x[180:], y[180:], verbose=0))


if __name__ == "__main__":
    main()
