"""Per-step comparison detects a fault that float32 loss curves on real data do not show."""

import functools

import keras
import pytest
from keras import layers
from torch import nn

import parity
import torch_side
from tests.helpers.data import FASHION_MNIST
from tests.helpers.marks import mark_slow
from tests.helpers.small import Port, assert_passes


@functools.cache
def load_data(sample_count):
    problem = parity.built_in("fashion-mnist", data_dir=FASHION_MNIST)
    splits = {"train": problem.train, "validation": problem.validation}
    return {
        name: (x[:sample_count].reshape(-1, 784), y[:sample_count].astype("int64"))
        for name, (x, y) in splits.items()
    }


def check_with_late_learning_rate(seed, learning_rate_from_epoch_9, sample_count=1200):
    keras.utils.set_random_seed(seed)
    hidden = [layers.Dense(128, "relu"), layers.Dense(128, "relu")]
    keras_model = keras.Sequential([keras.Input((784,)), *hidden, layers.Dense(10, "softmax")])
    keras_model.compile("adam", "sparse_categorical_crossentropy")
    stack = nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)
    loss = nn.functional.cross_entropy
    port = Port(model=nn.Sequential(*stack), optimizer=torch_side.Adam, loss=loss)
    epoch_logs = []

    def after_validation(self, logs):
        epoch_logs.append(logs)
        if len(epoch_logs) == 8:
            self.optimizer.param_groups[0]["lr"] = learning_rate_from_epoch_9

    port.override(after_validation=after_validation)
    return parity.check_port(
        keras_model, port.model, **port.get_training_code(), **load_data(sample_count), epochs=12
    )


@pytest.mark.parametrize("seed", [0, *mark_slow(range(1, 10))])
def test_correct_port_passes_and_late_learning_rate_error_of_1_percent_fails(seed):
    assert assert_passes(check_with_late_learning_rate(seed, 1e-3)).steps == 456
    report = check_with_late_learning_rate(seed, 0.99e-3)
    [finding] = report.findings
    assert (report.verdict, finding.name) == ("different", "schedule")
    assert finding.evidence["first at"] == "epoch 9, update 305 of the training"
