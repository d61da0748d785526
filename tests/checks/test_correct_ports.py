"""Correct ports pass, in many common implementation styles."""

import functools
import math

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
from keras import layers
from keras.optimizers import schedules
from torch import nn
from torch.nn import functional as fn
from torch.optim import lr_scheduler

import parity
import torch_side
from tests.helpers import ports
from tests.helpers.marks import mark_slow
from tests.helpers.small import (
    CLASSES,
    Apply,
    Port,
    X,
    Y,
    assert_passes,
    build_custom_layer,
    build_keras_model,
    run_check,
    split_data,
)


@pytest.mark.parametrize("seed", [0, *mark_slow([1])])
@pytest.mark.parametrize("model", ports.PORTS)
def test_correct_port_of_each_architecture_passes(model, seed):
    keras_original = ports.build_original(model, seed)
    port = ports.build_port(model)
    report = parity.check_port(
        keras_original.model, port, **port.get_training_code(), **keras_original.get_arguments(8)
    )
    assert_passes(report)
    assert report.steps == 5 * report.keras.stop_epoch
    assert report.keras.decision == report.torch.decision
    assert report.keras.kept_epoch == report.keras.best_epoch


def compute_custom_loss(y, probabilities):
    return keras.losses.sparse_categorical_crossentropy(y, probabilities)


@pytest.mark.parametrize(
    "loss", [compute_custom_loss, keras.losses.SparseCategoricalCrossentropy(name="ce")]
)
def test_logits_match_probabilities_for_any_loss_name(loss):
    keras_model = build_keras_model(head=layers.Dense(3, "softmax"), loss=loss)
    assert_passes(
        run_check(keras_model, Port(head=nn.Linear(16, 3), loss=fn.cross_entropy), y=CLASSES)
    )


@pytest.mark.parametrize("name", ["RandomProjection", "NoDropout"])
def test_layer_class_name_does_not_affect_the_verdict(name):
    assert_passes(
        run_check(build_keras_model(build_custom_layer(lambda x, *_: x * 1.0, name)), Port())
    )


def test_activation_passed_as_a_layer_passes():
    keras_model = build_keras_model(
        layers.Dense(16, layers.LeakyReLU(0.3)), layers.Dense(16, layers.PReLU())
    )
    port = Port(nn.Linear(16, 16), nn.LeakyReLU(0.3), nn.Linear(16, 16), nn.PReLU(16))
    assert_passes(run_check(keras_model, port))


def test_different_intermediate_outputs_with_equal_loss_pass():
    keras_model = build_keras_model(layers.Rescaling(2.0), head=layers.Dense(1, use_bias=False))
    port = Port(head=nn.Linear(16, 1, bias=False), loss=lambda half, y: fn.mse_loss(2 * half, y))
    assert_passes(run_check(keras_model, port))


def compute_warmup_cosine_factor(step):
    return step / 4 if step < 4 else (1 + math.cos(math.pi * min(step - 4, 6) / 6)) / 2


SCHEDULES = {
    "cosine": (
        lambda: schedules.CosineDecay(0.1, 12),
        lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 12),
    ),
    "staircase": (
        lambda: schedules.ExponentialDecay(0.1, 3, 0.5, staircase=True),
        lambda optimizer: lr_scheduler.StepLR(optimizer, 3, 0.5),
    ),
    "warm-up from zero": (
        lambda: schedules.CosineDecay(0.0, 6, warmup_target=0.1, warmup_steps=4),
        lambda optimizer: lr_scheduler.LambdaLR(optimizer, compute_warmup_cosine_factor),
    ),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_per_step_schedule_passes(name):
    make_schedule, make_scheduler = SCHEDULES[name]
    port = Port(optimizer=lambda parameters: torch_side.Adam(parameters, 0.1))
    scheduler = make_scheduler(port.optimizer)
    port.override(after_step=lambda self: scheduler.step())
    report = assert_passes(
        run_check(build_keras_model(optimizer=keras.optimizers.Adam(make_schedule())), port)
    )
    assert report.stages["update"] == "same"


