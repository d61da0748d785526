"""Tell slow signals from fast ones."""

import keras
from utils import build_model, load_signals

keras.utils.set_random_seed(8)
train, val = load_signals()

model = build_model()
model.compile(optimizer=keras.optimizers.SGD(0.1), loss="sparse_categorical_crossentropy")
early = keras.callbacks.EarlyStopping(
    min_delta=0.01, patience=2, start_from_epoch=3, restore_best_weights=True
)
model.fit(*train, validation_data=val, batch_size=24, epochs=20, callbacks=[early], verbose=2)
model.save_weights("signals.weights.h5")
