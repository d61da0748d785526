"""Compare the optimizers with Keras's. `test_steps_equal_tf_keras` repeats a subset on tf-keras."""

import io
import itertools
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import parity
import torch_side
from keras_side.library import IS_KERAS_2, keras, temporary_settings, tf
from parity.equivalents.optimizers import OPTIMIZERS, get_optimizer_rule

NAMES = [name for rule in OPTIMIZERS for name in rule.names]
SHAPES = [(3, 4), (4,)]
BETAS = {"beta_1": 0.8, "beta_2": 0.9, "epsilon": 1e-3}
CASES = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9}),
    ("SGD", {"momentum": 0.8, "nesterov": True}),
    ("Adam", {}),
    ("Adam", {**BETAS, "amsgrad": True}),
    ("AdamW", {}),
    ("RMSprop", {}),
    ("RMSprop", {"rho": 0.8, "momentum": 0.7, "centered": True, "epsilon": 1e-4}),
    ("Nadam", {}),
    ("Nadam", BETAS),
    ("Adamax", {}),
    ("Adamax", BETAS),
    ("Adagrad", {}),
    ("Adagrad", {"initial_accumulator_value": 0.0, "epsilon": 1e-3}),
    ("Adagrad", {"initial_accumulator_value": 0.125}),
    ("Adadelta", {}),
    ("Adadelta", {"rho": 0.8, "epsilon": 1e-3}),
]


def make_gradients(step_count):
    """Return gradients that range from far below epsilon to above the clipping limits."""
    rng = np.random.default_rng(0)
    return [
        [rng.normal(size=shape) * 10 ** rng.uniform(-8, 0.5, shape) for shape in SHAPES]
        for _ in range(step_count)
    ]


def make_zero_weights():
    """Return zero weights, whose later values equal their total change exactly."""
    return [torch.zeros(shape, dtype=torch.float64) for shape in SHAPES]


def train(optimizer, steps):
    parameters = optimizer.param_groups[0]["params"]
    for step in steps:
        for parameter, gradient in zip(parameters, step, strict=True):
            parameter.grad = torch.tensor(gradient)
        optimizer.step()
    return np.concatenate([parameter.numpy().ravel() for parameter in parameters])


def compute_relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(
    "shared",
    [{}, {"weight_decay": 0.03, "clipnorm": 0.7}, {"clipvalue": 0.3}, {"global_clipnorm": 0.9}],
    ids=str,
)
@pytest.mark.parametrize(("name", "options"), CASES, ids=str)
def test_steps_equal_keras(name, options, shared):
    if IS_KERAS_2 and (name == "Nadam" or (name, options) == ("Adagrad", {})):
        pytest.skip("Keras 2 rounds other constants.")
    steps = make_gradients(60)
    torch_optimizer = getattr(torch_side, name)(make_zero_weights(), **options, **shared)
    with temporary_settings("float64"):
        variable_class = tf.Variable if IS_KERAS_2 else keras.Variable
        variables = [variable_class(np.zeros(shape)) for shape in SHAPES]
        keras_optimizer = getattr(keras.optimizers, name)(**options, **shared)
        for part in (steps[:30], steps[30:]):
            for step in part:
                keras_optimizer.apply_gradients(zip(map(tf.constant, step), variables, strict=True))
            expected = np.concatenate([variable.numpy().ravel() for variable in variables])
            assert compute_relative_error(train(torch_optimizer, part), expected) < 1e-13
            keras_optimizer.learning_rate = 0.0375
            torch_optimizer.param_groups[0]["lr"] = 0.0375


@pytest.mark.parametrize(
    "shared",
    [{}, {"weight_decay": 0.03, "clipnorm": 0.7}, {"clipvalue": 0.3}, {"global_clipnorm": 0.9}],
    ids=str,
)
@pytest.mark.parametrize(("name", "options"), CASES, ids=str)
def test_sparse_steps_equal_keras(name, options, shared):
    """The first weight is an embedding with repeated tokens, and with steps that omit a token."""
    if IS_KERAS_2 and (name == "Nadam" or (name, options) == ("Adagrad", {})):
        pytest.skip("Keras 2 rounds other constants.")
    rng = np.random.default_rng(0)
    table, bias = weights = [weight.requires_grad_() for weight in make_zero_weights()]
    coalesce = {"coalesce": True} if IS_KERAS_2 else {}
    torch_optimizer = getattr(torch_side, name)(weights, **options, **shared, **coalesce)
    with temporary_settings("float64"):
        variable_class = tf.Variable if IS_KERAS_2 else keras.Variable
        variables = [variable_class(np.zeros(shape)) for shape in SHAPES]
        keras_optimizer = getattr(keras.optimizers, name)(**options, **shared)
        for _, bias_gradient in make_gradients(8):
            tokens = rng.integers(3, size=4)
            rows = rng.normal(size=(4, 4)) * 10 ** rng.uniform(-4, 0.5, (4, 4))
            slices = tf.IndexedSlices(tf.constant(rows), tf.constant(tokens), tf.constant([3, 4]))
            gradients = slices, tf.constant(bias_gradient)
            keras_optimizer.apply_gradients(zip(gradients, variables, strict=True))
            torch_optimizer.zero_grad()
            embedded = torch.nn.functional.embedding(torch.tensor(tokens), table, sparse=True)
            embedded.backward(torch.tensor(rows))
            bias.grad = torch.tensor(bias_gradient)
            torch_optimizer.step()
            np.testing.assert_array_equal(table.grad._values(), rows)
    for weight, variable in zip(weights, variables, strict=True):
        assert compute_relative_error(weight.detach().numpy(), variable.numpy()) < 1e-13


