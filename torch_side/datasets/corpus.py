"""What IMDB and Reuters share: sequences of word indices, and a word index in JSON."""

import json
from dataclasses import dataclass
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from torch_side.datasets.arrays import Split
from torch_side.datasets.cache import translate_read_errors


@dataclass(frozen=True)
class Encoding:
    """The arguments of `imdb.load_data` and `reuters.load_data` that select and renumber words."""

    num_words: int | None
    skip_top: int
    maxlen: int | None
    start_char: int | None
    oov_char: int | None
    index_from: int

    def encode_splits(self, splits: list[Split]) -> list[Split]:
        """Return `splits` with each sample as a list of renumbered words."""
        if self.maxlen:
            limit = self.maxlen - (self.start_char is not None)
            masks = [np.fromiter(map(len, x), np.intp) < limit for x, _ in splits]
            splits = [(x[mask], y[mask]) for (x, y), mask in zip(splits, masks, strict=True)]
        corpora = [self._concatenate_samples(x) for x, _ in splits]
        # As in Keras, the default limit excludes the highest index.
        limit = self.num_words or max(indices.max(initial=0) for indices, _ in corpora)
        return [
            (self._limit_vocabulary(indices, offsets, limit), y)
            for (indices, offsets), (_, y) in zip(corpora, splits, strict=True)
        ]

    def _concatenate_samples(self, samples: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return the renumbered words of all `samples`, and the offsets that delimit a sample."""
        offsets = np.cumsum([0, *map(len, samples)])
        indices = np.fromiter(chain.from_iterable(samples), np.int32, offsets[-1])
        indices += self.index_from
        if self.start_char is None:
            return indices, offsets
        return np.insert(indices, offsets[:-1], self.start_char), offsets + np.arange(len(offsets))

    def _limit_vocabulary(
        self, indices: NDArray[Any], offsets: NDArray[Any], limit: int
    ) -> NDArray[Any]:
        """Replace or drop the `indices` outside `skip_top` to `limit`, and return the samples."""
        is_known = (indices >= self.skip_top) & (indices < limit)
        if self.oov_char is None:
            indices, offsets = indices[is_known], np.flatnonzero(is_known).searchsorted(offsets)
        else:
            indices = np.where(is_known, indices, self.oov_char)
        samples = (indices[start:end].tolist() for start, end in pairwise(offsets.tolist()))
        return np.fromiter(samples, object)


def stack_equal_lengths(split: Split) -> Split:
    """Return `split` with 2D samples if all have the same length, as Keras does."""
    samples, labels = split
    return np.array(samples.tolist(), object), labels


def read_word_index(path: Path) -> dict[str, int]:
    with translate_read_errors(path):
        return msgspec.convert(json.loads(path.read_bytes()), dict[str, int])
