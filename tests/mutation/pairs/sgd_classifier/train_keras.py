import keras
from samples import load_samples

keras.utils.set_random_seed(0)
features, labels = load_samples("multiclass")
train_count = 40
x_train, y_train = features[:train_count], labels[:train_count]
x_val, y_val = features[train_count:], labels[train_count:]

model = keras.Sequential(
    [
        keras.Input((4,)),
        keras.layers.Dense(8, activation="tanh"),
        keras.layers.Dense(3, activation="softmax"),
    ]
)
model.compile(optimizer=keras.optimizers.SGD(0.6), loss="sparse_categorical_crossentropy")
stopper = keras.callbacks.EarlyStopping(patience=2, min_delta=0.01, restore_best_weights=True)
model.fit(
    x_train,
    y_train,
    validation_data=(x_val, y_val),
    batch_size=16,
    epochs=12,
    callbacks=[stopper],
)
print(model(x_val[:3]))
