"""A port of `keras.datasets.boston_housing`: median house prices, with 13 features."""

from parity.core.files import FilePath
from torch_side.datasets.arrays import Dataset, read_splits, shuffle_splits, split_rows
from torch_side.datasets.cache import fetch_dataset_file

_CHECKSUM = "f553886a1f8d56431e820c5b82552d9d95cfcb96d1e678153f8839538947dff5"


def load_data(
    path: FilePath = "boston_housing.npz",
    test_split: float = 0.2,
    seed: int | None = 113,
    cache_dir: FilePath | None = None,
) -> Dataset:
    """Return `(x_train, y_train), (x_test, y_test)`, with the fraction `test_split` for testing."""
    file = fetch_dataset_file(path, "boston_housing.npz", _CHECKSUM, cache_dir)
    [(samples, labels)] = shuffle_splits(read_splits(file, ""), seed)
    return split_rows(samples, labels, test_split)
