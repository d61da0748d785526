"""Benchmark `check_port` against training once in each framework."""

import functools
import tempfile
from pathlib import Path

import keras
import numpy as np
import torch
from keras import layers
from torch import nn

import parity
import torch_side
from benchmarks.harness import Row, time_call
from tests.helpers import ports, small
from tests.helpers.data import FASHION_MNIST

BATCH_SIZE = 32


def build_cnn():
    port = ports.build_port("cnn")
    return ports.build_original("cnn").model, port, port.get_training_code()


def build_mlp(late_fault=False):
    keras.utils.set_random_seed(0)
    hidden = [layers.Dense(128, "relu"), layers.Dense(128, "relu")]
    model = keras.Sequential([keras.Input((784,)), *hidden, layers.Dense(10, "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy")
    stack = nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)
    port = small.Port(
        model=nn.Sequential(*stack), optimizer=torch_side.Adam, loss=nn.functional.cross_entropy
    )
    if late_fault:  # Run standalone, this port stops at a different epoch than Keras.
        port.override(
            after_validation=lambda self, logs: self.optimizer.param_groups[0].update(lr=3e-3)
        )
    return model, port.model, port.get_training_code()


def build_tiny_model():
    port = small.Port(optimizer=torch_side.Adam)
    return small.build_keras_model(optimizer="adam"), port.model, port.get_training_code()


def train_baselines(build, data, epochs):
    """Train in both frameworks without the check, and return both stop epochs."""
    keras_model, model, code = build()
    stopper = keras.callbacks.EarlyStopping(patience=3, restore_best_weights=True)
    history = keras_model.fit(
        *data["train"],
        validation_data=data["validation"],
        epochs=epochs,
        callbacks=[stopper],
        verbose=0,
    )
    x, y = map(torch.tensor, data["train"])
    columns = (torch.tensor(array).split(BATCH_SIZE) for array in data["validation"])
    batches = list(zip(*columns, strict=True))
    with torch_side.EarlyStopping(model, patience=3, restore_best_weights=True) as stopper:
        for _ in stopper.epochs(epochs):
            for rows in torch.randperm(len(x)).split(BATCH_SIZE):
                code["train_step"](x[rows], y[rows])
            stopper.step(code["validate"](batches))
    return len(history.epoch), stopper.outcome.stop_epoch


def run_port_check(build, data, epochs, verdict):
    keras_model, model, code = build()
    stopper = keras.callbacks.EarlyStopping(patience=3, restore_best_weights=True)
    report = parity.check_port(
        keras_model, model, **code, **data, epochs=epochs, callbacks=[stopper]
    )
    assert report.verdict == verdict, report
    return report


def measure_check(label, build, data, epochs, verdict="same"):
    stops = []
    reports = []
    baseline = time_call(lambda: stops.append(train_baselines(build, data, epochs)), repeats=1)
    cost = time_call(
        lambda: reports.append(run_port_check(build, data, epochs, verdict)), repeats=1
    )
    baseline_name = "a plain `fit` to epoch {}, and a plain loop to {}".format(*stops[0])
    return Row(f"{label}, {reports[0].steps:,} steps", cost, baseline_name, baseline)


def measure_verification(label, build, data, epochs):
    keras_model, model, code = build()
    with tempfile.TemporaryDirectory() as directory:
        file = Path(directory, "port.parity")
        parity.record_port(keras_model, out=file, **data, epochs=epochs)
        live = functools.partial(parity.check_port, keras_model, epochs=epochs)
        recorded = functools.partial(parity.verify_port, file)
        verified, checked = (
            time_call(
                lambda run_check=run_check: run_check(model, **code, **data).assert_passed(),
                repeats=1,
            )
            for run_check in (recorded, live)
        )
    return Row(label, verified, "`check_port`", checked)


def measure_rows():
    problem = parity.built_in("fashion-mnist", data_dir=FASHION_MNIST)
    pairs = {"train": problem.train, "validation": problem.validation}
    flat = {name: (x.reshape(-1, 784), y.astype("int64")) for name, (x, y) in pairs.items()}
    images = {name: (x.reshape(-1, 28, 28, 1), y) for name, (x, y) in flat.items()}
    tenfold = {name: tuple(np.concatenate([array] * 10) for array in flat[name]) for name in flat}
    # Warm up: both libraries import many modules on first use.
    train_baselines(build_tiny_model, small.split_data(), 1)
    run_port_check(build_tiny_model, small.split_data(), 1, "same")

    yield measure_check("a CNN on 10,000 images", build_cnn, images, 3)
    yield measure_check("an MLP on 10,000 images", build_mlp, flat, 30)
    yield measure_check(
        "the same with a late fault", functools.partial(build_mlp, True), flat, 30, "different"
    )
    yield measure_check("an MLP on 100,000 images", build_mlp, tenfold, 1)
    yield measure_check("100 weights on 64 samples", build_tiny_model, small.split_data(), 20)
    yield measure_verification(
        "`verify_port`, the MLP on 10,000 images for 10 epochs", build_mlp, flat, 10
    )
