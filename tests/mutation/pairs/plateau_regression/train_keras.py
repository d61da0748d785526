import keras
from samples import load_samples

keras.utils.set_random_seed(0)
features, prices = load_samples("regression")
train_count = 48
features = (features - features[:train_count].mean(0)) / features[:train_count].std(0)
x_train, y_train = features[:train_count], prices[:train_count]
x_val, y_val = features[train_count:], prices[train_count:]

model = keras.Sequential(
    [keras.Input((4,)), keras.layers.Dense(8, activation="relu"), keras.layers.Dense(1)]
)
model.compile(optimizer=keras.optimizers.Adam(0.06, beta_1=0.8), loss="mse")
plateau = keras.callbacks.ReduceLROnPlateau(factor=0.5, patience=1, min_delta=0.05, min_lr=0.01)
stopper = keras.callbacks.EarlyStopping(patience=3, restore_best_weights=True)
model.fit(
    x_train,
    y_train,
    validation_data=(x_val, y_val),
    batch_size=16,
    epochs=12,
    callbacks=[plateau, stopper],
)
model.save_weights("model.weights.h5")
