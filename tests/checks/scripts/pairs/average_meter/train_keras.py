"""Four spirals, for a fixed number of epochs, with a rate that falls in every step."""

import numpy as np
import tensorflow as tf

EPOCHS = 12
BATCH_SIZE = 32


def make_spirals(n=320, seed=2):
    rng = np.random.default_rng(seed)
    arm = rng.integers(0, 4, size=n)
    radius = rng.uniform(0.3, 2.0, size=n)
    angle = arm * np.pi / 2 + radius + rng.normal(scale=0.25, size=n)
    points = np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=1)
    return points.astype("float32"), arm


tf.keras.utils.set_random_seed(2)
x, y = make_spirals()
train_ds = (
    tf.data.Dataset.from_tensor_slices((x[:250], y[:250]))
    .shuffle(250)
    .batch(BATCH_SIZE, drop_remainder=True)
    .prefetch(tf.data.AUTOTUNE)
)
val_ds = tf.data.Dataset.from_tensor_slices((x[250:], y[250:])).batch(BATCH_SIZE)

model = tf.keras.Sequential(
    [
        tf.keras.Input((2,)),
        tf.keras.layers.Dense(24),
        tf.keras.layers.LeakyReLU(negative_slope=0.2),
        tf.keras.layers.Dense(4),
    ]
)
schedule = tf.keras.optimizers.schedules.CosineDecay(0.5, decay_steps=EPOCHS * len(train_ds))
model.compile(
    optimizer=tf.keras.optimizers.SGD(schedule, clipvalue=0.1),
    loss=tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    metrics=["accuracy"],
)
model.fit(train_ds, validation_data=val_ds, epochs=EPOCHS, verbose=2)
