"""Detect a change of the samples or the batch size after a script's first epoch."""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from parity.checks.data.derived_values import DerivedValues
from parity.checks.data.row_index import UNKNOWN
from parity.checks.data.sample_matcher import RowMatches
from parity.checks.data.script_data import ScriptData
from parity.core.arrays import Array
from parity.protocol.scripts import ScriptBatch


class EpochBatches(NamedTuple):
    epoch: int
    batches: list[RowMatches]
    is_complete: bool
    uncompared: Sequence[ScriptBatch] = ()
    """The content of `batches`, if Keras did not take their steps."""
    has_microbatches: bool = False


class Change(NamedTuple):
    epoch: int
    description: str
    is_in_targets: bool = False


def find_first_change(data: ScriptData, epochs: Iterable[EpochBatches]) -> Change | None:
    batch_size = max(data.train.batch_sizes)
    had_keras_targets = UNKNOWN not in data.train.rows and not data.train.mislabelled_count
    create_derived_values = functools.cache(lambda: DerivedValues(data))
    for epoch in epochs:
        if epoch.epoch == 1 or not epoch.batches:
            continue
        if description := _describe_change(epoch, data, batch_size):
            return Change(epoch.epoch, description)
        if had_keras_targets and any(batch.mislabelled_count for batch in epoch.batches):
            return Change(epoch.epoch, "its samples have other targets", is_in_targets=True)
        for batch, matches in zip(epoch.uncompared, epoch.batches, strict=False):
            if len({batch.sampler, data.train.batches[0].sampler} - {""}) > 1:
                return Change(epoch.epoch, "its loader has another sampler")
            if create_derived_values().has_changed(batch, matches.rows):
                return Change(epoch.epoch, "its loss has other per-sample values, such as weights")
    return None


def _describe_change(epoch: EpochBatches, data: ScriptData, batch_size: int) -> str | None:
    """Describe how `epoch` differs from epoch 1, whose batch size is `batch_size`, if at all."""
    sizes = [batch.size for batch in epoch.batches]
    if max(sizes) > batch_size or (len(sizes) > 2 and max(sizes) < batch_size):
        return f"a batch has {max(sizes)} samples, and no longer {batch_size}"
    # An epoch of a stream can start anywhere in a pass, and so have other partial batches.
    is_stream = bool(data.fit.options.steps_per_epoch) or data.fit.may_change_data
    known_sizes = {*data.train.batch_sizes, (data.fit.train.epoch_size or 0) % batch_size}
    has_fixed_sizes = not is_stream and len(set(data.train.batch_sizes)) <= 2
    if has_fixed_sizes and not epoch.has_microbatches and (new_sizes := set(sizes) - known_sizes):
        return f"a batch has {max(new_sizes)} samples, and no longer {batch_size}"
    is_comparable = epoch.is_complete and data.collection.is_complete
    if is_comparable and abs(sum(sizes) - data.train.size) >= (batch_size if is_stream else 1):
        return f"an epoch has {sum(sizes):,} samples, and no longer {data.train.size:,}"
    if UNKNOWN in data.train.rows:
        return None
    rows = np.concatenate([batch.rows for batch in epoch.batches])
    if np.isin(rows, data.held_out_rows).any():
        return "it trains on validation samples"
    # Keras's pass may have dropped the samples of a partial batch.
    max_dropped = data.fit.train.batch_size - 1 if data.fit.train.drops_last else 0
    unknown = (rows == UNKNOWN).sum()
    is_complete = data.collection.is_complete and data.fit.train.is_complete
    if is_complete and (unknown > max_dropped or unknown == len(rows) > 2):
        return "its inputs have other values"
    # With `steps_per_epoch`, an epoch can span two passes over the data.
    is_one_pass = not data.fit.options.steps_per_epoch and not _count_repeats(data, data.train.rows)
    if is_complete and is_one_pass and _count_repeats(data, rows) > max_dropped:
        return "it draws samples with replacement"
    return None


def _count_repeats(data: ScriptData, rows: Array) -> int:
    """Return the number of `rows` in excess of their multiplicity in Keras's data."""
    keras = np.concatenate([data.matcher.train_rows, data.matcher.validation_rows]).astype(int)
    available = np.bincount(keras)
    drawn = np.bincount(rows[rows != UNKNOWN], minlength=len(available))
    return int(np.maximum(drawn - available, 0).sum())
