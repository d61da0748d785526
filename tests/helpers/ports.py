"""Five Keras models with their ports. A port is correct unless faults are injected."""

import functools
from dataclasses import dataclass

import keras
import numpy as np
import torch
from keras import layers
from torch import nn
from torch.nn import functional as fn

import parity
import torch_side
from tests.helpers.data import FASHION_MNIST

L2 = 1e-3


@dataclass
class Original:
    model: keras.Model
    train: tuple
    validation: tuple

    def get_arguments(self, epochs):
        stopper = keras.callbacks.EarlyStopping(patience=1, restore_best_weights=True)
        data = {"train": self.train, "validation": self.validation}
        return data | {"batch_size": 32, "epochs": epochs, "callbacks": [stopper]}


def split_original(model, x, y):
    """Split `x` and `y` so that the validation set ends in a partial batch."""
    return Original(model, (x[70:], y[70:]), (x[:70], y[:70]))


def generate_tokens(rng):
    x = rng.integers(0, 30, (230, 9))
    return x, ((x < 10).sum(1) + rng.integers(0, 3, 230) > 4).astype("int64")


class Port(nn.Module):
    """Base class of the five ports. `faults` is the set of fault names to inject."""

    clip_norm = 0.0

    def __init__(self, faults):
        super().__init__()
        self.faults = faults

    def apply_activation(self, x):
        return torch.tanh(x) if "activation" in self.faults else fn.relu(x)

    def build_batch_norm(self, features, builtin_class):
        epsilon = 1e-5 if "normalization-epsilon" in self.faults else 1e-3
        momentum = 0.1 if "batchnorm-momentum" in self.faults else 0.9
        if "batchnorm-variance" in self.faults:
            return builtin_class(features, epsilon, 1 - momentum)
        return torch_side.BatchNormalization(features, momentum, epsilon)

    def build_dropout(self, rate):
        return nn.Dropout(0.5 if "dropout-rate" in self.faults else rate)

    @property
    def uses_builtin_optimizer(self):
        return bool({"epsilon-placement", "l2-for-decoupled-decay"} & self.faults)

    def build_embedding(self):
        """Return a sparse embedding, unless `torch.optim` would reject its gradient."""
        return nn.Embedding(30, 8, sparse=not self.uses_builtin_optimizer)

    def freeze_second_biases(self):
        for name, parameter in self.named_parameters():
            if "bias_hh" in name and "second-bias" not in self.faults:
                parameter.requires_grad_(False).zero_()

    def compute_penalty(self):
        return 0.0

    def compute_data_loss(self, outputs, y, reduction):
        if "softmax-twice" in self.faults:
            outputs = outputs.softmax(-1)
        return fn.cross_entropy(outputs, y, reduction=reduction)

    def compute_squared_error(self, outputs, y, reduction):
        outputs = outputs if "broadcast" in self.faults else outputs.squeeze(1)
        return fn.mse_loss(outputs, y, reduction=reduction)

    def compute_loss(self, x, y, reduction="mean"):
        penalty = 0.0 if "missing-regularizer" in self.faults else self.compute_penalty()
        return self.compute_data_loss(self(x), y, reduction) + penalty

    def create_optimizer(self, name, lr, **options):
        lr *= 10 if "learning-rate" in self.faults else 1
        if "rho" in self.faults:
            options["rho"] = 0.99
        if not self.uses_builtin_optimizer:
            return getattr(torch_side, name)(self.parameters(), lr, **options)
        if name == "RMSprop":
            return torch.optim.RMSprop(self.parameters(), lr, alpha=0.9, eps=1e-7)
        builtin_class = (
            torch.optim.Adam if "l2-for-decoupled-decay" in self.faults else torch.optim.AdamW
        )
        return builtin_class(
            self.parameters(), lr, eps=1e-7, weight_decay=options.get("weight_decay", 0)
        )

    def get_training_code(self):
        """Return the `optimizer`, `train_step` and `validate` arguments of `check_port`."""
        optimizer, faults = self.build_optimizer(), self.faults

        def train_step(x, y):
            if "missing-train" not in faults:
                self.train()
            if "missing-zero-grad" not in faults:
                optimizer.zero_grad()
            loss = self.compute_loss(x, y, "sum" if "sum-for-mean" in faults else "mean")
            loss.backward()
            if self.clip_norm and "missing-clipping" not in faults:
                nn.utils.clip_grad_norm_(self.parameters(), self.clip_norm)
            optimizer.step()
            return loss

        @torch.no_grad()
        def validate(batches):
            if "missing-eval" not in faults:
                self.eval()
            losses = [self.compute_loss(x, y).item() for x, y in batches]
            batch_sizes = None if "mean-of-batch-means" in faults else [len(x) for x, _ in batches]
            return {"val_loss": np.average(losses, weights=batch_sizes)}

        return {"optimizer": optimizer, "train_step": train_step, "validate": validate}


