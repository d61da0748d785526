"""Verify the generated pairs without `check_port`.

`python -m tests.checks.generated.self_check [first_seed last_seed]` defaults to seeds 0 to 199.
"""

import sys
import warnings
from unittest import mock

import keras
import numpy as np
import torch
from keras import tree

from tests.checks.generated.pairs import build_pair

RANDOM_TRAITS = {"noise", "random validation"}


def verify_initial_weights(seed):
    pair = build_pair(seed)
    for tensor, get_keras_value in pair.weight_links:
        actual, expected = tensor.detach().numpy(), get_keras_value()
        assert actual.shape == expected.shape
        if len(np.unique(expected)) <= 2 and expected.ndim == 1:
            np.testing.assert_array_equal(actual, expected)
        else:
            rms_values = [np.sqrt(np.mean(array**2)) for array in (actual, expected)]
            assert abs(np.log(rms_values[0] / rms_values[1])) < 4 / np.sqrt(actual.size), (
                actual.shape
            )


def verify_validation(seed):
    pair = _build_pair_with_equal_weights(seed, jitter=0.1)
    arguments, original = pair.arguments, pair.arguments["keras_model"]
    x, y = arguments["validation"]
    with (  # For the models that sample in validation too.
        mock.patch("keras.random.normal", lambda shape, seed: keras.ops.ones(shape)),
        mock.patch("torch.randn_like", torch.ones_like),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
        arguments["torch_model"].eval()
        for actual, expected in _compute_outputs(pair, x, training=False):
            np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=2e-5)
        logs = arguments["validate"](_split_batches(arguments, "validation"))
        expected_logs = original.evaluate(
            x, y, arguments["batch_size"], verbose=0, return_dict=True
        )
    for name, value in logs.items():
        np.testing.assert_allclose(value, expected_logs[name.removeprefix("val_")], rtol=1e-4)


def verify_training(seed):
    pair = _build_pair_with_equal_weights(seed)
    if pair.traits & RANDOM_TRAITS:
        _compare_distributions(pair)
    else:
        _compare_steps(pair)


def verify_fault(seed):
    correct, faulty = build_pair(seed), build_pair(seed, faulty=True)
    assert correct.fault is None
    assert correct.description == faulty.description
    assert faulty.fault.late == (seed % 2 == 1)
    originals = [
        tree.flatten([pair.arguments["keras_model"].get_weights(), pair.arguments["train"]])
        for pair in (correct, faulty)
    ]
    np.testing.assert_equal(*originals)

    epochs = list(zip(_train_port(correct), _train_port(faulty), strict=True))
    if faulty.fault.late:
        np.testing.assert_array_equal(*epochs[0], err_msg=str(faulty.fault))
    assert np.isfinite(epochs[-1][0]).all()
    assert not np.allclose(*epochs[-1], rtol=1e-5, atol=1e-5), faulty.fault


VERIFIERS = (verify_initial_weights, verify_validation, verify_training, verify_fault)


def _build_pair_with_equal_weights(seed, jitter=0.0):
    """Build the pair for `seed` with equal weights on both sides. `jitter` exposes wrong links."""
    pair, rng = build_pair(seed), np.random.default_rng(seed)
    original = pair.arguments["keras_model"]
    original.run_eagerly = True  # Tracing would take longer than these few batches.
    for variable in original.weights:
        variable.assign(variable.numpy() + jitter * rng.uniform(-1, 1, variable.shape))
    with torch.no_grad():
        for tensor, get_keras_value in pair.weight_links:
            tensor.copy_(torch.tensor(get_keras_value()))
    return pair


def _split_batches(arguments, split):
    data, size = arguments[split], arguments["batch_size"]
    return [
        tree.map_structure(
            lambda array, offset=start: torch.tensor(array[offset : offset + size]), data
        )
        for start in range(0, len(tree.flatten(data)[0]), size)
    ]


