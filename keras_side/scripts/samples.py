"""Collect the samples that `fit` would read, for comparison with the torch script's."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from keras_side.library import IS_KERAS_2
from keras_side.probes import layers
from keras_side.probes.preprocessing import LOOKUPS, find_preprocessings
from parity.core.budget import Budget, estimate_loading_cost
from parity.core.heartbeat import heartbeat
from parity.protocol.batches import (
    ArraySource,
    Batch,
    Data,
    Source,
    concatenate_batches,
    count_samples,
    list_arrays,
    take_rows,
)
from parity.protocol.scripts import KerasSamples
from parity.protocol.workload import ENDLESS

_MAX_BYTES = 2_000_000_000
_SECOND_PASS_BATCH_COUNT = 8
_ENDLESS_STREAM_PASS_COUNT = 3


class SampleReader:
    def __init__(self, model: Any, example: Batch, budget: float) -> None:
        self._budget = budget
        leaves = [leaf for leaf in layers.list_leaves(model) if leaf.kind in LOOKUPS]
        lookups = next(find_preprocessings(model, leaves, example[0]), None)
        self._apply_lookups: Callable[[Data], Data] = lookups.apply if lookups else lambda x: x

    def read_arrays(self, source: ArraySource, steps: int | None, shuffle: Any) -> KerasSamples:
        """Return the `KerasSamples` that `fit` reads from `source` with `steps` and `shuffle`.

        `shuffle="batch"` keeps each batch's samples together. Only Keras 2 reorders the batches.
        """
        size = count_samples(source.data)
        epoch_size = min(size, (steps or size) * source.batch_size)
        inputs = self._list_inputs(source.data)
        samples = KerasSamples(source.data, inputs, source.batch_size, epoch_size)
        if (str(shuffle).lower() if IS_KERAS_2 else shuffle) == "batch":
            return replace(samples, reshuffles=IS_KERAS_2, has_fixed_batches=True, is_in_order=True)
        return replace(samples, reshuffles=bool(shuffle))

    def read_stream(self, source: Source, steps: int | None) -> KerasSamples:
        is_endless = source.steps in (None, ENDLESS) and steps is not None
        batch_limit = (steps or 0) * _ENDLESS_STREAM_PASS_COUNT if is_endless else None
        stream = source.iterate_epoch(1)
        batches = list(self._limit_batches(itertools.islice(stream, batch_limit)))
        is_complete = next(stream, None) is None
        sizes = list(map(count_samples, batches))
        has_full_epoch = is_complete or len(sizes) >= (steps or math.inf)
        epoch_size = sum(sizes[:steps]) if has_full_epoch else None
        shapes = {tuple(array.shape[1:] for array in list_arrays(batch)) for batch in batches}
        if len(shapes) > 1:
            inputs = self._list_inputs(batches[0])
            return KerasSamples(batches[0], inputs, max(sizes), epoch_size, False, is_ragged=True)

        data = concatenate_batches(batches)
        first = _hash_rows(data)
        if is_endless and not is_complete:
            return self._deduplicate_samples(data, first, max(sizes), epoch_size)
        second_pass = list(itertools.islice(source.iterate_epoch(2), _SECOND_PASS_BATCH_COUNT))
        second = [row for batch in second_pass for row in _hash_rows(batch)]
        is_new = np.isin(second, first, invert=True)
        return KerasSamples(
            data,
            self._list_inputs(data),
            max(sizes),
            epoch_size,
            is_complete,
            drops_last=len(set(sizes)) == 1 and len(sizes) > 1,
            reshuffles=second != first[: len(second)],
            has_fixed_batches=_hash_batches(batches).issuperset(_hash_batches(second_pass)),
            is_in_order=True,
            is_augmented=is_complete and is_new.sum() >= min(max(sizes), len(second) / 2) > 0,
        )

    def _deduplicate_samples(
        self, data: Batch, rows: list[int], batch_size: int, epoch_size: int | None
    ) -> KerasSamples:
        """Return the distinct samples of `data`, marked incomplete if over half are distinct."""
        _, indices = np.unique(rows, return_index=True)
        indices.sort()
        is_complete = len(indices) <= len(rows) / 2
        later = rows[len(indices) :][: len(indices)]
        distinct = take_rows(data, indices)
        return KerasSamples(
            distinct,
            self._list_inputs(distinct),
            batch_size,
            epoch_size,
            is_complete,
            drops_last=True,
            reshuffles=not is_complete or later != rows[: len(later)],
            is_in_order=True,
        )

    def _list_inputs(self, data: Batch) -> list[Any]:
        return list_arrays(self._apply_lookups(data[0]))

    def _limit_batches(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        budget = Budget(self._budget)
        total_bytes = 0
        for batch in batches:
            yield batch
            heartbeat.record_progress()
            byte_count = sum(array.nbytes for array in list_arrays(batch))
            total_bytes += byte_count
            budget.spend(estimate_loading_cost(count_samples(batch), byte_count))
            if total_bytes > _MAX_BYTES or budget.is_exhausted:
                return


def _hash_batches(batches: list[Batch]) -> set[tuple[int, ...]]:
    return {tuple(sorted(_hash_rows(batch))) for batch in batches}


def _hash_rows(data: Batch) -> list[int]:
    """Return a hash of each sample's inputs."""
    columns = zip(*list_arrays(data[0]), strict=True)
    return [
        hash(tuple(repr(value) if isinstance(value, str) else value.tobytes() for value in row))
        for row in columns
    ]
