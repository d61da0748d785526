"""Convert activations, dropouts, noise and rescaling, which keep the shape of their input."""

from dataclasses import replace

from parity.core.errors import UnconvertibleError
from parity.equivalents.activations import ACTIVATIONS
from parity.equivalents.converters.interface import Call, Chain, Converter, Step, get_first_given
from parity.equivalents.converters.weights import create_weighted_step
from parity.equivalents.dropouts import NOISE_LAYERS
from parity.equivalents.observed import Value
from parity.equivalents.sizes import parenthesize

_KERAS_SLOPE = "0.2"
"""The slope of the activation `leaky_relu`. The layer `LeakyReLU` has 0.3."""
_IN_TORCH_NAMESPACE = ("tanh", "sigmoid")
_RUNTIME_ACTIVATIONS = (
    None, "linear", "relu", "leaky_relu", "elu", "selu", "gelu", "silu", "swish", "mish",
    "softplus", "softsign", "tanh",
)  # fmt: skip
"""The names that a port can look up in `ACTIVATIONS`. No loss or axis depends on them."""


def append_activation(layer: Call, chain: Chain, parameter: str = "activation") -> None:
    """Append the activation that is the argument `parameter` of `layer`."""
    values = layer.list_values(parameter)
    kinds = {value.kind for value in values}
    if not layer.is_given(parameter):
        return
    if kinds == {"layer"}:
        activation = layer.get_call(parameter)
        find_converter(activation.name)(activation, chain)
    elif kinds == {"api"} and len(values) == 1:
        layer.ignore(parameter)
        _append_named_activation(get_function_name(values[0]), chain, layer.is_keras_2)
    elif kinds == {"user"}:
        function = layer.get_code(parameter)
        chain.move_channels(first=False)
        chain.append(Step(f"Apply({function})"), keeps_mask=True)
    elif layer.is_literal(parameter) or any(v.data not in _RUNTIME_ACTIVATIONS for v in values):
        _append_named_activation(layer.get_value(parameter), chain, layer.is_keras_2)
    else:
        chain.append(Step(f"ACTIVATIONS[{layer.get_code(parameter)}]()"), keeps_mask=True)


def find_converter(name: str) -> Converter:
    if name not in CONVERTERS:
        raise UnconvertibleError(f"{name} is not an activation")
    return CONVERTERS[name]


def get_function_name(function: Value) -> str:
    return function.name.rpartition(".")[2].removesuffix("_v2")


def _append_named_activation(name: str | None, chain: Chain, is_keras_2: bool) -> None:
    if name in (None, "linear"):
        return
    name = {"ReLU": "relu", "LeakyReLU": "leaky_relu"}.get(name, name)
    if name not in ACTIVATIONS or (name == "hard_sigmoid" and is_keras_2):
        raise UnconvertibleError(f"the activation {name!r} has no converter")
    argument = _KERAS_SLOPE if name == "leaky_relu" else ""
    if name.endswith("softmax"):
        chain.move_channels(first=False)
        argument = "dim=-1"
    _append_function(name, chain, argument)


def _append_function(name: str, chain: Chain, argument: str = "") -> None:
    function, module = ACTIVATIONS[name]
    qualified = f"{'torch' if name in _IN_TORCH_NAMESPACE else 'F'}.{function}"
    suffix = f", {argument}" if argument else ""
    step = Step(f"nn.{module}({argument})", lambda x: f"{qualified}({x}{suffix})", activation=name)
    chain.append(step, keeps_mask=True)


def _convert_relu(layer: Call, chain: Chain) -> None:
    if layer.is_given("negative_slope"):
        _append_function("leaky_relu", chain, layer.get_code("negative_slope"))
    elif layer.is_given("max_value"):
        chain.append(Step(f"nn.Hardtanh(0, {layer.get_code('max_value')})"), keeps_mask=True)
    else:
        _append_function("relu", chain)


def _convert_leaky_relu(layer: Call, chain: Chain) -> None:
    names = ("alpha", "negative_slope") if layer.is_keras_2 else ("negative_slope", "alpha")
    _append_function("leaky_relu", chain, layer.get_code(get_first_given(layer, *names)))


