"""Correct code is not reported, and a similar fault is reported with its own cause."""

import pytest

from tests.helpers.scripts import check_scripts, get_finding_ids

pytestmark = [pytest.mark.usefixtures("preloaded"), pytest.mark.slow]

ONE_HOT = {
    "x_train, y_train, x_val,": "X = np.eye(4, dtype='f')[X.argmax(1)]\nx_train, y_train, x_val,"
}
FIXED_BATCHES = {
    "in train:": "in sorted(train, key=lambda _: rng.random()):",
    "validation = ": "train = list(train)\nvalidation = ",
}
MICROBATCHES = {
    "x, y in train:\n        optimizer.zero_grad()": "index, (x, y) in enumerate(train, 1):",
    "loss.backward()\n        optimizer.step()": "(loss / 2).backward()\n"
    "        if index % 2 == 0:\n            optimizer.step()\n            optimizer.zero_grad()",
    "X[:70], Y[:70]": "X[:64], Y[:64]",
}
ACCURACY_MONITOR = {"(patience=2,": "('val_accuracy', patience=2,"}
TORCHMETRICS = {
    "import copy,": "import torchmetrics, copy,",
    "total = correct = 0": "metric = torchmetrics.classification.MulticlassAccuracy(2, **OPTIONS)",
    "total += criterion(logits, y).item() * len(x)": "metric.update(logits, y)",
    "correct += (logits.argmax(1) == y).sum().item()": "pass",
    "total / len(validation.dataset), correct / len(validation.dataset)": "metric.compute().item()",
    "val_loss, val_accuracy =": "val_accuracy =",
    'float("inf"), 0': "-1.0, 0",
    "val_loss < best - 1e-3": "val_accuracy > best + 1e-3",
    "best, wait = val_loss": "best, wait = val_accuracy",
}


@pytest.mark.parametrize(
    ("edits", "expected"),
    [
        ({}, []),
        ({"shuffle=True": "shuffle=False"}, ["data/shuffle"]),
        (FIXED_BATCHES, ["data/shuffle"]),
    ],
    ids=["shuffled", "not shuffled", "fixed batches"],
)
def test_shuffling_of_one_hot_inputs(edits, expected):
    assert get_finding_ids(check_scripts(ONE_HOT, ONE_HOT | edits)) == expected


@pytest.mark.parametrize(
    ("batch_size", "expected"),
    [(8, []), (4, ["data/batch-size", "update/accumulation"])],
)
def test_microbatches_are_a_fault_only_if_the_update_has_another_size(batch_size, expected):
    torch = MICROBATCHES | {"batch_size=16, shuffle": f"batch_size={batch_size}, shuffle"}
    report = check_scripts({"X[:70], Y[:70]": "X[:64], Y[:64]"}, torch)
    assert get_finding_ids(report) == expected, str(report)


@pytest.mark.parametrize(
    ("options", "targets", "expected"),
    [
        ("", "y_val", ["validation/metric"]),
        (", average='micro'", "y_val", []),
        (", average='micro'", "np.roll(y_val, 1)", ["data/labels"]),
    ],
)
def test_torchmetrics_accuracy(options, targets, expected):
    torch = TORCHMETRICS | {", **OPTIONS": options, "(x_val, y_val,": f"(x_val, {targets},"}
    report = check_scripts(ACCURACY_MONITOR, torch)
    assert get_finding_ids(report) == expected, str(report)
    if not options:
        assert "MulticlassAccuracy" in report.findings[0].source
        assert "macro" in report.findings[0].evidence["average"]
