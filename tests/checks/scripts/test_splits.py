"""Different splits pass only if the permutations that the scripts drew explain both."""

import subprocess
import sys

import pytest

from tests.helpers.scripts import check_scripts, get_finding_ids

pytestmark = pytest.mark.usefixtures("preloaded")

SPLIT = "x_train, y_train, x_val, y_val = X[:70], Y[:70], X[70:], Y[70:]"
SKLEARN_SPLIT = (
    "from sklearn.model_selection import train_test_split\n"
    "x_train, x_val, y_train, y_val = train_test_split(X, Y, test_size=30, {})"
)
SHUFFLE_SOURCE = "order = rng.permutation(100)\nX, Y = X[order], Y[order]\n"
RANDOM_SPLIT = (
    "parts = torch.utils.data.random_split(range(100), [70, 30])\n"
    "x_train, y_train, x_val, y_val = (a[part.indices] for part in parts for a in (X, Y))"
)
SELECT_ROWS = "\nx_train, y_train, x_val, y_val = X[first], Y[first], X[second], Y[second]"
SPLIT_BY_FEATURE = "first = X[:, 3] < np.sort(X[:, 3])[70]\nsecond = ~first" + SELECT_ROWS
CASES = {
    "stratified": (SKLEARN_SPLIT.format("stratify=Y, random_state=1"), RANDOM_SPLIT, []),
    "global generator": (SKLEARN_SPLIT.format(""), RANDOM_SPLIT, []),
    "choice": (
        "first = rng.choice(100, 70, replace=False)\nsecond = np.setdiff1d(range(100), first)"
        + SELECT_ROWS,
        RANDOM_SPLIT,
        [],
    ),
    "random module": (
        "import random\norder = list(range(100))\nrandom.shuffle(order)\n"
        "first, second = order[:70], order[70:]" + SELECT_ROWS,
        RANDOM_SPLIT,
        [],
    ),
    "only Keras is random": (SKLEARN_SPLIT.format(""), SPLIT, ["data/split"]),
    "shared shuffle": (SHUFFLE_SOURCE + SPLIT, SHUFFLE_SOURCE + RANDOM_SPLIT, ["data/split"]),
    "two seeds": (
        SKLEARN_SPLIT.format("random_state=1"),
        SKLEARN_SPLIT.format("random_state=2"),
        ["data/split"],
    ),
    "shuffled, but split by a feature": (
        SHUFFLE_SOURCE + SPLIT_BY_FEATURE,
        RANDOM_SPLIT,
        ["data/layout"],
    ),
}


def test_fixed_split_differs_from_random_split():
    report = check_scripts(torch={SPLIT: f"{SPLIT}\n{RANDOM_SPLIT}"})
    assert get_finding_ids(report) == ["data/split"]
    assert "random_split" in report.findings[0].source


@pytest.mark.slow
@pytest.mark.parametrize(("keras", "torch", "expected"), CASES.values(), ids=CASES)
def test_split_verdict(keras, torch, expected):
    report = check_scripts({SPLIT: keras}, {SPLIT: torch})
    assert get_finding_ids(report) == expected, str(report)


@pytest.mark.slow
def test_random_split_before_a_shuffled_dataset_passes():
    keras = {
        SPLIT: SKLEARN_SPLIT.format("random_state=1"),
        "model.fit(": "import tensorflow as tf\n"
        "data = tf.data.Dataset.from_tensor_slices((x_train, y_train)).shuffle(70)\nmodel.fit(",
        "x_train, y_train, validation_data": "data.batch(16), validation_data",
    }
    check_scripts(keras, {SPLIT: RANDOM_SPLIT}).assert_passed()


@pytest.mark.slow
def test_fixed_order_differs_from_one_random_order():
    torch = {
        SPLIT: "first, second = torch.randperm(70).numpy(), slice(70, None)" + SELECT_ROWS,
        "shuffle=True": "shuffle=False",
    }
    report = check_scripts({"epochs=10": "epochs=10, shuffle=False"}, torch)
    assert get_finding_ids(report) == ["data/shuffle"]


@pytest.mark.slow
def test_recording_does_not_change_random_values():
    source = """
import random
import numpy as np
from parity.runner.randomness import NumpyRandomTracker
def draw_values():
    np.random.seed(1), random.seed(1)
    items = list(range(9))
    random.shuffle(items)
    for generator in np.random, np.random.RandomState(2), np.random.default_rng(3):
        items += [generator.normal(), *generator.permutation(20), generator.normal()]
        items += [*generator.choice(30, 5, replace=False), generator.normal()]
    return items
expected = draw_values()
NumpyRandomTracker()
assert draw_values() == draw_values() == expected
"""
    result = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
