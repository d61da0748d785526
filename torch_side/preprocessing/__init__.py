"""Keras's preprocessing utilities without Keras, with its signatures and results."""

from torch_side.preprocessing.arrays import normalize, pad_sequences, to_categorical
from torch_side.preprocessing.images import array_to_img, img_to_array, load_img
from torch_side.preprocessing.text import (
    Tokenizer,
    hashing_trick,
    one_hot,
    text_to_word_sequence,
    tokenizer_from_json,
)

__all__ = [
    "Tokenizer",
    "array_to_img",
    "hashing_trick",
    "img_to_array",
    "load_img",
    "normalize",
    "one_hot",
    "pad_sequences",
    "text_to_word_sequence",
    "to_categorical",
    "tokenizer_from_json",
]
