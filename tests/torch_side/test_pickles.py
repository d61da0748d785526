"""Test the parser that reads the datasets' pickles as data."""

import pickle

import numpy as np
import pytest

from tests.torch_side.dataset_files import PROTOCOLS, encode_pickle
from torch_side.datasets.pickles import parse_pickle

# The arguments include the bytes of the integer opcodes, of APPENDS and of a newline.
INTEGERS = [0, 10, 74, 75, 75, 77, 101, 255, 256, 0x4B4D, 0x4D4B, 65535, 65536, 0x4A4B4D, -1, 2**40]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_lists_are_parsed(protocol):
    shared = [5]
    long_list = INTEGERS * 2000 + [7]  # It spans several frames and batches of appends.
    value = {"a": [INTEGERS, [], shared, shared, long_list], "b": (None, True, 1.5), "c": {1: ()}}
    assert parse_pickle(encode_pickle(value, protocol)) == value


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_arrays_are_parsed(protocol):
    matrix = np.arange(250, 256, dtype="uint8").reshape(2, 3)
    arrays = [matrix, matrix, matrix.T, matrix[:0], matrix.astype(">f4"), matrix.astype(object).T]
    actual_arrays, scalars = parse_pickle(encode_pickle((arrays, list(matrix[0])), protocol))
    assert scalars == [250, 251, 252]
    for actual, expected in zip(actual_arrays, arrays, strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("protocol", [2, 5])
def test_call_is_rejected_and_not_executed(protocol, tmp_path):
    class FileCreator:
        def __reduce__(self):
            return open, (str(tmp_path / "marker"), "w")

    with pytest.raises(ValueError, match=r"unsupported call of '_?io\.open'"):
        parse_pickle(pickle.dumps([FileCreator()], protocol))
    assert not (tmp_path / "marker").exists()


def test_truncated_pickle_is_rejected():
    content = pickle.dumps([INTEGERS, np.arange(3)], 3)
    for size in range(len(content)):
        with pytest.raises(ValueError, match=r"exhausted|not enough data|remain|no newline"):
            parse_pickle(content[:size])
