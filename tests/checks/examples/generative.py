"""Autoencoders that sample or add noise."""

import keras
import tensorflow as tf
import torch
from keras import layers, ops
from torch import nn
from torch.nn import functional

import torch_side
from tests.checks.examples.common import build_port_arguments, move_channels_first, seed_frameworks


def build_variational_autoencoder(faulty):
    """Build a VAE with a custom train_step and test_step. The port's decoder is channels-first.

    Fault: the noise is scaled by the variance, not by the standard deviation.
    """
    x = seed_frameworks(24).random((64, 8, 8, 1), dtype="float32")

    class Sampling(layers.Layer):
        def __init__(self):
            super().__init__()
            self.seeds = keras.random.SeedGenerator(0)

        def call(self, mean, log_variance):
            noise = keras.random.normal(ops.shape(mean), seed=self.seeds)
            return mean + ops.exp(0.5 * log_variance) * noise

    inputs = keras.Input((8, 8, 1))
    h = layers.Conv2D(4, 3, strides=2, padding="same", activation="relu")(inputs)
    h = layers.Flatten()(h)
    mean, log_variance = layers.Dense(3)(h), layers.Dense(3)(h)
    encoder = keras.Model(inputs, [mean, log_variance, Sampling()(mean, log_variance)])
    decoder = keras.Sequential(
        [
            keras.Input((3,)),
            layers.Dense(4 * 4 * 6, activation="relu"),
            layers.Reshape((4, 4, 6)),
            layers.Conv2DTranspose(4, 4, strides=2, padding="same", activation="relu"),
            layers.Conv2D(1, 3, padding="same", activation="sigmoid"),
        ]
    )

    class KerasVae(keras.Model):
        def __init__(self):
            super().__init__()
            self.encoder, self.decoder = encoder, decoder
            self.tracker = keras.metrics.Mean(name="loss")

        @property
        def metrics(self):
            return [self.tracker]

        def compute_negative_elbo(self, x):
            mean, log_variance, z = self.encoder(x)
            error = ops.sum(keras.losses.binary_crossentropy(x, self.decoder(z)), axis=(1, 2))
            terms = 1 + log_variance - ops.square(mean) - ops.exp(log_variance)
            return ops.mean(error - 0.5 * ops.sum(terms, axis=1))

        def train_step(self, x):
            with tf.GradientTape() as tape:
                loss = self.compute_negative_elbo(x)
            self.optimizer.apply(
                tape.gradient(loss, self.trainable_weights), self.trainable_weights
            )
            self.tracker.update_state(loss)
            return {"loss": self.tracker.result()}

        def test_step(self, x):
            self.tracker.update_state(self.compute_negative_elbo(x))
            return {"loss": self.tracker.result()}

    original = KerasVae()
    original.compile(keras.optimizers.Adam())

    class Vae(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = nn.Sequential(
                nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(1, 4, 3, stride=2), nn.ReLU(), nn.Flatten()
            )
            self.mean, self.log_variance = nn.Linear(64, 3), nn.Linear(64, 3)
            self.decoder = nn.Sequential(
                nn.Linear(3, 6 * 4 * 4),
                nn.ReLU(),
                nn.Unflatten(1, (6, 4, 4)),
                nn.ConvTranspose2d(6, 4, 4, stride=2, padding=1),
                nn.ReLU(),
                nn.Conv2d(4, 1, 3, padding=1),
            )

        def forward(self, x):
            h = self.encoder(x)
            mean, log_variance = self.mean(h), self.log_variance(h)
            stddev = torch.exp(log_variance if faulty else 0.5 * log_variance)
            return self.decoder(mean + stddev * torch.randn_like(mean)), mean, log_variance

    model = torch_side.init_like_keras(Vae())

    def compute_logs(x):
        x = move_channels_first(x)
        logits, mean, log_variance = model(x)
        error = functional.binary_cross_entropy_with_logits(logits, x, reduction="sum")
        divergence = -0.5 * (1 + log_variance - mean.square() - log_variance.exp()).sum()
        return {"loss": (error + divergence) / len(x)}

    return {
        "keras_model": original,
        **build_port_arguments(model, torch_side.Adam(model.parameters()), compute_logs),
        "train": x[:48],
        "validation": tf.data.Dataset.from_tensor_slices(x[48:]).batch(8),
        "batch_size": 8,
        "epochs": 2,
    }


def build_sparse_denoiser(faulty):
    """Build a denoising autoencoder with GaussianNoise, LeakyReLU and an add_loss penalty.

    Fault: the LeakyReLU keeps torch's slope of 0.01, where Keras's is 0.3.
    """
    x = seed_frameworks(25).random((120, 20))

    class Sparsity(layers.Layer):
        def call(self, code):
            self.add_loss(0.01 * ops.mean(ops.sum(ops.abs(code), axis=1)))
            return code

    inputs = keras.Input((20,))
    code = layers.LeakyReLU()(layers.Dense(8)(layers.GaussianNoise(0.2)(inputs)))
    original = keras.Model(inputs, layers.Dense(20, activation="sigmoid")(Sparsity()(code)))
    original.compile(keras.optimizers.Adam(0.005, amsgrad=True), "binary_crossentropy")

    class Denoiser(nn.Module):
        def __init__(self):
            super().__init__()
            activation = nn.LeakyReLU() if faulty else nn.LeakyReLU(0.3)
            self.encoder = nn.Sequential(nn.Linear(20, 8), activation)
            self.decoder = nn.Linear(8, 20)

        def forward(self, x):
            if self.training:
                x = x + 0.2 * torch.randn_like(x)
            code = self.encoder(x)
            return self.decoder(code), code

    model = torch_side.init_like_keras(Denoiser())

    def compute_logs(x, y):
        logits, code = model(x)
        error = functional.binary_cross_entropy_with_logits(logits, y)
        return {"loss": error + 0.01 * code.abs().sum(1).mean()}

    return {
        "keras_model": original,
        **build_port_arguments(
            model, torch_side.Adam(model.parameters(), lr=0.005, amsgrad=True), compute_logs
        ),
        "train": (x[:90], x[:90]),
        "validation": (x[90:], x[90:]),
        "batch_size": 16,
        "epochs": 2,
    }
