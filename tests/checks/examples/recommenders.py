"""Example ports of recommenders, written as subclassed Keras models."""

import keras
import numpy as np
import tensorflow as tf
import torch
from keras import layers, ops
from torch import nn
from torch.nn import functional

import torch_side
from tests.checks.examples.common import build_port_arguments, seed_frameworks


def build_matrix_factorization(faulty):
    """Build a rating model of user and film factors, with biases, an L2 penalty and Adagrad.

    Fault: the penalty is multiplied by 1/2, which Keras's L2 does not do.
    """
    rng = seed_frameworks(20)
    x = np.stack([rng.integers(0, 20, 120), rng.integers(0, 30, 120)], axis=1)
    y = rng.integers(1, 6, (120, 1)).astype("float32")

    class KerasFactors(keras.Model):
        def __init__(self):
            super().__init__()
            self.users = layers.Embedding(20, 6, embeddings_regularizer=keras.regularizers.L2(0.02))
            self.films = layers.Embedding(30, 6, embeddings_regularizer=keras.regularizers.L2(0.02))
            self.user_bias = layers.Embedding(20, 1)
            self.film_bias = layers.Embedding(30, 1)

        def call(self, pairs):
            user, film = pairs[:, 0], pairs[:, 1]
            match = ops.sum(self.users(user) * self.films(film), axis=1, keepdims=True)
            return 1 + 4 * ops.sigmoid(match + self.user_bias(user) + self.film_bias(film))

    original = KerasFactors()
    rmse = keras.metrics.RootMeanSquaredError(name="rmse")
    original.compile(keras.optimizers.Adagrad(0.1), "mse", metrics=[rmse])

    class Factors(nn.Module):
        def __init__(self):
            super().__init__()
            self.users, self.films = nn.Embedding(20, 6), nn.Embedding(30, 6)
            # Only the embeddings without a regularizer have sparse gradients in Keras.
            self.user_bias = nn.Embedding(20, 1, sparse=True)
            self.film_bias = nn.Embedding(30, 1, sparse=True)

        def forward(self, user, film):
            match = (self.users(user) * self.films(film)).sum(1, keepdim=True)
            return 1 + 4 * torch.sigmoid(match + self.user_bias(user) + self.film_bias(film))

    model = torch_side.init_like_keras(Factors())

    def compute_logs(x, y):
        error = functional.mse_loss(model(*x.unbind(1)), y)
        squares = model.users.weight.square().sum() + model.films.weight.square().sum()
        return {"loss": error + (0.02 / 2 if faulty else 0.02) * squares, "mse": error}

    port_arguments = build_port_arguments(
        model, torch_side.Adagrad(model.parameters(), lr=0.1), compute_logs
    )

    def validate(batches):
        logs = port_arguments["validate"](batches)
        return {"val_loss": logs["val_loss"], "val_rmse": logs["val_mse"] ** 0.5}

    return {
        "keras_model": original,
        **port_arguments,
        "validate": validate,
        "train": (x[:90], y[:90]),
        "validation": (x[90:], y[90:]),
        "batch_size": 16,
        "epochs": 3,
    }


def build_two_towers(faulty):
    """Build a retrieval model without targets: a contrastive loss with a learned temperature.

    Fault: the softmax runs over the users, not over the items.
    """
    rng = seed_frameworks(21)
    clicks = {
        "user": rng.normal(size=(60, 7)).astype("float32"),
        "item": rng.normal(size=(60, 9)).astype("float32"),
    }
    data = tf.data.Dataset.from_tensor_slices(clicks)

    class KerasTowers(keras.Model):
        def __init__(self):
            super().__init__()
            self.user = keras.Sequential([layers.Dense(12, activation="relu"), layers.Dense(6)])
            self.item = layers.Dense(6)
            self.unit = layers.UnitNormalization()
            self.log_temperature = self.add_weight(
                shape=(), initializer=keras.initializers.Constant(-1.0), name="log_temperature"
            )

        def call(self, x):
            user, item = self.unit(self.user(x["user"])), self.unit(self.item(x["item"]))
            return ops.matmul(user, ops.transpose(item)) / ops.exp(self.log_temperature)

        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            clicked = ops.arange(ops.shape(y_pred)[0])
            return ops.mean(ops.sparse_categorical_crossentropy(clicked, y_pred, from_logits=True))

    original = KerasTowers()
    original.compile(keras.optimizers.Adam(0.005))

    class Towers(nn.Module):
        def __init__(self):
            super().__init__()
            self.user = nn.Sequential(nn.Linear(7, 12), nn.ReLU(), nn.Linear(12, 6))
            self.item = nn.Linear(9, 6)
            self.log_temperature = nn.Parameter(torch.tensor(-1.0))

        def forward(self, user, item):
            user = functional.normalize(self.user(user))
            item = functional.normalize(self.item(item))
            return (item @ user.T if faulty else user @ item.T) / self.log_temperature.exp()

    model = torch_side.init_like_keras(Towers())

    def compute_logs(x):
        scores = model(**x)
        return {"loss": functional.cross_entropy(scores, torch.arange(len(scores)))}

    return {
        "keras_model": original,
        **build_port_arguments(model, torch_side.Adam(model.parameters(), lr=0.005), compute_logs),
        "train": data.take(44).batch(8),
        "validation": data.skip(44).batch(8),
        "epochs": 2,
    }
