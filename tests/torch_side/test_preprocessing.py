"""Compare `torch_side.preprocessing` with Keras 3 and tf-keras."""

import inspect
import io
import pickle
from itertools import product

import keras
import numpy as np
import pytest
import tf_keras
import torch
from keras.src.legacy.preprocessing import text as keras_text
from PIL import Image

from parity import InputError
from torch_side import preprocessing

pytestmark = pytest.mark.third_party_warnings

TEXTS = [
    "The cat sat; the CAT ran!",
    "",
    "Dogs\tdon't sit,\nthe dog ran  off",
    ["Pre", "split, Words", "the"],
    "İstanbul café <unk> the-end\r",
]
UNSEEN_TEXTS = ["the bird sat on the dog", "?", "zebra"]
SEQUENCES = [[1, 2, 3, 4, 5], [], [6], (7, 8), np.array([9, 10, 11])]


def assert_same_array(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


def assert_same_image(actual, expected):
    assert actual.mode == expected.mode
    assert_same_array(np.asarray(actual), np.asarray(expected))


def encode_image(mode):
    pixels = np.random.default_rng(0).integers(256, size=(9, 14, 4), dtype="uint8")
    image = Image.fromarray(pixels[..., 0] * np.uint16(200) if mode == "I;16" else pixels)
    file = io.BytesIO()
    image.convert(mode).save(file, "PNG")
    return file.getvalue()


@pytest.mark.parametrize("name", preprocessing.__all__)
def test_signature_starts_with_the_parameters_of_keras(name):
    reference = getattr(keras_text, name, None) or getattr(keras.utils, name)
    expected, actual = (
        [
            (parameter.name, None if parameter.default is parameter.empty else parameter.default)
            for parameter in inspect.signature(function).parameters.values()
            if parameter.kind is parameter.POSITIONAL_OR_KEYWORD
        ]
        for function in (reference, getattr(preprocessing, name))
    )
    assert actual[: len(expected)] == expected


@pytest.mark.parametrize(
    "arguments",
    [
        ([0, 2, 1],),
        ([[1], [0]], 4),
        ([[1, 0], [2, 2]],),
        (2,),
        ([1.9, -1],),
        (["1", "0"],),
        ([], 3),
    ],
)
def test_to_categorical_equals_keras(arguments):
    expected = keras.utils.to_categorical(*arguments)
    assert_same_array(preprocessing.to_categorical(*arguments), expected)


def test_to_categorical_accepts_the_arguments_of_tf_keras():
    arguments = {"y": [True, False], "dtype": "uint8"}
    expected = tf_keras.utils.to_categorical(**arguments)
    assert_same_array(preprocessing.to_categorical(**arguments), expected)


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
@pytest.mark.parametrize("options", [{}, {"axis": 0}, {"order": 1}, {"axis": None}])
def test_normalize_equals_keras(dtype, options):
    x = np.array([[0, 0, 0], [3, 0, 200], [1, 0, 7]], dtype)
    assert_same_array(preprocessing.normalize(x, **options), keras.utils.normalize(x, **options))


@pytest.mark.parametrize(
    ("sequences", "options"),
    [
        (SEQUENCES, {}),
        (SEQUENCES, {"dtype": "float32", "value": -1.5}),
        (np.array([[1.7, 2.2], [3, 4]]), {}),
        ([[], [[1, 2]], [[3, 4], [5, 6], [7, 8]]], {}),
        ([["a", "bcd", "e"], ["f"]], {"dtype": object, "value": "<pad>"}),
        ([[], []], {}),
    ],
)
def test_pad_sequences_equals_keras(sequences, options):
    for maxlen, padding, truncating in product([None, 2, 7], ["pre", "post"], ["pre", "post"]):
        arguments = {"maxlen": maxlen, "padding": padding, "truncating": truncating, **options}
        expected = keras.utils.pad_sequences(sequences, **arguments)
        assert_same_array(preprocessing.pad_sequences(sequences, **arguments), expected)


@pytest.mark.parametrize("library", [keras_text, tf_keras.preprocessing.text], ids=["3", "2"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_words": 4},
        {"num_words": 5, "oov_token": "<OOV>"},
        {"num_words": 100, "oov_token": "the"},
        {"oov_token": True, "lower": False, "filters": ""},
        {"char_level": True},
        {"char_level": True, "lower": False, "oov_token": "?"},
        {"split": ", ", "filters": ["!", ";"]},
        {"analyzer": str.split},
    ],
)
def test_tokenizer_equals_keras(library, options):
    reference, tokenizer = library.Tokenizer(**options), preprocessing.Tokenizer(**options)
    for texts in (TEXTS[:3], TEXTS[2:]):
        reference.fit_on_texts(texts)
        tokenizer.fit_on_texts(iter(texts))
        tokenizer = pickle.loads(pickle.dumps(tokenizer))
    for instance in (reference, tokenizer):
        instance.fit_on_sequences([[1, 2, 2], [3]])
    assert repr(sorted(vars(tokenizer).items())) == repr(sorted(vars(reference).items()))
    assert tokenizer.to_json(indent=1) == reference.to_json(indent=1)

    texts = TEXTS + UNSEEN_TEXTS
    assert tokenizer.texts_to_sequences(texts) == reference.texts_to_sequences(texts)
    for mode in ("binary", "count", "freq", "tfidf"):
        expected = reference.texts_to_matrix(texts, mode)
        assert_same_array(tokenizer.texts_to_matrix(texts, mode), expected)

    restored = preprocessing.tokenizer_from_json(reference.to_json())
    assert vars(restored) == vars(library.tokenizer_from_json(reference.to_json()))


@pytest.mark.parametrize("options", [{}, {"num_words": 4}, {"num_words": 4, "oov_token": "?"}])
def test_sequences_to_texts_equals_keras(options):
    reference, tokenizer = keras_text.Tokenizer(**options), preprocessing.Tokenizer(**options)
    reference.fit_on_texts(TEXTS)
    tokenizer.fit_on_texts(TEXTS)
    sequences = [[0, 1, 2], [3, 4, 999]]
    expected = reference.sequences_to_texts(sequences)
    for convert in (list, np.array, torch.tensor):
        assert tokenizer.sequences_to_texts(convert(sequences)) == expected


@pytest.mark.parametrize("options", [{}, {"lower": False, "filters": "a", "split": "t"}])
def test_text_functions_equal_keras(options):
    for name, arguments in [
        ("text_to_word_sequence", ()),
        ("one_hot", (50,)),
        ("hashing_trick", (50,)),
        ("hashing_trick", (50, "md5")),
        ("hashing_trick", (5, len)),
    ]:
        expected = getattr(keras_text, name)(TEXTS[2], *arguments, **options)
        assert getattr(preprocessing, name)(TEXTS[2], *arguments, **options) == expected


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "P", "I;16"])
@pytest.mark.parametrize("color_mode", ["rgb", "rgba", "grayscale"])
def test_load_img_equals_keras(mode, color_mode, tmp_path):
    path = tmp_path / "image.png"
    path.write_bytes(encode_image(mode))
    for arguments in [
        (),
        ((9, 14),),
        ((5, 20, 3),),
        ((4, 11), "bilinear", True),
        ((12, 5), "lanczos", True),
    ]:
        expected = keras.utils.load_img(path, color_mode, *arguments)
        image = preprocessing.load_img(path, color_mode, *arguments)
        assert_same_image(image, expected)
    for options in ({}, {"data_format": "channels_first", "dtype": "int32"}):
        expected = keras.utils.img_to_array(image, **options)
        assert_same_array(preprocessing.img_to_array(image, **options), expected)


