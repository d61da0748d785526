"""Convert recurrent layers, to torch's own modules where those have the layer's options."""

from parity.core.errors import UnconvertibleError
from parity.equivalents.converters.elementwise import get_function_name
from parity.equivalents.converters.interface import (
    Call,
    Chain,
    Converter,
    Step,
    format_call,
    get_wrapped_layer,
)
from parity.equivalents.converters.weights import create_weighted_step
from parity.equivalents.layers import find_keras_rule
from parity.equivalents.layers.recurrent import CELL_ACTIVATIONS, KERAS_2_HARD_SIGMOID_NAME
from parity.equivalents.sizes import UNKNOWN

_ROLES = {"kernel": "weight_ih", "recurrent": "weight_hh", "bias": "bias_ih"}
_ACTIVATIONS = {"activation": "tanh", "recurrent_activation": "sigmoid"}


def _convert_recurrent(layer: Call, chain: Chain, is_bidirectional: bool = False) -> None:
    rule = find_keras_rule(layer.name)
    if rule is None or not rule.is_recurrent:
        raise UnconvertibleError(f"Bidirectional({layer.name}) has no converter")
    layer.ignore("unroll", "use_cudnn", "seed")
    chain.move_channels(first=False)
    tensor, units = chain.tensor, layer.get_size("units")
    options = {name: _get_activation(layer, name) for name in _ACTIVATIONS}
    options |= {name: _get_rate(layer, name) for name in ("dropout", "recurrent_dropout")}
    if layer.is_keras_2 and (options["dropout"] or options["recurrent_dropout"]):
        options["dropout_per_step"] = None if layer.get_value("unroll") else "True"
    shared = {
        "bias": layer.get_code("use_bias") if layer.is_given("use_bias") else None,
        "bidirectional": is_bidirectional or None,
    }
    if tensor.mask or any(options.values()):
        module = format_call(
            f"torch_side.{layer.name}", tensor.features, units, **options, **shared
        )
    else:
        module = format_call(f"nn.{rule.name}", tensor.features, units, batch_first=True, **shared)
        if layer.name != "GRU":
            module = f"freeze_second_bias({module})"
    roles = _ROLES | {"bias": "bias"} if layer.name == "GRU" else _ROLES  # A GRU trains both.
    step = create_weighted_step(layer, module, roles)
    if f"{roles['bias']}=" in step.initializers:
        raise UnconvertibleError("the bias_initializer of a recurrent layer has no converter")
    length = tensor.shape[0] if chain.rank > 1 else UNKNOWN
    features = units * (1 + is_bidirectional)
    chain.append(step._replace(reads_mask=tensor.mask), [length, features], keeps_mask=True)
    _append_output_selection(layer, chain)


def _get_activation(layer: Call, parameter: str) -> str | None:
    """Return the code of an activation, unless torch's modules have that one."""
    if layer.name == "SimpleRNN" and parameter != "activation":
        return None
    renamed = {"hard_sigmoid": KERAS_2_HARD_SIGMOID_NAME} if layer.is_keras_2 else {}
    values = layer.list_values(parameter)
    if len(values) == 1 and values[0].kind == "api":
        layer.ignore(parameter)
        name = get_function_name(values[0])
    elif not layer.is_literal(parameter) and all(
        value.kind == "constant" and value.data in CELL_ACTIVATIONS.keys() - renamed.keys()
        for value in values
    ):
        return layer.get_code(parameter)
    else:
        name = layer.get_value(parameter) or "linear"
    if name not in CELL_ACTIVATIONS:
        raise UnconvertibleError(f"{parameter}={name!r} of {layer.name} has no converter")
    return None if name == _ACTIVATIONS[parameter] else f'"{renamed.get(name, name)}"'


def _get_rate(layer: Call, parameter: str) -> str | None:
    is_zero = layer.is_literal(parameter) and not layer.get_value(parameter)
    return None if is_zero else layer.get_code(parameter)


def _append_output_selection(layer: Call, chain: Chain) -> None:
    all_steps = Step("AllSteps()", lambda x: f"{x}[0]")
    last_state = Step("LastState()", lambda x: f"get_last_state({x})")
    values = layer.list_values("return_sequences")
    # A loop over layers ends with the value that the next layer sees.
    returns_sequences = bool(values[-1].data) if values else True
    step = all_steps if returns_sequences else last_state
    condition = layer.get_code("return_sequences")
    if not layer.is_literal("return_sequences"):
        step = Step(f"AllSteps() if {condition} else LastState()")
    shape = chain.tensor.shape if returns_sequences else chain.tensor.shape[-1:]
    chain.append(step, shape, keeps_mask=returns_sequences)


def _convert_bidirectional(layer: Call, chain: Chain) -> None:
    _convert_recurrent(get_wrapped_layer(layer), chain, is_bidirectional=True)


CONVERTERS: dict[str, Converter] = {
    "LSTM": _convert_recurrent,
    "GRU": _convert_recurrent,
    "SimpleRNN": _convert_recurrent,
    "Bidirectional": _convert_bidirectional,
}
