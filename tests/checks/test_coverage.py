import numpy as np
import pytest

from parity.checks.data.coverage import Coverage, select_extra_batches
from parity.checks.data.sample_coverage import SampleCoverage
from parity.protocol.batches import ArraySource
from parity.protocol.scripts import KerasSamples

SIZE = 400
INPUTS = np.zeros((SIZE, 2))
LABELS = np.arange(SIZE) % 2


def set_values(array, values):
    array = array.copy()
    array[list(values)] = list(values.values())
    return array


def select_batches(*data, output_width=3, group_size=1):
    coverage = Coverage(data, output_width)
    items = list(map(coverage.find_items, ArraySource(data, 10).list_batches()))
    return select_extra_batches(items, 2, group_size)


@pytest.mark.parametrize(
    "encode",
    [np.asarray, np.float32, lambda y: np.eye(3)[y], lambda y: 0.9 * np.eye(3)[y] + 0.1 / 3],
    ids=["sparse", "float", "one-hot", "smoothed"],
)
def test_first_batch_with_a_rare_class_is_selected(encode):
    assert select_batches(INPUTS, encode(set_values(LABELS, {125: 2, 305: 2}))) == [12]


def test_integers_are_classes_only_if_they_can_index_the_outputs():
    assert select_batches(INPUTS, np.arange(SIZE), output_width=SIZE) == list(range(2, 40))
    assert select_batches(INPUTS, np.arange(SIZE), output_width=1) == [39]


def test_each_distinct_sample_weight_is_selected():
    weights = set_values(np.ones(SIZE), {55: 0.0, 105: 2.0, 205: 3.0})
    assert select_batches(INPUTS, LABELS, weights) == [5, 10, 20]


def test_extremes_of_continuous_arrays_are_selected():
    values = np.linspace(1, 2, SIZE)
    inputs = set_values(values, {31: -5, 41: 5, 42: np.nan})
    targets, weights = set_values(values, {51: -5, 61: 5}), set_values(values, {71: 0, 81: 5})
    assert select_batches(inputs, targets, weights) == [3, 4, 5, 6, 7, 8]


def test_partial_last_batch_is_selected():
    assert select_batches(INPUTS[:395], LABELS[:395]) == [39]


def test_all_batches_of_an_accumulated_update_are_selected():
    assert select_batches(INPUTS, set_values(LABELS, {135: 2}), group_size=2) == [12, 13]


@pytest.mark.parametrize(
    ("epoch_size", "expected"),
    [
        (SIZE, ["batch size 16", "class 2"]),
        (None, ["class 2", "the samples that were not read"]),
    ],
)
def test_items_beyond_the_collected_batches_are_missing(epoch_size, expected):
    data = set_values(INPUTS, {300: (9, 9)}), set_values(LABELS, {300: 2})
    batches = ArraySource(data, 32).list_batches()
    keras = KerasSamples(data, [data[0]], 32, epoch_size)
    coverage = SampleCoverage(keras, 3, batches.__getitem__, 4, False, has_keras_split=True)
    assert coverage.describe_missing(coverage.batch_items[0]) == expected
