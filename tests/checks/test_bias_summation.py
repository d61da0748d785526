"""TensorFlow sums a bias gradient sequentially in float32. Its rounding is no fault of the port."""

import keras
import numpy as np
import pytest
import torch
from torch import nn

import parity

pytestmark = pytest.mark.third_party_warnings


def check_pooled_convolution(bias_gradient_factor):
    """Each image occurs with both labels, so the gradients of the first batch nearly cancel."""
    images = np.random.default_rng(0).random((8, 96, 96, 3), "float32")
    x, y = np.concatenate([images, images]), np.repeat(np.float32([1, -0.998]), 8)[:, None]
    convolution = keras.layers.Conv2D(4, 1, strides=2)
    convolution.build((None, 96, 96, 3))
    convolution.set_weights([np.full((1, 1, 3, 4), 1e-6), np.full(4, 1e-6)])
    original = keras.Sequential(
        [keras.Input((96, 96, 3)), convolution, keras.layers.GlobalAveragePooling2D()]
    )
    original.compile(keras.optimizers.SGD(1e-3), "mse")
    model = nn.Sequential(nn.Conv2d(3, 4, 1, stride=2), nn.AvgPool2d(48), nn.Flatten())
    model[0].bias.register_hook(lambda gradient: gradient * bias_gradient_factor)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def train_step(x, y):
        optimizer.zero_grad()
        loss = (model(x.permute(0, 3, 1, 2)) - y).square().mean()
        loss.backward()
        optimizer.step()
        return loss

    return parity.check_port(
        original,
        model,
        optimizer=optimizer,
        train_step=train_step,
        train=(x, y),
        batch_size=16,
        epochs=2,
        accept=["initialization"],
    )


def test_rounding_of_a_long_cancelling_sum_passes():
    check_pooled_convolution(bias_gradient_factor=1).assert_passed()


def test_a_bias_gradient_beyond_that_rounding_is_reported():
    report = check_pooled_convolution(bias_gradient_factor=3)
    assert report.stages["gradients"] == "different", str(report)
