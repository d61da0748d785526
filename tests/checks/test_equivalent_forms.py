"""Ports that represent Keras's weights differently, and layers without a registered rule."""

from unittest import mock

import keras
import pytest
import torch
from keras import layers
from torch import nn
from torch.nn import functional as fn

import parity
import torch_side
from parity.equivalents.layers import RULES
from tests.helpers.small import (
    CLASSES,
    Apply,
    Port,
    SelfAttention,
    X,
    apply_to_channels,
    apply_to_sequence,
    assert_passes,
    build_keras_model,
    get_finding_names,
    run_check,
    wrap_as_sequence,
)


class CustomDense(layers.Layer):
    def build(self, shape):
        self.w = self.add_weight(shape=(16, 16), initializer="glorot_uniform")
        self.b = self.add_weight(shape=(16,), initializer="zeros")
        self.gain = self.add_weight(shape=(), initializer="ones")

    def call(self, x):
        return self.gain * (x @ self.w + self.b)


class TorchCustomDense(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(1.0))
        self.bias = nn.Parameter(torch.zeros(16))
        self.weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(16, 16)))

    def forward(self, x):
        return self.gain * fn.linear(x, self.weight, self.bias)


class CustomNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(16))
        self.scale = nn.Parameter(torch.ones(16))

    def forward(self, x):
        return fn.layer_norm(x, [16], eps=1e-3) * self.scale + self.shift


def build_fused_attention():
    def forward(self, x):
        heads = self.qkv(x).view(-1, 4, 3, 2, 2).permute(2, 0, 3, 1, 4)
        return self.out(fn.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))

    return apply_to_sequence(forward, qkv=nn.Linear(4, 12), out=nn.Linear(4, 4))


def build_two_branches(*following_layers):
    x = keras.Input((16,))
    h = layers.concatenate([layers.Dense(6, "relu")(x), layers.Dense(10, "relu")(x)])
    return [keras.Model(x, h), *following_layers]


def build_reversed_branches(*following_layers):
    def forward(self, x):
        return torch.cat([self.b(x), self.a(x)], 1).relu()

    return [Apply(forward, a=nn.Linear(16, 6), b=nn.Linear(16, 10)), *following_layers]


def apply_to_image(module):
    return Apply(lambda self, x: self.inner(x.view(-1, 4, 2, 2)).flatten(1), inner=module)


def build_gates_first_glu(*preceding_layers):
    """The Keras model uses the first half as the gates, and `nn.GLU` the second."""

    def apply_gate(x):
        gates, values = keras.ops.split(x, 2, axis=-1)
        return keras.ops.sigmoid(gates) * values

    return [*preceding_layers, layers.Lambda(apply_gate)]


# The Keras layers and the torch modules to insert between the two dense layers.
REPRESENTATIONS = {
    "add_weight": lambda: ([CustomDense()], [TorchCustomDense()]),
    "a Linear that is never called": lambda: (
        [layers.Dense(16, name="plain")],
        [
            Apply(
                lambda self, x: fn.linear(x, self.inner.weight, self.inner.bias),
                inner=nn.Linear(16, 16),
            )
        ],
    ),
    "a normalization by hand": lambda: ([layers.LayerNormalization()], [CustomNorm()]),
    "a Dense as a convolution": lambda: (
        wrap_as_sequence(layers.Dense(4)),
        [apply_to_channels(nn.Conv1d(4, 4, 1))],
    ),
    "a convolution as a Linear": lambda: (
        wrap_as_sequence(layers.Conv1D(4, 1)),
        [apply_to_sequence(lambda self, x: self.inner(x), inner=nn.Linear(4, 4))],
    ),
    "one Linear for query, key and value": lambda: (
        wrap_as_sequence(SelfAttention()),
        [build_fused_attention()],
    ),
    "a separable convolution": lambda: (
        wrap_as_sequence(layers.SeparableConv1D(4, 3, padding="same")),
        [
            apply_to_channels(
                nn.Sequential(
                    nn.Conv1d(4, 4, 3, padding=1, groups=4, bias=False), nn.Conv1d(4, 4, 1)
                )
            )
        ],
    ),
    "RMSNormalization": lambda: ([layers.RMSNormalization()], [nn.RMSNorm(16, 1e-6)]),
    "a Reshape into channels-first": lambda: (
        [
            layers.Dense(16),
            layers.BatchNormalization(),
            layers.Reshape((2, 2, 4)),
            layers.Conv2D(4, 3, padding="same"),
            layers.Flatten(),
        ],
        [
            nn.Linear(16, 16),
            torch_side.BatchNormalization(16),
            apply_to_image(nn.Conv2d(4, 4, 3, padding=1)),
        ],
    ),
    "another order in a concatenation": lambda: (
        build_two_branches(layers.Dropout(0.2)),
        build_reversed_branches(nn.Dropout(0.2)),
    ),
    "the halves of a GLU in the other order": lambda: (
        build_gates_first_glu(layers.Dense(32)),
        [nn.Linear(16, 32), nn.GLU()],
    ),
    "noise that is subtracted": lambda: (
        [layers.GaussianNoise(0.3)],
        [Apply(lambda self, x: x - 0.3 * torch.randn_like(x) if self.training else x)],
    ),
}


