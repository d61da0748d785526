from keras import layers
from torch import nn

import torch_side


def add_normalization(chain):
    chain.context.choose(add_batch_norm, add_batch_norm, add_layer_norm, add_group_norm)(chain)


def add_batch_norm(chain):
    context, rank = chain.context, chain.rank
    chain.set_layout(channels_first=True)
    momentum, epsilon = context.choose(0.99, 0.99, 0.9, 0.8), context.choose(1e-3, 1e-3, 1e-5)
    layer = layers.BatchNormalization(momentum=momentum, epsilon=epsilon)
    module = torch_side.BatchNormalization(chain.width, momentum, epsilon)
    context.link_weight(module.running_mean, layer, "moving_mean")
    context.link_weight(module.running_var, layer, "moving_variance")
    context.traits.add("statistics")

    def use_builtin_batch_norm():
        kind = nn.BatchNorm2d if rank == 2 else nn.BatchNorm1d
        unbiased = kind(module.num_features, epsilon, 1 - momentum)
        unbiased.weight, unbiased.bias = module.weight, module.bias
        _replace_module(context.port, module, unbiased)

    context.faults.register_override(
        "statistics", "momentum 0.01 too low", module, "momentum", momentum - 0.01
    )
    context.faults.register_override(
        "statistics", "momentum as torch counts", module, "momentum", 1 - momentum
    )
    if rank == 0:  # With spatial axes, the biased and unbiased variances are nearly equal.
        context.faults.register_setup_fault(
            "statistics", "unbiased running variance", use_builtin_batch_norm
        )
    _add_affine_normalization(chain, layer, module, "epsilon", "batchnorm")


def add_layer_norm(chain):
    chain.set_layout(channels_first=False)
    epsilon = chain.context.choose(1e-3, 1e-3, 1e-6)
    layer = layers.LayerNormalization(epsilon=epsilon)
    _add_affine_normalization(chain, layer, nn.LayerNorm(chain.width, epsilon), "eps", "layernorm")


def add_group_norm(chain):
    chain.set_layout(channels_first=True)
    groups = chain.context.choose(1, 2)
    module = nn.GroupNorm(groups, chain.width, eps=1e-3)
    chain.context.faults.register_override(
        "forward", "other groups", module, "num_groups", 3 - groups
    )
    _add_affine_normalization(chain, layers.GroupNormalization(groups), module, "eps", "groupnorm")


def _add_affine_normalization(chain, layer, module, epsilon_name, label):
    context = chain.context
    context.link_weight(module.weight, layer, "gamma")
    context.link_weight(module.bias, layer, "beta")
    faulty_value = 1e-5 if layer.epsilon == 1e-3 else 1e-3
    context.faults.register_override(
        "forward", "normalization's epsilon", module, epsilon_name, faulty_value
    )
    context.faults.register_setup_fault(
        "weights", "scale drawn at random", lambda: nn.init.normal_(module.weight, 1, 0.02)
    )
    context.add_label(label)
    chain.add(layer, module)


def _replace_module(model, old, new):
    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            if child is old:
                setattr(parent, name, new)