def test_custom_optimizer_with_an_internal_schedule_passes():
    class InverseTimeDecaySGD(torch.optim.Optimizer):
        def __init__(self, parameters):
            super().__init__(parameters, {"lr": 0.1})
            self.steps = 0

        @torch.no_grad()
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter -= 0.1 / (1 + self.steps) * parameter.grad
            self.steps += 1

    optimizer = keras.optimizers.SGD(schedules.InverseTimeDecay(0.1, 1, 1))
    assert_passes(
        run_check(build_keras_model(optimizer=optimizer), Port(optimizer=InverseTimeDecaySGD))
    )


def test_grad_scaler_with_a_growing_scale_passes():
    scaler = torch.amp.GradScaler("cpu", growth_interval=3)

    def update(self):
        scaler.unscale_(self.optimizer)
        nn.utils.clip_grad_norm_(self.model.parameters(), 0.5)
        scaler.step(self.optimizer)
        scaler.update()
        self.optimizer.zero_grad()

    port = Port(optimizer=torch_side.Adam)
    port.override(backward=lambda self, loss: scaler.scale(loss).backward(), update=update)
    assert_passes(
        run_check(build_keras_model(optimizer=keras.optimizers.Adam(global_clipnorm=0.5)), port)
    )


@pytest.mark.parametrize("returns_scaled_loss", [False, True])
def test_gradient_accumulation_across_epochs_passes(returns_scaled_loss):
    def train_step(self, x, y):
        loss = self.compute_loss(x, y)
        (loss / 3).backward()
        self.steps += 1
        if self.steps % 3 == 0:
            self.update()
        return loss / 3 if returns_scaled_loss else loss

    keras_model = build_keras_model(
        optimizer=keras.optimizers.Adam(0.01, gradient_accumulation_steps=3)
    )
    port = Port(optimizer=lambda parameters: torch_side.Adam(parameters, 0.01))
    assert_passes(run_check(keras_model, port.override(train_step=train_step)))


def test_two_backward_calls_per_batch_pass():
    def train_step(self, x, y):
        halves = zip(x.chunk(2), y.chunk(2), strict=True)
        losses = [self.compute_loss(*half) / 2 for half in halves]
        for loss in losses:
            loss.backward()
        self.update()
        return sum(losses)

    assert_passes(run_check(build_keras_model(), Port().override(train_step=train_step)))


def test_optimizer_closure_and_autograd_grad_pass():
    def step_with_closure(self, x, y):
        def compute_gradients():
            self.optimizer.zero_grad()
            loss = self.compute_loss(x, y)
            loss.backward()
            return loss

        return self.optimizer.step(compute_gradients)

    def assign_gradients(self, loss):
        parameters = list(self.model.parameters())
        for parameter, gradient in zip(
            parameters, torch.autograd.grad(loss, parameters), strict=True
        ):
            parameter.grad = gradient

    assert_passes(run_check(build_keras_model(), Port().override(train_step=step_with_closure)))
    assert_passes(run_check(build_keras_model(), Port().override(backward=assign_gradients)))


@pytest.mark.parametrize(
    "options",
    [
        {"steps_per_execution": 3},
        {"steps_per_execution": 32},
        {"run_eagerly": True},
        {"jit_compile": True},
        {"optimizer": keras.optimizers.SGD(0.1, loss_scale_factor=128.0)},
        {"optimizer": keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1))},
    ],
    ids=["3 steps at once", "32 at once", "eager", "XLA", "scale factor", "scaling optimizer"],
)
def test_numerically_neutral_compile_options_pass(options):
    report = assert_passes(
        run_check(build_keras_model(layers.Dropout(0.1), **options), Port(nn.Dropout(0.1)))
    )
    assert report.steps == 12


def test_multi_optimizer_matches_parameter_groups():
    optimizers = keras.optimizers
    optimizer_map = optimizers.OptimizerMap(optimizers.SGD(0.03), {".*bias": optimizers.SGD(0.01)})

    def build_grouped_optimizer(parameters):
        parameters = list(parameters)
        biases = {"params": parameters[1::2], "lr": 0.01}
        return torch.optim.SGD([{"params": parameters[::2]}, biases], 0.03)

    assert_passes(
        run_check(
            build_keras_model(optimizer=optimizers.MultiOptimizer(optimizer_map)),
            Port(optimizer=build_grouped_optimizer),
        )
    )