def _compute_outputs(pair, x, training):
    with torch.no_grad():
        actual = pair.predict(tree.map_structure(torch.tensor, x))
    expected = tree.flatten(pair.arguments["keras_model"](x, training=training))
    return [(a.numpy(), b.numpy()) for a, b in zip(actual, expected, strict=True)]


def _compare_distributions(pair, sample_count=3, repeat_count=1000):
    """Assert that each output's mean and mean deviation agree within five standard errors."""
    x = pair.arguments["train"][0]
    x = tree.map_structure(lambda array: np.concatenate([array[:sample_count]] * repeat_count), x)
    for outputs in _compute_outputs(pair, x, training=True):
        values = np.stack(outputs).reshape(2, repeat_count, -1).astype("float64")
        for actual, expected in (values, np.abs(values - values.mean((0, 1)))):
            error = np.sqrt((actual.var(0) + expected.var(0)) / repeat_count)
            np.testing.assert_array_less(
                np.abs(actual.mean(0) - expected.mean(0)), 5 * error + 1e-5
            )


def _compare_steps(pair, steps=6):
    arguments, original = pair.arguments, pair.arguments["keras_model"]
    initial_values = [get_keras_value() for _, get_keras_value in pair.weight_links]
    rounding_masks = {}
    for tensor, _ in pair.weight_links:
        if tensor.requires_grad:
            tensor.register_hook(
                lambda grad, key=tensor: _update_rounding_mask(rounding_masks, key, grad)
            )
    for x, y in (_split_batches(arguments, "train") * 2)[:steps]:
        original.reset_metrics()
        arrays = tree.map_structure(torch.Tensor.numpy, (x, y))
        expected = original.train_on_batch(*arrays, return_dict=True)["loss"]
        loss = torch.as_tensor(arguments["train_step"](x, y)).item()
        np.testing.assert_allclose(loss, expected, rtol=2e-4)

    errors, updates = [], []
    for (tensor, get_keras_value), initial_value in zip(
        pair.weight_links, initial_values, strict=True
    ):
        if tensor.requires_grad:
            errors.append((tensor.detach().numpy() - get_keras_value())[~rounding_masks[tensor]])
            updates.append((get_keras_value() - initial_value)[~rounding_masks[tensor]])
        else:
            np.testing.assert_allclose(tensor.numpy(), get_keras_value(), rtol=1e-3, atol=2e-3)
    error_norm, update_norm = (
        np.linalg.norm(np.concatenate(arrays)) for arrays in (errors, updates)
    )
    assert error_norm < 2e-3 * update_norm, error_norm / update_norm


def _update_rounding_mask(rounding_masks, tensor, grad):
    """Mask the elements whose `grad` is only rounding error, which Adam amplifies.

    An example is the gradient of a bias before a normalization layer.
    """
    rounding_masks[tensor] = rounding_masks.get(tensor, True) & (
        grad.to_dense().abs().numpy() < 1e-6
    )


def _train_port(pair, epochs=2):
    """Train the port of `pair`, and return a vector of losses, logs and weights for each epoch."""
    arguments, records = pair.arguments, []
    torch.manual_seed(0)
    for _ in range(epochs):
        losses = [arguments["train_step"](x, y) for x, y in _split_batches(arguments, "train")]
        logs = arguments["validate"](_split_batches(arguments, "validation"))
        state = arguments["torch_model"].state_dict()
        weights = [value for name, value in state.items() if "num_batches" not in name]
        values = [*losses, *logs.values(), *weights]
        records.append(torch.cat([torch.as_tensor(v).detach().ravel() for v in values]).numpy())
    return records


def main(first=0, last=199):
    failure_count = 0
    for seed in range(first, last + 1):
        keras.utils.clear_session()
        for verify in VERIFIERS:
            try:
                verify(seed)
            except Exception as error:
                failure_count += 1
                print(f"seed {seed}, {verify.__name__}: {error!r:.400}", flush=True)
    print(f"{failure_count} failures in seeds {first} to {last}")
    return int(failure_count > 0)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
