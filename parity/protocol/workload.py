"""The data and the arguments of the user's `fit` call, as the same batches for both sides."""

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol, runtime_checkable

from parity.core.errors import InputError
from parity.protocol.batches import (
    ArraySource,
    Batch,
    BatchFile,
    Source,
    as_arrays,
    count_samples,
    take_rows,
)
from parity.stopping.settings import validate_finite, validate_integer

OpenStream = Callable[[str, Any], Source]
"""Creates a `Source` from an argument's name and its dataset, generator or loader."""

ENDLESS = -1
"""The `steps` of a source that repeats."""
DEFAULT_BATCH_SIZE = 32
_SAMPLED_BATCHES = 3


@runtime_checkable
class _MeasuredSource(Protocol):
    pass_length: int | None
    """The number of batches in the first pass, or `None` until that pass is exhausted."""


@dataclass(frozen=True)
class EpochLayout:
    """How `steps_per_epoch` divides the passes over the data into epochs."""

    uneven_steps: Sequence[int] = ()
    """The step count of each epoch, if the data runs out in some. Otherwise empty."""
    resumes_pass: bool = False
    """Whether each epoch resumes the pass over the data where the previous epoch ended."""


@dataclass(frozen=True)
class FitOptions:
    """The arguments of `fit` that are neither data nor callbacks."""

    batch_size: int | None = 32
    epochs: int = 20
    validation_split: float = 0.0
    steps_per_epoch: int | None = None
    validation_steps: int | None = None
    validation_freq: int | list[int] = 1
    validation_batch_size: int | None = None

    def __post_init__(self) -> None:
        validated: dict[str, Any] = {
            "epochs": validate_integer("epochs", self.epochs),
            "validation_split": validate_finite("validation_split", self.validation_split or 0),
        }
        for name in ("batch_size", "steps_per_epoch", "validation_steps", "validation_batch_size"):
            if getattr(self, name) is not None:
                validated[name] = validate_integer(name, getattr(self, name), least=1)
        frequency = self.validation_freq
        if isinstance(frequency, Collection):
            validated["validation_freq"] = [
                validate_integer("validation_freq", n, 1) for n in frequency
            ]
        else:
            validated["validation_freq"] = validate_integer("validation_freq", frequency, least=1)
        for name, value in validated.items():
            object.__setattr__(self, name, value)


class Workload:
    def __init__(
        self,
        train: Any,
        validation: Any,
        options: FitOptions,
        open_stream: OpenStream,
        sample_weight: Any = None,
        class_weight: Mapping[int, float] | None = None,
    ) -> None:
        self.options = options
        self.streams = [data for data in (train, validation) if _is_stream(data)]
        """The user's datasets, generators and loaders, whose state the check restores."""
        self.epochs = options.epochs
        self.initial_epoch = 0
        """The index at which Keras starts to number the `epochs` epochs."""
        self.class_weight = class_weight or None
        self.follows_keras_2 = False
        """Whether `steps_per_epoch` acts as in Keras 2. Recordings depend on the default order."""
        self.train = _open_source("train", train, options, open_stream)
        self.validation: Source | None = None
        if sample_weight is not None:
            self.train = _add_sample_weights(self.train, sample_weight)
        if validation is not None:
            self.validation = _open_source("validation", validation, options, open_stream)
        elif options.validation_split:
            self.train, self.validation = _split_validation(self.train, options.validation_split)
        self.train = _set_batch_size(self.train, options.batch_size, options.steps_per_epoch)
        if self.validation:
            batch_size = options.validation_batch_size or options.batch_size
            self.validation = _set_batch_size(self.validation, batch_size, options.validation_steps)
        if self.class_weight and len(self.train.specs) != 2:
            raise InputError("class_weight needs batches of (x, y), without sample weights.")
        self._unfinished_pass: Iterator[Batch] = iter(())
        self._is_indexed = _is_stream(train) and hasattr(train, "__getitem__")
        self._is_generator = isinstance(train, Iterator)

    @property
    def steps_per_epoch(self) -> int | None:
        return self.options.steps_per_epoch or self.train.steps

    @cached_property
    def validation_size(self) -> int:
        return sum(map(count_samples, self.validation_batches))

    def get_probe_batch(self, sample_count: int | None = None) -> Batch:
        return take_rows(self.train.get_example_batch(), slice(sample_count))

    def iterate_train_batches(self, epoch: int) -> Iterator[Batch]:
        """Return the batches of `epoch`. As in `fit`, `steps_per_epoch` resumes the last pass."""
        steps = self.options.steps_per_epoch
        first = next(self._unfinished_pass, None) if self._resumes_pass and epoch > 1 else None
        if first is None:
            numbers = itertools.count(epoch) if self._repeats_arrays else [epoch]
            passes = map(self.train.iterate_epoch, numbers)
            self._unfinished_pass = itertools.chain.from_iterable(passes)
            first = next(self._unfinished_pass, None)
        if first is None:
            raise InputError(
                f"train has no batch left for epoch {epoch}. Pass a dataset, or a generator that "
                "never ends and steps_per_epoch."
            )
        return itertools.islice(itertools.chain([first], self._unfinished_pass), steps)

    def get_epoch_layout(self) -> EpochLayout:
        """Return the `EpochLayout`. Read `train` first, to measure a stream of unknown length."""
        steps = self.list_epoch_steps()
        return EpochLayout(steps if len(set(steps)) > 1 else (), self._resumes_pass)

    def list_epoch_steps(self) -> list[int]:
        """Return each epoch's step count under `steps_per_epoch`, or `[]` if the data suffices.

        Keras 3 ends an epoch at the end of a pass, and starts a new pass in the next epoch. Keras 2
        ends the training when the data runs out, which gives the remaining epochs 0 steps.
        """
        steps = self.options.steps_per_epoch
        batch_count = self.train.steps
        if batch_count is None and isinstance(self.train, _MeasuredSource):
            batch_count = self.train.pass_length
        if steps is None or batch_count is None or batch_count == ENDLESS:
            return []
        if self.train.steps == steps or (batch_count >= steps and not self._resumes_pass):
            return []
        if self._repeats_arrays:
            batch_count *= self.epochs
        full_epoch_count, remainder = divmod(batch_count, steps)
        counts = [steps] * min(full_epoch_count, self.epochs)
        if remainder or self.train.steps is None:  # An empty epoch finds the end of the stream.
            counts.append(remainder)
        if self.follows_keras_2 or self._is_generator:
            return (counts + [0] * self.epochs)[: self.epochs]
        return list(itertools.islice(itertools.cycle(counts), self.epochs))

    @property
    def _resumes_pass(self) -> bool:
        restarts = self.follows_keras_2 and self._is_indexed
        return self.options.steps_per_epoch is not None and not restarts

    @property
    def _repeats_arrays(self) -> bool:
        return self.follows_keras_2 and self._resumes_pass and isinstance(self.train, ArraySource)

    @cached_property
    def validation_batches(self) -> Sequence[Batch]:
        """The validation batches, read once so that both sides get equal data in every epoch."""
        source = self.validation
        steps = self.options.validation_steps
        if source is None:
            return []
        if isinstance(source, ArraySource):
            return source.list_batches()[:steps]
        return BatchFile(itertools.islice(source.iterate_epoch(1), steps))

    def sample_validation_batches(self, sample_count: int | None = None) -> list[Batch]:
        """Return a few full batches, plus a partial one if the last validation batch is partial."""
        source = self.validation
        if isinstance(source, ArraySource):
            batch_size = sample_count or source.batch_size
            remainder = min(count_samples(source.data) % source.batch_size, batch_size - 1)
            return ArraySource(
                source.sample_evenly(_SAMPLED_BATCHES * batch_size + remainder), batch_size
            ).list_batches()
        batches = self.validation_batches
        indices = dict.fromkeys([*range(len(batches))[:_SAMPLED_BATCHES], len(batches) - 1])
        return [take_rows(batches[index], slice(sample_count)) for index in indices if batches]