@pytest.mark.parametrize("representation", REPRESENTATIONS)
def test_representation_passes_and_late_fault_is_detected(representation):
    keras_layers, torch_modules = REPRESENTATIONS[representation]()
    keras_model, port = build_keras_model(*keras_layers), Port(*torch_modules)
    assert_passes(run_check(keras_model, port))

    def after_step(self):
        list(self.model.parameters())[2].add_(0.01 * self.is_late)

    assert run_check(keras_model, port.override(after_step=after_step)).verdict == "different"


@pytest.mark.slow
def test_swapped_glu_halves_after_convolution_and_normalization_pass():
    keras_layers = wrap_as_sequence(
        *build_gates_first_glu(layers.Conv1D(8, 1), layers.BatchNormalization())
    )
    torch_modules = nn.Sequential(nn.Conv1d(4, 8, 1), torch_side.BatchNormalization(8), nn.GLU(1))
    assert_passes(
        run_check(
            build_keras_model(*keras_layers), Port(apply_to_channels(torch_modules)), epochs=0
        )
    )


def test_swapped_glu_halves_with_a_different_activation_fail():
    gate = Apply(lambda self, x: x[:, :16] * x[:, 16:].tanh())
    report = run_check(
        build_keras_model(*build_gates_first_glu(layers.Dense(32))),
        Port(nn.Linear(16, 32), gate),
        epochs=0,
    )
    assert report.verdict == "different"


def test_embedding_bag_is_initialized_and_paired():
    keras.utils.set_random_seed(0)
    pooled = [layers.Embedding(30, 8), layers.GlobalAveragePooling1D()]
    keras_model = keras.Sequential([keras.Input((4,), dtype="int64"), *pooled, layers.Dense(1)])
    keras_model.compile(keras.optimizers.SGD(0.1), "mse")
    port = Port(model=nn.Sequential(nn.EmbeddingBag(30, 8), nn.Linear(8, 1)))
    assert port.model[0].weight.abs().max() <= 0.05
    assert_passes(run_check(keras_model, port, x=(abs(X) * 8).astype("int64"), epochs=1))


class ConvLstm(nn.Module):
    """The common implementation: one convolution over input and state computes all gates."""

    def __init__(self):
        super().__init__()
        self.gates = nn.Conv1d(2 + 4, 4 * 4, 3, padding=1)

    def forward(self, x):
        state = cell_state = x.new_zeros(len(x), 4, 4)
        for frame in x.view(-1, 2, 4, 2).permute(1, 0, 3, 2):
            input_gate, forget_gate, candidate, output_gate = self.gates(
                torch.cat([frame, state], 1)
            ).chunk(4, 1)
            cell_state = (
                forget_gate.sigmoid() * cell_state + input_gate.sigmoid() * candidate.tanh()
            )
            state = output_gate.sigmoid() * cell_state.tanh()
        return state.mT.flatten(1)


def test_conv_lstm_with_a_fused_convolution_passes():
    cell = layers.ConvLSTM1D(4, 3, padding="same")
    keras_model = build_keras_model(layers.Reshape((2, 4, 2)), cell, layers.Flatten())
    port = Port(ConvLstm())
    parity.copy_weights(keras_model, port.model, X)
    assert_passes(run_check(keras_model, port, epochs=0))


def test_custom_weight_with_a_different_initializer_is_reported():
    module = TorchCustomDense()
    nn.init.normal_(module.weight)
    assert get_finding_names(
        run_check(build_keras_model(CustomDense()), Port(module), epochs=0)
    ) == ["initializer"]


def test_scalar_weight_mismatch_is_reported_as_a_custom_initializer():
    module = TorchCustomDense()
    nn.init.constant_(module.gain, 0.7)
    assert get_finding_names(
        run_check(build_keras_model(CustomDense()), Port(module), epochs=0)
    ) == ["own-initializer"]


def test_custom_layer_missing_from_the_port_is_unpaired():
    assert get_finding_names(run_check(build_keras_model(CustomDense()), Port(), epochs=0)) == [
        "unpaired"
    ]


class Gate(layers.Layer):
    def build(self, shape):
        self.kernel = self.add_weight(shape=(16, 32), initializer="glorot_uniform")

    def call(self, x):
        values, gates = keras.ops.split(x @ self.kernel, 2, axis=1)
        return values * keras.ops.sigmoid(gates)


class GatesFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(32, 16)))

    def forward(self, x):
        gates, values = fn.linear(x, self.weight).chunk(2, 1)
        return values * gates.sigmoid()


def test_permuted_custom_weight_requires_register_layer():
    def arrange_weights(arrays):
        return {"weight": arrays["weight"].T[[*range(16, 32), *range(16)]]}

    assert run_check(build_keras_model(Gate()), Port(GatesFirst())).verdict == "inconclusive"
    with mock.patch.dict(RULES):
        parity.register_layer(Gate, GatesFirst, {"kernel": "weight"}, arrange=arrange_weights)
        assert_passes(run_check(build_keras_model(Gate()), Port(GatesFirst())))


def test_output_layer_tied_to_the_embedding_passes():
    class Tied(keras.Model):
        def __init__(self):
            super().__init__()
            self.table = layers.Embedding(3, 8)

        def call(self, ids):
            return self.table(ids) @ keras.ops.transpose(self.table.embeddings)

    keras_model = Tied()
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    keras_model.compile(keras.optimizers.SGD(0.1), loss)
    model = nn.Sequential(nn.Embedding(3, 8), nn.Linear(8, 3, bias=False))
    model[1].weight = model[0].weight
    assert_passes(
        run_check(keras_model, Port(model=model, loss=fn.cross_entropy), x=CLASSES, y=CLASSES)
    )
