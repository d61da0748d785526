"""A port of `keras.datasets.reuters`: newswires, labeled by topic."""

from parity.core.errors import InputError
from parity.core.files import FilePath
from torch_side.datasets.arrays import Dataset, read_splits, shuffle_splits, split_rows
from torch_side.datasets.cache import fetch_dataset_file
from torch_side.datasets.corpus import Encoding, read_word_index, stack_equal_lengths

_CHECKSUM = "d6586e694ee56d7a4e65172e12b3e987c03096cb01eab99753921ef915959916"
_WORD_INDEX_CHECKSUM = "4d44cc38712099c9e383dc6e5f11a921"
_TOPICS = """
    cocoa grain veg-oil earn acq wheat copper housing money-supply coffee sugar trade reserves ship
    cotton carcass crude nat-gas cpi money-fx interest gnp meal-feed alum oilseed gold tin
    strategic-metal livestock retail ipi iron-steel rubber heat jobs lei bop zinc orange pet-chem
    dlr gas silver wpi hog lead
"""


def load_data(
    path: FilePath = "reuters.npz",
    num_words: int | None = None,
    skip_top: int = 0,
    maxlen: int | None = None,
    test_split: float = 0.2,
    seed: int | None = 113,
    start_char: int | None = 1,
    oov_char: int | None = 2,
    index_from: int = 3,
    cache_dir: FilePath | None = None,
) -> Dataset:
    """Return `(x_train, y_train), (x_test, y_test)`, with the fraction `test_split` for testing.

    The other arguments are those of `imdb.load_data`.
    """
    file = fetch_dataset_file(path, "reuters.npz", _CHECKSUM, cache_dir)
    encoding = Encoding(num_words, skip_top, maxlen, start_char, oov_char, index_from)
    [(samples, labels)] = encoding.encode_splits(shuffle_splits(read_splits(file, ""), seed))
    if maxlen and not len(samples):
        raise InputError(f"No sample is shorter than maxlen={maxlen}. Increase maxlen.")
    train, test = split_rows(samples, labels, test_split)
    return stack_equal_lengths(train), stack_equal_lengths(test)


def get_word_index(path: FilePath = "reuters_word_index.json") -> dict[str, int]:
    """Return the index of each word, from 1 by descending frequency."""
    file = fetch_dataset_file(path, "reuters_word_index.json", _WORD_INDEX_CHECKSUM)
    return read_word_index(file)


def get_label_names() -> tuple[str, ...]:
    """Return the topic of each label."""
    return tuple(_TOPICS.split())
