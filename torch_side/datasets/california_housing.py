"""A port of `keras.datasets.california_housing`: median house prices, with 8 features."""

from parity.core.files import FilePath
from torch_side.choices import validate_choice
from torch_side.datasets.arrays import Dataset, read_splits, shuffle_splits, split_rows
from torch_side.datasets.cache import fetch_dataset_file

_CHECKSUM = "1a2e3a52e0398de6463aebe6f4a8da34fb21fbb6b934cf88c3425e766f2a1a6f"
_ROWS = {"small": slice(600), "large": slice(None)}


def load_data(
    version: str = "large",
    path: FilePath = "california_housing.npz",
    test_split: float = 0.2,
    seed: int | None = 113,
) -> Dataset:
    """Return `(x_train, y_train), (x_test, y_test)`, with the fraction `test_split` for testing.

    The `version` "small" has only the first 600 rows.
    """
    validate_choice("version", version, _ROWS)
    file = fetch_dataset_file(path, "california_housing.npz", _CHECKSUM)
    splits = [(x[_ROWS[version]], y[_ROWS[version]]) for x, y in read_splits(file, "")]
    [(samples, labels)] = shuffle_splits(splits, seed)
    return split_rows(samples, labels, test_split)
