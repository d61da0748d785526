"""The `Reference` that runs Keras in this process."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from keras_side.library import get_release, get_versions, keras
from keras_side.probes import layers, measurements
from keras_side.probes.adapters import as_dataset, create_signature, make_class_weighter, to_tensors
from keras_side.probes.callbacks import UserCallbacks, flatten_callbacks, is_passive
from keras_side.probes.preprocessing import find_preprocessings
from keras_side.probes.preserved import (
    PreservedState,
    has_moments,
    has_stepped,
    is_stateless,
    preserve_state,
    reset_optimizer,
)
from keras_side.probes.steps import (
    TrainStep,
    count_weights,
    list_training_variables,
    read_rate,
    read_weights,
    write_weights,
)
from keras_side.probes.tracing import Trace
from keras_side.probes.training import Training
from keras_side.probes.validation import ValidationRandomOps, select_scalar_logs
from keras_side.variables import save_variables, to_array
from parity.core.arrays import Array, unflatten
from parity.core.errors import InputError
from parity.core.patching import patched
from parity.equivalents.descriptions import CUSTOM_LAYER
from parity.protocol import probes
from parity.protocol.batches import Data, count_samples, list_arrays
from parity.protocol.keras_records import (
    KerasModel,
    KerasProbes,
    KerasRun,
    KerasValidation,
    Preprocessing,
    ReferenceLimit,
    SparseWeight,
    TrainingObserver,
)
from parity.protocol.reference import Reference
from parity.protocol.workload import Workload

_MAX_ACTIVATION_BYTES = 250_000_000
_MIN_SAMPLE_COUNT = 4
_MAX_UNMEASURED_ENTRIES = 2_000_000
"""With fewer entries in the weights and the batch, the activations are assumed to fit."""


def describe_model(model: Any, x: Data) -> KerasModel:
    """Describe `model`, which need not be compiled, from an inference pass on `x`."""
    with preserve_state(model, x):
        leaves = layers.list_leaves(model)
        original, start = _perturb_weights(model, leaves)
        trace = Trace(model, leaves)
        with trace.install_hooks():
            model(to_tensors(x), training=False)
        step = trace.to_step(start, trace.tensors)
        trainable = {index for index, weight in enumerate(model.weights) if weight.trainable}
        weights = layers.describe_weights(model, leaves, trainable)
        return KerasModel(weights, original, step, trace.output_names)


@contextmanager
def open_reference(
    model: Any, workload: Workload, callbacks: Any, is_driven_by_port: bool = False
) -> Iterator["LiveKeras"]:
    """Yield the reference. With `is_driven_by_port`, the torch script supplies each batch."""
    x = workload.get_probe_batch()[0]
    callbacks = flatten_callbacks(callbacks)
    with preserve_state(model, x, [*callbacks, *workload.streams]) as state:
        past = _detect_past_training(model, callbacks, is_driven_by_port)
        reset_optimizer(model)
        leaves = layers.list_leaves(model)
        random_ops = ValidationRandomOps(model, leaves)
        overrides = patched(model, test_function=None, stop_training=False, _jit_compile=False)
        with overrides, random_ops.install_hooks():
            yield LiveKeras(
                model, workload, callbacks, state, leaves, random_ops, past, is_driven_by_port
            )


def _save_training_variables(model: Any, others: list[Any]) -> Callable[[], None]:
    """Return a function that restores the current state of the model and its optimizer."""
    variables = [*list_training_variables(model), *others]
    distinct = {id(variable): variable for variable in variables if hasattr(variable, "assign")}
    reset = save_variables(list(distinct.values()))
    reset()  # Equal values now share their memory.
    return reset


def _limit_probe_samples(model: Any, leaves: list[layers.Leaf], workload: Workload) -> int | None:
    """Return how many samples of the probe batch fit in memory, or `None` if the whole batch fits.

    The first step is repeated many times, and both frameworks keep all its activations.
    """
    batch = workload.get_probe_batch()
    size = count_samples(batch)
    entries = count_weights(model) + sum(array.size for array in list_arrays(batch))
    is_small = entries < _MAX_UNMEASURED_ENTRIES or size <= _MIN_SAMPLE_COUNT
    if is_small or not layers.has_call(model):
        return None
    trace = Trace(model, leaves)
    with trace.install_hooks():
        model(to_tensors(workload.get_probe_batch(1)[0]), training=False)
    bytes_per_sample = sum(to_array(tensor).nbytes for tensor in trace.tensors)
    sample_limit = max(_MAX_ACTIVATION_BYTES // max(bytes_per_sample, 1), _MIN_SAMPLE_COUNT)
    return sample_limit if sample_limit < size else None


@dataclass(frozen=True)
class PastTraining:
    """Whether the user has called `fit` on this model before the check."""

    happened: bool
    first_rate: float | None
    """The learning rate in the first epoch of the earlier `fit`, if a callback logged it."""
    is_loaded: bool
    """Whether the optimizer has made updates that no `fit` of this model explains."""
    loses_optimizer_state: bool
    """Whether the user's training resumes from an optimizer state that the check resets."""
    has_moments: bool = False
    """Whether that state includes moments, which a new optimizer cannot reproduce."""


