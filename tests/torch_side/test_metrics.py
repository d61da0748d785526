"""Compare the classification and regression metrics with Keras's."""

import keras
import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from parity import InputError
from torch_side import metrics

COUNTS = ["TruePositives", "FalsePositives", "TrueNegatives", "FalseNegatives"]
AVERAGES = ["micro", "macro", "weighted"]


def make_binary_batch(rng, size):
    probabilities = rng.random((size, 1)).round(1)  # Some are equal to a threshold.
    return rng.integers(2, size=size), probabilities


def make_column_batch(rng, size):
    labels, probabilities = make_binary_batch(rng, size)
    return labels[:, None], probabilities


def make_negative_batch(rng, size):
    return np.zeros((size, 3)), np.zeros((size, 3))


def make_softmax_batch(rng, size):
    """Return one-hot labels that lack the last class, and softmax outputs with ties."""
    labels = np.eye(4)[rng.integers(3, size=size)]
    scores = np.exp(rng.integers(3, size=(size, 4)) + labels)
    return labels, scores / scores.sum(1, keepdims=True)


def make_smoothed_batch(rng, size):
    labels, probabilities = make_softmax_batch(rng, size)
    return labels * 0.8 + 0.05, probabilities


def make_sequence_batch(rng, size):
    return rng.integers(2, size=(size, size % 5, 3)), rng.random((size, size % 5, 3))


def make_regression_batch(rng, size):
    labels = rng.normal(1, 2, (size, 3))
    return labels, labels + rng.normal(size=(size, 3)) * [0.1, 1, 3]


def make_constant_batch(rng, size):
    return np.ones((size, 2)), np.ones((size, 2)) + np.array([0, 0.5])


def make_broadcast_batch(rng, size):
    return rng.random((size, 1)), rng.random((size, 5, 1))


def make_index_batch(rng, size):
    return rng.integers(4, size=(size, 3)), rng.random((size, 3, 1)) * 4


CASES = [
    *((name, {}, make_binary_batch) for name in COUNTS),
    *((name, {"thresholds": 0.3}, make_softmax_batch) for name in COUNTS),
    *(
        (name, options, make_batch)
        for name in ("Precision", "Recall")
        for options, make_batch in [
            ({}, make_binary_batch),
            ({}, make_negative_batch),
            ({}, make_smoothed_batch),
            ({"thresholds": 0.3}, make_binary_batch),
            ({"top_k": 1}, make_binary_batch),
            ({"top_k": 2}, make_softmax_batch),
            ({"top_k": 2, "thresholds": 0.3}, make_softmax_batch),
            ({"top_k": 1, "class_id": 1}, make_softmax_batch),
            ({"class_id": 3}, make_softmax_batch),
            ({"class_id": 1, "top_k": 2}, make_sequence_batch),
        ]
    ),
    *(
        ("F1Score", {"average": average, "threshold": threshold}, make_batch)
        for average in AVERAGES
        for threshold, make_batch in [
            (None, make_softmax_batch),
            (None, make_negative_batch),
            (0.3, make_smoothed_batch),
        ]
    ),
    ("F1Score", {"threshold": 0.5}, make_column_batch),
    ("AUC", {}, make_softmax_batch),
    ("AUC", {"curve": "PR"}, make_softmax_batch),
    *(
        ("RootMeanSquaredError", {}, make_batch)
        for make_batch in (make_binary_batch, make_sequence_batch, make_broadcast_batch)
    ),
    *(
        ("R2Score", {}, make_batch)
        for make_batch in (make_binary_batch, make_regression_batch, make_constant_batch)
    ),
    ("MeanIoU", {"num_classes": 6}, make_index_batch),
    ("MeanIoU", {"num_classes": 3, "ignore_class": 1}, make_index_batch),
    (
        "MeanIoU",
        {"num_classes": 4, "sparse_y_true": False, "sparse_y_pred": False},
        make_softmax_batch,
    ),
]


@pytest.mark.parametrize(("name", "options", "make_batch"), CASES)
def test_metric_equals_keras_after_each_batch(name, options, make_batch):
    rng = np.random.default_rng(0)
    reference, metric = getattr(keras.metrics, name)(**options), getattr(metrics, name)(**options)
    for size in (32, 32, 8):
        labels, predictions = (array.astype("float32") for array in make_batch(rng, size))
        reference.update_state(labels, predictions)
        metric.update(labels, torch.tensor(predictions, requires_grad=True))
        expected = reference.result().numpy().item()
        assert metric.result() == pytest.approx(expected, rel=1e-6, abs=1e-6)


@pytest.mark.parametrize("name", [*COUNTS, "Precision", "Recall", "RootMeanSquaredError"])
def test_result_without_samples_equals_keras(name):
    assert getattr(metrics, name)().result() == float(getattr(keras.metrics, name)().result())


def test_nan_predictions_give_nan():
    for metric in (metrics.RootMeanSquaredError(), metrics.R2Score()):
        metric.update([1.0, 2.0], [1.0, np.nan])
        assert np.isnan(metric.result())


def test_update_continues_after_inference_mode():
    metric = metrics.TruePositives()
    with torch.inference_mode():
        metric.update([1], [0.9])
    metric.update([True], [0.9])
    assert metric.result() == 2


def test_updates_read_no_device_values():
    """Fake CUDA tensors raise an error if a value is read."""
    instances = [
        metrics.Precision(top_k=2, class_id=1),
        metrics.F1Score("macro"),
        metrics.MeanIoU(3, ignore_class=0),
        metrics.RootMeanSquaredError(),
        metrics.R2Score(),
    ]
    with FakeTensorMode():
        scores = torch.empty(8, 3, device="cuda")
        for metric in instances * 2:
            metric.update(scores > 0, scores)
    assert {totals.device.type for metric in instances for totals in metric._totals.values()} == {
        "cuda"
    }


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: metrics.Precision([0.3, 0.5]), "finite number"),
        (lambda: metrics.Recall(2), "between 0 and 1"),
        (lambda: metrics.Recall().update([[0], [1]], np.eye(2)), "one-hot"),
        (lambda: metrics.Recall().update([0, 1], np.eye(2)), "one-hot"),
        (lambda: metrics.Recall(class_id=2).update(np.eye(2), np.eye(2)), "class_id=2"),
        (lambda: metrics.F1Score("binary"), "average must be one of"),
        (lambda: metrics.F1Score().update(np.eye(2), np.eye(2)), "would give 2 scores"),
        (lambda: metrics.F1Score().update([0, 1], [0.2, 0.7]), r"\(batch, classes\)"),
    ],
)
def test_invalid_argument_is_rejected(call, message):
    with pytest.raises(InputError, match=message):
        call()
