"""Faults that a few steps, or random samples shared with Keras, do not expose."""

import keras
import numpy as np
import pytest
import torch
from keras import layers
from torch import nn

import torch_side
from tests.helpers.small import (
    Apply,
    Port,
    X,
    Y,
    assert_passes,
    build_keras_model,
    get_finding_names,
    run_check,
)


@pytest.mark.parametrize("optimizer", [torch_side.Adam, torch.optim.Adam])
@pytest.mark.parametrize("keras_amsgrad", [True, False])
def test_amsgrad_mismatch_is_reported(optimizer, keras_amsgrad):
    keras_model = build_keras_model(optimizer=keras.optimizers.Adam(amsgrad=keras_amsgrad))
    port = Port(optimizer=lambda parameters: optimizer(parameters, amsgrad=not keras_amsgrad))
    report = run_check(keras_model, port, epochs=0, accept=["epsilon-placement"])
    assert report.verdict == "different"
    assert "amsgrad" in get_finding_names(report)


def test_loaded_weights_with_the_std_of_the_initializer_are_reported():
    layer = layers.Dense(16, use_bias=False, trainable=False)
    keras_model = build_keras_model(layer)
    layer.set_weights([np.random.RandomState(0).normal(0, 0.25, (16, 16))])
    port = Port(nn.Linear(16, 16, bias=False).requires_grad_(False))
    assert get_finding_names(run_check(keras_model, port, epochs=0)) == ["loaded-weights"]


@pytest.mark.parametrize(
    ("activation", "expected_fixes"),
    [
        (nn.ReLU(), ["Use nn.ReLU6()."]),
        (Apply(lambda self, x: x.relu().clamp(max=6)), []),
        (Apply(lambda self, x: x.relu() - (x - 6).relu()), []),
    ],
)
def test_unreached_relu_max_value_is_compared(activation, expected_fixes):
    keras_model = build_keras_model(layers.Dense(16), layers.ReLU(max_value=6), layers.Dropout(0.2))
    report = run_check(keras_model, Port(nn.Linear(16, 16), activation, nn.Dropout(0.2)), epochs=0)
    assert [finding.fix for finding in report.findings] == expected_fixes


def test_seeding_in_validate_is_reported():
    port = Port(nn.Dropout()).override(after_validation=lambda self, logs: torch.manual_seed(0))
    assert get_finding_names(run_check(build_keras_model(layers.Dropout(0.5)), port)) == [
        "fixed-seed"
    ]


def test_generator_reseeded_on_each_call_is_reported():
    def add_noise(self, x):
        noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(0))
        return x + noise if self.training else x

    assert get_finding_names(
        run_check(build_keras_model(layers.GaussianNoise(1)), Port(Apply(add_noise)))
    ) == ["fixed-seed"]


@pytest.mark.parametrize(
    ("mask_shape", "expected"),
    [((1, 1, 1), []), ((1, 1, 3), ["augmentation"]), ((4, 1, 1), ["augmentation"])],
)
def test_random_flip_mask_shape_is_compared(mask_shape, expected):
    def apply_random_flip(self, x):
        flip_mask = torch.rand(len(x), *mask_shape) < 0.5 * self.training
        return self.head(torch.where(flip_mask, x.flip(2), x).flatten(1))

    keras.utils.set_random_seed(0)
    preprocessing_layers = [
        keras.Input((4, 4, 3)),
        layers.RandomFlip("horizontal"),
        layers.Flatten(),
    ]
    keras_model = keras.Sequential([*preprocessing_layers, layers.Dense(1)])
    keras_model.compile(keras.optimizers.SGD(0.1), "mse")
    images = np.random.RandomState(0).rand(len(X), 4, 4, 3)
    port = Port(model=Apply(apply_random_flip, head=nn.Linear(48, 1)))
    assert get_finding_names(run_check(keras_model, port, x=images, epochs=0)) == expected


@pytest.mark.parametrize(("limit", "expected"), [(0.05, []), (0.06, ["clipping"])])
def test_clipping_in_gradient_hooks_is_compared(limit, expected):
    port = Port()
    for parameter in port.model.parameters():
        parameter.register_hook(lambda gradient: gradient.clamp(-limit, limit))
    keras_model = build_keras_model(optimizer=keras.optimizers.SGD(0.1, clipvalue=0.05))
    assert get_finding_names(run_check(keras_model, port)) == expected


def test_keras_training_flag_propagates_past_a_frozen_backbone():
    x = keras.Input((4,))
    backbone = keras.Sequential([keras.Input((4,)), layers.Dense(16, "tanh")])
    keras_model = keras.Model(x, layers.Dense(1)(layers.Dropout(0.5)(backbone(x, training=False))))
    keras_model.compile(keras.optimizers.SGD(0.1), "mse")
    assert np.array_equal(keras_model(X, training=True), keras_model(X))
    assert get_finding_names(run_check(keras_model, Port(nn.Dropout()))) == ["dropout-extra"]
    assert_passes(run_check(keras_model, Port()))


@pytest.mark.parametrize(
    ("keras_optimizer", "optimizer", "name"),
    [
        ("adam", lambda p: torch.optim.Adam(p, eps=0.1), "epsilon"),
        ("adagrad", lambda p: torch.optim.Adagrad(p, 1e-3, 0.5, 0, 0.1), "lr-decay"),
    ],
)
def test_accepted_epsilon_placement_does_not_mask_other_options(keras_optimizer, optimizer, name):
    keras_model = build_keras_model(optimizer=keras_optimizer)
    report = run_check(keras_model, Port(optimizer=optimizer), accept=["epsilon-placement"])
    assert [finding.name for finding in report.findings if not finding.accepted] == [name]


@pytest.mark.parametrize(("factor", "expected"), [(0.01, []), (0, ["missing-regularizer"])])
def test_small_penalty_is_compared_despite_a_large_loss(factor, expected):
    def compute_loss(self, x, y):
        return Port.compute_loss(self, x, y) + factor * self.model[2].weight.square().sum()

    keras_model = build_keras_model(
        head=layers.Dense(1, kernel_regularizer=keras.regularizers.L2(0.01))
    )
    port = Port().override(compute_loss=compute_loss)
    assert get_finding_names(run_check(keras_model, port, y=1000 * Y, epochs=0)) == expected


def test_batch_of_one_with_large_values_passes():
    norm = layers.BatchNormalization()
    keras_model = build_keras_model(layers.Rescaling(1, 100), layers.Dense(16), norm)
    port = Port(
        Apply(lambda self, x: x + 100), nn.Linear(16, 16), torch_side.BatchNormalization(16)
    )
    assert_passes(run_check(keras_model, port, train=(X[:33], Y[:33]), epochs=1))
