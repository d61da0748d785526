"""Convert dense layers, embeddings and normalizations, which act on the feature axis."""

from parity.core.errors import UnconvertibleError
from parity.equivalents.converters.elementwise import append_activation, define_mask
from parity.equivalents.converters.interface import (
    Call,
    Chain,
    Converter,
    Step,
    format_call,
    get_option,
)
from parity.equivalents.converters.weights import create_weighted_step

KERNEL_ROLES = {"kernel": "weight", "bias": "bias"}
_AFFINE_ROLES = {"gamma": "weight", "beta": "bias"}


def _convert_dense(layer: Call, chain: Chain) -> None:
    chain.move_channels(first=False)
    units = layer.get_size("units")
    module = format_call(
        "nn.Linear", chain.tensor.features, units, bias=get_option(layer, "use_bias")
    )
    step = create_weighted_step(layer, module, KERNEL_ROLES)
    chain.append(step, (*chain.tensor.shape[:-1], units), keeps_mask=True)
    append_activation(layer, chain)


def _convert_embedding(layer: Call, chain: Chain) -> None:
    layer.ignore("input_length")
    size = layer.get_size("output_dim")
    # Only Keras 3 updates from a row for each occurrence, and only without a regularizer.
    is_sparse = not layer.is_keras_2 and not layer.is_given("embeddings_regularizer")
    module = format_call(
        "nn.Embedding", layer.get_code("input_dim"), size, sparse=is_sparse or None
    )
    values = None
    if layer.is_given("weights"):
        weights = layer.get_code("weights")
        is_array = any(value.kind == "array" for value in layer.list_values("weights"))
        matrix = weights[1:-1] if weights.startswith("[") else weights + "[0]" * (not is_array)
        values = f"partial(fill_, value={matrix})"
    step = create_weighted_step(layer, module, {"embeddings": "weight"}, values)
    holds_indices = chain.tensor.holds_indices
    if has_mask := layer.get_value("mask_zero"):
        if chain.rank > 1:
            raise UnconvertibleError("it masks tokens that have several axes")
        define_mask(chain, "0")
    if not holds_indices:
        chain.append(Step("Apply(torch.Tensor.long)", lambda x: f"{x}.long()"), keeps_mask=True)
    chain.append(step, (*chain.tensor.shape, size), keeps_mask=has_mask)


def _require_feature_axis(layer: Call, chain: Chain) -> None:
    if layer.get_value("axis") not in (-1, chain.rank, [-1], [chain.rank]):
        raise UnconvertibleError(f"{layer.name} normalizes another axis than the last")


def _require_no_mask(chain: Chain) -> None:
    if chain.tensor.mask and chain.rank > 1:
        raise UnconvertibleError("it leaves the masked steps out of its statistics")


def _convert_batch_normalization(layer: Call, chain: Chain) -> None:
    _require_feature_axis(layer, chain)
    _require_no_mask(chain)
    chain.move_channels(first=True)
    options = {name: get_option(layer, name) for name in ("momentum", "epsilon", "center", "scale")}
    module = format_call("torch_side.BatchNormalization", chain.tensor.features, **options)
    chain.append(create_weighted_step(layer, module, _AFFINE_ROLES))


def _convert_layer_normalization(layer: Call, chain: Chain) -> None:
    _require_feature_axis(layer, chain)
    chain.move_channels(first=False)
    options = {"eps": layer.get_code("epsilon"), "bias": get_option(layer, "center")}
    module = format_call("nn.LayerNorm", chain.tensor.features, **options)
    chain.append(create_weighted_step(layer, module, _AFFINE_ROLES), keeps_mask=True)


def _convert_rms_normalization(layer: Call, chain: Chain) -> None:
    _require_feature_axis(layer, chain)
    chain.move_channels(first=False)
    module = format_call("nn.RMSNorm", chain.tensor.features, eps=layer.get_code("epsilon"))
    chain.append(create_weighted_step(layer, module, {}))


def _convert_group_normalization(layer: Call, chain: Chain) -> None:
    _require_feature_axis(layer, chain)
    _require_no_mask(chain)
    chain.move_channels(first=True)
    features, groups = chain.tensor.features, layer.get_size("groups")
    if any(value.data == -1 for value in layer.list_values("groups")):
        layer.get_value("groups")
        groups = features
    module = format_call("nn.GroupNorm", groups, features, layer.get_code("epsilon"))
    chain.append(create_weighted_step(layer, module, _AFFINE_ROLES))


CONVERTERS: dict[str, Converter] = {
    "Dense": _convert_dense,
    "Embedding": _convert_embedding,
    "BatchNormalization": _convert_batch_normalization,
    "LayerNormalization": _convert_layer_normalization,
    "RMSNormalization": _convert_rms_normalization,
    "GroupNormalization": _convert_group_normalization,
}
