"""A Keras training script. `torch_port.py` is its port, line for line where that is possible."""

import keras
from shared import report, start, x_train, x_val, y_train, y_val

keras.config.set_floatx("float64")

model = keras.Sequential(
    [
        keras.Input((8,)),
        keras.layers.Dense(32),
        keras.layers.BatchNormalization(momentum=0.9),
        keras.layers.ReLU(),
        keras.layers.Dense(1),
    ]
)
model.layers[0].kernel.assign(start[0])
model.layers[3].kernel.assign(start[1])

model.compile(keras.optimizers.Adam(0.01, clipnorm=1.0), "mse")
plateau = keras.callbacks.ReduceLROnPlateau(factor=0.5, patience=2)
stopper = keras.callbacks.EarlyStopping(patience=5, min_delta=1e-3, restore_best_weights=True)

history = model.fit(
    x_train,
    y_train,
    batch_size=32,
    epochs=100,
    shuffle=False,
    validation_data=(x_val, y_val),
    callbacks=[plateau, stopper],
    verbose=0,
)

report(len(history.epoch), stopper.best_epoch + 1, model.evaluate(x_val, y_val, verbose=0))