def test_already_trained_keras_model_passes():
    keras_model = build_keras_model(optimizer=keras.optimizers.Adam(0.1))
    callbacks = [
        keras.callbacks.ReduceLROnPlateau(factor=0.5, patience=1),
        keras.callbacks.EarlyStopping(patience=4, restore_best_weights=True),
    ]
    data = split_data()
    keras_model.fit(
        *data["train"],
        validation_data=data["validation"],
        epochs=20,
        callbacks=callbacks,
        verbose=0,
    )
    assert float(keras_model.optimizer.learning_rate) < 0.06
    port = Port(optimizer=lambda parameters: torch_side.Adam(parameters, 0.1))
    assert_passes(run_check(keras_model, port, callbacks=callbacks, epochs=6))


def test_custom_keras_train_step_is_compared():
    class Penalized(keras.Sequential):
        def train_step(self, data):
            x, y = data
            with tf.GradientTape() as tape:
                output = self(x, training=True)
                loss = self.compute_loss(y=y, y_pred=output) + tf.reduce_mean(output**2) / 2
            gradients = tape.gradient(loss, self.trainable_weights)
            self.optimizer.apply_gradients(zip(gradients, self.trainable_weights, strict=True))
            return {"loss": loss}

    def compute_loss(self, x, y):
        output = self.model(x)
        return fn.mse_loss(output, y) + self.model.training * output.square().mean() / 2

    assert_passes(
        run_check(build_keras_model(cls=Penalized), Port().override(compute_loss=compute_loss))
    )
    assert run_check(build_keras_model(cls=Penalized), Port()).stages["loss"] == "different"


def test_validation_on_ema_weights_passes():
    port = Port()
    average = torch.optim.swa_utils.get_ema_multi_avg_fn(0.9)
    ema = torch.optim.swa_utils.AveragedModel(port.model, multi_avg_fn=average)

    def compute_logs(self, batches):
        x, y = map(torch.cat, zip(*batches, strict=True))
        return {"val_loss": fn.mse_loss((ema if ema.n_averaged else self.model)(x), y)}

    port.override(after_step=lambda self: ema.update_parameters(self.model), logs=compute_logs)
    keras_model = build_keras_model(
        optimizer=keras.optimizers.SGD(0.1, use_ema=True, ema_momentum=0.9)
    )
    assert_passes(run_check(keras_model, port, callbacks=[keras.callbacks.SwapEMAWeights(True)]))


def test_lazy_module_passes():
    port = Port()
    port.model[2] = nn.LazyLinear(1)
    port.optimizer = torch.optim.SGD(port.model.parameters(), 0.1)
    run_check(build_keras_model(), port, accept="initializer").assert_passed()
    assert port.model[2].weight.shape == (1, 16)


def test_float64_port_passes():
    keras.utils.set_random_seed(0)
    stack = [layers.Dense(16, "tanh", dtype="float64"), layers.Dense(1, dtype="float64")]
    keras_model = keras.Sequential([keras.Input((4,), dtype="float64"), *stack])
    keras_model.compile(keras.optimizers.SGD(0.1), "mse")
    port = Port()
    port.model.double()
    assert_passes(run_check(keras_model, port, x=X.astype(float), y=Y.astype(float)))


def test_training_that_amplifies_rounding_error_passes():
    keras_model = build_keras_model(
        layers.Dense(16, "tanh"), optimizer=keras.optimizers.RMSprop(0.3)
    )
    optimizer = functools.partial(torch_side.RMSprop, lr=0.3)
    report = assert_passes(
        run_check(keras_model, Port(nn.Linear(16, 16), nn.Tanh(), optimizer=optimizer), epochs=60)
    )
    assert report.curve_gap < 1e-5


def test_diverging_training_is_compared_while_finite():
    port = Port(optimizer=lambda parameters: torch.optim.SGD(parameters, 30.0))
    report = assert_passes(
        run_check(build_keras_model(optimizer=keras.optimizers.SGD(30.0)), port, epochs=6)
    )
    assert "where Keras's own values diverge" in report.unseen["training"]
    assert 2 < report.steps < 24


