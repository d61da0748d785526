"""`tf.data` datasets with low overhead in `fit`."""

from collections.abc import Callable, Iterable
from typing import Any

from keras_side.library import tf


def make_dataset(batches: Callable[[], Iterable[Any]]) -> Any:
    """Return one dataset of `batches()` for all epochs, so that `fit` creates one iterator."""
    signature = tf.nest.map_structure(
        lambda array: tf.TensorSpec((None, *array.shape[1:]), array.dtype), next(iter(batches()))
    )
    return disable_autotuning(tf.data.Dataset.from_generator(batches, output_signature=signature))


def disable_autotuning(dataset: Any) -> Any:
    """Disable the autotuning of `dataset`, which takes longer than training a small problem."""
    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.apply_default_optimizations = False
    options.experimental_optimization.inject_prefetch = False
    return dataset.with_options(options)
