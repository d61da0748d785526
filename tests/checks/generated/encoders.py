"""Architecture builders. Each returns an input and the `Chain` that encodes it as a vector."""

import torch
from keras import layers
from torch import nn

from tests.checks.generated import activations, attention, kernels, noise, pooling, recurrent
from tests.checks.generated.chains import Block, Chain, run_layers
from tests.checks.generated.normalizations import add_layer_norm, add_normalization


class KerasBranches(Block):
    def __init__(self, context, left, right, merge):
        super().__init__(context)
        self.left, self.right, self.merge = left, right, merge

    def call(self, x):
        return self.merge([run_layers(self.left, x), run_layers(self.right, x)])


class Residual(nn.Module):
    def __init__(self, body, faults):
        super().__init__()
        self.body = body
        self.no_shortcut = faults.register_flag("forward", "shortcut left out")
        self.detached = faults.register_flag("gradients", "branch's input detached")

    def forward(self, x):
        branch = self.body(x.detach() if self.detached else x)
        return branch if self.no_shortcut else x + branch


class Branches(nn.Module):
    def __init__(self, left, right, faults):
        super().__init__()
        self.left, self.right = left, right
        self.detached = faults.register_flag("gradients", "one branch detached")

    def forward(self, x):
        left, right = self.left(x), self.right(x)
        return torch.cat([left, right.detach() if self.detached else right], dim=1)


def build_mlp(context, data):
    x = data.generate_values((context.choose(6, 10, 16),))
    chain = Chain(context, x.shape[1:])
    if context.sample_bool(0.1):
        noise.add_gaussian_noise(chain)
    for _ in range(context.choose(1, 2)):
        add_block(chain, kernels.add_dense, context.choose(12, 16, 24))
    _maybe_add_branch(chain, kernels.add_dense)
    if context.sample_bool(0.25):
        noise.add_sampling(chain)
    return x, chain


def build_side_input(context, data):
    x = data.generate_values((5,))
    chain = Chain(context, x.shape[1:])
    add_block(chain, kernels.add_dense, 8)
    return x, chain


def build_cnn_1d(context, data):
    x, chain = _build_sequence_input(
        context, data, context.choose(12, 15, 16), token_probability=0.25
    )
    return x, _add_convolutions(chain)


def build_cnn_2d(context, data):
    x = data.generate_values(context.choose((8, 8, 1), (9, 9, 3), (10, 8, 2), (10, 10, 3)))
    return x, _add_convolutions(Chain(context, x.shape[1:]))


def build_rnn(context, data):
    x, chain = _build_sequence_input(context, data, context.choose(5, 6, 8), token_probability=0.5)
    if context.sample_bool(0.2):
        noise.add_spatial_dropout(chain)
    depth = context.choose(1, 1, 2, 2)
    if depth == 2 and context.sample_bool(0.35):  # Use two torch modules.
        recurrent.add_recurrent(chain, 1, sequences=True)
        context.choose(noise.add_dropout, add_layer_norm)(chain)
        depth = 1
    pooled = context.sample_bool(0.25)
    recurrent.add_recurrent(chain, depth, sequences=pooled)
    if pooled:
        pooling.add_global_pool(chain)
    return x, chain


def build_transformer(context, data):
    x, chain = _build_sequence_input(context, data, context.choose(5, 6, 8), token_probability=0.4)
    if x.ndim == 3:
        kernels.add_dense(chain, context.choose(8, 12))
    # Unnormalized embeddings are so small that the attention weights would be nearly uniform.
    norm_first = x.ndim == 2 or context.sample_bool(0.5)

    def add_feed_forward(body):
        _add_with_activation(body, kernels.add_dense, 16)
        kernels.add_dense(body, chain.width)

    for add_sublayer in (attention.add_self_attention, add_feed_forward)[: context.choose(1, 2)]:
        body = chain.fork()
        if norm_first:
            add_layer_norm(body)
        add_sublayer(body)
        _add_residual(chain, body)
        if not norm_first:
            add_layer_norm(chain)
    pooling.add_global_pool(chain)
    return x, chain


def add_block(chain, add_layer, width):
    """Add a layer with `add_layer`, then an activation, optionally with normalization and noise."""
    context = chain.context
    if context.sample_bool(0.5):
        _add_with_activation(chain, add_layer, width)
        if context.sample_bool(0.15):
            add_normalization(chain)
    else:
        add_layer(chain, width)
        if context.sample_bool(0.6):
            add_normalization(chain)
        activations.add_activation(chain)
    if context.sample_bool(0.2):
        noise.add_noise(chain)


def _add_with_activation(chain, add_layer, width):
    name = activations.choose_name(chain.context)
    add_layer(chain, width, name)
    activations.add_port_activation(chain, name)


def _build_sequence_input(context, data, length, token_probability):
    if not context.sample_bool(token_probability):
        x = data.generate_values((length, context.choose(3, 4)))
        return x, Chain(context, x.shape[1:])
    chain = Chain(context, (length,))
    recurrent.add_embedding(chain, context.choose(8, 12))
    return data.generate_tokens(length), chain


def _add_convolutions(chain):
    context = chain.context
    add_block(chain, kernels.add_convolution, context.choose(4, 6, 8))
    _maybe_add_branch(chain, _add_same_size_convolution)
    if min(chain.shape[:-1]) >= 4 and context.sample_bool(0.5):
        pooling.add_pool(chain)
    second_layer = context.choose("none", "convolution", "depthwise", "transposed")
    if second_layer == "convolution":
        add_block(chain, kernels.add_convolution, context.choose(4, 8))
    elif second_layer == "depthwise":
        kernels.add_depthwise(chain)
        activations.add_activation(chain)
    elif second_layer == "transposed":
        kernels.add_transposed(chain, 4)
        activations.add_activation(chain)
    if second_layer == "transposed" or context.sample_bool(0.3):
        pooling.add_global_pool(chain)
        return chain
    pooling.add_flatten(chain)
    if context.sample_bool(0.2):
        noise.add_dropout(chain)
    _add_with_activation(chain, kernels.add_dense, 12)
    return chain


def _add_same_size_convolution(chain, filters, activation=None):
    kernels.add_convolution(chain, filters, activation, keep_size=True)


def _maybe_add_branch(chain, add_layer):
    context = chain.context
    kind = context.choose("none", "none", "residual", "branches")
    left, right = chain.fork(), chain.fork()
    if kind == "residual":
        add_block(left, add_layer, chain.width)
        _add_residual(chain, left)
    elif kind == "branches":
        for branch in (left, right):
            _add_with_activation(branch, add_layer, 4)
        module = Branches(left.build_module(), right.build_module(), context.faults)
        block = KerasBranches(context, left.layers, right.layers, layers.Concatenate())
        chain.add(block, module, shape=(*chain.shape[:-1], 8))
        chain.channels_first = left.channels_first
        context.add_label("two branches")


def _add_residual(chain, body):
    context = chain.context
    if context.sample_bool(0.4):
        context.choose(noise.add_drop_path, noise.add_drop_path, noise.add_dropout)(body)
    body.set_layout(chain.channels_first)
    block = KerasBranches(context, [], body.layers, layers.Add())
    chain.add(block, Residual(body.build_module(), context.faults), shape=chain.shape)
    context.add_label("residual")
