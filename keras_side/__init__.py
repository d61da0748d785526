"""The reference implementation: `model.fit` and `keras.callbacks`. It never imports `Rule`."""
