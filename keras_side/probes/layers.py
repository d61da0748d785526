"""Describe a model's layers and weights by path, with their settings as built-in types."""

import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from keras_side.library import IS_KERAS_2, keras
from parity.core.arrays import Shape
from parity.equivalents import initializers
from parity.equivalents.activations import ACTIVATION_LAYERS
from parity.equivalents.descriptions import CUSTOM_LAYER, get_qualified_name
from parity.equivalents.layers import RULES, find_keras_rule
from parity.equivalents.layers.recurrent import FORGET_BIAS
from parity.protocol.keras_records import KerasWeight, Regularizer

_RECURRENT = ("LSTM", "GRU", "SimpleRNN", "RNN")
_WRAPPERS = ("Bidirectional", "TimeDistributed")
_CELLS = {"LSTMCell": "LSTM", "GRUCell": "GRU", "SimpleRNNCell": "SimpleRNN"}
_MASK_USERS = (*_RECURRENT, "Activation", "GlobalAveragePooling1D", "Attention", CUSTOM_LAYER)
_ARGUMENT_PREFIX = {
    "recurrent_kernel": "recurrent",
    "depthwise_kernel": "depthwise",
    "pointwise_kernel": "pointwise",
}


@dataclass(frozen=True, eq=False)
class Leaf:
    """A layer that computes an output, as opposed to a container of other layers."""

    name: str
    layer: Any
    inner: Any
    """The wrapped layer if `layer` is a wrapper such as `Bidirectional`, otherwise `layer`."""
    kind: str
    config: dict[str, Any]
    weights: dict[str, int]
    """Each weight's index in `model.weights`, by its role, such as "kernel"."""

    @property
    def applies_activation(self) -> bool:
        """Whether the layer applies an activation after its weights, as `Dense` does."""
        has_activation = self.config.get("activation") not in (None, "linear")
        is_recurrent = hasattr(self.inner, "cell")
        if is_recurrent or _is_registered(self.kind):
            return False
        return has_activation and bool(self.weights)

    @property
    def uses_mask(self) -> bool:
        return self.kind in _MASK_USERS


def list_leaves(model: Any) -> list[Leaf]:
    indices = {id(variable): index for index, variable in enumerate(model.weights)}
    leaves_by_id: dict[int, Leaf] = {}
    names = set()
    for path, layer in _walk_layers(model, ""):
        if id(layer) not in leaves_by_id:
            name = f"{path}#{len(leaves_by_id)}" if path in names else path
            names.add(name)
            leaves_by_id[id(layer)] = _create_leaf(name, layer, indices)
    return list(leaves_by_id.values())


def has_call(model: Any) -> bool:
    """Return whether `model` defines `call`. A GAN may override only `train_step`."""
    return type(model).call is not keras.Model.call


def get_kind(instance: Any, library: Any = keras.layers) -> str:
    """Return the name of the nearest registered or `library` class of `instance`."""
    for cls in type(instance).__mro__:
        if find_keras_rule(get_qualified_name(cls)):
            return get_qualified_name(cls)
        if cls is not keras.layers.Layer and getattr(library, cls.__name__, None) is cls:
            return str(cls.__name__)
    return CUSTOM_LAYER


def describe_weights(model: Any, leaves: list[Leaf], trained: set[int]) -> list[KerasWeight]:
    described = {}
    for index, weight in enumerate(model.weights):
        name = getattr(weight, "path", weight.name)
        described[index] = KerasWeight(name, tuple(weight.shape), index in trained)
    indices = {id(variable): index for index, variable in enumerate(model.weights)}
    for leaf in leaves:
        for role, index in leaf.weights.items():
            shape = described[index].shape
            initializer = _describe_initializer(leaf, role, shape)
            name = described[index].name if role.startswith("weight_") else f"{leaf.name}/{role}"
            is_given = np.ndim(getattr(_get_argument(leaf, role, "initializer"), "value", 0)) > 0
            is_trained = index in trained
            described[index] = KerasWeight(name, shape, is_trained, False, initializer, is_given)
        if leaf.kind == "Normalization":
            for variable in leaf.layer.weights:
                index = indices[id(variable)]
                described[index] = KerasWeight(leaf.name, described[index].shape, False, True)
    return list(described.values())


def describe_regularizers(leaves: list[Leaf]) -> Iterator[Regularizer]:
    for leaf in leaves:
        for role, index in leaf.weights.items():
            regularizer = _get_argument(leaf, role, "regularizer")
            if regularizer is None:
                continue
            text = f"{leaf.name}/{role}: {type(regularizer).__name__}"
            if get_kind(regularizer, keras.regularizers) in ("L1", "L2", "L1L2"):
                l1 = float(getattr(regularizer, "l1", 0))
                l2 = float(getattr(regularizer, "l2", 0))
                yield Regularizer(text, index, l1, l2)
            else:
                yield Regularizer(text)
        if getattr(leaf.layer, "activity_regularizer", None) is not None:
            yield Regularizer(f"{leaf.name}: activity_regularizer")


