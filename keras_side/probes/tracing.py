"""Trace a forward pass in Keras: the input and output of each layer, and each random op."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

from tensorflow.python.framework import op_callbacks

from keras_side.library import IS_KERAS_2, keras, tf
from keras_side.probes.layers import Leaf
from keras_side.variables import to_array
from parity.core.arrays import Array
from parity.core.patching import patched
from parity.equivalents.descriptions import CUSTOM_LAYER, LayerCall
from parity.protocol.keras_records import Distribution, KerasRandomOp, KerasStep

_DISTRIBUTIONS: dict[str, Distribution] = {
    "RandomUniform": "uniform",
    "StatelessRandomUniform": "uniform",
    "StatelessRandomUniformV2": "uniform",
    "RandomStandardNormal": "normal",
    "StatelessRandomNormal": "normal",
    "StatelessRandomNormalV2": "normal",
}
_OTHER_RANDOM_OPERATIONS = ("Random", "Multinomial", "TruncatedNormal", "Shuffle")
_OPAQUE_OPERATIONS = ("PyFunc", "EagerPyFunc", "StatefulPartitionedCall")
_ACTIVATION_OPERATIONS = ("Relu", "Relu6", "Elu", "Selu", "Sigmoid", "Tanh", "Softmax")
_LOGARITHMS = ("Log", "Softplus", "CrossEntropy")

Slot = int | None
"""An index into `Trace.tensors`."""


@dataclass(frozen=True)
class _Call:
    name: str
    kind: str
    config: dict[str, Any]
    training: bool
    weights: dict[str, int]
    input: Slot
    output: Slot
    mask: Slot = None

    def to_layer_call(self, values: Sequence[Array]) -> LayerCall:
        arrays = (_resolve_slot(values, slot) for slot in (self.input, self.output, self.mask))
        return LayerCall(self.name, self.kind, self.config, self.training, self.weights, *arrays)


class Trace:
    """Collects tensors while a step's Python code runs, whether eagerly or to build a graph.

    A graph then returns `tensors` on each run, and `to_step` describes that run.
    """

    def __init__(self, model: Any, leaves: Sequence[Leaf]) -> None:
        self._model = model
        self._leaves = leaves
        self._graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
        self._slots: dict[int, int] = {}
        self._calls: list[_Call] = []
        self._random_ops: list[tuple[KerasRandomOp, Slot]] = []
        self._random_op_counts: Counter[str] = Counter()
        self._running: list[Leaf] = []
        self._is_in_model = False
        self._depthwise_output: Any = None
        self._outputs: list[Slot] = []
        self.tensors: list[Any] = []
        self.output_names: list[str] = []
        self.took_logarithm = False
        """Whether an operation has taken a logarithm since the last layer ran."""
        self.on_weighted_input: Callable[[Any], None] | None = None

    @contextmanager
    def install_hooks(self) -> Iterator[None]:
        with ExitStack() as stack:
            for leaf in self._leaves:
                stack.enter_context(patched(leaf.layer, call=self._wrap_layer_call(leaf)))
            stack.enter_context(patched(self._model, call=self._wrap_model_call(self._model.call)))
            callback = self._on_operation
            op_callbacks.add_op_callback(callback)
            stack.callback(op_callbacks.remove_op_callback, callback)
            yield

    @property
    def random_tensors(self) -> dict[int, Any]:
        return {slot: self.tensors[slot] for _, slot in self._random_ops if slot is not None}

    def to_step(self, before: Array, tensors: Sequence[Any]) -> KerasStep:
        """Return the `KerasStep` that computed `tensors` from the weights `before`."""
        values = [to_array(tensor) for tensor in tensors]
        calls = [call.to_layer_call(values) for call in self._calls]
        outputs = [values[slot] for slot in self._outputs if slot is not None]
        return KerasStep(before, calls, self.resolve_random_ops(values), outputs)

    def resolve_random_ops(self, values: Sequence[Array] | dict[int, Array]) -> list[KerasRandomOp]:
        return [replace(op, values=_resolve_slot(values, slot)) for op, slot in self._random_ops]

    def _store_tensor(self, structure: Any) -> Slot:
        """Store the first tensor of `structure`, unless it is in a loop or branch of the graph."""
        tensors = (value for value in tf.nest.flatten(structure) if isinstance(value, tf.Tensor))
        tensor = next(tensors, None)
        if tensor is None or tensor.dtype == tf.string:
            return None
        if getattr(tensor, "graph", None) is not self._graph:
            return None
        if id(tensor) not in self._slots:
            self._slots[id(tensor)] = len(self.tensors)
            self.tensors.append(tensor)
        return self._slots[id(tensor)]

    def _wrap_layer_call(self, leaf: Leaf) -> Any:
        original = leaf.layer.call

        @functools.wraps(original)
        def call(*args: Any, **kwargs: Any) -> Any:
            inputs = self._store_tensor((args, kwargs))
            if leaf.weights and self.on_weighted_input and inputs is not None:
                self.on_weighted_input(self.tensors[inputs])
            # The activation is applied afterwards, so that the value before it can be compared.
            linear = {"activation": lambda x: x} if leaf.applies_activation else {}
            self._running.append(leaf)
            with patched(leaf.inner, **linear):
                output = original(*args, **kwargs)
            training = kwargs.get("training")
            mask = kwargs.get("mask", args[1:2] if leaf.kind == "Activation" else None)
            record = _Call(
                name=leaf.name,
                kind=leaf.kind,
                config=leaf.config,
                training=isinstance(training, int) and bool(training),
                weights=leaf.weights,
                input=inputs,
                output=self._store_tensor(output),
                mask=self._store_tensor(mask) if leaf.uses_mask else None,
            )
            if leaf.kind.startswith("Separable"):
                self._calls += self._split_separable(record)
            else:
                self._calls.append(record)
            if linear:
                output = self._apply_activation(leaf, output)
            self._running.pop()
            self.took_logarithm = False
            return output

        return call

    def _split_separable(self, call: _Call) -> list[_Call]:
        rank = len(call.config["kernel_size"])
        intermediate = self._depthwise_output
        if intermediate is not None and rank == 1:  # It is computed as an image of one row.
            intermediate = tf.squeeze(intermediate, 1)
        slot = self._store_tensor(intermediate)
        weights = dict(call.weights)
        depthwise_weights = {"depthwise_kernel": weights.pop("depthwise_kernel")}
        ones = dict.fromkeys(("kernel_size", "strides", "dilation_rate"), [1] * rank)
        depthwise = replace(call, name=f"{call.name}/depthwise", kind=f"DepthwiseConv{rank}D")
        pointwise = replace(call, name=f"{call.name}/pointwise", kind=f"Conv{rank}D")
        return [
            replace(depthwise, weights=depthwise_weights, output=slot),
            replace(pointwise, config=call.config | ones, weights=weights, input=slot),
        ]

    def _apply_activation(self, leaf: Leaf, x: Any) -> Any:
        output = leaf.inner.activation(x)
        if not isinstance(leaf.inner.activation, keras.layers.Layer):  # A layer reports itself.
            self._add_activation(leaf.name, leaf.config["activation"], x, output)
        return output

    def _add_activation(self, name: str, activation: str, x: Any, output: Any) -> None:
        config = {"activation": activation, "is_keras_2": IS_KERAS_2}
        slots = self._store_tensor(x), self._store_tensor(output)
        self._calls.append(_Call(name, "Activation", config, False, {}, *slots))

    def _wrap_model_call(self, original: Any) -> Any:
        @functools.wraps(original)
        def call(*args: Any, **kwargs: Any) -> Any:
            self._is_in_model = True
            output = original(*args, **kwargs)
            self._is_in_model = False
            if isinstance(output, dict):
                self.output_names = list(output)
                self._outputs = [self._store_tensor(tensor) for tensor in output.values()]
            else:
                self.output_names = list(getattr(self._model, "output_names", None) or ())
                self._outputs = [self._store_tensor(tensor) for tensor in tf.nest.flatten(output)]
            return output

        return call

    def _on_operation(
        self, operation: str | bytes, inputs: Any, attributes: Any, outputs: Any, *_: Any, **__: Any
    ) -> None:
        kind: str = tf.compat.as_str(operation)
        if any(word in kind for word in _LOGARITHMS) and not kind.startswith("Logical"):
            self.took_logarithm = True
        layer = self._running[-1] if self._running else None
        if kind in ("DepthwiseConv2dNative", "BatchToSpaceND"):
            self._depthwise_output = outputs[0]
        if kind in _ACTIVATION_OPERATIONS and self._is_in_model and layer is None:
            self._add_activation(f"ops.{kind.lower()}", kind.lower(), inputs, outputs)
        is_random = any(word in kind for word in _OTHER_RANDOM_OPERATIONS) and "Get" not in kind
        may_be_random = (
            kind in _OPAQUE_OPERATIONS and layer and layer.kind in (CUSTOM_LAYER, "Lambda")
        )
        if not (is_random or may_be_random):
            return
        values = self._store_tensor(outputs) if kind in _DISTRIBUTIONS else None
        distribution = "other" if values is None else _DISTRIBUTIONS[kind]
        name = layer.name if layer else self._model.name
        self._random_op_counts[name] += 1
        site = f"{name}, draw {self._random_op_counts[name]}"
        random_op = KerasRandomOp(site, distribution, len(self._calls), bool(layer), None)
        self._random_ops.append((random_op, values))


def _resolve_slot(values: Sequence[Array] | dict[int, Array], slot: Slot) -> Array | None:
    return None if slot is None else values[slot]
