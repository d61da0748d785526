"""Each random op replays Keras's samples, so a correct port passes and a faulty one fails."""

import keras
import pytest
import torch
from keras import layers
from torch import nn
from torch.nn import functional as fn

from tests.helpers.small import (
    Apply,
    Port,
    SelfAttention,
    apply_to_channels,
    apply_to_sequence,
    assert_passes,
    build_custom_layer,
    build_keras_model,
    run_check,
    wrap_as_sequence,
    wrap_attention,
    wrap_recurrent,
)


def apply_in_training(function):
    return Apply(lambda self, x: function(x) if self.training else x)


def build_gru(**options):
    return layers.GRU(4, return_sequences=True, **options)


def build_stochastic_depth(rate):
    return [layers.Dropout(rate, noise_shape=(None, 1))]


def build_sampling_layers(std):
    def add_noise(x, training, seed):
        return x + std * keras.random.normal(keras.ops.shape(x), seed=seed)

    return [build_custom_layer(add_noise)]


def build_custom_dropout(rate):
    def apply_mask(x, training, seed):
        keep_mask = keras.ops.floor(1 - rate + keras.random.uniform(keras.ops.shape(x), seed=seed))
        return x * keep_mask / (1 - rate) if training else x

    return [build_custom_layer(apply_mask)]


def build_manual_attention(rate):
    def forward(self, x):
        q, k, v = (
            projection(x).unflatten(-1, (2, 2)).transpose(1, 2) for projection in self.inputs
        )
        attended = fn.scaled_dot_product_attention(q, k, v, None, rate * self.training)
        return self.out(attended.transpose(1, 2).flatten(2))

    inputs = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))
    return apply_to_sequence(forward, inputs=inputs, out=nn.Linear(4, 4))


def build_gru_with_input_dropout(rate):
    def forward(self, x):
        return self.gru(x * fn.dropout(torch.ones_like(x[:, :1]), rate, self.training))[0]

    return apply_to_sequence(forward, gru=nn.GRU(4, 4, batch_first=True))


RANDOM_LAYERS = {
    "dropout": (lambda r: [layers.Dropout(r)], nn.Dropout),
    "in place": (
        lambda r: [layers.Dense(16), layers.Dropout(r)],
        lambda r: nn.Sequential(nn.Linear(16, 16), nn.Dropout(r, inplace=True)),
    ),
    "across a relu": (
        lambda r: [layers.Dropout(r), layers.ReLU()],
        lambda r: nn.Sequential(nn.ReLU(), nn.Dropout(r)),
    ),
    "channels first": (
        lambda r: wrap_as_sequence(layers.Dropout(r)),
        lambda r: apply_to_channels(nn.Dropout(r)),
    ),
    "spatial": (
        lambda r: wrap_as_sequence(layers.SpatialDropout1D(r)),
        lambda r: apply_to_channels(nn.Dropout1d(r)),
    ),
    "alpha": (lambda r: [layers.AlphaDropout(r)], nn.AlphaDropout),
    "noise": (
        lambda r: [layers.GaussianNoise(r)],
        lambda r: apply_in_training(lambda x: torch.normal(x.detach(), r) + x - x.detach()),
    ),
    "gaussian dropout": (
        lambda r: [layers.GaussianDropout(r)],
        lambda r: apply_in_training(
            lambda x: x * torch.empty_like(x).normal_(1, (r / (1 - r)) ** 0.5)
        ),
    ),
    "depth by bernoulli": (
        build_stochastic_depth,
        lambda r: apply_in_training(
            lambda x: x * x.new_empty(len(x), 1).bernoulli_(1 - r) / (1 - r)
        ),
    ),
    "depth by a threshold": (
        build_stochastic_depth,
        lambda r: apply_in_training(lambda x: x * (torch.rand(len(x), 1) < 1 - r) / (1 - r)),
    ),
    "own mask in keras": (build_custom_dropout, nn.Dropout),
    "sampling, also in validation": (
        build_sampling_layers,
        lambda r: Apply(lambda self, x: torch.distributions.Normal(x, r).rsample()),
    ),
    "attention": (
        lambda r: wrap_as_sequence(SelfAttention(dropout=r)),
        lambda r: wrap_attention(nn.MultiheadAttention(4, 2, r, batch_first=True)),
    ),
    "attention by hand": (
        lambda r: wrap_as_sequence(SelfAttention(dropout=r)),
        build_manual_attention,
    ),
    "between recurrent layers": (
        lambda r: wrap_as_sequence(build_gru(), layers.Dropout(r), build_gru()),
        lambda r: wrap_recurrent(nn.GRU(4, 4, 2, batch_first=True, dropout=r)),
    ),
    "a recurrent layer's inputs": (
        lambda r: wrap_as_sequence(build_gru(dropout=r)),
        build_gru_with_input_dropout,
    ),
}


@pytest.mark.parametrize("layer_name", RANDOM_LAYERS)
def test_equal_rate_passes_and_slightly_different_rate_fails(layer_name):
    make_layers, make_module = RANDOM_LAYERS[layer_name]
    keras_model = build_keras_model(*make_layers(0.2))
    assert_passes(run_check(keras_model, Port(make_module(0.2)), epochs=2))
    report = run_check(keras_model, Port(make_module(0.21)), epochs=0)
    assert report.stages["forward"] == "different", str(report)


def test_sampling_passes_when_validate_concatenates_batches():
    def compute_logs(self, batches):
        return {"val_loss": self.compute_loss(*map(torch.cat, zip(*batches, strict=True)))}

    port = Port(Apply(lambda self, x: x + 0.2 * torch.randn_like(x))).override(logs=compute_logs)
    assert_passes(run_check(build_keras_model(*build_sampling_layers(0.2)), port))


def test_sampling_omitted_in_validation_is_reported():
    port = Port(apply_in_training(lambda x: x + 0.2 * torch.randn_like(x)))
    assert (
        run_check(build_keras_model(*build_sampling_layers(0.2)), port).stages["validation"]
        == "different"
    )


def test_keras_3_disables_dropout_when_call_has_no_training_argument():
    class ModelWithoutTrainingArgument(keras.Model):
        def __init__(self):
            super().__init__()
            self.stack = [
                layers.Dense(16, "tanh"),
                layers.Dropout(0.5, name="drop"),
                layers.Dense(1),
            ]

        def call(self, x):
            for layer in self.stack:
                x = layer(x)
            return x

    model = ModelWithoutTrainingArgument()
    model.compile(keras.optimizers.SGD(0.1), "mse")
    assert "drop switched off" in " ".join(assert_passes(run_check(model, Port())).notes)