class LiveKeras(Reference):
    def __init__(
        self,
        model: Any,
        workload: Workload,
        callbacks: Sequence[Any],
        state: PreservedState,
        leaves: list[layers.Leaf],
        random_ops: ValidationRandomOps,
        past: PastTraining,
        is_driven_by_port: bool,
    ) -> None:
        self.release = get_release()
        self.versions = get_versions()
        self._model = model
        self._workload = workload
        self._leaves = leaves
        self._random_ops = random_ops
        self._past = past
        self._is_driven_by_port = is_driven_by_port
        self._mixed_precision = state.mixed_precision
        self.callbacks = UserCallbacks(model, callbacks, state, workload.initial_epoch)
        self.callbacks.prepare(workload.epochs, workload.validation is not None, is_driven_by_port)
        self.reset = _save_training_variables(model, state.variables)
        self._probe_samples = (
            None if is_driven_by_port else _limit_probe_samples(model, leaves, workload)
        )
        self._train_step = TrainStep(model, leaves, make_class_weighter(workload.class_weight))
        any_batch_size = self._probe_samples is not None
        self._train_step.compile(create_signature(workload.train.specs, any_batch_size))

    def get_probes(self) -> KerasProbes:
        model = self._model
        train_step = self._train_step
        batch = self._workload.get_probe_batch(self._probe_samples)
        self.reset()
        model.reset_metrics()
        original, start = _perturb_weights(model, self._leaves)
        step = replace(train_step(batch, start), after=None)
        loss = measurements.measure_loss(model, self._leaves, train_step, step, batch)
        is_one_update = len(train_step.updates) == 1 and step.loss is not None
        gradients = train_step.updates[0] if is_one_update else {}
        weights = layers.describe_weights(model, self._leaves, set(gradients))

        self.reset()
        write_weights(model, start)
        validation = self._validate_sample()
        statistics = measurements.measure_statistics(self._leaves, step.calls)
        sparse_weights: list[SparseWeight] = []
        if gradients:
            sparse_weights += measurements.describe_sparse_weights(
                model, train_step, batch, self.reset
            )

        self.reset()
        self._start_first_epoch()
        is_overridden = self._past.first_rate is None and read_rate(model.optimizer) != step.rate
        update = None
        vary_rate = self.callbacks.may_change_learning_rate
        if gradients:
            update = measurements.measure_update(model, train_step, batch, start, vary_rate)
        self.reset()
        is_rate_unknown = self._past.happened and vary_rate and self._past.first_rate is None
        output_names = train_step.trace.output_names
        overridden_rate = step.rate if is_overridden else None
        if self._past.is_loaded:
            weights = [replace(weight, is_given=True) for weight in weights]
        limit = ReferenceLimit("optimizer-state", type(model.optimizer).__name__)
        return KerasProbes(
            model=KerasModel(weights, original, step, output_names, self._past.happened),
            loss=loss,
            update=update,
            statistics=statistics,
            validation=validation,
            probe_samples=self._probe_samples,
            mixed_precision=self._mixed_precision,
            sparse_weights=sparse_weights,
            auc_code=measurements.generate_auc_code(model),
            callbacks=self.callbacks.describe(not is_rate_unknown, overridden_rate),
            limits=[limit] if self._past.loses_optimizer_state else [],
            has_moments=self._past.has_moments,
        )

    def sample_augmented_inputs(self) -> Array | None:
        batch = self._workload.get_probe_batch(self._probe_samples)
        return measurements.sample_augmentation(self._model, self._leaves, batch)

    def list_preprocessings(self) -> Iterator[Preprocessing]:
        x = self._workload.get_probe_batch(self._probe_samples)[0]
        return find_preprocessings(self._model, self._leaves, x)

    def train(self, observer: TrainingObserver) -> KerasRun:
        self.reset()
        training = Training(
            self._model,
            self._workload,
            self._train_step,
            self._random_ops,
            self.callbacks,
            observer,
            self._probe_samples is not None,
            self._is_driven_by_port,
        )
        return training.run(self._past.first_rate)

    def _start_first_epoch(self) -> None:
        if self._past.first_rate is None:
            self.callbacks.start_first_epoch()
        else:
            self._model.optimizer.learning_rate = self._past.first_rate

    def _validate_sample(self) -> KerasValidation:
        batches = self._workload.sample_validation_batches(self._probe_samples)
        if not batches:
            return KerasValidation({})
        logs = self._model.evaluate(as_dataset(batches), return_dict=True, verbose=0)
        return KerasValidation(select_scalar_logs(logs, "val_"), self._random_ops.pop_all())


