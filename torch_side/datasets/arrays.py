"""Reading, shuffling and splitting of the datasets that are stored as `.npz` files."""

import zipfile
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy_format
from numpy.typing import NDArray

from parity.core.errors import InputError
from torch_side.datasets.cache import translate_read_errors
from torch_side.datasets.pickles import parse_pickle

Split = tuple[NDArray[Any], NDArray[Any]]
"""Samples and their labels."""
Dataset = tuple[Split, Split]
"""The training split and the test split."""


def read_splits(path: Path, *suffixes: str) -> list[Split]:
    """Return the arrays `x<suffix>` and `y<suffix>` of the `.npz` file `path`, for each suffix."""
    splits = []
    with translate_read_errors(path), zipfile.ZipFile(path) as archive:
        for suffix in suffixes:
            with archive.open(f"x{suffix}.npy") as x_file, archive.open(f"y{suffix}.npy") as y_file:
                splits.append(pair_arrays(_read_array(x_file), _read_array(y_file)))
    return splits


def pair_arrays(samples: NDArray[Any], labels: NDArray[Any]) -> Split:
    """Return `samples` and `labels` as a split. Raise `ValueError` if their lengths differ."""
    if len(samples) != len(labels):
        raise ValueError(f"there are {len(samples)} samples, but {len(labels)} labels")
    return samples, labels


def shuffle_splits(splits: list[Split], seed: int | None) -> list[Split]:
    """Return `splits` with their rows in Keras's order for `seed`."""
    generator = np.random.RandomState(seed)
    orders = [generator.permutation(len(labels)) for _, labels in splits]
    return [(x[order], y[order]) for (x, y), order in zip(splits, orders, strict=True)]


def split_rows(samples: NDArray[Any], labels: NDArray[Any], test_split: float) -> Dataset:
    """Split off the last rows, the fraction `test_split`, for testing."""
    if not 0 <= test_split <= 1:
        raise InputError(f"test_split must be between 0 and 1, not {test_split!r}.")
    count = int(len(labels) * (1 - test_split))
    return (samples[:count], labels[:count]), (samples[count:], labels[count:])


def _read_array(file: IO[bytes]) -> NDArray[Any]:
    """Read a `.npy` file. An array of objects is a pickle after the header."""
    is_version_1 = npy_format.read_magic(file) == (1, 0)
    read_header = (
        npy_format.read_array_header_1_0 if is_version_1 else npy_format.read_array_header_2_0
    )
    shape, _, dtype = read_header(file)
    if dtype.hasobject:
        return np.reshape(parse_pickle(file.read()), shape)
    file.seek(0)
    return npy_format.read_array(file, allow_pickle=False)
