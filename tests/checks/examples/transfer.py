"""Example ports that train a new head on a nested, pretrained backbone."""

import keras
from keras import layers
from torch import nn
from torch.nn import functional

import parity
import torch_side
from tests.checks.examples.common import (
    build_port_arguments,
    compute_accuracy,
    move_channels_first,
    seed_frameworks,
)


def build_pretrained_backbones(rng):
    """Return a Keras backbone with synthetic pretrained weights, and a port with equal weights."""
    inputs = keras.Input((8, 8, 3))
    h = layers.Conv2D(6, 3, strides=2, use_bias=False)(layers.ZeroPadding2D(1)(inputs))
    h = layers.ReLU(6.0)(layers.BatchNormalization()(h))
    h = layers.Conv2D(8, 3, padding="same", activation="relu", name="top")(h)
    original = keras.Model(inputs, h, name="backbone")
    for weight in original.weights:
        positive = weight.name in ("gamma", "moving_variance")
        weight.assign(rng.normal(1 if positive else 0.02, 0.2, weight.shape))

    backbone = nn.Sequential(
        nn.Conv2d(3, 6, 3, stride=2, padding=1, bias=False),
        torch_side.BatchNormalization(6),
        nn.ReLU6(),
        nn.Conv2d(6, 8, 3, padding=1),
        nn.ReLU(),
    )
    images = rng.uniform(-1, 1, (8, 8, 8, 3)).astype("float32")
    parity.copy_weights(
        original,
        backbone,
        images,
        forward=lambda x: backbone(move_channels_first(x)).permute(0, 2, 3, 1),
    )
    return original, backbone


def build_frozen_backbone(faulty):
    """Build a trainable head on a frozen backbone with batch normalization.

    Fault: the backbone stays in training mode, so its running statistics keep updating.
    """
    rng = seed_frameworks(22)
    x = rng.uniform(-1, 1, (60, 8, 8, 3)).astype("float32")
    y = rng.integers(0, 2, (60, 1)).astype("float32")
    base, backbone = build_pretrained_backbones(rng)

    base.trainable = False
    inputs = keras.Input((8, 8, 3))
    h = layers.GlobalAveragePooling2D()(base(inputs, training=False))
    original = keras.Model(inputs, layers.Dense(1)(layers.Dropout(0.2)(h)))
    original.compile("adam", keras.losses.BinaryCrossentropy(from_logits=True))

    head = torch_side.init_like_keras(nn.Linear(8, 1))
    # Keras propagates training=False to the layers after the backbone, disabling the dropout.
    model = nn.Sequential(
        backbone.requires_grad_(False), nn.AdaptiveAvgPool2d(1), nn.Flatten(), head
    )
    optimizer = torch_side.Adam(head.parameters())

    def compute_logs(x, y):
        return {
            "loss": functional.binary_cross_entropy_with_logits(model(move_channels_first(x)), y)
        }

    def train_step(x, y):
        model.train()
        if not faulty:
            backbone.eval()
        loss = compute_logs(x, y)["loss"]
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return {
        "keras_model": original,
        **build_port_arguments(model, optimizer, compute_logs),
        "train_step": train_step,
        "train": (x[:44], y[:44]),
        "validation": (x[44:], y[44:]),
        "batch_size": 8,
        "epochs": 2,
    }


def build_fine_tuning(faulty):
    """Build a model that trains the backbone's top layer and the head, with Rescaling to [-1, 1].

    Fault: the pixels are scaled to [0, 1].
    """
    rng = seed_frameworks(23)
    x = rng.integers(0, 256, (60, 8, 8, 3)).astype("float32")
    y = rng.integers(0, 3, 60)
    base, backbone = build_pretrained_backbones(rng)

    for layer in base.layers:
        layer.trainable = layer.name == "top"
    original = keras.Sequential(
        [
            keras.Input((8, 8, 3)),
            layers.Rescaling(1 / 127.5, offset=-1),
            base,
            layers.GlobalMaxPooling2D(),
            layers.Dense(3, activation="softmax"),
        ]
    )
    original.compile(
        keras.optimizers.SGD(0.005, momentum=0.9),
        "sparse_categorical_crossentropy",
        metrics=["accuracy"],
    )

    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.frozen = backbone[:3].requires_grad_(False)
            self.top = backbone[3:]
            self.head = torch_side.init_like_keras(nn.Linear(8, 3))

        def train(self, mode=True):
            super().train(mode)
            self.frozen.eval()
            return self

        def forward(self, x):
            x = x / 255 if faulty else x / 127.5 - 1
            return self.head(self.top(self.frozen(x)).amax((2, 3)))

    model = Classifier()
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]

    def compute_logs(x, y):
        logits = model(move_channels_first(x))
        return {
            "loss": functional.cross_entropy(logits, y),
            "accuracy": compute_accuracy(logits, y),
        }

    return {
        "keras_model": original,
        **build_port_arguments(
            model, torch_side.SGD(trainable, lr=0.005, momentum=0.9), compute_logs
        ),
        "train": (x[:44], y[:44]),
        "validation": (x[44:], y[44:]),
        "batch_size": 8,
        "epochs": 3,
        "callbacks": [keras.callbacks.EarlyStopping(patience=1, restore_best_weights=True)],
    }
