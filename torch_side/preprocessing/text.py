"""The tokenizer and hashing functions of `tf.keras.preprocessing.text`."""

import hashlib
import json
import math
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from parity.core.errors import InputError
from torch_side.choices import validate_choice

Analyzer = Callable[[str], Sequence[str]]
Texts = Iterable[str | list[str]]

_FILTERS = '!"#$%&()*+,-./:;<=>?@[\\]^_`{|}~\t\n'
_OPTIONS = ("num_words", "filters", "lower", "split", "char_level", "oov_token", "document_count")
_TABLES = ("word_counts", "word_docs", "index_docs", "index_word", "word_index")
"""The attributes that Keras's format stores as nested JSON strings."""


def text_to_word_sequence(
    input_text: str, filters: str = _FILTERS, lower: bool = True, split: str = " "
) -> list[str]:
    """Return the words of `input_text`, separated by `split` or any character of `filters`."""
    return list(_build_analyzer(filters, lower, split)(input_text))


def hashing_trick(
    text: str,
    n: int,
    hash_function: Callable[[str], int] | str | None = None,
    filters: str = _FILTERS,
    lower: bool = True,
    split: str = " ",
    analyzer: Analyzer | None = None,
) -> list[int]:
    """Hash each word of `text` to an index from 1 to `n - 1`.

    `hash_function` is a function or "md5". As in Keras, the default is the built-in `hash`, whose
    values differ between processes unless `PYTHONHASHSEED` is set.
    """
    if isinstance(hash_function, str):
        validate_choice("hash_function", hash_function, ("md5",))
        hash_function = _hash_with_md5
    words = (analyzer or _build_analyzer(filters, lower, split))(text)
    return [value % (n - 1) + 1 for value in map(hash_function or hash, words)]


def one_hot(
    input_text: str,
    n: int,
    filters: str = _FILTERS,
    lower: bool = True,
    split: str = " ",
    analyzer: Analyzer | None = None,
) -> list[int]:
    """Return `hashing_trick` of `input_text` with the built-in `hash`."""
    return hashing_trick(input_text, n, hash, filters, lower, split, analyzer)


