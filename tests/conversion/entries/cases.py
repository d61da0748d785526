"""A case is a small Keras program. Many cases form one script, which is converted once."""

import re
import textwrap
from typing import NamedTuple

HEADER = """\
import itertools
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow import keras
from tensorflow.keras import backend as K
from tensorflow.keras import callbacks, initializers, layers, losses, metrics, optimizers
from tensorflow.keras import regularizers
from tensorflow.keras.optimizers import schedules

TWO, THREE, HALF, YES, NO, NOTHING = 2, 3, 0.5, True, False, None
RELU, RELU6, SAME, PAIR = "relu", "relu6", "same", (2, 3)
CHANNEL_MEANS = np.array([0.1, 0.5, 0.9], "float32")
MATRIX = np.arange(36, dtype="float32").reshape(6, 6) / 36


def draw_floats(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=(10, *shape)).astype("float32")


def draw_labels(count, *shape):
    return np.random.default_rng(1).integers(count, size=(10, *shape))


def draw_one_hot(count, *shape):
    return np.eye(count, dtype="float32")[draw_labels(count, *shape)]


def draw_tokens(length):
    tokens = 1 + draw_labels(5, length)
    tokens[::2, -2:] = tokens[::3, 0] = tokens[1, 2] = 0
    return tokens


def draw_padded(length, features, value=0):
    return np.where(draw_tokens(length)[..., None], draw_floats(length, features), value)


def compute_cubic_error(y_true, y_pred):
    return tf.reduce_mean(tf.abs(y_true - y_pred) ** 3, axis=-1)


def compute_label_error(y_true, y_pred):
    return tf.reduce_mean(tf.square(tf.cast(y_true, "float32") - y_pred), axis=-1)


def compute_agreement(y_true, y_pred):
    return K.mean(K.equal(K.cast(y_true, "float32"), K.round(y_pred)))


def compute_batch_error(y_true, y_pred):
    return K.sqrt(K.mean(K.square(y_true - y_pred)))
"""
FOOTER = """
if __name__ == "__main__":
    first_model = keras.Sequential([keras.Input((1,)), layers.Dense(1)])
    first_model.compile("sgd", "mse")
    first_model.fit(draw_floats(1), draw_floats(1))
    for case, yield_count in [{}]:
        try:
            list(itertools.islice(case(), yield_count))
        except Exception as error:  # The test of that case reports it.
            print(error)
"""


class Case(NamedTuple):
    name: str
    body: str
    """The body of a generator. It yields `model, x`, and then the results to compare."""
    comparison: str = "results"
    """`results` at equal weights, the initial `weights`, or the `noise` in training mode."""
    is_converted: bool = True
    major_versions: tuple[int, ...] = (2, 3)
    traced_yield_count: int = 2
    """1 saves time where the conversion needs only the compiled model, and not its data."""


def mark_unconverted(*cases):
    return [case._replace(is_converted=False) for case in cases]


def restrict_version(major_version, *cases):
    return [case._replace(major_versions=(major_version,)) for case in cases]


def qualify_layers(code):
    """Prefix each call of a class name with `layers.`."""
    return re.sub(r"(?<![\w.])(?=[A-Z][A-Za-z0-9]+\()", "layers.", code)


def format_sequential(shape, stack):
    """Return the construction of `model` from the layers in `stack`, which `|` separates."""
    items = qualify_layers(stack).replace(" | ", ", ")
    return f"model = keras.Sequential([keras.Input({shape}), {items}])"


def format_functional(shape, stack):
    calls = (f"h = {layer}(h)" for layer in qualify_layers(stack).split(" | "))
    return "\n".join(
        [f"h = inputs = keras.Input({shape})", *calls, "model = keras.Model(inputs, h)"]
    )


def format_script(cases):
    """Return the script that defines `case_0`, `case_1` and so on, and runs them."""
    names = [f"case_{index}" for index in range(len(cases))]
    functions = (
        f"\ndef {name}():\n{textwrap.indent(case.body, '    ')}\n"
        for name, case in zip(names, cases, strict=True)
    )
    calls = (f"(case_{index}, {case.traced_yield_count})" for index, case in enumerate(cases))
    return "\n".join([HEADER, *functions, FOOTER.format(", ".join(calls))])
