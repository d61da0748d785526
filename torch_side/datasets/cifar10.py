"""A port of `keras.datasets.cifar10`: 32x32 color images in 10 classes."""

import numpy as np

from parity.core.files import FilePath
from torch_side.datasets.arrays import Dataset, Split
from torch_side.datasets.cifar import CifarArchive

_ARCHIVE = CifarArchive(
    remote_name="cifar-10-python.tar.gz",
    checksum="6d958be074577803d12ecdefd02955f39262c83c16fe9348329d7fe0b5c001ce",
    directory="cifar-10-batches-py",
    batch_names=(*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"),
)


def load_data(cache_dir: FilePath | None = None) -> Dataset:
    """Return `(x_train, y_train), (x_test, y_test)`, with channels last and labels in a column."""
    batches = _ARCHIVE.load_batches("labels", cache_dir)
    return _concatenate_batches(batches[:-1]), _concatenate_batches(batches[-1:])


def _concatenate_batches(batches: list[Split]) -> Split:
    images, labels = (
        np.concatenate(arrays, dtype=np.uint8, casting="unsafe")
        for arrays in zip(*batches, strict=True)
    )
    return images, labels
