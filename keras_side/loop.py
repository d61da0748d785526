"""Training in Keras with one `model.fit`. `torch_side/loop.py` is the equivalent explicit loop."""

import itertools
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from keras_side.datasets import disable_autotuning, make_dataset
from keras_side.library import keras, tf
from parity.protocol.problem import Batch, Dtype, Problem
from parity.protocol.trace import Logs


class Datasets(NamedTuple):
    train: Any
    validation: Any


def make_datasets(problem: Problem, dtype: Dtype) -> Datasets:
    """Return datasets with the same batches as the torch loop. Each `fit` restarts them."""

    def generate_train_batches() -> Iterator[Any]:
        for epoch in itertools.count(1):
            yield from map(_to_keras_batch, problem.iterate_train_batches(epoch, dtype))

    train = make_dataset(generate_train_batches)
    if problem.validation is None:
        return Datasets(train, None)
    batches = map(_to_keras_batch, problem.iterate_validation_batches(dtype))
    samples = tf.nest.map_structure(lambda *arrays: tf.concat(arrays, 0), *batches)
    validation = tf.data.Dataset.from_tensor_slices(samples).batch(problem.batch_size)
    return Datasets(train, disable_autotuning(validation))


def fit(model: Any, problem: Problem, data: Datasets, callbacks: Sequence[Any]) -> None:
    if problem.plateau is not None:
        callbacks = [*callbacks, keras.callbacks.ReduceLROnPlateau(**problem.plateau)]

    with ignore_missing_metric_warnings():
        model.fit(
            data.train,
            steps_per_epoch=problem.steps_per_epoch,
            epochs=problem.epochs,
            validation_data=data.validation,
            validation_freq=problem.validation_freq,
            callbacks=callbacks,
            shuffle=False,
            verbose=0,
        )


def validate(model: Any, data: Datasets) -> Logs:
    if data.validation is None:
        return {}
    logs = model.evaluate(data.validation, return_dict=True, verbose=0)
    return {f"val_{name}": float(value) for name, value in logs.items()}


@contextmanager
def ignore_missing_metric_warnings() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*conditioned on metric")
        yield


def _to_keras_batch(batch: Batch) -> Any:
    return (batch.x, *batch.masks), batch.y
