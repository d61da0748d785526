"""Batches of NumPy arrays in the format of `fit`: `(x,)`, `(x, y)` or `(x, y, weights)`."""

import math
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, overload

import numpy as np

from parity.core.arrays import Array
from parity.core.errors import InputError

Data = Any
"""An array, or a tuple, list or dict of arrays."""
Batch = tuple[Data, ...]


@dataclass(frozen=True)
class Spec:
    """An array's shape and dtype. An axis whose size varies between batches is `None`."""

    shape: tuple[int | None, ...]
    dtype: np.dtype[Any]


class Source(Protocol):
    @property
    def steps(self) -> int | None:
        """The number of batches in one pass, if it is known."""

    @property
    def specs(self) -> Batch:
        """The structure of a batch, with a `Spec` for each array."""

    def get_example_batch(self) -> Batch: ...

    def iterate_epoch(self, epoch: int) -> Iterator[Batch]: ...


def map_arrays(function: Callable[[Any], Any], data: Data) -> Data:
    if isinstance(data, Mapping):
        return {name: map_arrays(function, item) for name, item in data.items()}
    if isinstance(data, tuple) or (isinstance(data, list) and data and hasattr(data[0], "shape")):
        return tuple(map_arrays(function, item) for item in data)
    return None if data is None else function(data)


def list_arrays(data: Data) -> list[Any]:
    arrays: list[Any] = []
    map_arrays(arrays.append, data)
    return arrays


def count_samples(data: Data) -> int:
    return len(list_arrays(data)[0])


def slice_batches(sample_count: int, batch_size: int) -> list[slice]:
    """Return the row slice of each batch. As in `fit`, the last batch may be smaller."""
    return [slice(start, start + batch_size) for start in range(0, sample_count, batch_size)]


def take_rows(data: Batch, rows: Array | slice) -> Batch:
    return tuple(map_arrays(lambda array: array[rows], data))


def is_text(array: Array | Spec) -> bool:
    return array.dtype.kind in "USO"


def as_array(values: Any) -> Array:
    """Convert `values` to an array. Bytes and string objects get a `str` dtype."""
    array = np.asarray(values)
    if array.dtype.kind not in "SO" or not array.size:
        return array
    if isinstance(array.flat[0], bytes):
        return np.char.decode(array.astype(bytes), "utf-8", "replace")
    if all(isinstance(item, str) for item in array.flat):
        return array.astype(str)
    return array.astype(np.float32)  # A DataFrame whose columns have several types.


def as_arrays(name: str, data: Data) -> Data:
    try:
        converted = map_arrays(as_array, data)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{name} must be arrays of numbers or of text, each of one shape ({error}). Pass "
            "columns of different dtypes as a dict."
        ) from error
    arrays = list_arrays(converted)
    if not arrays or any(array.dtype.kind not in "biufU" or not array.ndim for array in arrays):
        raise InputError(
            f"{name} must be arrays of numbers or of text, with a row for each sample."
        )
    lengths = [len(array) for array in arrays]
    if len(set(lengths)) > 1 or not lengths[0]:
        raise InputError(
            f"The arrays of {name} have {lengths} samples. Pass equal, nonzero lengths."
        )
    return converted


def infer_specs(batches: Iterable[Batch]) -> Batch:
    remaining = iter(batches)
    first = next(remaining)
    shapes = [tuple(array.shape) for array in list_arrays(first)]
    for batch in remaining:
        for index, array in enumerate(list_arrays(batch)):
            pairs = zip(shapes[index], array.shape, strict=True)
            shapes[index] = tuple(size if size == other else None for size, other in pairs)
    merged = iter(shapes)
    return tuple(map_arrays(lambda array: Spec(next(merged), array.dtype), first))


@dataclass(frozen=True)
class ArraySource:
    data: Batch
    batch_size: int

    @property
    def steps(self) -> int:
        return math.ceil(count_samples(self.data) / self.batch_size)

    @property
    def specs(self) -> Batch:
        first = take_rows(self.data, slice(self.batch_size))
        last = take_rows(self.data, slice((self.steps - 1) * self.batch_size, None))
        return infer_specs([first, last])

    def get_example_batch(self) -> Batch:
        return self.sample_evenly(self.batch_size)

    def sample_evenly(self, sample_count: int) -> Batch:
        """Return up to `sample_count` evenly spaced rows, as `data` may be sorted by class."""
        size = count_samples(self.data)
        return take_rows(self.data, np.linspace(0, size - 1, min(sample_count, size), dtype=int))

    def iterate_epoch(self, epoch: int) -> Iterator[Batch]:
        """Yield the batches of `epoch`, shuffled. Recordings depend on this order."""
        order = np.random.RandomState(epoch).permutation(count_samples(self.data))
        for rows in slice_batches(len(order), self.batch_size):
            yield take_rows(self.data, order[rows])

    def list_batches(self) -> list[Batch]:
        return [
            take_rows(self.data, rows)
            for rows in slice_batches(count_samples(self.data), self.batch_size)
        ]


@dataclass(frozen=True)
class ListSource:
    batches: Sequence[Batch]
    specs: Batch

    @property
    def steps(self) -> int:
        return len(self.batches)

    def get_example_batch(self) -> Batch:
        return self.batches[0]

    def iterate_epoch(self, epoch: int) -> Iterator[Batch]:
        return iter(self.batches)


def concatenate_batches(batches: Sequence[Batch]) -> Batch:
    columns = zip(*map(list_arrays, batches), strict=True)
    return tuple(map_arrays(lambda _: np.concatenate(next(columns)), batches[0]))


class BatchFile(Sequence[Batch]):
    """Batches stored in a temporary file, so that both sides can read them repeatedly."""

    def __init__(self, batches: Iterable[Batch]) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115  `finalize` closes it.
        weakref.finalize(self, self._file.close)
        self._lock = threading.Lock()  # TensorFlow reads ahead in threads of its own.
        self._offsets: list[int] = []
        self._structure: Batch = ()
        for batch in batches:
            self._offsets.append(self._file.tell())
            self._structure = map_arrays(lambda array: array[:0].copy(), batch)
            for array in list_arrays(batch):
                np.lib.format.write_array(self._file, array, allow_pickle=False)

    def __len__(self) -> int:
        return len(self._offsets)

    @overload
    def __getitem__(self, index: int) -> Batch: ...

    @overload
    def __getitem__(self, index: slice) -> list[Batch]: ...

    def __getitem__(self, index: int | slice) -> Batch | list[Batch]:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        with self._lock:
            self._file.seek(self._offsets[index])
            return tuple(
                map_arrays(lambda _: np.lib.format.read_array(self._file), self._structure)
            )
