"""Build a `Problem`'s PyTorch model and optimizer, as `keras_side/model.py` does for Keras."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from parity.protocol import layers
from parity.protocol.problem import Dtype, Problem
from parity.protocol.trace import Weights
from torch_side import optimizers
from torch_side.normalization import BatchNormalization

# torch's axes of a kernel, listed in Keras's order: (in, out) and (height, width, in, out).
KERAS_AXES = {1: (0,), 2: (1, 0), 4: (2, 3, 1, 0)}


class InputMaskDropout(nn.Module):
    """Dropout that takes its mask as an input, because Keras and torch have different RNGs."""

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        return x * mask / (1 - self.rate) if self.training else x


class ChannelsLastFlatten(nn.Module):
    """Flattens in Keras's (height, width, channels) order, which the next kernel expects."""

    def forward(self, x: Tensor) -> Tensor:
        return x.movedim(1, -1).flatten(1)


class Model(nn.ModuleList):
    def forward(self, x: Tensor, masks: Sequence[Tensor]) -> Tensor:
        """Apply the layers to `x`, after converting `x` and `masks` to channels-first layout."""
        x = x.movedim(-1, 1)
        remaining_masks = iter(masks)
        for layer in self:
            if isinstance(layer, InputMaskDropout):
                x = layer(x, next(remaining_masks).movedim(-1, 1))
            else:
                x = layer(x)
        return x


def build_layer(layer: layers.Layer, input_size: int) -> nn.Module:
    match layer:
        case layers.Dense(units):
            return nn.Linear(input_size, units)
        case layers.Conv2D(filters, kernel_size, padding):
            return nn.Conv2d(input_size, filters, kernel_size, padding=padding)
        case layers.MaxPooling2D(pool_size):
            return nn.MaxPool2d(pool_size)
        case layers.Flatten():
            return ChannelsLastFlatten()
        case layers.Activation(activation):
            return {"relu": nn.ReLU(), "tanh": nn.Tanh(), "sigmoid": nn.Sigmoid()}[activation]
        case layers.BatchNormalization(momentum, epsilon):
            return BatchNormalization(input_size, momentum, epsilon)
        case layers.Dropout(rate):
            return InputMaskDropout(rate)


def build_model(problem: Problem, dtype: Dtype) -> Model:
    with torch.random.fork_rng(devices=[]):  # Layer initializers consume the global RNG.
        model = Model(build_layer(layer, shape[-1]) for layer, shape in problem.shaped_layers)
    model.to(getattr(torch, dtype))
    for view, array in zip(_get_keras_layout_views(model), problem.initial_weights, strict=True):
        view.copy_(torch.tensor(array))
    return model


def build_optimizer(problem: Problem, model: Model) -> Optimizer:
    options = dict(problem.optimizer_options)
    if "learning_rate" in options:
        options["lr"] = options.pop("learning_rate")
    optimizer: Optimizer = getattr(optimizers, problem.optimizer)(model.parameters(), **options)
    return optimizer


def read_weights(model: Model) -> Weights:
    return [view.numpy().copy() for view in _get_keras_layout_views(model)]


def _get_keras_layout_views(model: Model) -> list[Tensor]:
    return [tensor.permute(KERAS_AXES[tensor.ndim]) for tensor in model.state_dict().values()]
