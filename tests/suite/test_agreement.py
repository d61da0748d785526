"""Test that Keras and the PyTorch loop produce the same results."""

import json
import random
from dataclasses import replace

import keras
import numpy as np
import pytest
import torch

import parity
from keras_side.model import InputMaskDropout as KerasDropout
from parity import layers
from parity.stopping.settings import DEFAULTS
from scripts import generate_quadratic
from tests.helpers.data import FASHION_MNIST
from torch_side.model import InputMaskDropout as TorchDropout


def test_default_run_agrees_on_all_settings(cli):
    completed = cli("run", "--json")
    document = json.loads(completed.out)
    assert (completed.code, document["verdict"]) == (0, "same")
    results = document["results"]
    assert len(results) >= 1000
    assert {result["verdict"] for result in results} == {"same"}
    assert max(result["curve_gap"] for result in results if result["dtype"] == "float64") < 1e-9
    assert results[0]["versions"].keys() == {"keras", "tensorflow", "torch"}
    for problem, effects in document["effects"].items():
        assert any(
            result["method"] == "direct" for result in results if result["problem"] == problem
        )
        if problem != "diverging":
            assert effects == dict.fromkeys(DEFAULTS, True), problem


def test_quadratic_stops_at_expected_epoch(cli):
    completed = cli(
        "run",
        "quadratic",
        "--patience",
        25,
        "--min-delta",
        "1e-4",
        "--restore-best-weights",
        "--json",
    )
    [result] = json.loads(completed.out)["results"]
    for side in (result["keras"], result["torch"]):
        assert (side["stop_epoch"], side["best_epoch"], side["kept_epoch"]) == (66, 41, 41)
        assert round(side["best_value"], 4) == round(side["kept_logs"]["val_loss"], 4) == 0.0259
    assert result["method"] == "direct"


def test_quadratic_stops_at_expected_epoch_in_float32():
    [result] = parity.run(
        "quadratic", dtype="float32", patience=25, min_delta=1e-4, direct=0
    ).results
    assert result.keras.decision == result.torch.decision == (66, True, 41, 66)
    assert round(result.keras.kept_logs["val_loss"], 4) == 0.0466


def test_packaged_arrays_match_generated_arrays():
    with np.load(generate_quadratic.OUTPUT_PATH) as packaged:
        for name, array in generate_quadratic.generate_arrays().items():
            np.testing.assert_allclose(packaged[name], array, atol=1e-6)


def test_diverging_loss_stops_at_same_epoch(cli):
    completed = cli("run", "diverging", "--monitor", "loss", "--patience", 3, "--json")
    [result] = json.loads(completed.out)["results"]
    assert (result["keras"]["stop_epoch"], result["torch"]["stop_epoch"], result["dtype"]) == (
        4,
        4,
        "float32",
    )


@pytest.mark.parametrize("seed", [90210, 31337])
def test_frameworks_agree_with_other_seeds(seed):
    report = parity.run(
        ["classifier", "convnet", "plateau"], seed=seed, patience=[1, 4, 40], direct=0
    )
    assert report.verdict == "same"
    assert max(max(result.curve_gap, result.weights_gap) for result in report.results) < 1e-9
    assert not np.array_equal(
        parity.built_in("convnet", seed).train[0], parity.built_in("convnet").train[0]
    )


def test_shared_and_direct_methods_agree():
    settings = parity.built_in("scripted").grid[::7]
    shared, direct = (
        parity.run("scripted", settings=settings, direct=n) for n in (0, len(settings))
    )
    assert {result.method for result in shared.results} == {"shared"}
    assert {result.method for result in direct.results} == {"direct"}
    assert direct.verdict == "same"
    assert [result.keras.decision for result in shared.results] == [
        result.keras.decision for result in direct.results
    ]


def test_reduce_lr_on_plateau_changes_kept_logs():

    problem = parity.built_in("plateau")
    with_plateau, without_plateau = (
        parity.run(variant, patience=10, direct=0).results[0]
        for variant in (problem, replace(problem, plateau=None))
    )
    assert with_plateau.verdict == without_plateau.verdict == "same"
    assert with_plateau.keras.kept_logs != without_plateau.keras.kept_logs


@pytest.mark.parametrize("name", ["fashion-mnist", "fashion-mnist-regularised"])
def test_fashion_mnist_agrees_for_two_epochs(name):

    report = parity.run(
        replace(parity.built_in(name, data_dir=FASHION_MNIST), epochs=2), patience=1, direct=0
    )
    [result] = report.results
    assert (report.verdict, result.curve_gap < 1e-9) == ("same", True)
    assert result.keras.kept_logs["val_accuracy"] > 0.75
    assert "no evidence" in report.notes[0]


@pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")
def test_custom_problem_preserves_global_state():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(41, 6, 6, 2)), rng.integers(3, size=41)
    model_layers = [
        layers.Conv2D(3, 2, "same"),
        layers.BatchNormalization(),
        layers.Activation("sigmoid"),
        layers.Dropout(0.2),
        layers.Flatten(),
        layers.Dense(5),
        layers.BatchNormalization(),
        layers.Dense(3),
    ]
    problem = parity.Problem(
        "mine",
        (x[:33], y[:33]),
        (x[33:], y[33:]),
        model_layers,
        "crossentropy",
        epochs=4,
        batch_size=16,
    )

    def get_global_state():
        return (
            keras.backend.floatx(),
            keras.mixed_precision.global_policy().name,
            torch.get_default_dtype(),
            torch.get_rng_state().tolist(),
            random.getstate(),
            np.random.get_state()[1].tolist(),
        )

    before = get_global_state()
    assert parity.run(problem, patience=[0, 9], restore_best_weights=True).verdict == "same"
    assert get_global_state() == before


def test_input_mask_dropout_matches_builtin_dropout():
    x = np.ones((50, 50), "float32")
    select_keras_output = keras.layers.Dropout(0.3, seed=1)(x, training=True).numpy()
    torch_output = torch.nn.functional.dropout(torch.tensor(x), 0.3)
    np.testing.assert_allclose(
        KerasDropout(0.3, "given")([x, select_keras_output > 0], training=True),
        select_keras_output,
        rtol=1e-6,
    )
    torch.testing.assert_close(TorchDropout(0.3)(torch.tensor(x), torch_output > 0), torch_output)
    assert select_keras_output.max() == pytest.approx(1 / 0.7)
    np.testing.assert_array_equal(keras.layers.Dropout(0.3)(x, training=False), x)


def test_batch_normalization_agrees_with_batch_size_1():
    model_layers = [
        layers.Dense(6),
        layers.BatchNormalization(),
        layers.Activation("relu"),
        layers.Dense(3),
    ]
    problem = replace(parity.built_in("classifier"), layers=model_layers, batch_size=1, epochs=2)
    assert parity.run(problem, patience=1, direct=0).verdict == "same"


def test_loss_below_noise_floor_passes():
    x = np.random.default_rng(0).normal(size=(50, 3))
    data = (x[:32], x[:32].sum(1)), (x[32:], x[32:].sum(1))
    options = {"optimizer": "SGD", "optimizer_options": {"learning_rate": 0.3, "momentum": 0}}
    problem = parity.Problem("line", *data, [layers.Dense(1)], "mse", 60, 8, **options)
    report = parity.run(problem, patience=[1, 3, 9], direct=0)
    report.assert_passed()
    assert report.results[-1].keras.best_value < 1e-25
