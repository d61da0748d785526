"""Ticket priority, with the rare classes weighted up."""

import keras
from keras import layers
from tickets import FEATURES, load_tickets

keras.utils.set_random_seed(3)
train, valid = load_tickets()

inputs = keras.Input(shape=(len(FEATURES),))
hidden = layers.Dense(20, activation="tanh")(inputs)
outputs = layers.Dense(3, activation="softmax")(hidden)
model = keras.Model(inputs, outputs)
model.compile(
    optimizer=keras.optimizers.SGD(learning_rate=0.1, momentum=0.9),
    loss="sparse_categorical_crossentropy",
)

model.fit(
    train[FEATURES].to_numpy("float32"),
    train["priority"].to_numpy(),
    validation_data=(valid[FEATURES].to_numpy("float32"), valid["priority"].to_numpy()),
    class_weight={0: 0.5, 1: 1.0, 2: 3.0},
    batch_size=48,
    epochs=14,
    callbacks=[keras.callbacks.EarlyStopping(patience=3)],
    verbose=2,
)
model.save("tickets.keras")
