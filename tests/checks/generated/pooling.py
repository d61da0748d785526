"""Builders of pooling layers, and of reductions from a feature map to a vector."""

import math
from functools import partial

import numpy as np
import torch
from keras import layers
from torch import nn
from torch.nn import functional

from tests.checks.generated.chains import Call


def add_pool(chain):
    context, rank = chain.context, chain.rank
    chain.set_layout(channels_first=True)
    kind, other = context.choose(("Max", "avg"), ("Avg", "max"))
    padding = context.choose("valid", "valid", "same")
    layer = getattr(layers, f"{kind}Pool{rank}D")(2, padding=padding)
    options = {"kernel_size": 2, "ceil_mode": padding == "same"}
    if context.sample_bool(0.5):
        step = getattr(nn, f"{kind}Pool{rank}d")(**options)
    else:
        step = Call(partial(getattr(functional, f"{kind.lower()}_pool{rank}d"), **options))
        faulty_value = partial(getattr(functional, f"{other}_pool{rank}d"), **options)
        context.faults.register_override(
            "forward", "the other pooling", step, "function", faulty_value
        )
    context.add_label(f"{kind.lower()} pool")
    chain.add(layer, step)


def add_global_pool(chain):
    context, rank = chain.context, chain.rank
    kind, reduce, other = context.choose(
        ("Avg", torch.mean, torch.amax), ("Max", torch.amax, torch.mean)
    )
    if chain.channels_first and context.sample_bool(0.5):
        steps = [getattr(nn, f"Adaptive{kind}Pool{rank}d")(1), nn.Flatten()]
    else:
        first = 2 if chain.channels_first else 1
        axes = tuple(range(first, first + rank))
        steps = [Call(partial(reduce, dim=axes))]
        faulty_value = partial(other, dim=axes)
        context.faults.register_override(
            "forward", "the other global pooling", steps[0], "function", faulty_value
        )
    if kind == "Max":  # Max pooling can mask faults on negative values.
        context.faults.unregister("slope", "leaky_relu for")
    context.add_label(f"global {kind.lower()} pool")
    chain.add(getattr(layers, f"Global{kind}Pool{rank}D")(), *steps)


def add_flatten(chain):
    """Add a Flatten. The next weighted layer must be a Dense, which applies `feature_order`."""
    context = chain.context
    if context.sample_bool(0.5):
        chain.set_layout(channels_first=False)
    if chain.channels_first:
        indices = np.arange(math.prod(chain.shape)).reshape(chain.shape)
        chain.feature_order = np.moveaxis(indices, -1, 0).ravel()
    context.add_label("flatten(channels first)" if chain.channels_first else "flatten")
    step = context.choose(nn.Flatten(), Call(lambda x: x.reshape(len(x), -1)))
    chain.add(layers.Flatten(), step)