def test_steps_equal_tf_keras():
    tests = [f"{__file__}::test_{kind}steps_equal_keras" for kind in ("", "sparse_")]
    tests += ["-k", "Adamax or Adagrad or Adadelta"]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "--quiet", "-W", "ignore", *tests],
        env=os.environ | {"TF_USE_LEGACY_KERAS": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout
    assert "8 skipped" in result.stdout


@pytest.mark.parametrize(("name", "options"), CASES, ids=str)
def test_a_saved_state_resumes_exactly(name, options):
    steps = make_gradients(10)
    first = getattr(torch_side, name)(make_zero_weights(), **options)
    train(first, steps[:5])
    file = io.BytesIO()
    torch.save(first.state_dict(), file)
    file.seek(0)
    second = getattr(torch_side, name)(
        [weight.clone() for weight in first.param_groups[0]["params"]]
    )
    second.load_state_dict(torch.load(file, weights_only=True))
    np.testing.assert_array_equal(train(second, steps[5:]), train(first, steps[5:]))


def test_state_of_another_optimizer_class_is_rejected():
    for saving, loading in itertools.permutations(OPTIMIZERS, 2):
        optimizer = getattr(torch_side, saving.names[0])(make_zero_weights())
        train(optimizer, make_gradients(1))
        with pytest.raises(parity.InputError, match="not from torch_side"):
            getattr(torch_side, loading.names[0])(make_zero_weights()).load_state_dict(
                optimizer.state_dict()
            )


@pytest.mark.parametrize("name", NAMES)
def test_optimizer_table_matches_keras_and_torch_option_names(name):
    rule = get_optimizer_rule(name)
    torch_name = rule.builtin[rule.names.index(name)]
    assert get_optimizer_rule(torch_name) is rule
    assert set(rule.options) <= set(getattr(keras.optimizers, name)().get_config())
    torch_options = {option.partition("[")[0] for option in rule.options.values()}
    assert {*torch_options, *rule.builtin_only} <= set(
        getattr(torch.optim, torch_name)(make_zero_weights()).defaults
    )


@pytest.mark.parametrize(
    ("name", "options", "overrides", "tolerance"),
    [
        ("Nadam", {"eps": 1e-3}, {"momentum_decay": 1.0}, 1e-5),
        ("Adamax", {"eps": 1e-2}, {"eps": 0.0}, 1e-6),
        ("Adagrad", {"eps": 1e-3, "initial_accumulator_value": 0.1}, {"eps": 0.0}, 1e-7),
        ("Adadelta", {"eps": 1e-3, "rho": 0.95, "weight_decay": 0.1}, {"weight_decay": 0}, 1e-13),
    ],
)
def test_torch_optimizer_differs_only_in_the_documented_option(name, options, overrides, tolerance):
    """With `overrides`, torch's optimizer matches within Keras's float32 error, `tolerance`."""

    def compute_error(options):
        builtin = getattr(torch.optim, get_optimizer_rule(name).builtin[0])(
            make_zero_weights(), 0.01, **options
        )
        shared = {"epsilon": options["eps"], "weight_decay": options.get("weight_decay")}
        like_keras = getattr(torch_side, name)(make_zero_weights(), 0.01, **shared)
        return compute_relative_error(
            train(builtin, make_gradients(30)), train(like_keras, make_gradients(30))
        )

    assert compute_error(options) > 1e-4
    assert compute_error(options | overrides) < tolerance


@pytest.mark.parametrize(
    ("name", "invalid"),
    [
        ("Adam", {"lr": -1}),
        ("Adam", {"beta_1": 1.0}),
        ("Adam", {"clipnorm": 1, "clipvalue": 1}),
        ("Nadam", {"beta_2": 1.0}),
        ("Adamax", {"epsilon": -1}),
        ("Adagrad", {"initial_accumulator_value": -0.1}),
        ("Adadelta", {"rho": 1.5}),
    ],
)
def test_invalid_options_are_rejected(name, invalid):
    with pytest.raises(parity.InputError, match=next(iter(invalid))):
        getattr(torch_side, name)(make_zero_weights(), **invalid)