class Mlp(Port):
    clip_norm = 1.0

    @staticmethod
    def build_original(rng):
        x = rng.normal(size=(230, 6)).astype("float32")
        y = (x[:, 0] * x[:, 1] + x[:, 2] + rng.normal(size=230)).astype("float32")
        model = keras.Sequential([
            keras.Input((6,)),
            layers.Dense(24, "relu", kernel_regularizer=keras.regularizers.L2(L2)),
            layers.Dropout(0.1),
            layers.Dense(24, "relu"),
            layers.Dense(1),
        ])  # fmt: skip
        model.compile(keras.optimizers.RMSprop(0.01, global_clipnorm=1.0), "mse")
        return split_original(model, x, y)

    def __init__(self, faults):
        super().__init__(faults)
        # The declaration order differs from the call order.
        self.head, self.second, self.first = nn.Linear(24, 1), nn.Linear(24, 24), nn.Linear(6, 24)
        self.drop = self.build_dropout(0.1)

    def forward(self, x):
        return self.head(fn.relu(self.second(self.drop(self.apply_activation(self.first(x))))))

    compute_data_loss = Port.compute_squared_error

    def compute_penalty(self):
        return L2 * self.first.weight.square().sum()

    def build_optimizer(self):
        return self.create_optimizer("RMSprop", 0.01)


class Cnn(Port):
    @staticmethod
    def build_original(rng):
        images, labels = _load_fashion_mnist()
        indices = rng.choice(len(images), 230, replace=False)
        model = keras.Sequential([
            keras.Input((28, 28, 1)),
            layers.Conv2D(8, 3, padding="same"),
            layers.BatchNormalization(momentum=0.9),
            layers.ReLU(),
            layers.MaxPooling2D(),
            layers.Conv2D(12, 3, activation="relu"),
            layers.MaxPooling2D(),
            layers.Dropout(0.25),
            layers.Flatten(),
            layers.Dense(10, "softmax"),
        ])  # fmt: skip
        model.compile(
            keras.optimizers.Adam(0.01, weight_decay=1e-4), "sparse_categorical_crossentropy"
        )
        return split_original(
            model, images[indices].reshape(-1, 28, 28, 1), labels[indices].astype("int64")
        )

    def __init__(self, faults):
        super().__init__(faults)
        unpadded = "padding" in faults
        self.first = nn.Conv2d(1, 8, 3, padding=0 if unpadded else 1)
        self.norm = self.build_batch_norm(8, nn.BatchNorm2d)
        self.rest = nn.Sequential(
            nn.MaxPool2d(2), nn.Conv2d(8, 12, 3), nn.ReLU(), nn.MaxPool2d(2),
            self.build_dropout(0.25), nn.Flatten(), nn.Linear(12 * (25 if unpadded else 36), 10),
        )  # fmt: skip

    def forward(self, x):
        return self.rest(self.apply_activation(self.norm(self.first(x.permute(0, 3, 1, 2)))))

    def build_optimizer(self):
        return self.create_optimizer("Adam", 0.01, weight_decay=1e-4)


class Residual(Port):
    @staticmethod
    def build_original(rng):
        x = rng.normal(size=(230, 12, 3)).astype("float32")
        y = (x[:, :, 0].mean(1) * 3 + rng.normal(size=230)).astype("float32")
        inputs = keras.Input((12, 3))
        stem = layers.Conv1D(8, 3, 2, "same", activation="relu")(inputs)
        branch = layers.Conv1D(8, 3, padding="same", use_bias=False)(stem)
        branch = layers.ReLU()(layers.BatchNormalization(momentum=0.9)(branch))
        branch = layers.Conv1D(8, 1, kernel_regularizer=keras.regularizers.L2(L2))(branch)
        merged = layers.ReLU()(layers.Add()([branch, layers.Conv1D(8, 1)(stem)]))
        model = keras.Model(inputs, layers.Dense(1)(layers.GlobalAveragePooling1D()(merged)))
        model.compile(keras.optimizers.RMSprop(0.02), "mse")
        return split_original(model, x, y)

    def __init__(self, faults):
        super().__init__(faults)
        self.stem = nn.Conv1d(3, 8, 3, 2, padding=1 if "padding" in faults else 0)
        self.inner, self.norm = (
            nn.Conv1d(8, 8, 3, padding=1, bias=False),
            self.build_batch_norm(8, nn.BatchNorm1d),
        )
        self.outer, self.shortcut, self.head = (
            nn.Conv1d(8, 8, 1),
            nn.Conv1d(8, 8, 1),
            nn.Linear(8, 1),
        )

    def forward(self, x):
        x = x.transpose(1, 2)
        stem = self.apply_activation(
            self.stem(x if "padding" in self.faults else fn.pad(x, (0, 1)))
        )
        skip = self.shortcut(stem)  # Keras calls the shortcut after the branch.
        return self.head(fn.relu(self.outer(fn.relu(self.norm(self.inner(stem)))) + skip).mean(2))

    compute_data_loss = Port.compute_squared_error

    def compute_penalty(self):
        return L2 * self.outer.weight.square().sum()

    def build_optimizer(self):
        return self.create_optimizer("RMSprop", 0.02)


