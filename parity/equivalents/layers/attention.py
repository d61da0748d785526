"""The rule for multi-head attention, which Keras builds from four dense layers."""

from collections.abc import Sequence

import numpy as np

from parity.core.arrays import Shape
from parity.equivalents.descriptions import LayerCall, TorchModule
from parity.equivalents.initializers import ZEROS, Initializer, glorot_uniform
from parity.equivalents.layers.rule import LayerRule, Option, Tensors

_PROJECTIONS = ("query", "key", "value", "attention_output")
"""The names of the four sublayers of Keras's `MultiHeadAttention`."""
_KERNELS = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight", "out_proj.weight")


def _select_projections(
    module: TorchModule, first: LayerCall, unpaired: Sequence[LayerCall]
) -> list[LayerCall]:
    parent = first.name.removesuffix("/query")
    by_name = {call.name: call for call in unpaired}
    names = [f"{parent}/{projection}" for projection in _PROJECTIONS]
    return [by_name[name] for name in names] if by_name.keys() >= set(names) else []


def _arrange_weights(rule: LayerRule, module: TorchModule, layers: Sequence[Tensors]) -> Tensors:
    *inputs, output = layers
    kernels = [layer["kernel"].reshape(len(layer["kernel"]), -1).T for layer in inputs]
    tensors = {"out_proj.weight": output["kernel"].reshape(-1, output["kernel"].shape[-1]).T}
    if len({kernel.shape[1] for kernel in kernels}) == 1:
        tensors["in_proj_weight"] = np.concatenate(kernels)
    else:
        for letter, kernel in zip("qkv", kernels, strict=True):
            tensors[f"{letter}_proj_weight"] = kernel
    if "bias" in output:
        tensors["in_proj_bias"] = np.concatenate([layer["bias"].ravel() for layer in inputs])
        tensors["out_proj.bias"] = output["bias"]
    return tensors


def _get_initializers(module: TorchModule) -> dict[str, Initializer]:
    """Return Keras's default initializers for `module`, with fans computed per projection."""
    width = module.options["embed_dim"]
    initializers = {"in_proj_bias": ZEROS, "out_proj.bias": ZEROS}
    for role, shape in module.shapes.items():
        if role in _KERNELS:
            initializers[role] = glorot_uniform(shape[1], width)
    return initializers


def _get_head_shape(query: LayerCall) -> Shape:
    return tuple(query.config["output_shape"][-2:])


RULES = (
    LayerRule(
        keras=("EinsumDense",),
        torch=("MultiheadAttention",),
        weights={},
        initializers=_get_initializers,
        options=(
            Option("num_heads", lambda query: _get_head_shape(query)[0], "heads"),
            Option("head_dim", lambda query: _get_head_shape(query)[1], None),
        ),
        arrange=_arrange_weights,
        layers=_select_projections,
        inputs=3,
    ),
)
