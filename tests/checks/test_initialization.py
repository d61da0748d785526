"""The `initialization` stage and `init_like_keras`, against weights sampled by Keras."""

import keras
import numpy as np
import pytest
import torch
from keras import initializers, layers
from torch import nn

import parity
import torch_side
from keras_side.probes import layers as keras_layers
from parity.checks.stages.initialization import is_plausible_sample
from tests.helpers.small import (
    Apply,
    Port,
    X,
    assert_passes,
    build_keras_model,
    get_finding_names,
    run_check,
)

INITIALIZERS = [
    "glorot_uniform", "glorot_normal", "he_normal", "he_uniform", "lecun_normal", "orthogonal",
    "random_uniform", "random_normal", "truncated_normal", "zeros", "ones",
    initializers.Constant(0.3), initializers.Orthogonal(2.0),
    initializers.VarianceScaling(3.0, "fan_out", "untruncated_normal"),
]  # fmt: skip


def describe_weights(model):
    return keras_layers.describe_weights(model, keras_layers.list_leaves(model), set())


@pytest.mark.parametrize("initializer", INITIALIZERS)
def test_initializer_description_matches_keras_and_torch_samples(initializer):
    keras.utils.set_random_seed(0)
    layer = layers.Conv1D(96, 5, kernel_initializer=initializer)
    [kernel, _] = describe_weights(keras.Sequential([keras.Input((9, 64)), layer]))
    function, arguments = kernel.initializer.get_torch_call((96, 64, 5))
    torch_kernel = getattr(nn.init, function)(torch.empty(96, 64, 5), **arguments).permute(2, 1, 0)
    for values in (layer.kernel.numpy(), torch_kernel.numpy()):
        assert is_plausible_sample(kernel.initializer, values)
        assert not is_plausible_sample(kernel.initializer, 1.06 * values + 1e-3)
    quantiles = [np.quantile(weight, [0.01, 0.3, 0.99]) for weight in (layer.kernel, torch_kernel)]
    np.testing.assert_allclose(*quantiles, atol=0.1 * kernel.initializer.std + 1e-7)


@pytest.mark.parametrize("size", [1, 2, 5, 40])
def test_small_layers_cause_no_false_positive(size):
    [kernel, _] = describe_weights(keras.Sequential([keras.Input((size,)), layers.Dense(1)]))
    std = kernel.initializer.std
    rng = np.random.default_rng(0)
    samples = [
        *rng.normal(0, std, (5000, size)),
        *rng.uniform(-1, 1, (5000, size)) * std * 3**0.5,
    ]
    assert all(is_plausible_sample(kernel.initializer, sample) for sample in samples)


def test_init_like_keras_supports_every_layer_type():
    keras.utils.set_random_seed(0)
    tokens = keras.Input((8,), dtype="int64")
    x = layers.Embedding(300, 48)(tokens)
    x = layers.Bidirectional(layers.LSTM(32, return_sequences=True))(x)
    x = layers.SimpleRNN(40, return_sequences=True)(layers.GRU(24, return_sequences=True)(x))
    x = layers.LayerNormalization()(layers.MultiHeadAttention(4, 10)(x, x))
    x = layers.DepthwiseConv1D(3, depth_multiplier=8)(layers.Conv1D(64, 3, groups=2)(x))
    x = layers.BatchNormalization()(layers.Conv1DTranspose(16, 3)(x))
    x = layers.PReLU(shared_axes=[1])(layers.GroupNormalization(4)(x))
    keras_model = keras.Model(tokens, layers.Dense(1)(layers.Flatten()(x)))
    keras_model.compile("sgd", "mse")

    def forward(self, x):
        x = self.embedding(x)
        for module in self.recurrent:
            x = module(x)[0]
        return self.rest(self.norm(self.attention(x, x, x)[0]).mT)

    recurrent = nn.ModuleList([
        nn.LSTM(48, 32, batch_first=True, bidirectional=True),
        nn.GRU(64, 24, batch_first=True),
        nn.RNN(24, 40, batch_first=True),
    ])  # fmt: skip
    rest = nn.Sequential(
        nn.Conv1d(40, 64, 3, groups=2), nn.Conv1d(64, 512, 3, groups=64),
        nn.ConvTranspose1d(512, 16, 3), torch_side.BatchNormalization(16),
        nn.GroupNorm(4, 16, 1e-3), nn.PReLU(16), nn.Flatten(), nn.Linear(96, 1),
    )  # fmt: skip
    attention = nn.MultiheadAttention(40, 4, batch_first=True)
    modules = {"recurrent": recurrent, "attention": attention, "norm": nn.LayerNorm(40, 1e-3)}
    model = Apply(forward, embedding=nn.Embedding(300, 48), **modules, rest=rest)
    port = Port(model=model, optimizer=torch_side.SGD)
    x = np.random.default_rng(0).integers(300, size=(100, 8))
    report = run_check(keras_model, port, x=x, epochs=0, accept="second-bias")
    assert (report.verdict, report.stages["initialization"]) == ("same", "same"), str(report)
    assert recurrent[0].bias_ih_l0_reverse.view(4, 32).mean(1).tolist() == [0, 1, 0, 0]

    for reinitialize in (model.embedding.reset_parameters, recurrent[0].bias_ih_l0.data.zero_):
        torch_side.init_like_keras(model)
        reinitialize()
        [finding, _] = run_check(keras_model, port, x=x, epochs=0).findings
        assert finding.snippet == "torch_side.init_like_keras(model)"


