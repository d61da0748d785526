"""Assemble encoders and heads into a Keras model and its port."""

from collections.abc import Callable
from dataclasses import dataclass

import keras
import torch
from keras import layers, tree
from torch import nn

from tests.checks.generated import encoders, heads, kernels, noise
from tests.checks.generated.chains import Call, Chain, run_layers

INPUT_NAMES = ("main", "side")


@dataclass
class Models:
    original: keras.Model
    port: nn.Module
    forward: Callable  # Runs the port on a batch, and returns one output for each head.
    heads: list
    x: object
    y: object


def _run_model(inputs, encoder_layers, trunk, head_layers):
    features = [
        run_layers(encoder, x)
        for encoder, x in zip(encoder_layers, _convert_to_list(inputs), strict=True)
    ]
    shared = run_layers(trunk, features if len(features) > 1 else features[0])
    return _pack_values([run_layers(head, shared) for head in head_layers])


class Subclassed(keras.Model):
    def __init__(self, encoder_layers, trunk, head_layers):
        super().__init__()
        self.encoders, self.trunk, self.heads = encoder_layers, trunk, head_layers

    def call(self, inputs, training=False):
        return _run_model(inputs, self.encoders, self.trunk, self.heads)


class Port(nn.Module):
    def __init__(self, encoder_modules, trunk, head_modules):
        super().__init__()
        self.encoders = nn.ModuleList(encoder_modules)
        self.trunk = trunk
        self.heads = nn.ModuleList(head_modules)

    def forward(self, *inputs):
        features = [encoder(x) for encoder, x in zip(self.encoders, inputs, strict=True)]
        shared = self.trunk(torch.cat(features, dim=1) if len(features) > 1 else features[0])
        return _pack_values([head(shared) for head in self.heads])


def build_models(context, data):
    two_inputs, two_heads = context.sample_bool(0.18), context.sample_bool(0.18)
    is_single_path = not (two_inputs or two_heads)
    context.style = context.choose(
        "functional", "subclassed", "sequential" if is_single_path else "functional"
    )
    encoder = context.choose(
        encoders.build_mlp,
        encoders.build_cnn_1d,
        encoders.build_cnn_2d,
        encoders.build_rnn,
        encoders.build_transformer,
    )
    context.add_label(f"{context.style} {encoder.__name__.removeprefix('build_')}")
    encoded = [
        build_encoder(context, data)
        for build_encoder in (encoder, encoders.build_side_input)[: 1 + two_inputs]
    ]
    arrays, chains = zip(*encoded, strict=True)
    x = _pack_values(arrays)
    if two_inputs:
        x = context.choose(x, dict(zip(INPUT_NAMES, x, strict=True)))
        context.add_label(f"two inputs({type(x).__name__})")

    trunk = _build_trunk(context, chains)
    head_chains, output_heads = _build_heads(trunk, data, 1 + two_heads)
    original = _build_keras_model(context.style, x, chains, trunk, head_chains)
    prepare = _extract_input_transform(chains[0])
    if is_single_path:
        chains[0].steps += trunk.steps + head_chains[0].steps
        port = chains[0].build_module()
    else:
        port = Port(
            [chain.build_module() for chain in chains],
            trunk.build_module(),
            [chain.build_module() for chain in head_chains],
        )
    context.port = port

    def forward(batch):
        main, *others = _convert_to_list(batch)
        return _convert_to_list(port(prepare(main), *others))

    return Models(
        original,
        port,
        forward,
        output_heads,
        x,
        _pack_values([head.targets for head in output_heads]),
    )


def _build_trunk(context, chains):
    trunk = Chain(context, (sum(chain.width for chain in chains),))
    if len(chains) > 1:
        trunk.layers.append(layers.Concatenate())
    if context.sample_bool(0.3):
        encoders.add_block(trunk, kernels.add_dense, context.choose(8, 16))
    elif context.sample_bool(0.15):
        noise.add_dropout(trunk)
    return trunk


def _build_heads(trunk, data, count):
    context = trunk.context
    chains, widths = [trunk.fork() for _ in range(count)], [context.choose(1, 1, 3, 4)] * count
    if count > 1:
        widths = context.choose([1, 1], [3, 3], [1, 4], [3, 2])
    kinds = (
        heads.add_regression_head,
        heads.add_regression_head,
        heads.add_binary_head,
        heads.add_categorical_head,
        heads.add_categorical_head,
    )
    output_heads = [
        context.choose(*kinds)(chain, data, width)
        for chain, width in zip(chains, widths, strict=True)
    ]
    if count > 1:
        context.add_label(f"two heads({chains[0].width} and {chains[1].width} wide)")
    return chains, output_heads


def _build_keras_model(style, x, chains, trunk, head_chains):
    parts = (
        [chain.layers for chain in chains],
        trunk.layers,
        [chain.layers for chain in head_chains],
    )
    if style == "subclassed":
        model = Subclassed(*parts)
        model(tree.map_structure(lambda array: array[:2], x))
        return model
    inputs = [
        keras.Input(array.shape[1:], dtype=str(array.dtype), name=name)
        for array, name in zip(_convert_to_list(x), INPUT_NAMES, strict=False)
    ]
    if style == "sequential":
        return keras.Sequential([*inputs, *chains[0].layers, *trunk.layers, *head_chains[0].layers])
    inputs = tree.pack_sequence_as(x, inputs)
    return keras.Model(inputs, _run_model(inputs, *parts))


def _extract_input_transform(chain):
    """Return the input transform, which may be a `permute` moved out of the model."""
    first = chain.steps[0]
    permutes = isinstance(first, Call) and getattr(first.function, "func", None) is torch.permute
    if permutes and chain.context.sample_bool(0.5):
        return chain.steps.pop(0).function
    return torch.as_tensor


def _convert_to_list(values):
    if isinstance(values, dict):
        return [values[name] for name in INPUT_NAMES]
    return list(values) if isinstance(values, tuple | list) else [values]


def _pack_values(values):
    return tuple(values) if len(values) > 1 else values[0]
