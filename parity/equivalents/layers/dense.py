"""Rules for dense layers, embeddings and PReLU."""

from collections.abc import Sequence

from parity.equivalents.descriptions import TorchModule
from parity.equivalents.initializers import ZEROS, Initializer, glorot_uniform, uniform
from parity.equivalents.layers.rule import LayerRule, Tensors, rename_weights


def _as_matrix(rule: LayerRule, module: TorchModule, layers: Sequence[Tensors]) -> Tensors:
    named = rename_weights(rule, module, layers)
    tensors: Tensors = {name: array.ravel() for name, array in named.items()}
    kernel = layers[0]["kernel"]
    inputs = len(kernel)
    # Attention's projections have an axis for the heads, which counts as inputs in the last one.
    outputs, module_inputs = module.shapes["weight"]
    if kernel.ndim > 2 and kernel.shape[-1] == outputs and kernel.size == outputs * module_inputs:
        inputs = module_inputs
    tensors["weight"] = kernel.reshape(inputs, -1).T
    return tensors


def _arrange_slopes(rule: LayerRule, module: TorchModule, layers: Sequence[Tensors]) -> Tensors:
    alpha = layers[0]["alpha"]
    return {"weight": alpha.ravel() if alpha.size in alpha.shape else alpha}


def _get_dense_initializers(module: TorchModule) -> dict[str, Initializer]:
    initializers = {"bias": ZEROS}
    kernel_shape = module.shapes.get("weight", ())
    if len(kernel_shape) == 2:
        initializers["weight"] = glorot_uniform(*kernel_shape)
    return initializers


def _get_embedding_defaults(module: TorchModule) -> dict[str, Initializer]:
    return {"weight": uniform(-0.05, 0.05)}


RULES = (
    LayerRule(
        keras=("Dense", "EinsumDense"),
        torch=("Linear",),
        weights={"kernel": "weight"},
        initializers=_get_dense_initializers,
        arrange=_as_matrix,
    ),
    LayerRule(
        keras=("Embedding",),
        torch=("Embedding",),
        weights={"embeddings": "weight"},
        initializers=_get_embedding_defaults,
    ),
    # It fuses an Embedding with pooling, so its output matches no Keras layer with weights.
    LayerRule(keras=(), torch=("EmbeddingBag",), weights={}, initializers=_get_embedding_defaults),
    LayerRule(
        keras=("PReLU",),
        torch=("PReLU",),
        weights={"alpha": "weight"},
        initializers=lambda module: {"weight": ZEROS},
        arrange=_arrange_slopes,
    ),
)