def test_glorot_instead_of_he_is_reported():
    wide = layers.Dense(256, kernel_initializer="he_normal")
    [finding] = run_check(
        build_keras_model(wide), Port(nn.Linear(16, 256), head=nn.Linear(256, 1)), epochs=0
    ).findings
    assert finding.snippet.startswith("nn.init.trunc_normal_(model.state_dict()['2.weight'], ")


def test_frozen_layer_of_a_trained_model_must_be_loaded():
    keras_model = build_keras_model()
    keras_model.layers[0].bias.assign(np.full(16, 0.1))
    keras_model.layers[0].trainable = False
    keras_model.compile(keras.optimizers.SGD(0.1), "mse")
    keras_model.fit(X, X[:, :1], verbose=0)
    port = Port()
    port.model[0].requires_grad_(False)
    assert get_finding_names(run_check(keras_model, port, epochs=0)) == ["loaded-weights"]
    parity.copy_weights(keras_model, port.model, X)
    torch_side.init_like_keras(port.model[2])
    assert_passes(run_check(keras_model, port, epochs=0))


def test_init_like_keras_rejects_a_lazy_module():
    with pytest.raises(parity.InputError, match="Call it on a batch first"):
        torch_side.init_like_keras(nn.LazyLinear(1))


@pytest.mark.parametrize(
    ("keras_class", "torch_class"),
    [
        (layers.LSTMCell, nn.LSTMCell),
        (layers.GRUCell, nn.GRUCell),
        (layers.SimpleRNNCell, nn.RNNCell),
    ],
)
def test_recurrent_cell_is_initialized_like_the_keras_cell(keras_class, torch_class):
    keras.utils.set_random_seed(0)
    torch.manual_seed(0)
    keras_cell = keras_class(96)
    keras_cell.build((None, 160))
    kernel, recurrent_kernel, bias = (weight.numpy() for weight in keras_cell.weights)
    cell = torch_side.init_like_keras(torch_class(160, 96)).requires_grad_(False)

    levels = np.linspace(0, 1, 11)
    quantiles = [np.quantile(values, levels) for values in (cell.weight_ih.numpy(), kernel)]
    np.testing.assert_allclose(*quantiles, atol=0.1 * kernel.std())
    np.testing.assert_allclose(
        cell.weight_hh.T @ cell.weight_hh, recurrent_kernel @ recurrent_kernel.T, atol=1e-5
    )
    np.testing.assert_array_equal(cell.bias_ih, np.atleast_2d(bias)[0])
    assert not cell.bias_hh.any()


@pytest.mark.parametrize("initial_scale", [1.0, 0.5])
def test_suggested_fix_covers_a_custom_batch_normalization(initial_scale):
    class CustomBatchNorm(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.full((16,), initial_scale))
            self.bias = nn.Parameter(torch.zeros(16))
            self.register_buffer("running_mean", torch.zeros(16))
            self.register_buffer("running_var", torch.ones(16))

        def forward(self, x):
            statistics = self.running_mean, self.running_var
            return nn.functional.batch_norm(
                x, *statistics, self.weight, self.bias, self.training, 0.01, 1e-3
            )

    keras_model = build_keras_model(layers.BatchNormalization())
    port = Port(CustomBatchNorm())
    port.model[0].reset_parameters()
    finding = run_check(keras_model, port, epochs=0).findings[0]
    assert finding.name == "initializer"
    exec(finding.snippet, {"model": port.model, "nn": nn, "torch_side": torch_side})
    assert run_check(keras_model, port, epochs=0).stages["initialization"] == "same"
