"""Stochastic layers, and custom torch modules for those that torch lacks."""

import math
from functools import partial

import keras
import torch
from keras import layers
from torch import nn
from torch.nn import functional

from tests.checks.generated import kernels
from tests.checks.generated.chains import Block, Call, run_layers


class GaussianNoise(nn.Module):
    def __init__(self, stddev):
        super().__init__()
        self.stddev, self.sample = stddev, torch.randn_like

    def forward(self, x):
        return x + self.stddev * self.sample(x) if self.training else x


class GaussianDropout(nn.Module):
    def __init__(self, p):
        super().__init__()
        self.p = p

    def forward(self, x):
        if not self.training:
            return x
        return x * torch.empty_like(x).normal_(1, math.sqrt(self.p / (1 - self.p)))


class DropPath(nn.Module):
    def __init__(self, p, variant):
        super().__init__()
        self.p, self.variant, self.rescale = p, variant, True

    def forward(self, x):
        if not self.training:
            return x
        keep, shape = 1 - self.p, (len(x),) + (1,) * (x.ndim - 1)
        if self.variant == "bernoulli_":
            mask = x.new_empty(shape).bernoulli_(keep)
        elif self.variant == "bernoulli":
            mask = torch.bernoulli(torch.full(shape, keep, dtype=x.dtype))
        elif self.variant == "floor":
            mask = (keep + torch.rand(shape, dtype=x.dtype)).floor_()
        elif self.variant == "below":
            mask = (torch.rand(shape) < keep).to(x.dtype)
        else:
            mask = torch.rand(shape) >= self.p
        return x.div(keep) * mask if self.rescale else x * mask


class GaussianSampler(keras.Layer):
    def __init__(self, always):
        super().__init__()
        self.always = always
        self.seeds = keras.random.SeedGenerator()

    def call(self, mean, log_variance, training=False):
        if not (training or self.always):
            return mean
        noise = keras.random.normal(keras.ops.shape(mean), seed=self.seeds)
        return mean + keras.ops.exp(0.5 * log_variance) * noise


class KerasSampling(Block):
    def __init__(self, context, mean, log_variance, always):
        super().__init__(context)
        self.mean, self.log_variance, self.sample = mean, log_variance, GaussianSampler(always)

    def call(self, x):
        return self.sample(run_layers(self.mean, x), run_layers(self.log_variance, x))


class Sampling(nn.Module):
    def __init__(self, mean, log_variance, always):
        super().__init__()
        self.mean, self.log_variance, self.always, self.power = mean, log_variance, always, 0.5

    def forward(self, x):
        mean, log_variance = self.mean(x), self.log_variance(x)
        if not (self.training or self.always):
            return mean
        return mean + torch.exp(self.power * log_variance) * torch.randn_like(mean)


def add_noise(chain):
    kinds = [add_dropout] * 4 + [add_gaussian_noise, add_gaussian_dropout, add_alpha_dropout]
    chain.context.choose(*kinds, *[add_spatial_dropout] * (4 if chain.rank else 0))(chain)


def add_dropout(chain):
    context = chain.context
    rate = context.choose(0.1, 0.2, 0.25, 0.4)
    if context.sample_bool(0.6):
        _add_stochastic_layer(chain, layers.Dropout(rate), nn.Dropout(rate), "dropout")
        return
    call = Call(partial(functional.dropout, p=rate), passes_training=True)
    register_override = partial(context.faults.register_override, "randomness")
    register_override("F.dropout without its rate", call, "function", functional.dropout)
    register_override("F.dropout without training=", call, "passes_training", False)
    _add_stochastic_layer(chain, layers.Dropout(rate), call, "dropout")


def add_spatial_dropout(chain):
    chain.set_layout(channels_first=True)
    rate = chain.context.choose(0.1, 0.2)
    layer = getattr(layers, f"SpatialDropout{chain.rank}D")(rate)
    if chain.context.sample_bool(0.5):
        step = getattr(nn, f"Dropout{chain.rank}d")(rate)
    else:
        step = Call(partial(getattr(functional, f"dropout{chain.rank}d"), p=rate), True)
        elementwise = partial(functional.dropout, p=rate)
        chain.context.faults.register_override(
            "randomness", "plain dropout for spatial", step, "function", elementwise
        )
    _add_stochastic_layer(chain, layer, step, "spatial dropout")


def add_gaussian_noise(chain):
    stddev = chain.context.choose(0.05, 0.1, 0.3)
    module = GaussianNoise(stddev)
    register_override = partial(chain.context.faults.register_override, "randomness")
    register_override("noise a quarter too strong", module, "stddev", 1.25 * stddev)
    register_override("rand for randn", module, "sample", torch.rand_like)
    _add_stochastic_layer(chain, layers.GaussianNoise(stddev), module, "gaussian noise")


def add_gaussian_dropout(chain):
    rate = chain.context.choose(0.1, 0.2)
    _add_stochastic_layer(
        chain, layers.GaussianDropout(rate), GaussianDropout(rate), "gaussian dropout"
    )


def add_alpha_dropout(chain):
    rate = chain.context.choose(0.05, 0.1)
    _add_stochastic_layer(chain, layers.AlphaDropout(rate), nn.AlphaDropout(rate), "alpha dropout")


def add_drop_path(chain):
    context = chain.context
    rate = context.choose(0.1, 0.2, 0.3)
    module = DropPath(rate, context.choose("bernoulli_", "bernoulli", "floor", "below", "above"))
    context.faults.register_override(
        "randomness", "kept paths not rescaled", module, "rescale", False
    )
    layer = layers.Dropout(rate, noise_shape=(None,) + (1,) * len(chain.shape))
    _add_stochastic_layer(chain, layer, module, f"drop path({module.variant})")


def add_sampling(chain):
    """Add a variational bottleneck to `chain`, which in 30% of cases also samples in validation."""
    context = chain.context
    mean, log_variance, always = chain.fork(), chain.fork(), context.sample_bool(0.3)
    kernels.add_dense(mean, 8)
    kernels.add_dense(log_variance, 8, "tanh")
    log_variance.steps.append(nn.Tanh())
    module = Sampling(mean.build_module(), log_variance.build_module(), always)
    context.faults.register_override(
        "randomness", "variance for standard deviation", module, "power", 1.0
    )
    context.traits.add("random validation" if always else "noise")
    context.add_label("sampling(always)" if always else "sampling")
    chain.add(KerasSampling(context, mean.layers, log_variance.layers, always), module, shape=(8,))


def _add_stochastic_layer(chain, layer, step, label):
    context = chain.context
    if hasattr(step, "p"):
        context.faults.register_override(
            "randomness", f"{label} rate 0.05 too high", step, "p", step.p + 0.05
        )
        context.faults.register_override("randomness", f"{label} left out", step, "p", 0.0)
    context.traits.add("noise")
    context.add_label(label)
    chain.add(layer, step)
