"""The torch code that a fix prints for a Keras layer computes that layer's output."""

import itertools

import numpy as np
import pytest
import torch
from keras import layers
from torch import nn
from torch.nn import functional as fn

import torch_side
from parity.checks import tolerances
from parity.core.distances import compute_norm_error
from parity.equivalents import weightless
from parity.equivalents.activations import ACTIVATIONS, get_activation
from parity.equivalents.descriptions import LayerCall


def call_layer(layer, rank):
    x = np.random.default_rng(0).normal(0, 3, (2, *(7, 6, 5)[:rank], 3)).astype("float32")
    config = {"data_format": "channels_last"} | layer.get_config()
    return LayerCall("layer", type(layer).__name__, config, False, {}, x, layer(x).numpy())


def compute_error(code, call):
    x = torch.tensor(call.input).movedim(-1, 1)
    actual = eval(code, {"x": x, "F": fn, "torch": torch}).movedim(1, -1).numpy()
    assert actual.shape == call.output.shape
    return compute_norm_error(call.output, actual)


@pytest.mark.parametrize(
    ("rank", "options"),
    [
        (1, {"size": 3}),
        (3, {"size": (2, 3, 1)}),
        (2, {"size": (3, 7)}),
        (2, {"size": (3, 2), "interpolation": "bilinear"}),
        (2, {"size": 2, "interpolation": "bicubic"}),
        (2, {"size": (8, 1), "interpolation": "bicubic"}),
    ],
)
def test_upsampling_code_matches_keras(rank, options):
    call = call_layer(getattr(layers, f"UpSampling{rank}D")(**options), rank)
    assert compute_error(weightless.format_upsampling_code(call), call) < 1e-6


def test_bicubic_upsampling_by_three_has_no_code():
    call = call_layer(layers.UpSampling2D(3, interpolation="bicubic"), 2)
    closest = "F.interpolate(x, scale_factor=3, mode='bicubic', antialias=True)"
    assert compute_error(closest, call) > tolerances.LAYER_OUTPUT
    assert weightless.format_upsampling_code(call) is None


@pytest.mark.parametrize("kind", ["Max", "Average"])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_pooling_code_matches_keras(kind, rank):
    for arguments in itertools.product([2, 3, 4], [1, 2, 3], ["valid", "same"]):
        call = call_layer(getattr(layers, f"{kind}Pooling{rank}D")(*arguments), rank)
        assert compute_error(weightless.format_pooling_code(call), call) < 1e-6, arguments


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation_code_matches_keras(name):
    call = call_layer(layers.Activation(name), 1)
    module = eval(get_activation(call).format_torch_code(), {"nn": nn})
    assert compute_norm_error(call.output, module(torch.tensor(call.input)).numpy()) < 1e-6


def test_lstm_cell_gets_the_forget_bias_of_keras():
    keras_cell = layers.LSTMCell(5)
    keras_cell.build((None, 3))
    cell = torch_side.init_like_keras(nn.LSTMCell(3, 5))
    assert (cell.bias_ih + cell.bias_hh).tolist() == keras_cell.bias.numpy().tolist()