class Tokenizer:
    """A port of Keras's `Tokenizer`, which indexes words from 1 by descending frequency.

    A text is a string, or a list of words.

    Args:
        num_words: the exclusive upper bound of the indices in the results.
        filters: the characters that separate words, in addition to `split`.
        lower: whether to convert texts to lowercase.
        split: the word separator.
        char_level: whether each character is a word.
        oov_token: the word, at index 1, that replaces unknown words. Without it they are dropped.
        analyzer: a function that splits a string, in place of `filters`, `lower` and `split`.
        document_count: the number of texts that were already fitted.
        nb_words: the former name of `num_words`.
    """

    def __init__(
        self,
        num_words: int | None = None,
        filters: str = _FILTERS,
        lower: bool = True,
        split: str = " ",
        char_level: bool = False,
        oov_token: Any = None,
        analyzer: Analyzer | None = None,
        *,
        document_count: int = 0,
        nb_words: int | None = None,
    ) -> None:
        self.num_words = nb_words or num_words
        self.filters = filters
        self.lower = lower
        self.split = split
        self.char_level = char_level
        self.oov_token = oov_token
        self.analyzer = analyzer
        self.document_count = document_count
        self.word_counts: dict[str, int] = OrderedDict()
        self.word_docs: dict[str, int] = defaultdict(int)
        self.index_docs: dict[int, int] = defaultdict(int)
        self.word_index: dict[str, int] = {}
        self.index_word: dict[int, str] = {}

    def fit_on_texts(self, texts: Texts) -> None:
        """Add the words of `texts` to the counts, and rebuild the index."""
        word_counts, word_docs = Counter(self.word_counts), Counter(self.word_docs)
        for words in self._split_texts(texts):
            self.document_count += 1
            word_counts.update(words)
            word_docs.update(set(words))
        self.word_counts, self.word_docs = OrderedDict(word_counts), defaultdict(int, word_docs)
        vocabulary = sorted(word_counts, key=word_counts.__getitem__, reverse=True)
        if self.oov_token is not None:
            vocabulary.insert(0, self.oov_token)
        self.word_index = {word: index for index, word in enumerate(vocabulary, 1)}
        self.index_word = {index: word for word, index in self.word_index.items()}
        self.index_docs.update({self.word_index[word]: count for word, count in word_docs.items()})

    def fit_on_sequences(self, sequences: Collection[Iterable[int]]) -> None:
        """Add `sequences` to the document frequencies that the mode "tfidf" uses."""
        self.document_count += len(sequences)
        for index in chain.from_iterable(map(set, sequences)):
            self.index_docs[index] = self.index_docs.get(index, 0) + 1

    def texts_to_sequences(self, texts: Texts) -> list[list[int]]:
        """Return the word indices of each text."""
        return list(self.texts_to_sequences_generator(texts))

    def texts_to_sequences_generator(self, texts: Texts) -> Iterator[list[int]]:
        """Yield the word indices of each text."""
        limit, oov_index = self.num_words or math.inf, self.word_index.get(self.oov_token)
        for words in self._split_texts(texts):
            indices = [
                index if index is not None and index < limit else oov_index
                for index in map(self.word_index.get, words)
            ]
            yield [index for index in indices if index is not None]

    def sequences_to_texts(self, sequences: Iterable[Iterable[int]]) -> list[str]:
        """Return the words of each sequence of indices, joined by spaces."""
        return list(self.sequences_to_texts_generator(sequences))

    def sequences_to_texts_generator(self, sequences: Iterable[Any]) -> Iterator[str]:
        """Yield the words of each sequence of indices, joined by spaces."""
        limit, oov_token = self.num_words or math.inf, self.oov_token
        for sequence in sequences:
            # The elements of a tensor hash by identity.
            indices = sequence.tolist() if hasattr(sequence, "tolist") else sequence
            words = [
                self.index_word.get(index, oov_token) if index < limit else oov_token
                for index in indices
            ]
            yield " ".join([word for word in words if word is not None])

    def texts_to_matrix(self, texts: Texts, mode: str = "binary") -> NDArray[np.float64]:
        """Return `sequences_to_matrix` of the word indices of `texts`."""
        return self.sequences_to_matrix(self.texts_to_sequences(texts), mode)

    def sequences_to_matrix(
        self, sequences: Collection[Collection[int]], mode: str = "binary"
    ) -> NDArray[np.float64]:
        """Return a document-term matrix in `mode` "binary", "count", "freq" or "tfidf"."""
        validate_choice("mode", mode, ("binary", "count", "freq", "tfidf"))
        if not (self.num_words or self.word_index):
            raise InputError("The vocabulary is empty. Pass num_words, or call fit_on_texts().")
        if mode == "tfidf" and not self.document_count:
            raise InputError("mode='tfidf' needs document frequencies. Call fit_on_texts() first.")
        column_count = self.num_words or len(self.word_index) + 1
        lengths = np.fromiter(map(len, sequences), np.intp)
        columns = np.fromiter(chain.from_iterable(sequences), np.intp)
        is_in_range = columns < column_count
        rows, columns = np.arange(len(lengths)).repeat(lengths)[is_in_range], columns[is_in_range]
        matrix = np.zeros((len(lengths), column_count))
        if mode == "binary":
            matrix[rows, columns] = 1
            return matrix
        np.add.at(matrix, (rows, columns), 1.0)
        if mode == "freq":
            matrix[rows, columns] /= lengths[rows]
        elif mode == "tfidf":
            frequencies = np.array([self.index_docs.get(index, 0) for index in columns.tolist()])
            weights = np.log(1 + self.document_count / (1 + frequencies))
            matrix[rows, columns] = (1 + np.log(matrix[rows, columns])) * weights
        return matrix

    def get_config(self) -> dict[str, Any]:
        """Return the options, except `analyzer`, and the vocabulary in Keras's format."""
        options = {name: getattr(self, name) for name in _OPTIONS}
        return options | {name: json.dumps(getattr(self, name)) for name in _TABLES}

    def to_json(self, **kwargs: Any) -> str:
        """Return the JSON that `tokenizer_from_json` reads. `kwargs` go to `json.dumps`."""
        document = {"class_name": type(self).__name__, "config": self.get_config()}
        return json.dumps(document, **kwargs)

    def _split_texts(self, texts: Texts) -> Iterator[Sequence[str]]:
        """Yield the words of each text."""
        analyzer = self.analyzer
        if self.char_level:
            analyzer = (lambda text: text.lower()) if self.lower else (lambda text: text)
        analyzer = analyzer or _build_analyzer(self.filters, self.lower, self.split)
        for text in texts:
            if isinstance(text, list):
                yield [word.lower() for word in text] if self.lower else text
            else:
                yield analyzer(text)


def tokenizer_from_json(json_string: str) -> Tokenizer:
    """Return the tokenizer in `json_string`, which `to_json` wrote here or in Keras."""
    try:
        config = json.loads(json_string)["config"]
        tables = {name: json.loads(config.pop(name)) for name in _TABLES}
        for name in ("index_docs", "index_word"):
            tables[name] = {int(index): value for index, value in tables[name].items()}
        tokenizer = Tokenizer(**config)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"json_string is not a tokenizer ({error!r}). Pass the result of Tokenizer.to_json()."
        ) from error
    vars(tokenizer).update(tables)
    return tokenizer


def _build_analyzer(filters: str, lower: bool, split: str) -> Analyzer:
    translation = dict.fromkeys(map(ord, filters), split)

    def split_text(text: str) -> list[str]:
        text = text.lower() if lower else text
        return list(filter(None, text.translate(translation).split(split)))

    return split_text


def _hash_with_md5(word: str) -> int:
    return int.from_bytes(hashlib.md5(word.encode(), usedforsecurity=False).digest(), "big")
