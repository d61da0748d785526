"""A port of `keras.datasets.mnist`: 28x28 images of handwritten digits."""

from parity.core.files import FilePath
from torch_side.datasets.arrays import Dataset, read_splits
from torch_side.datasets.cache import fetch_dataset_file

_CHECKSUM = "731c5ac602752760c8e48fbffcf8c3b850d9dc2a2aedcf2cc48468fc17b673d1"


def load_data(path: FilePath = "mnist.npz", cache_dir: FilePath | None = None) -> Dataset:
    """Return `(x_train, y_train), (x_test, y_test)` from the cached file `path`."""
    file = fetch_dataset_file(path, "mnist.npz", _CHECKSUM, cache_dir)
    train, test = read_splits(file, "_train", "_test")
    return train, test
