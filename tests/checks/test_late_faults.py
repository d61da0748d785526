"""Faults that occur only after the first step."""

import keras
import numpy as np
import pytest
import torch
from keras import layers
from torch import nn
from torch.nn import functional as fn

import torch_side
from tests.helpers.small import Apply, Port, X, Y, build_keras_model, get_finding_names, run_check

FIRST_FAULTY_STEP = "epoch 3, step 9 of the training"


def restrict_to_late_steps(action):
    return lambda self, *arguments: self.is_late and action(self, *arguments)


def build_option_setter(**options):
    return restrict_to_late_steps(lambda self: self.optimizer.param_groups[0].update(options))


def build_late_port(**methods):
    hidden_layers = torch_side.BatchNormalization(16), nn.LeakyReLU(0.3), nn.Dropout(0.2)
    return Port(
        *hidden_layers, optimizer=lambda parameters: torch_side.Adam(parameters, 0.01)
    ).override(**methods)


def build_late_keras_model():
    hidden_layers = layers.BatchNormalization(), layers.LeakyReLU(0.3), layers.Dropout(0.2)
    return build_keras_model(*hidden_layers, optimizer=keras.optimizers.Adam(0.01))


def inject_before_step(action):
    def before_step(self):
        self.model.train()
        if self.is_late:
            action(self)

    return {"before_step": before_step}


def update_without_late_zero_grad(self):
    self.optimizer.step()
    if self.steps < 7:
        self.optimizer.zero_grad()


FAULTS = {
    ("forward", "activation"): inject_before_step(
        lambda p: setattr(p.model[3], "negative_slope", 0.31)
    ),
    ("forward", "dropout-rate"): inject_before_step(lambda p: setattr(p.model[4], "p", 0.21)),
    ("forward", "dropout-missing"): inject_before_step(lambda p: p.model[4].eval()),
    ("forward", "evaluation-mode"): inject_before_step(lambda p: p.model[2].eval()),
    ("loss", "unknown"): inject_before_step(lambda p: setattr(p, "loss", fn.smooth_l1_loss)),
    ("gradients", "gradient-scale"): {
        "backward": lambda self, loss: (loss * (1.01 if self.is_late else 1)).backward()
    },
    ("gradients", "missing-zero-grad"): {"update": update_without_late_zero_grad},
    ("update", "beta-1"): inject_before_step(build_option_setter(betas=(0.8, 0.999))),
    ("update", "not-trained"): inject_before_step(lambda p: p.model[0].requires_grad_(False)),
    ("update", "no-update"): {"update": lambda self: self.is_late or Port.update(self)},
    ("update", "unknown"): {
        "after_step": restrict_to_late_steps(lambda p: p.model[5].weight.mul_(0.9999))
    },
    ("statistics", "batchnorm-momentum"): inject_before_step(
        lambda p: setattr(p.model[2], "momentum", 0.98)
    ),
}


@pytest.mark.parametrize(("stage", "name"), FAULTS)
def test_fault_is_reported_at_its_first_step(stage, name):
    report = run_check(build_late_keras_model(), build_late_port(**FAULTS[stage, name]), epochs=4)
    [finding] = report.findings
    assert (report.verdict, finding.stage, finding.name) == ("different", stage, name), str(report)
    assert finding.evidence["first at"] == FIRST_FAULTY_STEP


def test_learning_rate_error_of_a_thousandth_is_reported():
    report = run_check(
        build_late_keras_model(),
        build_late_port(**inject_before_step(build_option_setter(lr=0.01001))),
    )
    assert get_finding_names(report) == ["schedule"]
    assert report.findings[0].evidence["first at"] == "epoch 3, update 9 of the training"


def test_fault_in_a_single_step_is_reported():
    def backward(self, loss):
        extra = self.model[0].weight.sum() if self.steps == 5 else 0
        (loss + 0.01 * extra).backward()

    report = run_check(build_late_keras_model(), build_late_port(backward=backward))
    assert [(finding.stage, finding.evidence["parameter"]) for finding in report.findings] == [
        ("gradients", "0.weight")
    ]


def test_validation_fault_in_a_single_epoch_is_reported():
    def compute_logs(self, batches):
        return {"val_loss": Port.logs(self, batches)["val_loss"] + (self.steps == 8) / 100}

    [finding] = run_check(
        build_keras_model(), Port().override(logs=compute_logs), epochs=4
    ).findings
    assert (finding.stage, finding.evidence["first at"]) == ("validation", "epoch 2")


def test_relu6_that_saturates_only_after_training_is_reported():
    optimizers = keras.optimizers.Adam(0.1), lambda parameters: torch_side.Adam(parameters, 0.1)
    keras_model = build_keras_model(layers.Dense(16, "relu"), optimizer=optimizers[0])
    port = Port(nn.Linear(16, 16), nn.ReLU6(), optimizer=optimizers[1])
    assert run_check(keras_model, port, y=Y + 300, epochs=0).verdict == "same"
    [finding] = run_check(keras_model, port, y=Y + 300).findings
    assert (finding.cause, finding.fix) == (
        "Keras applies relu here, and the port applies relu6.",
        "Use nn.ReLU().",
    )


def test_output_clamp_is_not_masked_by_dropout():
    spatial = [layers.Reshape((4, 4)), layers.SpatialDropout1D(0.1), layers.Flatten()]
    channels = Apply(
        lambda self, x: self.drop(x.view(-1, 4, 4).mT).mT.flatten(1), drop=nn.Dropout1d(0.1)
    )
    port = Port(channels, head=nn.Sequential(nn.Linear(16, 1), nn.Hardtanh(-5, 5)))
    [finding] = run_check(build_keras_model(*spatial), port, y=Y + 8).findings
    assert (finding.name, finding.fix) == ("activation", "Remove it.")


def test_loss_that_differs_only_on_outliers_is_reported():
    y = Y.copy()
    y[[5, 22]] = 80
    port = Port(loss=lambda output, y: fn.mse_loss(output, y) / 2)
    assert get_finding_names(
        run_check(build_keras_model(loss=keras.losses.Huber(10.0)), port, y=y)
    ) == ["unknown"]


def test_nan_weights_are_reported_at_the_update_stage():
    port = Port(loss=fn.mse_loss).override(
        after_step=restrict_to_late_steps(lambda p: p.model[0].bias.fill_(np.nan))
    )
    report = run_check(build_keras_model(), port)
    assert (report.verdict, report.findings[0].stage) == ("different", "update")


def test_late_augmentation_change_is_reported():
    keras.utils.set_random_seed(0)
    stack = [layers.Reshape((2, 2, 1)), layers.RandomFlip("horizontal"), layers.Flatten()]
    keras_model = keras.Sequential([keras.Input((4,)), *stack, layers.Dense(1)])
    keras_model.compile(keras.optimizers.SGD(0.1), "mse")

    def compute_loss(self, x, y):
        if self.model.training:
            flipped = torch.randint(2, (1 if self.is_late else len(x), 1)) > 0
            x = torch.where(flipped, x.view(-1, 2, 2).flip(2).flatten(1), x)
        return fn.mse_loss(self.model(x), y)

    [finding] = run_check(
        keras_model, Port(model=nn.Linear(4, 1)).override(compute_loss=compute_loss), x=X
    ).findings
    assert (finding.name, finding.evidence["first at"]) == ("augmentation", "the end of training")
