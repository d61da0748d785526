"""`parity.run` with the optimizers that no built-in problem uses."""

import numpy as np
import pytest

import parity
from keras_side import trainer as keras_trainer
from parity import layers
from parity.suite import drift
from torch_side._checks import trainer as torch_trainer

OPTIONS = {
    "Nadam": {"beta_1": 0.8, "beta_2": 0.99, "epsilon": 1e-5, "clipnorm": 0.5},
    "Adamax": {"beta_1": 0.8, "beta_2": 0.99, "epsilon": 1e-5, "clipvalue": 0.1},
    "Adagrad": {"initial_accumulator_value": 0.01, "epsilon": 1e-5, "global_clipnorm": 0.5},
    "Adadelta": {"rho": 0.9, "epsilon": 1e-2, "learning_rate": 0.5},
}


def build_problem(name, **options):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(60, 5))
    y = x[:, 0] + rng.normal(size=60)
    return parity.Problem(
        name,
        train=(x[:40], y[:40]),
        validation=(x[40:], y[40:]),
        layers=[layers.Dense(8), layers.Activation("tanh"), layers.Dense(1)],
        loss="mse",
        epochs=15,
        batch_size=8,
        optimizer=name,
        optimizer_options={"learning_rate": 0.03, "weight_decay": 0.01} | OPTIONS[name] | options,
        plateau={"patience": 2, "factor": 0.5},
    )


@pytest.mark.parametrize("name", OPTIONS)
def test_both_sides_produce_equal_curves(name):
    report = parity.run(build_problem(name), patience=[1, 50], restore_best_weights=True, direct=1)
    assert report.verdict == "same"
    assert max(result.curve_gap for result in report.results) < 1e-13


@pytest.mark.parametrize("name", OPTIONS)
def test_both_sides_use_the_same_state_keys(name):
    """Both trainers use the same state keys, so that torch can resume from Keras's state."""
    with (
        keras_trainer.open_trainer(build_problem(name), "float64", "keras") as keras,
        torch_trainer.open_trainer(build_problem(name), "float64", "keras") as torch,
    ):
        assert keras.retrain(1)[1][0].keys() == torch.retrain(1)[1][0].keys()
        assert drift.compare_epoch_by_epoch(keras, torch, 2) == drift.EpochwiseComparison(
            None, None
        )


def test_option_of_another_optimizer_is_rejected():
    with pytest.raises(parity.InputError, match=r"'beta_1'.*initial_accumulator_value"):
        build_problem("Adagrad", beta_1=0.9)
