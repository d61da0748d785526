"""A port of `keras.datasets.imdb`: movie reviews, labeled by sentiment."""

from parity.core.errors import InputError
from parity.core.files import FilePath
from torch_side.datasets.arrays import Dataset, read_splits, shuffle_splits
from torch_side.datasets.cache import fetch_dataset_file
from torch_side.datasets.corpus import Encoding, read_word_index, stack_equal_lengths

_CHECKSUM = "69664113be75683a8fe16e3ed0ab59fda8886cb3cd7ada244f7d9544e4676b9f"
_WORD_INDEX_CHECKSUM = "bfafd718b763782e994055a2d397834f"


def load_data(
    path: FilePath = "imdb.npz",
    num_words: int | None = None,
    skip_top: int = 0,
    maxlen: int | None = None,
    seed: int | None = 113,
    start_char: int | None = 1,
    oov_char: int | None = 2,
    index_from: int = 3,
    cache_dir: FilePath | None = None,
) -> Dataset:
    """Return `(x_train, y_train), (x_test, y_test)`. A sample is a list of word indices.

    Args:
        path: the file's name in the cache.
        num_words: indices from this one up are out of vocabulary.
        skip_top: indices below this one are out of vocabulary.
        maxlen: samples of this length or more are dropped.
        seed: the seed of the shuffle.
        start_char: the index that starts each sample, or `None`.
        oov_char: the index that replaces those out of vocabulary, or `None` to drop them.
        index_from: the offset that is added to each index of `get_word_index`.
        cache_dir: the cache's root.
    """
    file = fetch_dataset_file(path, "imdb.npz", _CHECKSUM, cache_dir)
    encoding = Encoding(num_words, skip_top, maxlen, start_char, oov_char, index_from)
    train, test = encoding.encode_splits(shuffle_splits(read_splits(file, "_train", "_test"), seed))
    if maxlen and not (len(train[0]) and len(test[0])):
        raise InputError(f"A split has no sample shorter than maxlen={maxlen}. Increase maxlen.")
    return stack_equal_lengths(train), stack_equal_lengths(test)


def get_word_index(path: FilePath = "imdb_word_index.json") -> dict[str, int]:
    """Return the index of each word, from 1 by descending frequency."""
    return read_word_index(fetch_dataset_file(path, "imdb_word_index.json", _WORD_INDEX_CHECKSUM))
