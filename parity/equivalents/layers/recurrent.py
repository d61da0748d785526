"""Rules for recurrent layers. One torch module may implement a bidirectional Keras stack."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from parity.core.arrays import Array
from parity.equivalents.activations import ACTIVATIONS
from parity.equivalents.descriptions import LayerCall, TorchModule
from parity.equivalents.initializers import ZEROS, Initializer, constant, glorot_uniform, orthogonal
from parity.equivalents.layers.rule import LayerRule, Option, Tensors

FORGET_BIAS = constant(0.0, 1.0, 0.0, 0.0)
"""The LSTM bias initializer. Both frameworks order the gates input, forget, cell, output."""
_STANDARD_ROLE = re.compile(r"((?:weight|bias)_(?:ih|hh))(?:_l\d+(?:_reverse)?)?")
"""Matches a recurrent tensor's name. Group 1 omits the depth and direction suffixes."""

KERAS_2_HARD_SIGMOID_NAME = "keras_2_hard_sigmoid"
CELL_ACTIVATIONS = {
    name: "silu" if name == "swish" else name
    for name in ("linear", *ACTIVATIONS, KERAS_2_HARD_SIGMOID_NAME)
    if not name.endswith("softmax")
}
"""Maps each elementwise activation of `torch_side`'s recurrent modules to its canonical name."""

_KINDS = ("LSTM", "GRU", "SimpleRNN")
_GATES = {"activation": "tanh", "recurrent_activation": "sigmoid"}
_DEFAULT_ARGUMENTS = {
    **_GATES,
    "bias": True,
    "dropout": 0.0,
    "recurrent_dropout": 0.0,
    "bidirectional": False,
    "dropout_per_step": False,
}
"""The keyword arguments of `torch_side`'s recurrent modules."""


def has_keras_options(module: TorchModule) -> bool:
    """Return whether `module` is a `torch_side.LSTM`, `GRU` or `SimpleRNN`."""
    return "dropout_per_step" in module.options


def is_bidirectional(call: LayerCall) -> bool:
    return "backward_kernel" in call.weights


def has_dropout_per_step(call: LayerCall) -> bool:
    """Return whether `call` samples new dropout masks at each time step, if it runs in a graph.

    Keras 2 does: its mask cache has no entry for the body of a `tf.while_loop`.
    """
    config = call.config
    return call.kind in _KINDS and bool(config.get("is_keras_2")) and not config["unroll"]


def uses_keras_2_fused_kernel(call: LayerCall) -> bool:
    """Return whether `call` applies one dropout mask to its whole input, before its loop."""
    config = call.config
    if call.kind not in ("LSTM", "GRU") or not config.get("is_keras_2") or "cell" in config:
        return False
    required = {**_GATES, "reset_after": True, "use_bias": True, "unroll": False}
    has_required = all(config.get(name, value) == value for name, value in required.items())
    return has_required and not config["recurrent_dropout"]


def get_cell_activations(call: LayerCall) -> dict[str, str | None]:
    """Map the activation options of `call` to `torch_side`'s names, or to `None` if it has none."""
    names = dict(CELL_ACTIVATIONS)
    if call.config.get("is_keras_2"):
        names["hard_sigmoid"] = KERAS_2_HARD_SIGMOID_NAME
    return {option: names.get(call.config[option]) for option in _GATES if option in call.config}


def get_module_arguments(call: LayerCall) -> dict[str, Any] | None:
    """Return the non-default keyword arguments of the `torch_side` module that equals `call`.

    The module's class is `call.kind`. Return `None` if it lacks an activation or `reset_after`.
    """
    config = call.config
    activations = get_cell_activations(call)
    if None in activations.values() or not config.get("reset_after", True):
        return None
    has_dropout = bool(config["dropout"] or config["recurrent_dropout"])
    arguments = {
        **activations,
        "bias": bool(config["use_bias"]),
        "dropout": config["dropout"],
        "recurrent_dropout": config["recurrent_dropout"],
        "bidirectional": is_bidirectional(call),
        "dropout_per_step": has_dropout and has_dropout_per_step(call),
    }
    return _omit_defaults(arguments)


def format_arguments(input_size: int | str, hidden_size: int, options: Mapping[str, Any]) -> str:
    """Return the argument list of a `torch_side` recurrent module that has `options`."""
    keywords = (f"{name}={value!r}" for name, value in _omit_defaults(options).items())
    return ", ".join([str(input_size), str(hidden_size), *keywords])


def format_module(call: LayerCall) -> str | None:
    """Return the code that builds the `torch_side` module for `call`, or `None` if none exists."""
    arguments = get_module_arguments(call)
    if arguments is None:
        return None
    input_size = "input_size" if call.input is None else call.input.shape[-1]
    argument_list = format_arguments(input_size, call.config["units"], arguments)
    return f"torch_side.{call.kind}({argument_list})"