def _is_stream(data: Any) -> bool:
    is_array = hasattr(data, "__array__")
    return not is_array and not isinstance(data, tuple | list | Mapping | None)


def _open_source(name: str, data: Any, options: FitOptions, open_stream: OpenStream) -> Source:
    if data is None:
        raise InputError(f"{name} is None. Pass (x, y), or any value that fit accepts as x.")
    if _is_stream(data):
        source = open_stream(name, data)
        steps = options.steps_per_epoch if name == "train" else options.validation_steps
        if source.steps == ENDLESS and steps is None:
            argument = "steps_per_epoch" if name == "train" else "validation_steps"
            raise InputError(f"{name} never ends. Pass {argument}, as you do to fit.")
        return source
    is_batch = isinstance(data, tuple) or (isinstance(data, list) and len(data) in (2, 3))
    parts = list(data) if is_batch else [data]
    while parts and parts[-1] is None:
        parts.pop()
    if not 1 <= len(parts) <= 3:
        raise InputError(f"{name} must be (x,), (x, y) or (x, y, weights), not {len(parts)} items.")
    return ArraySource(as_arrays(name, tuple(parts)), DEFAULT_BATCH_SIZE)


def _set_batch_size(source: Source, batch_size: int | None, steps: int | None) -> Source:
    """Return `source` with `batch_size`. If it is `None`, split arrays into `steps` batches."""
    if not isinstance(source, ArraySource):
        return source
    default = math.ceil(count_samples(source.data) / steps) if steps else DEFAULT_BATCH_SIZE
    return replace(source, batch_size=batch_size or default)


def _add_sample_weights(source: Source, sample_weight: Any) -> ArraySource:
    if not isinstance(source, ArraySource) or len(source.data) != 2:
        raise InputError("sample_weight needs train=(x, y). A dataset yields its weights itself.")
    return ArraySource(as_arrays("train", (*source.data, sample_weight)), source.batch_size)


def _split_validation(source: Source, fraction: float) -> tuple[ArraySource, ArraySource]:
    """Split off the last `fraction` of the samples for validation, as `fit` does."""
    if not isinstance(source, ArraySource):
        raise InputError("validation_split needs arrays. With a dataset, pass validation= instead.")
    size = count_samples(source.data)
    split_index = math.floor(size * (1 - fraction))
    if not 0 < split_index < size:
        raise InputError(f"validation_split={fraction} leaves an empty split of {size} samples.")
    train = ArraySource(take_rows(source.data, slice(split_index)), source.batch_size)
    return train, ArraySource(take_rows(source.data, slice(split_index, None)), source.batch_size)