def test_batch_normalization_with_a_last_batch_of_one_passes():
    port = Port(torch_side.BatchNormalization(16))
    assert_passes(run_check(build_keras_model(layers.BatchNormalization()), port, batch_size=21))


def test_batch_normalization_with_large_batches_passes():
    keras_original = ports.build_original("cnn")
    port = ports.build_port("cnn")
    train = tuple(np.concatenate([array] * 2) for array in keras_original.train)
    arguments = keras_original.get_arguments(epochs=2) | {"train": train, "batch_size": 256}
    assert_passes(
        parity.check_port(keras_original.model, port, **port.get_training_code(), **arguments)
    )


@pytest.mark.parametrize("from_logits", [True, False])
@pytest.mark.parametrize(("logit", "flipped_label_count"), [(8, 0), (13, 0), (11, 5)])
def test_saturated_probabilities_pass(logit, flipped_label_count, from_logits):
    """The loss is near zero, or depends on probabilities within a few ulps of 1."""
    x = np.sign(X[:, :1]) * (logit + X[:, 1:2] / 4)
    y = (x > 0).astype("float32")
    y[: 20 * flipped_label_count : 20] = 1 - y[: 20 * flipped_label_count : 20]
    keras_model = keras.Sequential([keras.Input((1,)), layers.Dense(1, "sigmoid")])
    keras_model.set_weights([np.full((1, 1), 1.01), np.full(1, 0.01)])
    keras_model.compile(keras.optimizers.SGD(0.001), "binary_crossentropy")
    model = nn.Sequential(nn.Linear(1, 1), *([] if from_logits else [nn.Sigmoid()]))
    loss = fn.binary_cross_entropy_with_logits if from_logits else fn.binary_cross_entropy
    port = Port(model=model, loss=loss, optimizer=lambda p: torch.optim.SGD(p, 0.001))
    parity.copy_weights(keras_model, model, x)
    assert_passes(run_check(keras_model, port, x=x, y=y))


def test_gradient_at_a_nondifferentiable_point_passes():
    """Zero inputs and biases evaluate SELU at 0, where Keras's and torch's gradients differ."""
    x = X.copy()
    x[::3] = 0
    assert_passes(run_check(build_keras_model(layers.Activation("selu")), Port(nn.SELU()), x=x))


@pytest.mark.parametrize("reverse", [False, True])
def test_heads_of_equal_shape_are_paired_by_the_loss(reverse):
    keras.utils.set_random_seed(0)
    x = keras.Input((4,))
    keras_model = keras.Model(x, [layers.Dense(1, name="a")(x), layers.Dense(1, name="b")(x)])
    keras_model.compile(keras.optimizers.SGD(0.1), ["mse", "mae"])

    def loss(outputs, targets):
        a, b = outputs[::-1] if reverse else outputs
        return fn.mse_loss(a, targets[0]) + fn.l1_loss(b, targets[1])

    model = Apply(lambda self, x: (self.p(x), self.q(x)), p=nn.Linear(4, 1), q=nn.Linear(4, 1))
    data = {"train": (X[:64], (Y[:64], -Y[:64])), "validation": (X[64:], (Y[64:], -Y[64:]))}
    report = assert_passes(run_check(keras_model, Port(model=model, loss=loss), **data))
    assert report.pairs["a"] == ("q" if reverse else "p")


def test_clipping_in_a_custom_keras_train_step_is_compared():
    class Clipped(keras.Sequential):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = self.compute_loss(y=data[1], y_pred=self(data[0]))
            gradients = tape.gradient(loss, self.trainable_weights)
            self.optimizer.apply(tf.clip_by_global_norm(gradients, 0.1)[0], self.trainable_weights)
            self.weights[0].assign(tf.clip_by_value(self.weights[0], -0.4, 0.4))
            return {"loss": loss}

    def backward(self, loss):
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 0.1)

    port = Port().override(after_step=lambda self: self.model[0].weight.clamp_(-0.4, 0.4))
    assert run_check(build_keras_model(cls=Clipped), port).stages["update"] == "different"
    assert_passes(run_check(build_keras_model(cls=Clipped), port.override(backward=backward)))
