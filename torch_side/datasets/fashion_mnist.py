"""A port of `keras.datasets.fashion_mnist`: 28x28 images of clothing."""

import gzip

import numpy as np
from numpy.typing import NDArray

from parity.core.files import FilePath
from torch_side.datasets.arrays import Dataset, Split
from torch_side.datasets.cache import fetch_dataset_file, translate_read_errors

_CHECKSUMS = {
    "train-labels-idx1": "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
    "train-images-idx3": "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
    "t10k-labels-idx1": "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
    "t10k-images-idx3": "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
}


def load_data(cache_dir: FilePath | None = None) -> Dataset:
    """Return `(x_train, y_train), (x_test, y_test)`."""
    return _load_split("train", cache_dir), _load_split("t10k", cache_dir)


def _load_split(prefix: str, cache_dir: FilePath | None) -> Split:
    labels = _load_idx_file(f"{prefix}-labels-idx1", (-1,), cache_dir)
    return _load_idx_file(f"{prefix}-images-idx3", (len(labels), 28, 28), cache_dir), labels


def _load_idx_file(
    stem: str, shape: tuple[int, ...], cache_dir: FilePath | None
) -> NDArray[np.uint8]:
    name = f"{stem}-ubyte.gz"
    path = fetch_dataset_file(f"fashion-mnist/{name}", name, _CHECKSUMS[stem], cache_dir)
    header_size = 4 + 4 * len(shape)
    with translate_read_errors(path):
        content = gzip.decompress(path.read_bytes())
        # The copy is writable, which `torch.from_numpy` requires.
        return np.frombuffer(content, np.uint8, offset=header_size).reshape(shape).copy()
