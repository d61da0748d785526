"""A small Keras model and its correct port, whose methods a test can override."""

import keras
import numpy as np
import torch
from keras import layers
from torch import nn
from torch.nn import functional as fn

import parity
import torch_side

X = np.random.RandomState(0).randn(100, 4).astype("float32")
Y = (X[:, :1] * X[:, 1:2] + np.random.RandomState(1).randn(100, 1)).astype("float32")
CLASSES = np.digitize(Y[:, 0], [-0.5, 0.5])
BATCH_SIZE = 16
STEPS_PER_EPOCH = 4


def split_data(x=X, y=Y):
    """Split `x` and `y` so that the validation set ends in a partial batch."""
    return {"train": (x[:64], y[:64]), "validation": (x[64:], y[64:])}


def build_keras_model(
    *hidden_layers, optimizer=None, loss="mse", head=None, cls=keras.Sequential, **options
):
    keras.utils.set_random_seed(0)
    first = layers.Dense(16, "tanh", name="first")
    model = cls([keras.Input((4,)), first, *hidden_layers, head or layers.Dense(1, name="head")])
    model.compile(optimizer or keras.optimizers.SGD(0.1), loss, **options)
    return model


class Apply(nn.Module):
    """A module that calls `function`: `Apply(lambda self, x: self.inner(x), inner=module)`."""

    def __init__(self, function, **modules):
        super().__init__()
        self.function = function
        for name, module in modules.items():
            setattr(self, name, module)

    def forward(self, *x):
        return self.function(self, *x)


class Port:
    """A correct port. To inject a fault, subclass `Port` or set an instance's attributes."""

    def __init__(self, *hidden_layers, head=None, optimizer=None, loss=fn.mse_loss, model=None):
        torch.manual_seed(0)
        if model is None:
            model = nn.Sequential(
                nn.Linear(4, 16), nn.Tanh(), *hidden_layers, head or nn.Linear(16, 1)
            )
        self.model = torch_side.init_like_keras(model)
        build_optimizer = optimizer or (lambda parameters: torch.optim.SGD(parameters, 0.1))
        self.optimizer = build_optimizer(self.model.parameters())
        self.loss = loss
        self.steps = 0

    @property
    def is_late(self):
        return self.steps >= 2 * STEPS_PER_EPOCH

    def compute_loss(self, x, y):
        return self.loss(self.model(x), y)

    def before_step(self):
        self.model.train()

    def backward(self, loss):
        loss.backward()

    def update(self):
        self.optimizer.step()
        self.optimizer.zero_grad()

    def after_step(self):
        pass

    def train_step(self, x, y):
        self.before_step()
        loss = self.compute_loss(x, y)
        self.backward(loss)
        self.update()
        with torch.no_grad():
            self.after_step()
        self.steps += 1
        return loss

    def before_validation(self):
        self.model.eval()

    def logs(self, batches):
        mean = torch_side.Mean()
        for x, y in batches:
            mean.update(self.compute_loss(x, y), weight=len(x))
        return {"val_loss": mean.result()}

    def after_validation(self, logs):
        pass

    @torch.no_grad()
    def validate(self, batches):
        self.before_validation()
        logs = self.logs(batches)
        self.after_validation(logs)
        return logs

    def override(self, **methods):
        """Bind each function in `methods` as a method of this port, and return the port."""
        for name, function in methods.items():
            setattr(self, name, function.__get__(self))
        return self

    def get_training_code(self):
        return {
            "optimizer": self.optimizer,
            "train_step": self.train_step,
            "validate": self.validate,
        }


def run_check(keras_model, port, x=X, y=Y, **options):
    options = split_data(x, y) | {"batch_size": BATCH_SIZE, "epochs": 3} | options
    return parity.check_port(keras_model, port.model, **port.get_training_code(), **options)


def get_finding_names(report):
    return [finding.name for finding in report.findings]


def assert_passes(report):
    assert (report.verdict, get_finding_names(report)) == ("same", []), str(report)
    return report


def wrap_as_sequence(*inner):
    """Wrap the Keras layers `inner` so that they get 16 features as 4 time steps of 4."""
    return [layers.Reshape((4, 4)), *inner, layers.Flatten()]


def apply_to_sequence(function, **modules):
    return Apply(lambda self, x: function(self, x.view(-1, 4, 4)).flatten(1), **modules)


def apply_to_channels(module, preprocess=lambda x: x):
    """Wrap a channels-first `module` so that the features of a time step are its channels."""
    return apply_to_sequence(lambda self, x: self.inner(preprocess(x.mT)).mT, inner=module)


def wrap_recurrent(module):
    return apply_to_sequence(lambda self, x: self.inner(x)[0], inner=module)


def wrap_attention(module):
    return apply_to_sequence(lambda self, x: self.inner(x, x, x)[0], inner=module)


class SelfAttention(layers.Layer):
    def __init__(self, **options):
        super().__init__()
        self.attention = layers.MultiHeadAttention(2, 2, **options)

    def build(self, shape):
        self.attention.build(shape, shape)

    def call(self, x, training=False):
        return self.attention(x, x, training=training)


def build_custom_layer(function, name="Own"):
    """Return a custom Keras layer whose `call` is `function(x, training, seed)`."""

    def init(self):
        layers.Layer.__init__(self)
        self.seed = keras.random.SeedGenerator(0)

    def call(self, x, training=False):
        return function(x, training, self.seed)

    members = {"__init__": init, "call": call, "compute_output_shape": lambda self, shape: shape}
    return type(name, (layers.Layer,), members)()