def _convert_elu(layer: Call, chain: Chain) -> None:
    _append_function("elu", chain, layer.get_code("alpha") if layer.is_given("alpha") else "")


def _convert_softmax(layer: Call, chain: Chain) -> None:
    if chain.tensor.mask:
        raise UnconvertibleError("Softmax applies the mask of its input")
    chain.move_channels(first=False)
    axis = layer.get_value("axis")
    if not isinstance(axis, int):
        raise UnconvertibleError("Softmax has several axes")
    _append_function("softmax", chain, f"dim={axis}")
    if axis not in (-1, chain.rank):  # No loss of torch can take its logits.
        chain.steps[-1] = chain.steps[-1]._replace(activation="")


def _convert_prelu(layer: Call, chain: Chain) -> None:
    shared_axes = layer.get_value("shared_axes") or ()
    if sorted(shared_axes) != list(range(1, chain.rank)):
        raise UnconvertibleError("nn.PReLU shares its slopes over all axes but the channels")
    chain.move_channels(first=True)
    module = f"nn.PReLU({chain.tensor.features})"
    chain.append(create_weighted_step(layer, module, {"alpha": "weight"}), keeps_mask=True)


def _convert_dropout(layer: Call, chain: Chain) -> None:
    layer.ignore("seed")
    if layer.name.startswith("Spatial"):
        chain.move_channels(first=True)
    module = NOISE_LAYERS[layer.name].code.partition("(")[0]
    chain.append(Step(f"{module}({layer.get_code('rate')})"), keeps_mask=True)


def _convert_noise(layer: Call, chain: Chain) -> None:
    layer.ignore("seed")
    strength = layer.get_code(NOISE_LAYERS[layer.name].option)
    chain.append(Step(f"{layer.name}({strength})"), keeps_mask=True)


def _convert_rescaling(layer: Call, chain: Chain) -> None:
    scale = layer.get_code("scale")
    offset = layer.get_code("offset") if layer.is_given("offset") else None
    values = [*layer.list_values("scale"), *layer.list_values("offset")]
    if any(isinstance(value.data, list | tuple) for value in values):
        raise UnconvertibleError("it has a scale or an offset for each channel")
    shift = f" + {parenthesize(offset)}" if offset else ""
    module = f"Rescale({scale}, {offset})" if offset else f"Rescale({scale})"
    chain.append(Step(module, lambda x: f"({x} * {parenthesize(scale)}{shift})"), keeps_mask=True)


def define_mask(chain: Chain, padding_value: str) -> None:
    """Give the tensor a mask that is `False` at the steps that are all `padding_value`."""
    chain.move_channels(first=False)
    reduction = ".any(-1)" if chain.rank > 1 else ""
    step = Step(
        f"PaddingMask({padding_value})",
        lambda x: f"({x} != {parenthesize(padding_value)}){reduction}",
        defines_mask=True,
    )
    chain.steps.append(step)
    chain.tensor = replace(chain.tensor, mask=chain.mask_name)


def _convert_masking(layer: Call, chain: Chain) -> None:
    if chain.rank != 2:
        raise UnconvertibleError("Masking has a converter only for sequences of vectors")
    value = layer.get_code("mask_value")
    define_mask(chain, value)
    if value not in ("0", "0.0", "0."):
        mask = chain.mask_name
        step = Step("ZeroMasked()", lambda x: f"({x} * {mask}[..., None])", reads_mask=mask)
        chain.append(step, keeps_mask=True)


CONVERTERS: dict[str, Converter] = {
    "Activation": append_activation,
    "ReLU": _convert_relu,
    "LeakyReLU": _convert_leaky_relu,
    "ELU": _convert_elu,
    "Softmax": _convert_softmax,
    "PReLU": _convert_prelu,
    "Dropout": _convert_dropout,
    "AlphaDropout": _convert_dropout,
    "SpatialDropout1D": _convert_dropout,
    "SpatialDropout2D": _convert_dropout,
    "SpatialDropout3D": _convert_dropout,
    "GaussianNoise": _convert_noise,
    "GaussianDropout": _convert_noise,
    "Rescaling": _convert_rescaling,
    "Masking": _convert_masking,
    "Identity": lambda layer, chain: None,
    "InputLayer": lambda layer, chain: None,
}
