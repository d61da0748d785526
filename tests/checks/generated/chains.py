"""Build a sequence of Keras layers and the equivalent torch modules together."""

import random
from dataclasses import dataclass, field
from functools import partial

import keras
import torch
from torch import nn

from tests.checks.generated.faults import FaultInjector


@dataclass
class BuildContext:
    """The random generator, fault injector and metadata that the builders of one pair use."""

    rng: random.Random
    faults: FaultInjector
    style: str = "functional"
    port: nn.Module | None = None
    labels: list = field(default_factory=list)  # For the description.
    weight_links: list = field(default_factory=list)  # (torch tensor, getter of its Keras value)
    penalties: list = field(default_factory=list)  # (torch kernel, l1, l2)
    traits: set = field(default_factory=set)  # noise, statistics, tokens, regrouped

    def choose(self, *options):
        return self.rng.choice(options)

    def sample_bool(self, probability):
        return self.rng.random() < probability

    def add_label(self, label):
        if label not in self.labels:
            self.labels.append(label)

    def link_weight(self, tensor, layer, name, convert=lambda array: array):
        """Link `tensor` to variable `name` of `layer`, read lazily because `layer` is unbuilt."""
        self.weight_links.append((tensor, lambda: convert(getattr(layer, name).numpy())))


class Call:
    """A function call, without a module, in a port's `forward`."""

    def __init__(self, function, passes_training=False):
        self.function, self.passes_training = function, passes_training

    def __call__(self, x, training):
        return self.function(x, training=training) if self.passes_training else self.function(x)


class Lambda(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call = call

    def forward(self, x):
        return self.call(x, self.training)


class Stack(nn.Module):
    """A module that runs `steps` in order: named submodules and `Call`s."""

    def __init__(self, steps):
        super().__init__()
        self.order = []
        for index, step in enumerate(steps):
            if isinstance(step, Call):
                self.order.append(step)
            else:
                self.order.append(f"{type(step).__name__.lower()}{index}")
                self.add_module(self.order[-1], step)

    def forward(self, x):
        for step in self.order:
            x = step(x, self.training) if isinstance(step, Call) else getattr(self, step)(x)
        return x


class Block(keras.Layer):
    """A composite layer. A functional model inlines its sublayers."""

    def __init__(self, context):
        super().__init__()
        self.inline = context.style == "functional"


def run_layers(layers, x):
    for layer in layers:
        x = layer.call(x) if isinstance(layer, Block) and layer.inline else layer(x)
    return x


class Chain:
    """Equivalent Keras layers and torch steps.

    `shape` is the Keras shape of one sample. The port's layout may be channels-first.
    """

    def __init__(self, context, shape, channels_first=False):
        self.context, self.shape, self.channels_first = context, tuple(shape), channels_first
        self.layers, self.steps = [], []
        self.feature_order = slice(None)  # The Keras index of each flattened port feature.

    @property
    def width(self):
        return self.shape[-1]

    @property
    def rank(self):
        """The number of spatial or time axes."""
        return len(self.shape) - 1

    def fork(self):
        return Chain(self.context, self.shape, self.channels_first)

    def add(self, layer, *steps, shape=None):
        self.layers.append(layer)
        self.steps.extend(steps)
        self.shape = shape or tuple(layer.compute_output_shape((None, *self.shape))[1:])

    def set_layout(self, channels_first):
        if self.rank and channels_first != self.channels_first:
            spatial = range(1, self.rank + 1)
            to_first = (0, self.rank + 1, *spatial)
            to_last = (0, *(axis + 1 for axis in spatial), 1)
            dims = to_first if channels_first else to_last
            self.steps.append(Call(partial(torch.permute, dims=dims)))
        self.channels_first = channels_first

    def build_module(self):
        if self.context.sample_bool(0.6):
            return Stack(self.steps)
        return nn.Sequential(
            *(Lambda(step) if isinstance(step, Call) else step for step in self.steps)
        )
