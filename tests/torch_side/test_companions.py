"""Compare the layers, metrics and callbacks of `torch_side` with their Keras equivalents."""

import random

import keras
import numpy as np
import pytest
import torch

import parity
import torch_side
from keras_side.library import temporary_settings
from tests.releases.observe_keras import build_one_weight_model
from torch_side._checks.stopper_probe import Probe


@pytest.fixture
def float64():
    with temporary_settings("float64"):
        yield


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("shape", [(6, 3), (1, 3), (4, 5, 3), (2, 4, 4, 3)])
def test_batch_normalization_matches_keras(shape):
    keras_layer, torch_layer = (
        keras.layers.BatchNormalization(momentum=0.8),
        torch_side.BatchNormalization(3, 0.8).double(),
    )
    for seed, training in enumerate([True, True, False]):
        x = np.random.default_rng(seed).normal(2, 3, shape)
        output = torch_layer.train(training)(torch.tensor(x).movedim(-1, 1)).movedim(1, -1)
        np.testing.assert_allclose(output.detach(), keras_layer(x, training=training), atol=1e-10)
    np.testing.assert_allclose(
        torch_layer.running_var, keras_layer.moving_variance.numpy(), atol=1e-10
    )


@pytest.mark.usefixtures("float64")
def test_reduce_lr_on_plateau_matches_keras():
    rng, model, reduction_count = random.Random(0), build_one_weight_model(keras), 0
    for _ in range(60):
        arguments = {
            "factor": 0.3,
            "patience": rng.choice([0, 1, 2, 3]),
            "min_delta": rng.choice([0, 0.125, 1e-4]),
            "cooldown": rng.choice([0, 1, 3]),
            "min_lr": rng.choice([0, 0.001]),
            "mode": rng.choice(["min", "max"]),
        }
        optimizer, keras_callback = (
            torch.optim.SGD([torch.zeros(1)], 0.01),
            keras.callbacks.ReduceLROnPlateau(**arguments),
        )
        torch_callback = torch_side.ReduceLROnPlateau(optimizer, **arguments)
        model.optimizer.learning_rate = 0.01
        keras_callback.set_model(model)
        for epoch in range(15):
            value = rng.choice([rng.randrange(12) / 8] * 9 + [np.nan] * (epoch > 0))
            keras_callback.on_epoch_end(epoch, {"val_loss": value})
            torch_callback.step({"val_loss": value})
            assert optimizer.param_groups[0]["lr"] == pytest.approx(
                float(model.optimizer.learning_rate), rel=1e-12
            )
        reduction_count += optimizer.param_groups[0]["lr"] < 0.01
    assert reduction_count > 40


@pytest.mark.parametrize("threshold", [None, 0.75])
def test_model_checkpoint_matches_keras(tmp_path, threshold):
    model, name = Probe(), "{epoch:02d}-{val_loss:.2f}"
    keras_callback = keras.callbacks.ModelCheckpoint(
        str(tmp_path / f"{name}.weights.h5"),
        save_best_only=True,
        save_weights_only=True,
        initial_value_threshold=threshold,
    )
    keras_callback.set_model(build_one_weight_model(keras))
    torch_callback = torch_side.ModelCheckpoint(
        model, tmp_path / f"{name}.pt", initial_value_threshold=threshold
    )
    for epoch, value in enumerate([1.0, 0.8, 0.8, np.nan, 0.7, 0.7 - 1e-9, 0.69, 0.9]):
        model.bias.detach().fill_(epoch + 1)
        keras_callback.on_epoch_end(epoch, {"val_loss": value})
        torch_callback.step({"val_loss": value})
    saved = sorted(path.name.removesuffix(".pt") for path in tmp_path.glob("*.pt"))
    assert saved == sorted(path.name.removesuffix(".weights.h5") for path in tmp_path.glob("*.h5"))
    assert torch.load(tmp_path / "07-0.69.pt", weights_only=True)["bias"].tolist() == [7, 7]


@pytest.mark.usefixtures("float64")
def test_mean_matches_keras():
    rng, keras_mean, torch_mean = np.random.default_rng(0), keras.metrics.Mean(), torch_side.Mean()
    assert np.isnan(torch_mean.result())
    updates = [
        (0.3, 32.0),
        (rng.random(5), None),
        (rng.random(4), rng.random(4)),
        (rng.random((3, 2)), rng.random(3)),
        (rng.random((3, 2)), None),
    ]
    for values, weight in updates:
        keras_mean.update_state(np.float64(values), weight)
        torch_mean.update(values, weight)
        assert torch_mean.result() == pytest.approx(float(keras_mean.result()), rel=1e-12)
    with pytest.raises(parity.InputError, match="mean of batch means"):
        torch_mean.update(torch.tensor(0.5))


def test_adam_supports_torch_schedulers_and_rejects_torch_state():
    weight = torch.ones(1, requires_grad=True)
    optimizer = torch_side.Adam([weight])
    torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10)
    assert optimizer.param_groups[0]["betas"][0] == 0.95
    with pytest.raises(parity.InputError, match=r"not from torch_side\.Adam"):
        optimizer.load_state_dict(torch.optim.Adam([weight]).state_dict())


@pytest.mark.parametrize("curve", ["ROC", "PR"])
@pytest.mark.parametrize(
    ("thresholds", "positive_fraction"), [(200, 0.3), (5, 0.5), (9, 0), (9, 1)]
)
def test_auc_matches_keras(curve, thresholds, positive_fraction):
    rng = np.random.default_rng(0)
    reference = keras.metrics.AUC(thresholds, curve)
    auc = torch_side.AUC(thresholds, curve)
    for size in (40, 7):
        labels = rng.random(size) < positive_fraction
        probabilities = (rng.random(size) * 0.8 + 0.2 * labels).astype("float32")
        probabilities[:4] = 0, 1, 0.25, 0.5  # On a threshold.
        reference.update_state(labels, probabilities)
        auc.update(labels, probabilities)
    assert auc.result() == pytest.approx(float(reference.result()), abs=1e-6)


def test_auc_rejects_logits():
    with pytest.raises(parity.InputError, match="sigmoid"):
        torch_side.AUC().update([0, 1], [-2.0, 3.0])
