"""Run the user's training with Keras's `fit` and the user's callbacks.

Each step and epoch is passed to a `TrainingObserver`, which repeats it in the port or records it.
"""

import functools
import sys
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from keras_side.datasets import disable_autotuning
from keras_side.library import IS_KERAS_2, keras, tf
from keras_side.loop import ignore_missing_metric_warnings
from keras_side.probes.adapters import as_dataset, to_tensors
from keras_side.probes.callbacks import UserCallbacks
from keras_side.probes.steps import TrainStep, read_weights, unwrap_optimizer, write_weights
from keras_side.probes.validation import ValidationRandomOps, select_scalar_logs
from keras_side.stopper_group import get_outcome
from parity.core import digests
from parity.core.arrays import Array
from parity.core.errors import InputError
from parity.core.patching import patched
from parity.protocol.batches import Batch
from parity.protocol.keras_records import (
    CallbackSideEffect,
    KerasEpoch,
    KerasRun,
    KerasStep,
    KerasValidation,
    TrainingObserver,
)
from parity.protocol.trace import Logs
from parity.protocol.workload import Workload


def read_moving_averages(model: Any) -> Array | None:
    """Return the final weights that the optimizer's EMA would give now, if it uses one."""
    if not any(optimizer.use_ema for optimizer in unwrap_optimizer(model.optimizer)):
        return None
    weights = read_weights(model)
    model.optimizer.finalize_variable_values(model.trainable_weights)
    averages = read_weights(model)
    write_weights(model, weights)
    return averages


def _allow_variable_epochs() -> AbstractContextManager[object]:
    """Return a patch that stops Keras from limiting every epoch to the step count of epoch 1."""
    if not IS_KERAS_2:
        trainer = sys.modules["keras.src.backend.tensorflow.trainer"]
        base = trainer.TFEpochIterator

        @contextmanager
        def keep_batch_count(self: Any) -> Iterator[None]:
            batch_count = getattr(self, "_num_batches", None)
            with base.catch_stop_iteration(self):
                yield
            self._num_batches = batch_count

        subclass = type(base.__name__, (base,), {"catch_stop_iteration": keep_batch_count})
        return patched(trainer, TFEpochIterator=subclass)
    adapters = sys.modules[keras.Model.__module__].data_adapter
    overrides = {"catch_stop_iteration": lambda _: suppress(StopIteration)}
    return patched(adapters, DataHandler=type("DataHandler", (adapters.DataHandler,), overrides))


