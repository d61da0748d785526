import keras
from samples import load_samples

keras.utils.set_random_seed(1)
features, labels = load_samples("multiclass")
train_count = 36
x_train, y_train = features[:train_count], labels[:train_count]
x_val, y_val = features[train_count:], labels[train_count:]

inputs = keras.Input((4,))
hidden = keras.layers.Dense(6, activation="elu")(inputs)
model = keras.Model(inputs, keras.layers.Dense(3)(hidden))
model.compile(
    optimizer=keras.optimizers.RMSprop(0.08, rho=0.8),
    loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    metrics=["accuracy"],
)
stopper = keras.callbacks.EarlyStopping(monitor="val_accuracy", patience=3)
checkpoint = keras.callbacks.ModelCheckpoint(
    "best.weights.h5", monitor="val_accuracy", save_best_only=True, save_weights_only=True
)
model.fit(
    x_train,
    y_train,
    validation_data=(x_val, y_val),
    batch_size=20,
    epochs=12,
    shuffle=False,
    callbacks=[stopper, checkpoint],
)
model.load_weights("best.weights.h5")
print(model(x_val[:3]))
