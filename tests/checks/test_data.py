"""`check_port` accepts the same data formats as `fit`."""

import itertools

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
import torch
from keras import layers
from torch import nn
from torch.nn import functional as fn

import parity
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


def build_dataset():
    return tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(100).batch(16)


def generate_batches():
    for start in itertools.cycle(range(0, 100, 16)):
        yield X[start : start + 16], Y[start : start + 16]


class Batches(keras.utils.Sequence):
    epoch_end_count = 0

    def __len__(self):
        return 7

    def __getitem__(self, index):
        return X[16 * index : 16 * index + 16], Y[16 * index : 16 * index + 16]

    def on_epoch_end(self):
        self.epoch_end_count += 1


def build_loader():
    samples = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y))
    return torch.utils.data.DataLoader(samples, 16, shuffle=True)


# Each value is an argument factory and the step count of `fit` over three epochs.
DATA_FORMATS = {
    "tf.data": (lambda: {"train": build_dataset(), "validation": build_dataset()}, 21),
    "of unknown length": (lambda: {"train": build_dataset().filter(lambda x, y: len(x) == 16)}, 18),
    "repeated": (lambda: {"train": build_dataset().repeat(), "steps_per_epoch": 5}, 15),
    "generators": (
        lambda: {
            "train": generate_batches(),
            "steps_per_epoch": 4,
            "validation": generate_batches(),
            "validation_steps": 3,
        },
        12,
    ),
    "PyDataset": (lambda: {"train": Batches(), "validation": Batches()}, 21),
    "DataLoader": (lambda: {"train": build_loader(), "validation": build_loader()}, 21),
    "DataFrame": (lambda: {"train": (pd.DataFrame(X), pd.DataFrame(Y))}, 21),
    "float64": (lambda: {"train": (X.astype(float), Y.astype(float))}, 21),
    "validation_split": (
        lambda: {"train": (X, Y), "validation": None, "validation_split": 0.25},
        15,
    ),
    "validation_freq": (lambda: {"validation_freq": 2}, 12),
    "no validation": (lambda: {"validation": None}, 12),
}


@pytest.mark.parametrize("data_format", DATA_FORMATS)
def test_correct_port_passes_and_late_fault_is_detected(data_format):
    build_arguments, step_count = DATA_FORMATS[data_format]
    assert (
        assert_passes(run_check(build_keras_model(), Port(), **build_arguments())).steps
        == step_count
    )
    faulty_port = Port().override(
        compute_loss=lambda self, x, y: Port.compute_loss(self, x, y + 0.1 * self.is_late)
    )
    assert run_check(build_keras_model(), faulty_port, **build_arguments()).verdict == "different"


def test_sample_weights_are_passed_to_train_step():
    def train_step(self, x, y, weights):
        self.loss = lambda output, y: (
            fn.mse_loss(output, y, reduction="none")[:, 0] * weights
        ).mean()
        return Port.train_step(self, x, y)

    port = Port().override(train_step=train_step)
    weights = np.linspace(0, 2, 64)
    assert_passes(run_check(build_keras_model(), port, validation=None, sample_weight=weights))


def test_data_sources_and_random_state_are_unchanged():
    batches = Batches()
    keras_model, port = build_keras_model(), Port()
    state = torch.get_rng_state()
    assert_passes(run_check(keras_model, port, train=batches, validation=build_loader()))
    assert batches.epoch_end_count == 0
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("takes_sentences", [False, True])
def test_port_may_apply_lookups_in_preprocessing(takes_sentences):
    words = np.array(["a", "b", "c", "?"])[np.arange(100) % 4, None]
    lookup = layers.StringLookup(vocabulary=["a", "b", "c"], name="words")
    if takes_sentences:
        lookup = layers.TextVectorization(
            vocabulary=["a", "b"], output_sequence_length=1, name="words"
        )
    x = keras.Input((1,), dtype="string")
    keras_model = keras.Model(
        x, layers.Dense(1)(layers.Flatten()(layers.Embedding(4, 3)(lookup(x))))
    )
    keras_model.compile(keras.optimizers.SGD(0.1), "mse")
    model = nn.Sequential(nn.Embedding(4, 3), nn.Flatten(), nn.Linear(3, 1))
    report = assert_passes(run_check(keras_model, Port(model=model), x=words))
    assert "in place of words" in report.unseen["preprocessing"]


def test_validate_that_requires_all_samples_is_compared():
    def compute_logs(self, batches):
        assert sum(len(x) for x, _ in batches) == 100
        return {"val_loss": Port.logs(self, batches)["val_loss"] * (1 + self.error)}

    port = Port().override(logs=compute_logs)
    port.error = 0
    assert_passes(run_check(build_keras_model(), port, validation=(X, Y)))
    port.error = 0.01
    assert get_finding_names(run_check(build_keras_model(), port, validation=(X, Y)))[:1] == [
        "unknown"
    ]


def test_dict_inputs_pass():
    inputs = {name: keras.Input((2,), name=name) for name in "ab"}
    keras_model = keras.Model(inputs, layers.Dense(1)(layers.subtract(list(inputs.values()))))
    keras_model.compile(keras.optimizers.SGD(0.1), "mse")
    port = Port(model=Apply(lambda self, x: self.head(x["a"] - x["b"]), head=nn.Linear(2, 1)))
    data = {"b": X[:, :2], "a": X[:, 2:]}, Y
    assert_passes(run_check(keras_model, port, train=data, validation=None))


@pytest.mark.parametrize(
    ("build_arguments", "message"),
    [
        (lambda: {"train": build_dataset().repeat()}, "never ends. Pass steps_per_epoch"),
        (lambda: {"train": build_dataset().take(0)}, "has no batches"),
        (lambda: {"train": 5}, "Keras cannot read train"),
        (
            lambda: {"train": build_dataset(), "validation": None, "validation_split": 0.2},
            "needs arrays",
        ),
        (lambda: {"train": build_dataset(), "sample_weight": Y}, "yields its weights itself"),
    ],
)
def test_invalid_data_raises_input_error(build_arguments, message):
    with pytest.raises(parity.InputError, match=message):
        run_check(build_keras_model(), Port(), **build_arguments())


def test_record_port_requires_arrays(tmp_path):
    with pytest.raises(parity.InputError, match="must be arrays"):
        parity.record_port(build_keras_model(), out=tmp_path / "port.parity", train=build_dataset())