class Training:
    """Runs `fit` with only its `train_function` replaced, by one that calls `step`."""

    def __init__(
        self,
        model: Any,
        workload: Workload,
        step: TrainStep,
        random_ops: ValidationRandomOps,
        callbacks: UserCallbacks,
        observer: TrainingObserver,
        is_large: bool,
        is_driven_by_port: bool = False,
    ) -> None:
        """If `is_driven_by_port`, `observer` gets each step before the next batch is read."""
        self._is_driven_by_port = is_driven_by_port
        self._model = model
        self._workload = workload
        self._step = step
        self._random_ops = random_ops
        self._callbacks = callbacks
        self._observer = observer
        self._overlaps = step.is_graph and not is_large and not is_driven_by_port
        self._worker = ThreadPoolExecutor(1)
        self._batches: Iterator[Batch] = iter(())
        self._weights: Array | None = None
        self._last: tuple[Batch, KerasStep] | None = None
        self._ended_step: KerasStep | None = None
        self._epoch: KerasEpoch | None = None
        self._history: list[Logs] = []
        self._rates: list[float] = []
        self._digests: list[str] = []
        self._last_side_effects: list[CallbackSideEffect] = []

    def run(self, first_rate: float | None) -> KerasRun:
        """Run `fit`. `first_rate` overrides the callbacks' learning rate for the first epoch."""
        model = self._model
        workload = self._workload

        def begin_epoch(epoch: int, logs: Logs) -> None:
            self._batches = workload.iterate_train_batches(epoch + 1 - workload.initial_epoch)
            self._weights = None
            self._ended_step = None
            self._epoch = None
            if epoch == 0 and first_rate is not None:
                model.optimizer.learning_rate = first_rate

        # These two run before and after all of the user's callbacks.
        first = keras.callbacks.Callback()
        first.on_test_begin = self._end_steps
        first.on_test_end = self._end_validation
        first.on_epoch_end = self._end_steps
        last = keras.callbacks.LambdaCallback(begin_epoch, self._end_epoch)
        # `fit` needs a dataset, but `_run_train_steps` takes its batches from the workload.
        placeholder = tf.data.Dataset.from_tensors(to_tensors(workload.get_probe_batch(1))).repeat()
        if workload.steps_per_epoch is None:  # `fit` then runs until `StopIteration`.
            placeholder = placeholder.filter(lambda *_: True)
        batches = workload.validation_batches
        train_function = patched(model, train_function=self._run_train_steps)
        variable_length = _allow_variable_epochs() if self._is_driven_by_port else nullcontext()
        with self._worker, train_function, variable_length, ignore_missing_metric_warnings():
            warnings.filterwarnings("ignore", "Your input ran out of data")
            model.fit(
                disable_autotuning(placeholder),
                steps_per_epoch=workload.steps_per_epoch,
                initial_epoch=workload.initial_epoch,
                epochs=workload.initial_epoch + workload.epochs,
                validation_data=as_dataset(batches) if batches else None,
                validation_freq=workload.options.validation_freq,
                callbacks=[first, *self._callbacks.running, last],
                shuffle=False,
                verbose=0,
            )
        stopper = self._callbacks.stopper
        stopper.best_epoch = max(stopper.best_epoch - workload.initial_epoch, 0)
        expected = stopper.best_epoch + 1 if stopper.restore_best_weights else len(self._history)
        final_digest = digests.compute_digest([read_weights(model)])
        kept = digests.find_epoch_by_digest(final_digest, self._digests, expected)
        outcome = get_outcome(stopper, self._history, kept)
        side_effects = [*self._last_side_effects, *self._callbacks.pop_side_effects()]
        return KerasRun(self._history, self._rates, outcome, side_effects)

    def _run_train_steps(self, iterator: Any) -> Any:
        steps = int(np.asarray(self._model.steps_per_execution or 1))
        for index in range(steps):
            if self._is_driven_by_port:
                self._report_last_step()
            batch = next(self._batches, None)
            if batch is None and index == 0:
                raise StopIteration
            if batch is None:
                break
            last = self._finish_last_step()
            before = read_weights(self._model) if self._weights is None else self._weights
            run = functools.partial(self._step, batch, before)
            # A graph runs outside Python, so the observer can process the last step meanwhile.
            result = self._worker.submit(run).result if self._overlaps else run
            if last:
                self._observer.on_step(*last)
            self._last = batch, result()
        return self._step.logs

    def _finish_last_step(self) -> tuple[Batch, KerasStep] | None:
        """Return the pending batch and step, with any weight changes that callbacks made."""
        if self._last is None:
            return None
        batch, step = self._last
        self._last = None
        if side_effects := self._callbacks.pop_side_effects():
            step = replace(step, after=read_weights(self._model), influences=side_effects)
        self._weights = step.after
        self._ended_step = step
        return batch, step

    def _report_last_step(self) -> None:
        if last := self._finish_last_step():
            self._observer.on_step(*last)

    def _end_steps(self, *_: Any, **__: Any) -> None:
        if self._epoch:
            return
        self._report_last_step()
        step = self._ended_step
        if step is None:
            raise InputError(
                "A callback compiles the Keras model again during fit, so the check cannot trace "
                "its steps. Check the training before and after that point separately."
            )
        assert step.after is not None
        self._rates.append(step.rate)
        self._random_ops.pop_all()
        averages = read_moving_averages(self._model)
        self._epoch = KerasEpoch(step.after, KerasValidation({}), averages, validates=False)

    def _end_validation(self, logs: Logs | None = None) -> None:
        assert self._epoch
        validation = KerasValidation({}, self._random_ops.pop_all())
        self._epoch = replace(self._epoch, validation=validation, validates=True)

    def _end_epoch(self, epoch: int, logs: Logs) -> None:
        assert self._epoch
        self._history.append({name: logs[name] for name in select_scalar_logs(logs)})
        self._digests.append(digests.compute_digest([read_weights(self._model)]))
        validation = replace(self._epoch.validation, logs=select_scalar_logs(logs))
        self._last_side_effects = self._callbacks.pop_side_effects()
        self._observer.on_epoch_end(
            replace(self._epoch, validation=validation, influences=self._last_side_effects)
        )
