import keras
from samples import load_samples

keras.utils.set_random_seed(0)
features, labels = load_samples("binary")
train_count = 44
x_train, y_train = features[:train_count], labels[:train_count]
x_val, y_val = features[train_count:], labels[train_count:]

model = keras.Sequential(
    [
        keras.Input((4,)),
        keras.layers.Dense(8, activation="tanh"),
        keras.layers.BatchNormalization(momentum=0.7),
        keras.layers.Dropout(0.2),
        keras.layers.Dense(1, activation="sigmoid"),
    ]
)
model.compile(optimizer=keras.optimizers.SGD(0.2, momentum=0.7), loss="binary_crossentropy")
stopper = keras.callbacks.EarlyStopping(patience=3, restore_best_weights=True)
model.fit(
    x_train,
    y_train,
    validation_data=(x_val, y_val),
    batch_size=16,
    epochs=12,
    class_weight={0: 1.0, 1: 2.5},
    callbacks=[stopper],
)
model.save_weights("model.weights.h5")
