"""Sentiment from an embedding and an LSTM."""

import keras
from reviews import LENGTH, VOCABULARY, load_reviews

keras.utils.set_random_seed(5)
(x_train, y_train), (x_val, y_val) = load_reviews()

tokens = keras.Input(shape=(LENGTH,), dtype="int32")
x = keras.layers.Embedding(VOCABULARY, 8)(tokens)
x = keras.layers.LSTM(12)(x)
model = keras.Model(tokens, keras.layers.Dense(1)(x))

model.compile(
    optimizer=keras.optimizers.Adam(0.01, global_clipnorm=0.25),
    loss=keras.losses.BinaryCrossentropy(from_logits=True),
)
model.fit(
    x_train,
    y_train,
    batch_size=32,
    epochs=16,
    validation_data=(x_val, y_val),
    callbacks=[keras.callbacks.EarlyStopping(patience=3, restore_best_weights=True)],
    verbose=2,
)
print("Validation loss:", model.evaluate(x_val, y_val, verbose=0))
