import keras
from folds_data import generate_folds

for x_train, y_train, x_val, y_val in generate_folds():
    hidden = keras.layers.Dense(64, "relu")
    model = keras.Sequential([keras.Input((64,)), hidden, keras.layers.Dense(10, "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy")
    stopper = keras.callbacks.EarlyStopping(patience=3, min_delta=1e-3, restore_best_weights=True)
    model.fit(x_train, y_train, validation_data=(x_val, y_val), epochs=30, callbacks=[stopper])
