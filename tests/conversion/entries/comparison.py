"""Convert the script of many cases, and compare each case's port with real Keras."""

import ast
import re
import runpy
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import tensorflow as tf
import torch

import parity
from tests.conversion.entries.cases import format_script

_KOLMOGOROV_FACTOR = 2.7
"""Two samples of one distribution exceed this scaled distance with a probability of 1e-6."""


class ConvertedCase(NamedTuple):
    original: object
    port: object
    reasons: list[str]
    """Why statements of the case were not converted."""


def convert_cases(cases, directory):
    """Return the `ConvertedCase` for each name in `cases`."""
    original, port = directory / "original.py", directory / "port.py"
    original.write_text(format_script(cases))
    report = parity.convert(original, out=port, check=False)
    assert not report.notes
    nodes = {getattr(node, "name", None): node for node in ast.parse(original.read_text()).body}
    namespaces = [runpy.run_path(str(path)) for path in (original, port)]
    converted = {}
    for index, case in enumerate(cases):
        name = f"case_{index}"
        lines = range(nodes[name].lineno, nodes[name].end_lineno + 1)
        reasons = [item.reason for item in report.unconverted if item.line in lines]
        converted[case.name] = ConvertedCase(*(names[name] for names in namespaces), reasons)
    return converted


def start_original(converted):
    """Return the original's generator, and its model and inputs. Eager execution is faster here."""
    original = converted.original()
    model, x = next(original)
    if model is not None:
        model.run_eagerly, model.jit_compile = True, False
    return original, model, x


def compare_case(comparison, converted):
    torch.manual_seed(0)
    original, keras_model, x = start_original(converted)
    port = converted.port()
    torch_model, _ = next(port)
    if comparison == "weights":
        _compare_initial_weights(keras_model, torch_model)
    elif comparison == "noise":
        _compare_noise(keras_model, torch_model, x)
    else:
        if keras_model is not None:
            _equalize_weights(keras_model, torch_model, x)
        expected = next(original)
        _assert_close(next(port), expected)


def _equalize_weights(keras_model, torch_model, x):
    """Give both models the same random weights. A zero bias would hide a wrong layout."""
    if not keras_model.weights:
        return
    for weight in keras_model.weights:
        is_variance = "variance" in weight.name
        weight.assign(np.random.uniform(0.5 if is_variance else -0.8, 0.8, weight.shape))
    inputs = tuple(x) if isinstance(x, list) else x.astype("float32") if x.ndim > 2 else x
    parity.copy_weights(keras_model, torch_model, inputs)


def _assert_close(actual, expected):
    if isinstance(expected, Mapping):
        actual, expected = _remove_name_counters(actual), _remove_name_counters(expected)
        assert sorted(actual) == sorted(expected)
        for key in expected:
            np.testing.assert_allclose(actual[key], expected[key], 1e-4, 1e-5, err_msg=key)
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            _assert_close(*pair)
    elif expected is not None:
        actual, expected = np.asarray(actual, float), np.asarray(expected, float)
        np.testing.assert_allclose(actual, expected, 1e-4, 1e-5, strict=True)


def _remove_name_counters(logs):
    """Keras numbers the default names of metrics across all the models of a process."""
    return {re.sub(r"_\d+$", "", key): value for key, value in logs.items()}


def _compare_initial_weights(keras_model, torch_model):
    def group_by_size(arrays):
        sizes = sorted({array.size for array in arrays})
        return [np.concatenate([a.ravel() for a in arrays if a.size == size]) for size in sizes]

    expected = [weight.numpy() for weight in keras_model.trainable_weights]
    actual = [item.detach().numpy() for item in torch_model.parameters() if item.requires_grad]
    actual, expected = ([a for a in arrays if a.any()] for arrays in (actual, expected))
    for pair in zip(group_by_size(actual), group_by_size(expected), strict=True):
        _assert_same_distribution(*pair)


def _compare_noise(keras_model, torch_model, x):
    expected = keras_model(tf.constant(x), training=True).numpy()
    actual = torch_model.train()(torch.from_numpy(x)).numpy()
    # The first step of each channel is independent of the others, also in a spatial dropout.
    actual, expected = (array.reshape(len(x), -1, x.shape[-1]) for array in (actual, expected))
    _assert_same_distribution(actual[:, 0].ravel(), expected[:, 0].ravel())
    zeroed_channels = [(array == 0).all(1).ravel().astype(float) for array in (actual, expected)]
    _assert_same_distribution(*zeroed_channels, compares_range=False)


def _assert_same_distribution(actual, expected, compares_range=True):
    assert actual.size == expected.size
    points = np.concatenate([actual, expected]).round(5) + 5e-6
    first, second = (np.searchsorted(np.sort(a), points) / a.size for a in (actual, expected))
    assert np.abs(first - second).max() < _KOLMOGOROV_FACTOR * np.sqrt(2 / actual.size)
    if compares_range:  # This separates a truncated normal from an untruncated one.
        np.testing.assert_allclose(np.ptp(actual), np.ptp(expected), rtol=0.3)
        np.testing.assert_allclose(actual.std(), expected.std(), rtol=0.06, atol=1e-6)
