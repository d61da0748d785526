"""How a report lists unobserved stages, inconclusive comparisons and accepted findings."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
from keras import layers
from torch import nn
from torch.nn import functional as fn

import parity
from tests.checks.test_late_faults import FAULTS, build_late_keras_model, build_late_port
from tests.helpers import ports
from tests.helpers.small import (
    Apply,
    Port,
    X,
    Y,
    assert_passes,
    build_keras_model,
    get_finding_names,
    run_check,
    split_data,
)


def build_halving_callbacks():
    return [keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2 ** bool(epoch))]


def test_data_and_stopping_stages_are_reported_as_not_seen():
    report = assert_passes(
        run_check(build_keras_model(), Port(), callbacks=[keras.callbacks.EarlyStopping()])
    )
    assert (report.stages["data"], report.stages["stopping"]) == ("not seen", "not seen")
    headline, second_line = str(report).splitlines()[:2]
    assert headline == f"same: the port agrees with Keras in {report.steps} steps of 2 epochs"
    assert second_line.startswith("Not seen: the port's own data, its split, order and batches; ")
    assert list(json.loads(report.to_json())["unseen"]) == ["data", "stopping"]


def test_training_is_not_seen_with_zero_epochs():
    report = assert_passes(run_check(build_keras_model(), Port(), epochs=0))
    assert (report.keras, report.curve_gap, report.steps) == (None, None, 0)
    assert "the training after its first step" in " ".join(str(report).split())


@pytest.mark.parametrize(
    ("optimizer", "callbacks"),
    [
        (lambda: None, build_halving_callbacks),
        (lambda: None, lambda: [keras.callbacks.ReduceLROnPlateau()]),
        (
            lambda: keras.optimizers.SGD(0.0),
            lambda: [keras.callbacks.LearningRateScheduler(lambda e: 0.1 / (1 + e))],
        ),
        (
            lambda: keras.optimizers.SGD(
                keras.optimizers.schedules.ExponentialDecay(0.1, 4, 0.5, True)
            ),
            list,
        ),
    ],
)
def test_scheduler_in_the_epoch_loop_is_not_seen(optimizer, callbacks):
    report = assert_passes(
        run_check(build_keras_model(optimizer=optimizer()), Port(), callbacks=callbacks())
    )
    assert report.stages["update"] == "partly seen"
    assert "learning-rate scheduler" in report.unseen["update"]


@pytest.mark.parametrize(("gamma", "expected"), [(0.5, []), (0.4, ["schedule"])])
def test_scheduler_in_validate_is_compared(gamma, expected):
    port = Port()
    scheduler = torch.optim.lr_scheduler.ExponentialLR(port.optimizer, gamma)
    report = run_check(
        build_keras_model(),
        port.override(after_validation=lambda *_: scheduler.step()),
        callbacks=build_halving_callbacks(),
    )
    assert (get_finding_names(report), "update" in report.unseen) == (expected, False)


def test_builtin_plateau_scheduler_is_reported_as_one_epoch_late():
    port = Port()
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(port.optimizer, patience=1, threshold=0.9)
    port.override(after_validation=lambda self, logs: plateau.step(logs["val_loss"]))
    callbacks = [keras.callbacks.ReduceLROnPlateau(patience=1, min_delta=9)]
    [finding] = run_check(build_keras_model(), port, callbacks=callbacks, epochs=4).findings
    assert (finding.name, finding.evidence["first at"][:7]) == ("schedule", "epoch 3")


class Annealed(layers.Layer):
    def __init__(self):
        super().__init__()
        self.factor = tf.Variable(1.0, trainable=False)

    def call(self, x):
        return x * self.factor


def build_model_with_side_effect(side_effect):
    layer = Annealed()
    model = build_keras_model(layer)
    hooks = {
        "weights": {
            "on_epoch_end": lambda *_: model.set_weights([0.9 * w for w in model.get_weights()])
        },
        "weights by batch": {
            "on_train_batch_end": lambda *_, **__: model.layers[0].bias.assign(np.zeros(16))
        },
        "final weights": {"on_train_end": lambda _: model.layers[0].bias.assign(np.zeros(16))},
        "variable": {"on_epoch_end": lambda *_: layer.factor.assign_add(0.1)},
        "logs": {"on_epoch_end": lambda _, logs: logs.update(val_loss=logs["loss"])},
    }
    return model, [keras.callbacks.LambdaCallback(**hooks[side_effect])]


@pytest.mark.parametrize(
    "side_effect", ["weights", "weights by batch", "final weights", "variable", "logs"]
)
def test_custom_callback_side_effect_is_inconclusive(side_effect):
    keras_model, callbacks = build_model_with_side_effect(side_effect)
    report = run_check(keras_model, Port(), callbacks=callbacks)
    assert (report.verdict, set(get_finding_names(report)), bool(report)) == (
        "inconclusive",
        {"callback"},
        False,
    )
    with pytest.raises(AssertionError, match="could not be compared"):
        report.assert_passed()


def test_port_that_reproduces_the_callback_side_effect_passes():
    keras_model, callbacks = build_model_with_side_effect("weights by batch")
    port = Port().override(after_step=lambda self: self.model[0].bias.zero_())
    assert_passes(run_check(keras_model, port, callbacks=callbacks))


def test_accepted_finding_is_listed_and_does_not_fail():
    port = Port(optimizer=torch.optim.Adam)
    port.model[0].reset_parameters()
    report = run_check(
        build_keras_model(optimizer="adam"), port, accept=["epsilon-placement", "initialization"]
    )
    assert [(finding.name, finding.accepted) for finding in report.findings] == [
        ("initializer", True),
        ("epsilon-placement", True),
    ]
    assert (report.verdict, report.stages["update"], report.steps) == ("same", "accepted", 12)
    assert "apart from 2 accepted findings" in report.format_headline()


@pytest.mark.parametrize(
    "fault", [("update", "unknown"), ("update", "beta-1"), ("loss", "unknown")]
)
def test_accepted_optimizer_finding_does_not_mask_a_later_fault(fault):
    port = build_late_port(**FAULTS[fault])
    port.optimizer = torch.optim.Adam(port.model.parameters(), 0.01)
    report = run_check(build_late_keras_model(), port, accept="epsilon-placement")
    unaccepted = [
        (finding.stage, finding.name) for finding in report.findings if not finding.accepted
    ]
    assert (report.verdict, unaccepted) == ("different", [fault])


@pytest.mark.parametrize(
    ("model", "fault"),
    [
        ("cnn", "activation"),
        ("cnn", "normalization-epsilon"),
        ("cnn", "dropout-rate"),
        ("cnn", "batchnorm-variance"),
        ("cnn", "missing-train"),
        ("mlp", "missing-zero-grad"),
        ("mlp", "learning-rate"),
        ("mlp", "mean-of-batch-means"),
        ("lstm", "second-bias"),
    ],
)
def test_no_stage_is_skipped_after_an_accepted_finding(model, fault):
    keras_original = ports.build_original(model)
    port = ports.build_port(model, fault)
    arguments = keras_original.get_arguments(epochs=2) | port.get_training_code()
    report = parity.check_port(keras_original.model, port, **arguments, accept=[fault])
    assert (report.verdict, get_finding_names(report), report.unjudged) == ("same", [fault], {}), (
        str(report)
    )


def test_finding_has_a_source_location_in_user_code():
    def forward(self, x):
        return fn.elu(x)

    report = run_check(build_keras_model(layers.ReLU()), Port(Apply(forward)), epochs=0)
    [finding] = json.loads(report.to_json())["findings"]
    assert (finding["file"], finding["line"]) == (__file__, forward.__code__.co_firstlineno + 1)
    assert "activation" in report._repr_html_()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"keras_model": keras.Sequential([layers.Dense(1)])}, "not compiled"),
        ({"keras_model": nn.Linear(1, 1)}, "must be a Keras model"),
        ({"keras_model": build_keras_model(layers.Dense(16, dtype="bfloat16"))}, "half precision"),
        ({"train": (X, Y[:5])}, r"\[100, 5\] samples"),
        ({"train_step": lambda x, y: 0.5}, "No layer of the torch model ran"),
        ({"validate": lambda batches: 0.5}, "must return a dict"),
        ({"validate": lambda batches: {"loss": 0.5}}, "val_loss, but validate returns"),
        ({"optimizer": None}, "torch optimizer"),
        ({"callbacks": [print]}, "must be Keras callbacks"),
        ({"accept": ["epsilon_placement"]}, "neither a stage nor a finding"),
    ],
)
def test_invalid_arguments_raise_input_error(overrides, message):
    port = Port()
    arguments = {
        "keras_model": build_keras_model(),
        "torch_model": port.model,
        **port.get_training_code(),
        **split_data(),
    }
    with pytest.raises(parity.InputError, match=message):
        parity.check_port(**arguments | overrides)


def test_train_step_that_returns_none_raises_input_error():
    port = Port().override(train_step=lambda self, x, y: Port.train_step(self, x, y) and None)
    with pytest.raises(parity.InputError, match="must return the loss"):
        run_check(build_keras_model(), port)


@pytest.mark.parametrize("epochs", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_no_stage_is_same_if_a_layer_is_unpaired(epochs):
    keras_model = build_keras_model(layers.BatchNormalization())
    stages = run_check(keras_model, Port(), epochs=epochs).stages
    assert stages["weights"] == "different"
    assert stages["initialization"].startswith("not judged")
    assert "same" not in stages.values(), stages
