"""Read the user's datasets, generators and loaders with Keras's data adapters."""

import importlib
import itertools
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from keras_side.datasets import disable_autotuning
from keras_side.library import IS_KERAS_2, keras, tf
from parity.core.errors import InputError
from parity.protocol.batches import Batch, Data, Spec, as_array, infer_specs, is_text, map_arrays
from parity.protocol.workload import ENDLESS


def _import_src(module: str) -> Any:
    return importlib.import_module(f"{keras.__name__}.src.{module}")


def open_stream(name: str, data: Any) -> "KerasStream":
    return KerasStream(name, data)


class KerasStream:
    """A `Source` that holds one batch at a time. Like `fit`, it exhausts a generator."""

    def __init__(self, name: str, data: Any) -> None:
        self._name = name
        try:
            self._adapter = _create_adapter(data)
            if IS_KERAS_2:
                self._dataset = self._adapter.get_dataset()
            else:
                self._dataset = self._adapter.get_tf_dataset()
        except (TypeError, ValueError) as error:
            raise InputError(f"Keras cannot read {name}: {error}") from error
        self.specs = _as_batch(tf.nest.map_structure(self._to_spec, self._dataset.element_spec))
        self.steps = _count_batches(data)
        self.pass_length: int | None = None
        self._peeked_pass: Iterator[Batch] | None = None
        self._example: Batch | None = None
        self._open_pass: Generator[Batch, None, None] | None = None

    def get_example_batch(self) -> Batch:
        if self._example is None:
            batches = self._start_pass()
            self._example = next(batches, None)
            if self._example is None:
                raise InputError(f"{self._name} has no batches. Pass a non-empty dataset.")
            self._peeked_pass = itertools.chain([self._example], batches)
        return self._example

    def iterate_epoch(self, epoch: int) -> Iterator[Batch]:
        batches = self._peeked_pass or self._start_pass()
        self._peeked_pass = None
        return batches

    def close_pass(self) -> None:
        if self._open_pass:
            self._open_pass.close()

    def _start_pass(self) -> Iterator[Batch]:
        self.close_pass()
        self._open_pass = self._generate_batches()
        return self._open_pass

    def _generate_batches(self) -> Generator[Batch, None, None]:
        if not IS_KERAS_2:
            self._adapter.on_epoch_begin()
        try:
            batch_count = 0
            for batch in self._dataset.as_numpy_iterator():
                batch_count += 1
                yield _as_batch(map_arrays(as_array, batch))
            self.pass_length = self.pass_length or batch_count
        finally:
            self._adapter.on_epoch_end()

    def _to_spec(self, spec: Any) -> Spec:
        if not isinstance(spec, tf.TensorSpec) or not spec.shape.rank:
            raise InputError(
                f"{self._name} must yield batches of dense tensors of a known rank, but yields "
                f"{spec}. Batch it, pad ragged tensors, and call tf.ensure_shape after py_function."
            )
        return Spec(tuple(spec.shape), np.dtype(spec.dtype.as_numpy_dtype))


def cast_to_floatx(data: Data) -> Data:
    """Cast the floating-point arrays of `data` to Keras's `floatx`, as `fit` does."""
    floatx = keras.backend.floatx()
    return map_arrays(
        lambda array: array.astype(floatx, copy=False) if array.dtype.kind == "f" else array, data
    )


def to_tensors(data: Data) -> Data:
    return map_arrays(tf.constant, cast_to_floatx(data))


def create_signature(specs: Batch, any_batch_size: bool = False) -> Any:
    def to_tensor_spec(spec: Spec) -> Any:
        dtype = keras.backend.floatx() if spec.dtype.kind == "f" else spec.dtype
        shape = (None, *spec.shape[1:]) if any_batch_size else spec.shape
        return tf.TensorSpec(shape, tf.string if is_text(spec) else dtype)

    return map_arrays(to_tensor_spec, specs)


def as_dataset(batches: Sequence[Batch]) -> Any:
    generate_batches = partial(map, cast_to_floatx, batches)
    signature = create_signature(infer_specs(batches))
    dataset = tf.data.Dataset.from_generator(generate_batches, output_signature=signature)
    return disable_autotuning(dataset.apply(tf.data.experimental.assert_cardinality(len(batches))))


def pack_batch(batch: Any) -> Any:
    """Pack `batch` for `train_step`, which takes a batch without targets as a bare `x`."""
    return keras.utils.pack_x_y_sample_weight(*batch)


def make_class_weighter(class_weight: Mapping[int, float] | None) -> Callable[[Any], Any]:
    """Return a function that packs a batch, and applies `class_weight` with Keras's code."""
    if class_weight is None:
        return pack_batch
    try:
        if IS_KERAS_2:
            create = _import_src("engine.data_adapter")._make_class_weight_map_fn
        else:
            module = _import_src("trainers.data_adapters.tf_dataset_adapter")
            create = module.make_class_weight_map_fn
        add_class_weights = create(class_weight)
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(f"class_weight must be a dict from classes to weights: {error}") from error
    return lambda data: add_class_weights(*data)


def _create_adapter(data: Any) -> Any:
    if IS_KERAS_2:
        adapter_class = _import_src("engine.data_adapter").select_data_adapter(data, None)
        return adapter_class(data, None, steps=1)
    return _import_src("trainers.data_adapters").get_data_adapter(data)


def _as_batch(element: Any) -> Batch:
    return element if isinstance(element, tuple) else (element,)


def _count_batches(data: Any) -> int | None:
    if isinstance(data, tf.data.Dataset):
        length = int(data.cardinality())
        if length == tf.data.INFINITE_CARDINALITY:
            return ENDLESS
        return None if length == tf.data.UNKNOWN_CARDINALITY else length
    if hasattr(data, "num_batches"):
        return int(data.num_batches or ENDLESS)
    try:
        return len(data)
    except TypeError:  # A generator, or a loader over one.
        return None
