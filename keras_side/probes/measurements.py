"""Measure Keras on synthetic inputs, which expose faults that the user's batches may hide."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np

from keras_side.library import keras, tf
from keras_side.probes.adapters import create_signature, pack_batch, to_tensors
from keras_side.probes.layers import Leaf, describe_regularizers, simplify_config
from keras_side.probes.steps import (
    Gradients,
    TrainStep,
    compile_function,
    get_loss_scale,
    read_rate,
    read_weights,
    unwrap_optimizer,
    write_weights,
)
from keras_side.probes.tracing import Trace
from keras_side.probes.training import read_moving_averages
from parity.core.arrays import Array, unflatten
from parity.core.distances import compute_max_error
from parity.core.patching import patched
from parity.equivalents.descriptions import LayerCall
from parity.equivalents.losses import FAULTS
from parity.equivalents.optimizers import get_clipping_options
from parity.protocol import probes
from parity.protocol.batches import Batch, count_samples, infer_specs, take_rows
from parity.protocol.keras_records import KerasStep, LossProbe, SparseWeight, UpdateProbe

_INACTIVE_CLIPPING_LIMIT = 1e6


def measure_loss(
    model: Any, leaves: list[Leaf], train_step: TrainStep, step: KerasStep, batch: Batch
) -> LossProbe:
    loss = getattr(model, "_compile_loss", None) or vars(model).get("compiled_loss")
    _, y, weights = keras.utils.unpack_x_y_sample_weight(
        train_step.add_class_weights(to_tensors(batch))
    )
    faulty_losses = {}
    if loss and len(step.outputs) == 1 and isinstance(y, tf.Tensor) and step.outputs[0].ndim:
        faulty_losses = _compute_faulty_losses(loss, y, step.outputs[0], weights)
    names = (f"{name}_loss" for name in train_step.trace.output_names)
    parts = [float(train_step.logs[name]) for name in names if name in train_step.logs]
    loss_weights = getattr(loss, "_user_loss_weights", None)
    if len(parts) > 1 and loss_weights:
        faulty_losses["loss-weights"] = sum(parts)
    user_loss = getattr(model, "loss", None)
    return LossProbe(
        name=getattr(user_loss, "name", None) or getattr(user_loss, "__name__", str(user_loss)),
        penalty=train_step.penalty,
        regularizers=list(describe_regularizers(leaves)),
        takes_logarithms=train_step.takes_logarithms,
        mistakes=faulty_losses,
        loss_weights=str(loss_weights) if loss_weights else None,
    )


def _compute_faulty_losses(loss: Any, y: Any, output: Array, weights: Any) -> dict[str, float]:
    faulty_losses = {}
    # If the loss raises on a fault's arguments, a running port cannot have that fault.
    errors = ValueError, TypeError, tf.errors.InvalidArgumentError
    for name, apply_fault in FAULTS.items():
        arguments = apply_fault(y.numpy(), output)
        if arguments:
            with suppress(*errors):
                faulty_losses[name] = float(loss(*map(tf.constant, arguments), weights))
    if isinstance(weights, tf.Tensor) and np.any(weights):
        with suppress(*errors):
            faulty_losses["sample-weights"] = float(loss(y, tf.constant(output)))
            weighted = float(loss(y, tf.constant(output), weights))
            faulty_losses["weighted-mean"] = weighted / float(np.mean(weights))
            class_0_weights = (
                np.ravel(weights)[np.ravel(y) == 0] if tf.size(y) == tf.size(weights) else []
            )
            if len(class_0_weights) and class_0_weights[0]:
                faulty_losses["pos-weight"] = weighted / float(class_0_weights[0])
    return faulty_losses


def generate_auc_code(model: Any) -> dict[str, str]:
    """Return the `torch_side.AUC` code for each `AUC` metric whose options it supports."""
    code = {}
    for outer in model.metrics:
        for metric in (outer, *getattr(outer, "metrics", ())):  # Keras 3 groups the compiled ones.
            if type(metric) is not keras.metrics.AUC:
                continue
            config = metric.get_config()
            is_default = config["summation_method"] == "interpolation" and not config["multi_label"]
            if is_default and not metric._init_from_thresholds and config["curve"] in ("ROC", "PR"):
                options = f"num_thresholds={config['num_thresholds']}, curve={config['curve']!r}"
                code[f"val_{metric.name}"] = f"auc = torch_side.AUC({options})"
    return code


def measure_update(
    model: Any, train_step: TrainStep, batch: Batch, start: Array, vary_rate: bool
) -> UpdateProbe:
    """Return the optimizer's updates on synthetic gradients, resetting to `start` before each."""
    trained = set(train_step.updates[0])
    optimizer = model.optimizer
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    parts = unwrap_optimizer(optimizer)
    config = simplify_config(parts[0].get_config())
    shapes = [tuple(weight.shape) for weight in model.weights]
    indices = probes.select_sample_indices(shapes)
    base_rates = [read_rate(optimizer) for optimizer in parts]
    rates = []
    changes = []
    factors = probes.get_rate_factors(vary_rate)
    for flat, factor in zip(probes.generate_gradients(start.size), factors, strict=True):
        if vary_rate:
            for part, base_rate in zip(parts, base_rates, strict=True):
                part.learning_rate = base_rate * factor
        gradients = unflatten(flat, shapes)
        trained_gradients = {index: gradients[index] for index in sorted(trained)}
        for _ in range(config.get("gradient_accumulation_steps") or 1):
            write_weights(model, start)
            rate = read_rate(optimizer)
            _apply_update(model, train_step, batch, trained_gradients)
        rates.append(rate)
        changes.append(read_weights(model)[indices].astype(float) - start[indices])
    averages = read_moving_averages(model)
    return UpdateProbe(
        optimizer=type(inner).__name__ if _is_built_in(inner) else f"own {type(inner).__name__}",
        config=config,
        rates=rates,
        rate_is_varied=vary_rate,
        changes=np.array(changes),
        constrained=_apply_constraints(model, unflatten(start, shapes), trained),
        alters_gradients=train_step.alters_gradients,
        averages=None if averages is None else averages[indices],
    )