def simplify_config(config: dict[str, Any]) -> dict[str, Any]:
    """Keep the numbers, strings and lists of `config`. Replace other values with "object"."""

    def simplify_value(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [simplify_value(item) for item in value]
        if isinstance(value, np.generic) or (isinstance(value, np.ndarray) and not value.ndim):
            return value.item()
        return value if isinstance(value, str | int | float | None) else "object"

    return {name: simplify_value(value) for name, value in config.items()}


def _is_registered(kind: str) -> bool:
    """Return whether `kind` is a qualified name, as for `parity.register_layer`."""
    return "." in kind


def _walk_layers(parent: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    for layer in parent._flatten_layers(include_self=False, recursive=False):
        kind = get_kind(layer)
        if isinstance(layer, keras.metrics.Metric) or kind == "InputLayer":
            continue
        path = prefix + layer.name
        is_atomic = (
            kind in (*_RECURRENT, *_WRAPPERS, "TextVectorization")
            or kind.startswith("ConvLSTM")
            or _is_registered(kind)
        )
        children = [] if is_atomic else list(_walk_layers(layer, f"{path}/"))
        # A layer whose `activation` is another layer is still a leaf itself.
        if not children or (kind != CUSTOM_LAYER and hasattr(layer, "activation")):
            yield path, layer
        yield from children


def _create_leaf(name: str, layer: Any, indices: dict[int, int]) -> Leaf:
    inner = _unwrap_layer(layer)[""]
    kind = get_kind(inner)
    config = {} if kind == CUSTOM_LAYER else _read_config(inner)
    if kind in ACTIVATION_LAYERS:
        config["activation"] = ACTIVATION_LAYERS[kind]
        kind = "Activation"
    if kind == "RNN" and get_kind(inner.cell) in _CELLS:
        kind = _CELLS[get_kind(inner.cell)]
        config = _read_config(inner.cell) | config
    config["is_keras_2"] = IS_KERAS_2
    weights = {} if kind == "Normalization" else _index_weights_by_role(layer, indices)
    return Leaf(name, layer, inner, kind, config, weights)


def _index_weights_by_role(layer: Any, indices: dict[int, int]) -> dict[str, int]:
    parts = _unwrap_layer(layer)
    roles = dict.fromkeys(["bias", *(role for rule in RULES.values() for role in rule.weights)])
    weights: dict[str, int] = {}
    for prefix, part in parts.items():
        for role in roles:
            variable = getattr(getattr(part, "cell", part), role, None)
            if id(variable) in indices:
                weights[prefix + role] = indices[id(variable)]
    activation = getattr(parts[""], "activation", None)  # It may be a layer, such as `PReLU`.
    known = {indices[id(weight)] for weight in getattr(activation, "weights", ())}
    known.update(weights.values())
    for variable in layer.weights:
        index = indices.get(id(variable))
        if index is not None and index not in known:
            weights[f"weight_{index}"] = index
    return weights


def _unwrap_layer(layer: Any) -> dict[str, Any]:
    """Return the layers that `layer` wraps, by role prefix. A non-wrapper maps "" to itself."""
    if get_kind(layer) == "Bidirectional":
        return {"": layer.forward_layer, "backward_": layer.backward_layer}
    if get_kind(layer) == "TimeDistributed":
        return {"": layer.layer}
    return {"": layer}


def _read_config(layer: Any) -> dict[str, Any]:
    """Return the config of `layer` from its built-in class, as a subclass's override may fail."""
    built_in = getattr(keras.layers, get_kind(layer), None)
    if built_in is None:
        return simplify_config(vars(layer))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The warnings concern deserialization.
            config = built_in.get_config(layer)
            if get_kind(layer) == "Conv3DTranspose":  # Keras 2 omits its dilation.
                config["dilation_rate"] = layer.dilation_rate
            return simplify_config(config)
    except NotImplementedError:  # Keras 2 raises it for a subclass with extra arguments.
        return simplify_config(vars(layer))


def _get_argument(leaf: Leaf, role: str, suffix: str) -> Any:
    """Return the layer's argument for the weight `role`, such as `kernel_initializer`."""
    prefix = "backward_" if role.startswith("backward_") else ""
    owner = _unwrap_layer(leaf.layer)[prefix]
    role = role.removeprefix(prefix)
    if role == "kernel" and leaf.kind.startswith("Depthwise"):
        role = "depthwise_kernel"
    name = f"{_ARGUMENT_PREFIX.get(role, role)}_{suffix}"
    return getattr(getattr(owner, "cell", owner), name, None)


def _describe_initializer(leaf: Leaf, role: str, shape: Shape) -> initializers.Initializer | None:
    initializer = _get_argument(leaf, role, "initializer")
    if not isinstance(initializer, keras.initializers.Initializer):
        return None
    if not type(initializer).__module__.startswith(keras.__name__):
        return None
    kind = type(initializer).__name__.removesuffix("Initializer")
    if isinstance(initializer, keras.initializers.VarianceScaling):
        kind = "VarianceScaling"
    settings = simplify_config(vars(initializer))
    fans = _compute_fans(leaf, role, shape)
    parsed = initializers.parse_keras_initializer(kind, settings, shape, fans)
    if role.endswith("bias") and leaf.config.get("unit_forget_bias"):
        return FORGET_BIAS if parsed == initializers.ZEROS else None
    return parsed


def _compute_fans(leaf: Leaf, role: str, shape: Shape) -> tuple[int, int]:
    """Return fan-in and fan-out of `role`. Newer releases use the `EinsumDense` equation."""
    if role != "kernel" or not hasattr(leaf.inner, "_update_kernel_initializer"):
        return initializers.compute_keras_fans(shape)
    operands, result = leaf.config["equation"].split("->")
    axes = operands.split(",")[1]
    outputs = math.prod(size for axis, size in zip(axes, shape, strict=True) if axis in result)
    return math.prod(shape) // outputs, outputs