class Lstm(Port):
    @staticmethod
    def build_original(rng):
        model = keras.Sequential([
            keras.Input((9,), dtype="int64"),
            layers.Embedding(30, 8),
            layers.Bidirectional(layers.LSTM(6, return_sequences=True)),
            layers.Bidirectional(layers.LSTM(6)),
            layers.Dense(2, "softmax"),
        ])  # fmt: skip
        model.compile(
            keras.optimizers.Adam(0.03, global_clipnorm=0.5), "sparse_categorical_crossentropy"
        )
        return split_original(model, *generate_tokens(rng))

    def __init__(self, faults):
        super().__init__(faults)
        self.embedding, self.head = self.build_embedding(), nn.Linear(12, 2)
        self.lstm = nn.LSTM(8, 6, num_layers=2, bidirectional=True, batch_first=True)
        self.freeze_second_biases()

    def forward(self, x):
        _, (hidden, _) = self.lstm(self.embedding(x))
        return self.head(torch.cat([hidden[-2], hidden[-1]], 1))

    def build_optimizer(self):
        limit = None if "missing-clipping" in self.faults else 0.5
        if self.uses_builtin_optimizer:
            self.clip_norm = limit
        return self.create_optimizer("Adam", 0.03, global_clipnorm=limit)


class KerasAttention(keras.Model):
    def __init__(self):
        super().__init__()
        self.head, self.norm = layers.Dense(2), layers.LayerNormalization()
        self.embedding, self.summary_layer = layers.Embedding(30, 8), layers.LSTM(5)
        self.attention, self.drop = layers.MultiHeadAttention(2, 4), layers.Dropout(0.1)
        self.feed = keras.Sequential([layers.Dense(12, "relu"), layers.Dense(8)])

    def call(self, x, training=False):
        x = self.embedding(x)
        x = self.norm(x + self.drop(self.attention(x, x)))
        return self.head(self.summary_layer(x + self.feed(x)))


class Attention(Port):
    @staticmethod
    def build_original(rng):
        model = KerasAttention()
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.AdamW(0.02, weight_decay=0.01), loss)
        return split_original(model, *generate_tokens(rng))

    def __init__(self, faults):
        super().__init__(faults)
        self.embedding, self.drop = self.build_embedding(), self.build_dropout(0.1)
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
        self.norm = nn.LayerNorm(8, 1e-5 if "normalization-epsilon" in faults else 1e-3)
        self.up, self.down = nn.Linear(8, 12), nn.Linear(12, 8)
        self.summary, self.head = nn.LSTM(8, 5, batch_first=True), nn.Linear(5, 2)
        self.freeze_second_biases()

    def forward(self, x):
        x = self.embedding(x)
        x = self.norm(x + self.drop(self.attention(x, x, x)[0]))
        x = x + self.down(self.apply_activation(self.up(x)))
        return self.head(self.summary(x)[0][:, -1])

    def build_optimizer(self):
        return self.create_optimizer("AdamW", 0.02, weight_decay=0.01)


PORTS = {"mlp": Mlp, "cnn": Cnn, "residual": Residual, "lstm": Lstm, "attention": Attention}


@functools.cache
def _load_fashion_mnist():
    return parity.built_in("fashion-mnist", data_dir=FASHION_MNIST).validation


def build_original(name, seed=0):
    keras.utils.set_random_seed(seed)
    return PORTS[name].build_original(np.random.default_rng(seed))


def build_port(name, *faults):
    return torch_side.init_like_keras(PORTS[name](set(faults)))