def _perturb_weights(model: Any, leaves: list[layers.Leaf]) -> tuple[Array, Array]:
    """Jitter the weights, as zeros and ones hide faults. Return the original and new values."""
    if not model.weights:
        raise InputError("The Keras model has no weights. Build its layers first.")
    original = read_weights(model)
    start = original.copy()
    arrays = unflatten(start, [tuple(weight.shape) for weight in model.weights])
    # A custom layer's untrained weights are constants, which the port need not hold as weights.
    builtin_leaves = (leaf for leaf in leaves if leaf.kind != CUSTOM_LAYER)
    indices = {index for leaf in builtin_leaves for index in leaf.weights.values()}
    indices |= {index for index, weight in enumerate(model.weights) if weight.trainable}
    jittered = probes.jitter_weights(arrays[index] for index in sorted(indices))
    for index, array in zip(sorted(indices), jittered, strict=True):
        arrays[index][...] = array
    write_weights(model, start)
    return original, start


def _detect_past_training(model: Any, callbacks: Sequence[Any], is_script: bool) -> PastTraining:
    """Return the `PastTraining` of `model`, with the initial learning rate if it was logged.

    If `is_script`, the checked training runs after the earlier `fit`. Otherwise it repeats it.
    """
    history = getattr(model, "history", None)
    has_history = isinstance(history, keras.callbacks.History) and bool(history.history)
    is_same_optimizer = has_stepped(getattr(model, "optimizer", None))
    if not is_same_optimizer:
        return PastTraining(has_history, None, is_loaded=False, loses_optimizer_state=False)
    happened = has_history or (not is_script and model.train_function is not None)
    first_rate = _find_first_logged_rate(history, model.optimizer) if has_history else None
    uses_state = not is_stateless(model.optimizer) or not all(map(is_passive, callbacks))
    is_continued = is_script or not happened
    loses_state = uses_state and is_continued
    loses_moments = loses_state and has_moments(model.optimizer)
    return PastTraining(happened, first_rate, not happened, loses_state, loses_moments)


def _find_first_logged_rate(history: Any, optimizer: Any) -> float | None:
    rates = history.history.get("learning_rate") or history.history.get("lr")
    has_first_epoch = history.epoch[:1] == [0]
    is_settable = hasattr(getattr(optimizer, "_learning_rate", None), "assign")
    if rates and has_first_epoch and is_settable:
        return float(np.asarray(rates[0]))
    return None
