"""Describe a Keras model's inputs and outputs, and what `compile` attaches to them."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from keras_side.library import IS_KERAS_2, keras, tf
from parity.core.ownership import is_user_code
from parity.equivalents.observed import LiveShape, Site
from parity.protocol.script_trace import (
    ModelInput,
    ModelOutput,
    ModelRecord,
    Objective,
    Supervision,
)

GetOrigin = Callable[[Any], Site | None]


def describe_model(model: Any, origin: Site | None) -> ModelRecord:
    """Return the record of `model`. It has no inputs or outputs if `model` is not built."""
    try:
        inputs, outputs = list(model.inputs or ()), list(model.outputs or ())
    except (AttributeError, ValueError):
        inputs = outputs = []
    return ModelRecord(
        origin,
        tuple(_describe_input(model, tensor) for tensor in inputs),
        tuple(map(_describe_output, outputs)),
    )


def get_layer_shapes(layer: Any) -> tuple[LiveShape, LiveShape] | None:
    try:
        return _get_shape(tf.nest.flatten(layer.input)[0]), _get_shape(layer.output)
    except (AttributeError, IndexError, ValueError):  # It has no input, or several outputs.
        return None


def list_mask_dropping_layers() -> tuple[str, ...]:
    """Return the layers that drop their input's mask in this release, and keep it in another."""
    layers = keras.layers
    probes = [cls(1) for cls in (layers.LSTM, layers.GRU, layers.SimpleRNN)]
    probes += [layers.Bidirectional(probes[0]), layers.TimeDistributed(layers.Dense(1))]
    probes += [layers.Rescaling(1.0)] + ([layers.Identity()] if hasattr(layers, "Identity") else [])
    return tuple(type(layer).__name__ for layer in probes if not layer.supports_masking)


def describe_supervision(
    model: ModelRecord,
    arguments: Mapping[str, Any],
    target_shapes: Sequence[LiveShape],
    get_origin: GetOrigin,
) -> tuple[Supervision, ...]:
    """Return how the `arguments` of `compile` apply to each output of `model`."""
    names = [output.name for output in model.outputs]
    losses = _distribute(arguments.get("loss"), names)
    weights = _distribute(arguments.get("loss_weights"), names)
    metrics = arguments.get("metrics") or []
    # Keras 2 applies a flat list of metrics to each output.
    is_shared = isinstance(metrics, list | tuple) and not any(map(tf.nest.is_nested, metrics))
    is_shared = len(names) == 1 or (IS_KERAS_2 and is_shared)
    metric_lists = [metrics] * len(names) if is_shared else _distribute(metrics, names)
    supervision = []
    for index, output in enumerate(model.outputs):
        target = target_shapes[index] if index < len(target_shapes) else None
        prefix = _select_prefix(output.shape, target, losses[index])
        loss = losses[index] and _describe_objective(
            losses[index], keras.losses, prefix, get_origin
        )
        described = (
            _describe_objective(metric, keras.metrics, prefix, get_origin)
            for metric in tf.nest.flatten(metric_lists[index])
            if metric is not None
        )
        weight = 1.0 if weights[index] is None else float(weights[index])
        supervision.append(Supervision(loss, weight, tuple(described), target))
    return tuple(supervision)


def _describe_input(model: Any, tensor: Any) -> ModelInput:
    if isinstance(model, keras.Sequential):
        readers = [layer for layer in model.layers if type(layer).__name__ != "InputLayer"][:1]
    else:
        readers = [layer for layer in model.layers if _reads_tensor(layer, tensor)]
    holds_indices = bool(readers) and all(map(_is_embedding, readers))
    return ModelInput(tensor._keras_history[0].name, _get_shape(tensor), holds_indices)


def _reads_tensor(layer: Any, tensor: Any) -> bool:
    nodes = () if type(layer).__name__ == "InputLayer" else layer._inbound_nodes
    return any(item is tensor for node in nodes for item in tf.nest.flatten(node.input_tensors))


def _is_embedding(layer: Any) -> bool:
    if isinstance(layer, keras.Sequential):
        return _is_embedding(layer.layers[0])
    return isinstance(layer, keras.layers.Embedding)


def _describe_output(tensor: Any) -> ModelOutput:
    layer = tensor._keras_history[0]
    inner = layer.layer if isinstance(layer, keras.layers.TimeDistributed) else layer
    activation = getattr(getattr(inner, "activation", None), "__name__", None)
    if isinstance(inner, keras.layers.Softmax):
        activation = "softmax"
    if activation not in ("softmax", "sigmoid") or isinstance(inner, keras.layers.RNN):
        activation = None
    return ModelOutput(layer.name, _get_shape(tensor), activation, inner is layer)


def _get_shape(tensor: Any) -> LiveShape:
    return tuple(tensor.shape[1:])


def _distribute(argument: Any, names: Sequence[str]) -> list[Any]:
    """Return the item of `argument` for each output name."""
    if isinstance(argument, dict):
        return [argument.get(name) for name in names]
    if isinstance(argument, list | tuple):
        return [*argument, *[None] * len(names)][: len(names)]
    return [argument] * len(names)


def _select_prefix(output: LiveShape, target: LiveShape | None, loss: Any) -> str:
    """Return the prefix with which Keras completes the names `accuracy` and `crossentropy`."""
    if output[-1:] == (1,):
        return "binary"
    if target is None:
        is_sparse = "sparse" in str(loss).lower()
    else:
        is_sparse = len(target) < len(output) or target[-1:] == (1,)
    return "sparse_categorical" if is_sparse else "categorical"


def _describe_objective(
    identifier: Any, module: Any, prefix: str, get_origin: GetOrigin
) -> Objective:
    completions = {"acc": "accuracy", "accuracy": "accuracy", "ce": "crossentropy"}
    is_string = isinstance(identifier, str)
    if is_string and (suffix := {**completions, "crossentropy": "crossentropy"}.get(identifier)):
        return Objective(f"{prefix}{suffix}".replace("_", ""), identifier, {})
    resolved = module.get(identifier) if is_string else identifier
    is_function = hasattr(resolved, "__name__")
    name = resolved.__name__ if is_function else type(resolved).__name__
    if is_user_code(resolved):
        return Objective("user" if is_function else name, name, {}, get_origin(resolved))
    # A list in the config is a subclass that refers to the metric, and cannot be pickled.
    options = {} if is_function else json.loads(json.dumps(resolved.get_config(), default=repr))
    options = {key: value for key, value in options.items() if key not in ("name", "dtype", "fn")}
    key = name if is_function else resolved.name
    is_negated = resolved is keras.losses.cosine_similarity and not is_string
    if module is keras.metrics and (is_negated or isinstance(resolved, keras.losses.Loss)):
        return Objective("loss as a metric", key, {})  # It differs from the metric of its name.
    if is_string and (is_function or not IS_KERAS_2):
        key = identifier
    return Objective(name.lower().replace("_", ""), key, options, get_origin(resolved))
