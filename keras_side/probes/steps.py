"""Compile the model's `train_step` once, into a function that returns its intermediate values."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any
from unittest import mock

import numpy as np

from keras_side.library import IS_KERAS_2, tf
from keras_side.probes.adapters import to_tensors
from keras_side.probes.layers import Leaf
from keras_side.probes.tracing import Trace
from keras_side.variables import to_array
from parity.core.arrays import Array, flatten, unflatten
from parity.core.patching import patched
from parity.protocol.batches import Batch
from parity.protocol.keras_records import KerasStep, SparseRows

Gradients = dict[int, Any]
"""Gradient tensors, by the index of their weight."""

_MAX_WEIGHTS_READ_IN_GRAPH = 10_000_000
"""The weight count up to which the graph returns the weights: faster, but the copy leaks."""
_ORIGINAL_GRADIENT = tf.GradientTape.gradient


def count_weights(model: Any) -> int:
    return sum(math.prod(weight.shape) for weight in model.weights)


def read_weights(model: Any) -> Array:
    dtype = _get_flat_dtype(model)
    return flatten(
        to_array(tf.convert_to_tensor(weight)).astype(dtype, copy=False) for weight in model.weights
    )


def write_weights(model: Any, flat: Array) -> None:
    arrays = unflatten(flat, [tuple(weight.shape) for weight in model.weights])
    for variable, array in zip(model.weights, arrays, strict=True):
        variable.assign(array.astype(tf.as_dtype(variable.dtype).as_numpy_dtype, copy=False))


def unwrap_optimizer(optimizer: Any) -> list[Any]:
    """Return the optimizers that `optimizer` wraps, or `[optimizer]` if it is not a wrapper."""
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    return list(getattr(inner, "optimizers", [inner]))


def list_training_variables(model: Any) -> list[Any]:
    """Return the variables of `model` and of its optimizer, and each learning rate or schedule."""
    rates = [optimizer._learning_rate for optimizer in unwrap_optimizer(model.optimizer)]
    return [*model.variables, *model.optimizer.variables, *rates]


def read_rate(optimizer: Any) -> float:
    return float(np.asarray(_get_next_rate(optimizer)))


def _get_next_rate(optimizer: Any) -> Any:
    """Return the next update's rate. With a schedule, Keras 2's `learning_rate` is one behind."""
    part = unwrap_optimizer(optimizer)[0]
    if IS_KERAS_2 and callable(part._learning_rate):
        return part._learning_rate(part.iterations)
    return part.learning_rate


def get_loss_scale(optimizer: Any) -> Any:
    """Return the factor by which Keras 3 scales the loss, and unscales the gradients."""
    return optimizer.scale_loss(1.0) if hasattr(optimizer, "scale_loss") else 1.0


def compile_function(model: Any, function: Callable[[Any], Any], signature: Any) -> Any:
    """Compile `function` to a graph, as `fit` would, unless `model` must run eagerly."""
    if model.run_eagerly:
        return function
    try:
        graph = tf.function(function, autograph=False)
        return graph.get_concrete_function(signature)
    except tf.errors.OperatorNotAllowedInGraphError:
        if IS_KERAS_2:  # Its AutoGraph converts an `if` on a tensor. Run that eagerly.
            return function
        raise


class TrainStep:
    """A traced `train_step`. Call it with a batch and the model's current flat weights."""

    def __init__(
        self, model: Any, leaves: Sequence[Leaf], add_class_weights: Callable[[Any], Any]
    ) -> None:
        self.add_class_weights = add_class_weights
        self._model = model
        self._leaves = leaves
        self._reads_weights_in_graph = count_weights(model) <= _MAX_WEIGHTS_READ_IN_GRAPH
        self._indices = {id(variable): index for index, variable in enumerate(model.weights)}
        self._run: Callable[[Any], dict[str, Any]] = self._trace_step
        self.trace = Trace(model, leaves)
        self.backward_passes: list[Gradients] = []
        """The gradients from each backward pass of the step."""
        self.updates: list[Gradients] = []
        """The gradients passed to each call of the optimizer."""
        self.takes_logarithms = False
        self.logs: dict[str, Any] = {}
        self.penalty = 0.0
        self._scalar_names: list[str] = []

    @property
    def alters_gradients(self) -> bool:
        """Whether a custom `train_step` modifies the gradients before its update."""
        if len(self.backward_passes) != 1 or len(self.updates) != 1:
            return False
        computed = self.backward_passes[0]
        return any(value is not computed.get(index) for index, value in self.updates[0].items())

    @property
    def is_graph(self) -> bool:
        return self._run != self._trace_step

    def compile(self, signature: Any) -> None:
        self._run = compile_function(self._model, self._trace_step, signature)

    def __call__(self, batch: Batch, before: Array) -> KerasStep:
        results = self._run(to_tensors(batch))
        self.logs = {name: to_array(value) for name, value in results["logs"].items()}
        scalars = dict(zip(self._scalar_names, to_array(results["numbers"]).tolist(), strict=True))
        self.penalty = scalars.get("penalty", 0.0)
        return replace(
            self.trace.to_step(before, results["tensors"]),
            loss=scalars.get("loss"),
            gradients=to_array(results["gradients"]) if "gradients" in results else None,
            rows={i: SparseRows(*map(to_array, rows)) for i, rows in results["rows"].items()},
            rate=scalars["rate"],
            after=to_array(results["after"]) if "after" in results else read_weights(self._model),
        )

    def run_with_gradients(self, batch: Batch, gradients: Gradients) -> None:
        """Run one eager step on `batch`, replacing its computed gradients with `gradients`."""

        def gradient(tape: Any, target: Any, sources: Any, *args: Any, **kwargs: Any) -> Any:
            indices = [self._indices.get(id(source), -1) for source in tf.nest.flatten(sources)]
            if not any(index in gradients for index in indices):
                return _ORIGINAL_GRADIENT(tape, target, sources, *args, **kwargs)
            return tf.nest.pack_sequence_as(sources, [gradients.get(index) for index in indices])

        with mock.patch.object(tf.GradientTape, "gradient", gradient):
            self._model.train_step(self.add_class_weights(to_tensors(batch)))

    def _trace_step(self, data: Any) -> dict[str, Any]:
        model = self._model
        data = self.add_class_weights(data)
        self.trace = Trace(model, self._leaves)
        self.backward_passes = []
        self.updates = []
        rate = _get_next_rate(model.optimizer)
        scalars = {"rate": tf.identity(tf.convert_to_tensor(rate))}
        scale = get_loss_scale(model.optimizer)
        backward_passes = self._trace_backward_passes(scalars, scale)
        with self.trace.install_hooks(), backward_passes, self._trace_optimizer():
            logs = model.train_step(data)
        self._scalar_names = list(scalars)
        results = {
            "logs": {name: tf.convert_to_tensor(value) for name, value in (logs or {}).items()},
            "numbers": tf.stack([tf.cast(value, tf.float64) for value in scalars.values()]),
            "tensors": self.trace.tensors,
            "rows": {},
        }
        if self._reads_weights_in_graph:
            results["after"] = self._concatenate(dict(enumerate(model.weights)))
        if self.updates:
            gradients = self.backward_passes[0] if self.alters_gradients else self.updates[0]
            flat = self._concatenate(gradients)
            is_scaled = not isinstance(scale, float) or scale != 1
            results["gradients"] = flat / tf.cast(scale, flat.dtype) if is_scaled else flat
            for index, gradient in gradients.items():
                if isinstance(gradient, tf.IndexedSlices):
                    width = math.prod(model.weights[index].shape[1:])
                    values = tf.reshape(tf.cast(gradient.values, flat.dtype), [-1, width])
                    results["rows"][index] = gradient.indices, values / tf.cast(scale, flat.dtype)
        return results

    def _trace_backward_passes(self, scalars: dict[str, Any], scale: Any) -> Any:
        """Return a patch that records gradients, and the last pre-update loss in `scalars`."""
        model = self._model

        def gradient(tape: Any, target: Any, sources: Any, *args: Any, **kwargs: Any) -> Any:
            took_logarithm = self.trace.took_logarithm
            gradients = _ORIGINAL_GRADIENT(tape, target, sources, *args, **kwargs)
            by_weight = self._index_by_weight(tf.nest.flatten(gradients), tf.nest.flatten(sources))
            if by_weight and not self.updates:
                self.backward_passes.append(by_weight)
                self.takes_logarithms = took_logarithm
                total = tf.add_n([tf.reduce_sum(tensor) for tensor in tf.nest.flatten(target)])
                scalars["loss"] = total / tf.cast(scale, total.dtype)
                terms = (tf.cast(tf.reduce_sum(loss), total.dtype) for loss in model.losses)
                scalars["penalty"] = sum(terms, tf.zeros_like(total))
            return gradients

        return mock.patch.object(tf.GradientTape, "gradient", gradient)

    def _trace_optimizer(self) -> Any:
        optimizer = self._model.optimizer
        if IS_KERAS_2:
            original_apply = optimizer.apply_gradients

            def apply_gradients(pairs: Any, *args: Any, **kwargs: Any) -> Any:
                gradients, variables = zip(*pairs, strict=True)
                self.updates.append(self._index_by_weight(gradients, variables))
                return original_apply(zip(gradients, variables, strict=True), *args, **kwargs)

            return patched(optimizer, apply_gradients=apply_gradients)

        original_apply = optimizer.apply

        def apply(gradients: Any, trainable_variables: Any = None) -> Any:
            variables = trainable_variables or self._model.trainable_weights
            self.updates.append(self._index_by_weight(gradients, variables))
            return original_apply(gradients, variables)

        return patched(optimizer, apply=apply)

    def _index_by_weight(self, gradients: Sequence[Any], variables: Sequence[Any]) -> Gradients:
        return {
            self._indices[id(variable)]: gradient
            for variable, gradient in zip(variables, gradients, strict=True)
            if gradient is not None and id(variable) in self._indices
        }

    def _concatenate(self, tensors: Gradients) -> Any:
        """Concatenate `tensors` into one vector, with zeros for the missing weights."""
        dtype = _get_flat_dtype(self._model)
        parts = []
        for index, weight in enumerate(self._model.weights):
            tensor = tensors[index] if index in tensors else tf.zeros(weight.shape)
            parts.append(tf.reshape(tf.cast(tf.convert_to_tensor(tensor), dtype), [-1]))
        return tf.concat(parts, 0)


def _get_flat_dtype(model: Any) -> str:
    is_double = any(tf.as_dtype(weight.dtype) == tf.float64 for weight in model.weights)
    return "float64" if is_double else "float32"
