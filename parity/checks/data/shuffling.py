"""Compare how a script and Keras shuffle their samples into batches."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from parity.checks import causes
from parity.checks.data.sample_matcher import SampleMapping
from parity.checks.data.script_data import ScriptData, is_same_set
from parity.checks.findings import Finding
from parity.core.arrays import Array
from parity.protocol.batches import is_text, list_arrays
from parity.protocol.scripts import ScriptBatch
from parity.protocol.torch_records import SourceLocation

_MIN_BATCH_COUNT = 4
_MIN_SAMPLE_COUNT = 12
"""The minimum sample count to test shuffling. With fewer, batches can recur by chance."""
_PROBE_BATCH_COUNT = 64

_SampleHash = Callable[[ScriptBatch], list[int]]


def diagnose_shuffling(
    data: ScriptData, location: SourceLocation | None, has_random_order: bool
) -> Iterator[Finding]:
    """Yield a finding if the scripts shuffle differently, ignoring the order within a batch."""
    second = data.collection.second_epoch
    is_same_batch = partial(_is_same_batch, _select_sample_hash(data))
    reshuffles = not all(map(is_same_batch, data.train.batches, second))
    if not data.fit.train.reshuffles:
        if not _has_keras_order(data, reshuffles, has_random_order):
            yield causes.EXTRA_SHUFFLE.report({}, location)
    elif second and not reshuffles:
        yield causes.MISSING_SHUFFLE.report({}, location)
    elif mixing := _describe_mixing(data):
        yield causes.MIXING.report({}, location, how=mixing)


def _has_keras_order(data: ScriptData, reshuffles: bool, has_random_order: bool) -> bool:
    rows = data.train.rows
    keras = data.matcher.train_rows
    if not data.train.is_matched:
        return not reshuffles or data.is_augmented()
    if not is_same_set(rows, keras):
        return not reshuffles or bool(data.fit.options.steps_per_epoch)
    starts = np.cumsum(data.train.batch_sizes)[:-1]
    is_in_order = all(map(is_same_set, np.split(rows, starts), np.split(keras, starts)))
    return not reshuffles and (is_in_order or has_random_order)


def _describe_mixing(data: ScriptData) -> str | None:
    keras = data.fit.train
    second = data.collection.second_epoch
    if keras.batch_size == 1 or not data.collection.is_complete:
        return None
    sample_count = sum(map(data.train.mapping.count_rows, second))
    is_testable = sample_count >= _MIN_SAMPLE_COUNT and len(data.train.batches) > 2
    if is_testable and _keeps_batches(data) != keras.has_fixed_batches:
        side = "Keras" if keras.has_fixed_batches else "the port"
        return f"only {side} keeps its batches, and shuffles their order"
    targets = list_arrays(keras.data[1])[:1] if len(keras.data) > 1 else []
    rows = data.train.known_rows
    rows = rows[rows < len(data.matcher.train_rows)]
    if not targets or is_text(targets[0]) or len(rows) < data.train.size:
        return None
    actual = _measure_sortedness(targets[0][rows], keras.batch_size)
    expected = _measure_sortedness(targets[0], keras.batch_size) if keras.is_in_order else 0.0
    if max(actual, expected) > max(1, 4 * min(actual, expected)):
        side = "the port" if actual > expected else "Keras"
        return f"only {side} has batches that are sorted by target, as with a small shuffle buffer"
    return None


def _measure_sortedness(targets: Array, batch_size: int) -> float:
    """Return the normalized variance of the batch means of `targets`; rarely over 1 if shuffled."""
    batches = len(targets) // batch_size
    if batches < _MIN_BATCH_COUNT:
        return 0.0
    values = targets[: batches * batch_size].reshape(batches, batch_size, -1)[..., :64] * 1.0
    spread = values.var((0, 1)).sum()
    between = values.mean(1).var(0, ddof=1).sum() * batch_size
    threshold = 4 + 8 * math.sqrt(2 / (batches - 1))
    return float(between / spread / threshold) if spread else 0.0


def _keeps_batches(data: ScriptData) -> bool:
    """Return whether each collected batch of epoch 2 is also a batch of epoch 1."""
    hash_samples = _select_sample_hash(data)
    first = list(map(hash_samples, data.train.batches))
    second = list(map(hash_samples, data.collection.second_epoch))
    # With few distinct samples a composition recurs by chance, so then the order must recur too.
    has_duplicates = len(set().union(*first)) < len(first[0])
    if not has_duplicates or data.fit.train.has_fixed_batches:
        first, second = ([sorted(batch) for batch in batches] for batches in (first, second))
    return set(map(tuple, first)).issuperset(map(tuple, second))


def _select_sample_hash(data: ScriptData) -> _SampleHash:
    """Return a sample hash that ignores value order (as in a flip), unless samples then collide."""
    probe = data.train.batches[:_PROBE_BATCH_COUNT]
    unordered, ordered = (
        partial(_hash_samples, data.train.mapping, flag) for flag in (True, False)
    )
    counts = {len(set().union(*map(function, probe))) for function in (unordered, ordered)}
    return unordered if len(counts) == 1 else ordered


def _hash_samples(mapping: SampleMapping, sorts_values: bool, batch: ScriptBatch) -> list[int]:
    arrays = (array.reshape(len(array), -1) for array in mapping.extract_inputs([batch]))
    samples = zip(*(np.sort(array) if sorts_values else array for array in arrays), strict=False)
    return [hash(tuple(array.tobytes() for array in sample)) for sample in samples]


def _is_same_batch(hash_samples: _SampleHash, first: ScriptBatch, second: ScriptBatch) -> bool:
    """Return whether `first` and `second` have equal inputs or, if augmented, equal targets."""
    if sorted(hash_samples(first)) == sorted(hash_samples(second)):
        return True
    size = len(first.inputs[0])
    targets = first.targets
    keys = [key for key, array in targets.items() if len(array) == size and np.ptp(array * 1.0)]
    is_equal = (np.array_equal(targets[key], second.targets.get(key, ())) for key in keys)
    return bool(keys) and all(is_equal)
