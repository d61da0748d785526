"""Builders of activations, as torch modules or functions, optionally in-place."""

from functools import partial

import torch
from keras import layers
from torch import nn
from torch.nn import functional

from tests.checks.generated.chains import Call

# Keras name -> (torch module, torch function, similar function used as a fault).
ACTIVATIONS = {
    "relu": (nn.ReLU, functional.relu, functional.leaky_relu),
    "tanh": (nn.Tanh, torch.tanh, functional.hardtanh),
    "sigmoid": (nn.Sigmoid, torch.sigmoid, functional.hardsigmoid),
    "gelu": (nn.GELU, functional.gelu, functional.silu),
    "elu": (nn.ELU, functional.elu, functional.selu),
    "selu": (nn.SELU, functional.selu, functional.elu),
    "silu": (nn.SiLU, functional.silu, functional.hardswish),
    "mish": (nn.Mish, functional.mish, functional.silu),
    "relu6": (nn.ReLU6, functional.relu6, functional.leaky_relu),
    "softplus": (nn.Softplus, functional.softplus, functional.relu),
    "softsign": (nn.Softsign, functional.softsign, torch.tanh),
    "hard_silu": (nn.Hardswish, functional.hardswish, functional.silu),
}
IN_PLACE = ("relu", "elu", "selu", "silu", "mish", "relu6", "hard_silu")


def choose_name(context):
    return context.choose(*ACTIVATIONS, *["relu"] * 5, "tanh", "gelu")


def add_port_activation(chain, name):
    """Append the port's step for activation `name`, which Keras applies inside a layer."""
    context = chain.context
    module, function, similar_function = ACTIVATIONS[name]
    options = {"inplace": True} if name in IN_PLACE and context.sample_bool(0.4) else {}
    context.add_label(name)
    if context.sample_bool(0.5):
        chain.steps.append(module(**options))
        return
    call = Call(partial(function, **options))
    context.faults.register_override(
        "forward", f"{similar_function.__name__} for {name}", call, "function", similar_function
    )
    chain.steps.append(call)


def add_activation(chain):
    """Add an activation that is a separate layer in Keras."""
    chain.context.choose(
        _add_named_activation,
        _add_named_activation,
        _add_named_activation,
        _add_leaky_relu,
        _add_prelu,
    )(chain)


def _add_named_activation(chain):
    name = choose_name(chain.context)
    chain.add(layers.ReLU() if name == "relu" else layers.Activation(name))
    add_port_activation(chain, name)


def _add_leaky_relu(chain):
    context = chain.context
    slope, in_place = context.choose(0.1, 0.2, 0.3), context.sample_bool(0.4)
    if context.sample_bool(0.5):
        step, attribute, faulty_value = (
            nn.LeakyReLU(slope, in_place),
            "negative_slope",
            slope + 0.05,
        )
    else:
        step = Call(partial(functional.leaky_relu, negative_slope=slope, inplace=in_place))
        attribute, faulty_value = "function", partial(step.function, negative_slope=slope + 0.05)
    context.faults.register_override(
        "forward", "slope 0.05 too steep", step, attribute, faulty_value
    )
    context.add_label("leaky_relu")
    chain.add(layers.LeakyReLU(slope), step)


def _add_prelu(chain):
    context = chain.context
    chain.set_layout(channels_first=True)
    layer = layers.PReLU(shared_axes=list(range(1, chain.rank + 1)) or None)
    module = nn.PReLU(chain.width, init=0.0)
    context.link_weight(module.weight, layer, "alpha", lambda alpha: alpha.ravel())
    context.faults.register_setup_fault(
        "weights", "torch's default PReLU slope", lambda: nn.init.constant_(module.weight, 0.25)
    )
    context.add_label("prelu")
    chain.add(layer, module)
