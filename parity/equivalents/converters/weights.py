"""Convert the initializers, regularizers and `trainable` of a layer's weights."""

import re
from collections.abc import Mapping

from parity.core.errors import UnconvertibleError
from parity.equivalents.converters.interface import Call, Step, format_call, get_first_given

_FAN_INITIALIZERS = {
    "glorotuniform": "nn.init.xavier_uniform_",
    "glorotnormal": 'partial(variance_scaling_, mode="fan_avg")',
    "heuniform": "nn.init.kaiming_uniform_",
    "henormal": "partial(variance_scaling_, scale=2.0)",
    "lecununiform": 'partial(variance_scaling_, distribution="uniform")',
    "lecunnormal": "variance_scaling_",
}
_INITIALIZERS = {
    **_FAN_INITIALIZERS,
    "zeros": "nn.init.zeros_",
    "ones": "nn.init.ones_",
    "orthogonal": "nn.init.orthogonal_",
    "randomuniform": "partial(nn.init.uniform_, a=-0.05, b=0.05)",
    "randomnormal": "partial(nn.init.normal_, std=0.05)",
    "truncatednormal": "truncated_normal_",
    "variancescaling": "variance_scaling_",
}
_ALIASES = {"uniform": "randomuniform", "normal": "randomnormal", "zero": "zeros", "one": "ones"}
_PARAMETERIZED = {
    "constant": ("fill_", {"value": "value"}),
    "orthogonal": ("nn.init.orthogonal_", {"gain": "gain"}),
    "randomuniform": ("nn.init.uniform_", {"a": "minval", "b": "maxval"}),
    "randomnormal": ("nn.init.normal_", {"mean": "mean", "std": "stddev"}),
    "truncatednormal": ("truncated_normal_", {"mean": "mean", "std": "stddev"}),
    "variancescaling": (
        "variance_scaling_",
        {"scale": "scale", "mode": "mode", "distribution": "distribution"},
    ),
}
"""The torch function of each initializer that has arguments, and Keras's name for each."""
_DEFAULT_INITIALIZERS = {
    "kernel": "glorotuniform",
    "depthwise": "glorotuniform",
    "pointwise": "glorotuniform",
    "recurrent": "orthogonal",
    "embeddings": "randomuniform",
    "gamma": "ones",
}
_FAN_ROLES = ("kernel", "pointwise", "recurrent")
"""The weights that have the same fans in torch's layout as in Keras's."""
_PENALTIES = {"l1": ("l1",), "l2": ("l2",), "l1l2": ("l1", "l2")}
_DEFAULT_PENALTY = 0.01


def convert_initializer(call: Call) -> str:
    """Return a function that initializes a tensor in place, for a `keras.initializers` call."""
    name = _normalize_name(call.name)
    call.ignore("seed")
    if name in _PARAMETERIZED:
        function, parameters = _PARAMETERIZED[name]
        options = {torch: call.get_code(keras) for torch, keras in parameters.items()}
        return format_call("partial", function, **options)
    return _find_initializer(name)


def convert_regularizer(call: Call) -> str:
    """Return a function from a weight to its penalty, for a `keras.regularizers` call."""
    parameters = _PENALTIES.get(_normalize_name(call.name))
    if parameters is None:
        raise UnconvertibleError(f"the regularizer {call.name} has no converter")
    names = {name: get_first_given(call, name, "l") for name in parameters}
    return format_call("Penalty", **{name: call.get_code(given) for name, given in names.items()})


def create_weighted_step(
    layer: Call,
    module: str,
    roles: Mapping[str, str],
    initial_values: str | None = None,
) -> Step:
    """Return the step for `module`, with what `layer` specifies for its weights.

    `roles` maps the prefixes of Keras's arguments, such as `kernel`, to torch's parameter names.
    """
    initializers = {"weight": initial_values} if initial_values else {}
    penalties = {}
    for role, parameter in roles.items():
        if initializer := _get_initializer(layer, role):
            initializers.setdefault(parameter, initializer)
        if layer.is_given(f"{role}_regularizer"):
            penalties[parameter] = _get_penalty(layer, f"{role}_regularizer")
    if penalties:
        module = format_call("regularize", module, **penalties)
    if layer.is_given("trainable") and layer.get_code("trainable") != "True":
        module = format_call("set_trainable", module, layer.get_code("trainable"))
    arguments = ", ".join(f"{name}={code}" for name, code in initializers.items())
    return Step(module, has_weights=True, initializers=arguments)


def _get_initializer(layer: Call, role: str) -> str | None:
    """Return the code of the initializer of `role`, or `None` for Keras's default."""
    parameter = f"{role}_initializer"
    if not layer.is_given(parameter):
        return None
    values = layer.list_values(parameter)
    if values and all(value.kind == "initializer" for value in values):
        names = {_normalize_name(value.name.rpartition(".")[2]) for value in values}
        code = layer.get_code(parameter)
        if role != "embeddings" and any(
            len(value.data or ()) > (role == "bias") for value in values
        ):
            raise UnconvertibleError(f"{parameter} has an array in the layout of Keras's weight")
    else:
        name = _normalize_name(str(layer.get_value(parameter)))
        if name == _DEFAULT_INITIALIZERS.get(role, "zeros"):
            return None
        names, code = {name}, _find_initializer(name)
    if role in _FAN_ROLES or not names & {*_FAN_INITIALIZERS, "variancescaling", "orthogonal"}:
        return code
    if role == "embeddings":
        return f"partial(initialize_transposed_, initializer={code})"
    raise UnconvertibleError(f"{parameter} depends on the layout of {layer.name}'s weight")


def _get_penalty(layer: Call, parameter: str) -> str:
    values = layer.list_values(parameter)
    if not any(isinstance(value.data, str) for value in values):
        return layer.get_code(parameter)
    name = _normalize_name(layer.get_value(parameter))
    if name not in ("l1", "l2"):  # The factors of "l1_l2" depend on the Keras release.
        raise UnconvertibleError(f"the regularizer {name!r} has no converter")
    return f"Penalty({name}={_DEFAULT_PENALTY})"


def _find_initializer(name: str) -> str:
    if name not in _INITIALIZERS:
        raise UnconvertibleError(f"the initializer {name!r} has no converter")
    return _INITIALIZERS[name]


def _normalize_name(name: str) -> str:
    name = re.sub("_|initializer$", "", name.lower())
    return _ALIASES.get(name, name)
