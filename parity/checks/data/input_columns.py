"""Regroup the columns of Keras's inputs into the tensors that the port's model takes."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from parity.checks.data.row_index import RowIndex, compute_match_fraction
from parity.core.arrays import Array
from parity.protocol.batches import is_text
from parity.protocol.scripts import KerasFit, KerasSamples, ScriptBatch

_MAX_COLUMN_COUNT = 1024
"""The number of columns above which only their concatenation in Keras's order is tried."""
_MAX_ENTRY_COUNT = 20_000_000
_QUANTILES = np.linspace(0, 1, 33)


def regroup_inputs(fit: KerasFit, batches: Sequence[ScriptBatch]) -> KerasFit:
    """Return `fit` with `inputs` joined or split as in `batches`, if the samples then match.

    Only the arrays for looking up samples change. Keras still trains on its own `data`.
    """
    inputs = fit.train.inputs
    parts = [part for part in (fit.train, fit.validation) if part]
    if any(part.is_ragged for part in parts) or any(map(is_text, inputs)):
        return fit
    shapes = {tuple(array.shape[1:] for array in part.inputs) for part in parts}
    torch_shapes = {tuple(array.shape[1:] for array in batch.inputs) for batch in batches}
    keras_sizes = Counter(map(_count_columns, inputs))
    torch_sizes = Counter(map(_count_columns, batches[0].inputs))
    if len(shapes) > 1 or len(torch_shapes) > 1 or keras_sizes <= torch_sizes:
        return fit
    # An input is left as it is if both sides have equally many of its size.
    sizes = {size for size in keras_sizes | torch_sizes if keras_sizes[size] != torch_sizes[size]}
    slots = [slot for slot, array in enumerate(inputs) if _count_columns(array) in sizes]
    tensors = _collect_tensors(batches, sizes)
    if not tensors:
        return fit

    def join_inputs(part: KerasSamples) -> Array:
        return _join_columns([part.inputs[slot] for slot in slots])

    tables = list(map(join_inputs, parts))
    for sources in _generate_sources(tables[0], _join_columns(tensors)):
        groups = np.split(sources, np.cumsum([_count_columns(t) for t in tensors[:-1]], dtype=int))
        pairs = [pair for pair in zip(tensors, groups, strict=True) if pair[1].min() >= 0]
        if sum(len(group) for _, group in pairs) < tables[0].shape[1]:
            continue
        regrouped = [
            [table[:, group].reshape(-1, *tensor.shape[1:]) for tensor, group in pairs]
            for table in tables
        ]
        rows = RowIndex(regrouped).find_rows([tensor for tensor, _ in pairs])
        if compute_match_fraction(rows) >= 0.5:
            train, *validation = (
                replace(part, inputs=[*_omit_slots(part.inputs, slots), *arrays])
                for part, arrays in zip(parts, regrouped, strict=True)
            )
            return replace(fit, train=train, validation=next(iter(validation), None))
    return fit


def _count_columns(array: Array) -> int:
    return math.prod(array.shape[1:])


def _join_columns(arrays: Sequence[Array]) -> Array:
    return np.concatenate([array.reshape(len(array), -1) for array in arrays], axis=1)


def _omit_slots(arrays: Sequence[Array], slots: Sequence[int]) -> list[Array]:
    return [array for slot, array in enumerate(arrays) if slot not in slots]


def _collect_tensors(batches: Sequence[ScriptBatch], sizes: set[int]) -> list[Array]:
    """Concatenate the leading `batches`, for each input with a column count in `sizes`."""
    entry_count = sum(array.size for array in batches[0].inputs)
    leading = batches[: _MAX_ENTRY_COUNT // max(entry_count, 1) + 1]
    tensors = map(np.concatenate, zip(*(batch.inputs for batch in leading), strict=True))
    selected = [tensor for tensor in tensors if tensor.size and _count_columns(tensor) in sizes]
    return [tensor for tensor in selected if len(tensor) == len(selected[0])]


def _generate_sources(keras: Array, torch: Array) -> Iterator[Array]:
    """Yield candidates for the `keras` column of each `torch` column, with -1 for none."""
    keras_count, torch_count = keras.shape[1], torch.shape[1]
    sources = np.full(torch_count, -1)
    if keras_count <= torch_count <= _MAX_COLUMN_COUNT:
        keras_quantiles, torch_quantiles = map(_compute_quantiles, (keras, torch))
        distances = np.array([np.abs(torch_quantiles - row).sum(1) for row in keras_quantiles])
        for _ in range(keras_count):
            source, column = np.unravel_index(distances.argmin(), distances.shape)
            sources[column] = source
            distances[source] = distances[:, column] = np.inf
        yield sources
    if keras_count <= torch_count:
        yield np.where(np.arange(torch_count) < keras_count, np.arange(torch_count), -1)


def _compute_quantiles(table: Array) -> Array:
    """Return a row for each column of `table`, with its mean and its quantiles."""
    values = np.nan_to_num(table.astype(float), posinf=0, neginf=0)
    return np.vstack([values.mean(0), np.quantile(values, _QUANTILES, axis=0)]).T