def format_masked_call(call: LayerCall) -> str:
    """Return the code that runs `call` with its mask, or "" if no `torch_side` module equals it."""
    module = format_module(call) if call.kind in _KINDS else None
    if module is None:
        return ""
    return (
        f"self.rnn = {module}\n"
        "output, state = self.rnn(x, mask=mask)  # mask is (batch, time), False at masked steps"
    )


def _omit_defaults(options: Mapping[str, Any]) -> dict[str, Any]:
    defaults = _DEFAULT_ARGUMENTS.items()
    return {name: options[name] for name, value in defaults if options.get(name, value) != value}


def get_required_options(rule: LayerRule, module: TorchModule, call: LayerCall) -> dict[str, Any]:
    """Return `rule.required`, adjusted to the activations that the recurrent `module` offers."""
    if has_keras_options(module):
        return {name: value for name, value in rule.required.items() if name not in _GATES}
    if call.kind == "SimpleRNN" and call.config["activation"] not in ("tanh", "relu"):
        return {"activation": module.options["nonlinearity"]}
    return dict(rule.required)


def is_second_bias(role: str) -> bool:
    """Return whether `role` is torch's second bias, which in Keras only a GRU has."""
    return role.startswith("bias_hh")


def select_keras_output(module: TorchModule, call: LayerCall, outputs: Sequence[Array]) -> Array:
    """Return the sequence in `outputs` if `call` has `return_sequences`, else the last state."""
    if call.config["return_sequences"]:
        return outputs[0]
    return get_last_layer_state(module, outputs[1])


def get_last_layer_state(module: TorchModule, states: Array) -> Array:
    """Return the last layer of `states` (`h` or `c`), concatenated as in `Bidirectional`."""
    directions = 2 if module.options["bidirectional"] else 1
    return np.concatenate(states[-directions:], axis=-1)


def _get_stack(
    module: TorchModule, first: LayerCall, calls: Sequence[LayerCall]
) -> list[LayerCall]:
    later = [call for call in calls[calls.index(first) :] if call.kind == first.kind]
    depth = module.options["num_layers"]
    return later[:depth] if len(later) >= depth else []


def _arrange_weights(rule: LayerRule, module: TorchModule, layers: Sequence[Tensors]) -> Tensors:
    tensors = {}
    for depth, weights in enumerate(layers):
        for role, array in weights.items():
            suffix = f"_l{depth}_reverse" if role.startswith("backward_") else f"_l{depth}"
            name = rule.weights[role.removeprefix("backward_")] + suffix
            if rule.name == "GRU":  # Keras's gates are update, reset, new. torch's reset is first.
                update, reset, new = np.split(array, 3, axis=-1)
                array = np.concatenate([reset, update, new], axis=-1)
            if name.startswith("bias") and array.ndim == 2:
                tensors[name] = array[0]
                tensors[f"bias_hh{suffix}"] = array[1]
            else:
                tensors[name] = array.T
    return tensors


def _get_initializers(module: TorchModule) -> dict[str, Initializer]:
    initializers = {}
    for role, shape in module.shapes.items():
        match = _STANDARD_ROLE.fullmatch(role)
        if match is None:
            continue
        if match[1] == "weight_ih":
            initializers[role] = glorot_uniform(*shape)
        elif match[1] == "weight_hh":
            initializers[role] = orthogonal(*shape)
        elif match[1] == "bias_ih" and module.kind in ("LSTM", "LSTMCell"):
            initializers[role] = FORGET_BIAS
        else:
            initializers[role] = ZEROS
    return initializers


def _create_rule(keras: str, torch: str, *options: Option, **required: Any) -> LayerRule:
    return LayerRule(
        keras=(keras,),
        torch=(torch,),
        weights={"kernel": "weight_ih", "recurrent_kernel": "weight_hh", "bias": "bias_ih"},
        initializers=_get_initializers,
        options=options,
        arrange=_arrange_weights,
        layers=_get_stack,
        required=required,
        is_recurrent=True,
    )


_NONLINEARITY = (
    Option("nonlinearity", "activation"),
    Option("mode", lambda call: f"RNN_{call.config['activation'].upper()}", None),
)

RULES = (
    _create_rule("LSTM", "LSTM", **_GATES),
    _create_rule("GRU", "GRU", reset_after=True, **_GATES),
    _create_rule("SimpleRNN", "RNN", *_NONLINEARITY),
    # A cell runs once for each time step, so no call of it corresponds to a Keras layer's.
    *(
        LayerRule(keras=(), torch=(cell,), weights={}, initializers=_get_initializers)
        for cell in ("LSTMCell", "GRUCell", "RNNCell")
    ),
)