def test_load_img_accepts_grayscale_of_tf_keras():
    content = encode_image("RGB")
    expected = tf_keras.utils.load_img(io.BytesIO(content), grayscale=True)
    assert_same_image(preprocessing.load_img(io.BytesIO(content), grayscale=True), expected)


@pytest.mark.parametrize("channel_count", [1, 3, 4])
def test_array_to_img_equals_keras(channel_count):
    pixels = np.random.default_rng(0).uniform(10, 250, (4, 5, channel_count)).astype("float32")
    for x, options in [
        (pixels, {}),
        (pixels * 0, {}),
        (pixels, {"scale": False}),
        (pixels[..., :1] * 9, {"scale": False}),
        (pixels.transpose(2, 0, 1) - 99, {"data_format": "channels_first", "dtype": "float64"}),
    ]:
        expected = keras.utils.array_to_img(x, **options)
        assert_same_image(preprocessing.array_to_img(x, **options), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: preprocessing.pad_sequences([1, 2]), r"pass \[sequence\]"),
        (lambda: preprocessing.pad_sequences([[1]], padding="left"), "'pre', 'post', not 'left'"),
        (lambda: preprocessing.pad_sequences([["a"]], value=""), "dtype=object"),
        (lambda: preprocessing.pad_sequences([[[1, 2]], [[3]]]), r"sequences\[1\]"),
        (lambda: preprocessing.Tokenizer().texts_to_matrix(["a"]), "vocabulary is empty"),
        (lambda: preprocessing.Tokenizer(5).texts_to_matrix(["a"], "tfidf"), "fit_on_texts"),
        (lambda: preprocessing.tokenizer_from_json('{"a": 1}'), "not a tokenizer"),
        (lambda: preprocessing.array_to_img(np.zeros((2, 2))), "3 dimensions"),
        (lambda: preprocessing.array_to_img(np.zeros((2, 2, 2))), "channel count"),
    ],
)
def test_invalid_argument_is_rejected(call, message):
    with pytest.raises(InputError, match=message):
        call()
