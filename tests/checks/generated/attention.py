"""Self-attention, implemented with `nn.MultiheadAttention` or four `nn.Linear` modules."""

import numpy as np
import torch
from keras import layers
from torch import nn
from torch.nn import functional

from tests.checks.generated import kernels
from tests.checks.generated.chains import Block


class KerasSelfAttention(Block):
    def __init__(self, context, attention, causal):
        super().__init__(context)
        self.attention, self.causal = attention, causal

    def call(self, x):
        return self.attention(x, x, use_causal_mask=self.causal)


class PackedAttention(nn.Module):
    def __init__(self, width, heads, rate, causal, need_weights):
        super().__init__()
        self.attention = nn.MultiheadAttention(width, heads, rate, batch_first=True)
        self.causal, self.need_weights = causal, need_weights

    def forward(self, x):
        mask = _build_causal_mask(x.shape[1]) if self.causal else None
        return self.attention(x, x, x, attn_mask=mask, need_weights=self.need_weights)[0]


class FourLinears(nn.Module):
    def __init__(self, width, heads, head_width, rate, causal, fused):
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(width, heads * head_width) for _ in range(3))
        self.out = nn.Linear(heads * head_width, width)
        self.num_heads, self.dropout, self.causal, self.fused = heads, rate, causal, fused
        self.scale = head_width**-0.5

    def forward(self, x):
        query, key, value = (
            linear(x).unflatten(-1, (self.num_heads, -1)).transpose(1, 2)
            for linear in (self.query, self.key, self.value)
        )
        if self.fused:
            rate = self.dropout if self.training else 0.0
            mixed = functional.scaled_dot_product_attention(
                query, key, value, dropout_p=rate, is_causal=self.causal, scale=self.scale
            )
        else:
            scores = query @ key.transpose(-1, -2) * self.scale
            if self.causal:
                scores = scores.masked_fill(_build_causal_mask(x.shape[1]), float("-inf"))
            weights = scores.softmax(-1)
            if self.dropout:
                weights = functional.dropout(weights, self.dropout, self.training)
            mixed = weights @ value
        return self.out(mixed.transpose(1, 2).flatten(2))


def add_self_attention(chain):
    context, width = chain.context, chain.width
    chain.set_layout(channels_first=False)
    variant = context.choose("module", "module", "by hand", "fused")
    heads, rate, causal = (
        context.choose(1, 2, 2, 4),
        context.choose(0.0, 0.0, 0.1, 0.2),
        context.sample_bool(0.3),
    )
    head_width = width // heads if variant == "module" else context.choose(4, 6, 8)
    initializer = context.choose("glorot_uniform", "glorot_uniform", "he_normal")
    layer = layers.MultiHeadAttention(
        heads, head_width, dropout=rate, kernel_initializer=initializer
    )
    if variant == "module":
        module = PackedAttention(width, heads, rate, causal, need_weights=context.sample_bool(0.5))
        core, out = module.attention, module.attention.out_proj
        _set_up_packed_projection(context, layer, core, initializer)
    else:
        module = core = FourLinears(width, heads, head_width, rate, causal, variant == "fused")
        out = module.out
        for name in ("query", "key", "value"):
            _set_up_projection(context, layer, f"{name}_dense", getattr(module, name), initializer)
        context.faults.register_override("forward", "scores not scaled", module, "scale", 1.0)
    _set_up_projection(context, layer, "output_dense", out, initializer)

    context.faults.register_override(
        "forward", "other heads", core, "num_heads", 1 if heads > 1 else 2
    )
    if causal:
        context.faults.register_override("forward", "causal mask left out", module, "causal", False)
    if rate:
        context.faults.register_override(
            "randomness", "attention dropout left out", core, "dropout", 0.0
        )
        context.faults.register_override(
            "randomness", "attention dropout doubled", core, "dropout", 2 * rate
        )
        context.traits.add("noise")
    context.add_label(f"attention({variant}{', causal' * causal}{', dropout' * (rate > 0)})")
    chain.add(KerasSelfAttention(context, layer, causal), module, shape=chain.shape)


def _build_causal_mask(length):
    return torch.ones(length, length, dtype=torch.bool).triu(1)


def _set_up_projection(context, layer, name, linear, initializer):
    fan_in, fan_out = linear.in_features, linear.out_features
    kernels.initialize_weight(context, linear.weight, initializer, fan_in, fan_out)
    nn.init.zeros_(linear.bias)
    context.weight_links += [
        (linear.weight, lambda: getattr(layer, name).kernel.numpy().reshape(fan_in, fan_out).T),
        (linear.bias, lambda: getattr(layer, name).bias.numpy().ravel()),
    ]


def _set_up_packed_projection(context, layer, module, initializer):
    width = module.embed_dim
    kernels.initialize_weight(context, module.in_proj_weight, initializer, width, width)
    nn.init.zeros_(module.in_proj_bias)

    def get_packed_weights(name):
        parts = (layer.query_dense, layer.key_dense, layer.value_dense)
        arrays = [getattr(part, name).numpy().reshape(-1, width).T for part in parts]
        return np.concatenate(arrays).squeeze()

    context.weight_links += [
        (module.in_proj_weight, lambda: get_packed_weights("kernel")),
        (module.in_proj_bias, lambda: get_packed_weights("bias")),
    ]
    context.traits.add("regrouped")