def describe_sparse_weights(
    model: Any, train_step: TrainStep, batch: Batch, reset: Callable[[], None]
) -> Iterator[SparseWeight]:
    """Yield a description of each weight whose gradient `train_step` passes on as sparse."""
    gradients = train_step.updates[0]
    indices = [index for index in gradients if isinstance(gradients[index], tf.IndexedSlices)]
    if not indices:
        return
    reset()
    sample_count = count_samples(batch)
    step = train_step(take_rows(batch, np.zeros(sample_count, int)), read_weights(model))
    for index in indices:
        tokens = step.rows[index].indices if index in step.rows else None
        can_repeat = tokens is None or sample_count == 1 or len(np.unique(tokens)) < len(tokens)
        yield SparseWeight(index, _squares_rows(model, model.weights[index], reset), can_repeat)


def _squares_rows(model: Any, weight: Any, reset: Callable[[], None]) -> bool:
    """Return whether two rows for one token update `weight` or its slots unlike their sum does."""
    optimizer = model.optimizer
    row = tf.ones(weight.shape[1:], weight.dtype)
    shape = tf.constant(tuple(weight.shape))
    repeated = tf.IndexedSlices(tf.stack([3 * row, -row]), tf.constant([0, 0]), shape)
    changes = []
    with ExitStack() as stack:
        for part in unwrap_optimizer(optimizer):
            limits = dict.fromkeys(get_clipping_options(vars(part)), _INACTIVE_CLIPPING_LIMIT)
            stack.enter_context(patched(part, **limits))
        for gradient in (repeated, tf.convert_to_tensor(repeated)):
            reset()
            # The slots show the difference even if the learning rate starts at 0.
            slots = [slot for slot in optimizer.variables if slot.shape == weight.shape]
            before = [np.array(variable[0]) for variable in (weight, *slots)]
            optimizer.apply_gradients([(gradient, weight)])
            after = [np.array(variable[0]) for variable in (weight, *slots)]
            changes.append(list(map(np.subtract, after, before)))
    return any(compute_max_error([a], [b]) > 1e-2 for a, b in zip(*changes, strict=True))


def measure_statistics(leaves: list[Leaf], calls: Sequence[LayerCall]) -> dict[str, list[Array]]:
    """Return each batch normalization's statistics after one synthetic batch, from zeros."""
    layers = {leaf.name: leaf.inner for leaf in leaves if leaf.kind == "BatchNormalization"}
    statistics = {}
    for call in calls:
        layer = layers.get(call.name)
        if layer is None or call.input is None or len(layer.moving_mean.shape) > 1:
            continue
        channels = layer.moving_mean.shape[0]
        rank = layer.input_spec.ndim if layer.input_spec else call.input.ndim
        batch = probes.create_normalization_batch(channels).reshape(4, channels, *[1] * (rank - 2))
        variables = layer.moving_mean, layer.moving_variance
        for variable in variables:
            variable.assign(np.zeros(channels))
        axis = int(np.ravel(layer.axis)[0])
        layer(tf.constant(np.moveaxis(batch, 1, axis)), training=True)
        statistics[call.name] = [variable.numpy() for variable in variables]
    return statistics


class _InputReachedError(BaseException):
    """Raised to abort a training step at the first layer that has weights."""


def sample_augmentation(model: Any, leaves: list[Leaf], batch: Batch) -> Array:
    """Return the input of the first layer with weights, with a row for each run on `batch`."""

    def trace_first_input(data: Any) -> Any:
        reached = []

        def stop_at_input(tensor: Any) -> None:
            reached.append(tensor)
            raise _InputReachedError

        trace = Trace(model, leaves)
        trace.on_weighted_input = stop_at_input
        with suppress(_InputReachedError), trace.install_hooks():
            model.train_step(pack_batch(data))
        return tf.reshape(reached[0], [-1])

    run = compile_function(model, trace_first_input, create_signature(infer_specs([batch])))
    data = to_tensors(batch)
    indices = probes.select_augmentation_indices(len(run(data)))
    return np.array([run(data).numpy()[indices] for _ in range(probes.AUGMENTATION_REPEATS)])


def _apply_update(model: Any, train_step: TrainStep, batch: Batch, gradients: Gradients) -> None:
    """Apply `gradients` through a custom `train_step`, if any, since it may clip or constrain."""
    weights = model.weights
    scale = float(get_loss_scale(model.optimizer))
    scaled = {i: tf.constant(array * scale, weights[i].dtype) for i, array in gradients.items()}
    has_custom_step = type(model).train_step is not keras.Model.train_step
    if has_custom_step and len(train_step.backward_passes) == 1:
        train_step.run_with_gradients(batch, scaled)
    else:
        model.optimizer.apply_gradients([(gradient, weights[i]) for i, gradient in scaled.items()])


def _apply_constraints(model: Any, start: list[Array], trained: set[int]) -> dict[int, Array]:
    return {
        index: np.asarray(weight.constraint(tf.constant(probes.inflate_weight(start[index]))))
        for index, weight in enumerate(model.weights)
        if index in trained and weight.constraint is not None
    }


def _is_built_in(optimizer: Any) -> bool:
    return bool(type(optimizer).__module__.startswith(keras.__name__))
