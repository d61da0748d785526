"""Long trainings are compared within budgets that count steps, on batches that cover the data."""

import pytest

from tests.helpers.scripts import check_scripts, get_finding_ids

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("preloaded")]

SPLIT = "x_train, y_train, x_val, y_val = X[:70], Y[:70], X[70:], Y[70:]"
LOOP = "best, wait, kept ="
SHORT_EPOCHS = f"from parity.checks.lockstep import limits\nlimits._MAX_STEPS = 4\n{LOOP}"
"""Shortens each epoch to two steps."""
SHORT_VALIDATION = (
    f"from parity.checks.data import script_data\nscript_data._VALIDATION_BUDGET = 0\n{LOOP}"
)
"""Shortens each validation to two batches."""
FAST_CLOCKS = """\
import itertools, time
ticks = itertools.count(step=1000.0)
time.monotonic = time.thread_time = time.process_time = time.perf_counter = lambda: next(ticks)
"""
# 18 batches of 4 samples. Only batch 11 has class 2, and the last has 2 samples.
RARE_CLASS = {SPLIT: f"Y[45] = 2\n{SPLIT}"}
KERAS = RARE_CLASS | {
    'Dense(2, "softmax")': 'Dense(3, "softmax")',
    "batch_size=16, epochs=10": "batch_size=4, shuffle=False, epochs=10",
}
TORCH = RARE_CLASS | {
    "from torch import nn": "from torch import nn\nfrom torch.nn.functional import cross_entropy",
    "nn.Linear(8, 2)": "nn.Linear(8, 3)",
    "batch_size=16, shuffle=True": "batch_size=4",
    LOOP: SHORT_EPOCHS,
}
CLASS_WEIGHT = {"callbacks=callbacks": "callbacks=callbacks, class_weight={0: 1, 1: 1, 2: 9}"}
LOSS = "loss = criterion(model(x), y)"


def test_report_is_equal_if_the_clocks_run_fast():
    expected = check_scripts().as_dict()
    actual = check_scripts(
        {"model.fit(": f"exec({FAST_CLOCKS!r}); model.fit("},
        {LOOP: f"exec({FAST_CLOCKS!r}); {LOOP}"},
    )
    assert actual.as_dict() == expected
    steps = actual.steps
    assert str(actual.extent).startswith(f"Compared {steps} of {steps} steps")
    assert "the port's whole training" in str(actual.extent)


def test_weight_of_a_class_beyond_the_shortened_epoch_is_compared():
    assert check_scripts(KERAS | CLASS_WEIGHT, TORCH).stages["loss"] == "different"
    weighted = "loss = (cross_entropy(model(x), y, reduction='none') * (1 + 8 * (y == 2))).mean()"
    report = check_scripts(KERAS | CLASS_WEIGHT, TORCH | {LOSS: weighted})
    report.assert_passed()
    assert report.steps < 18
    assert "of at most 180 steps in 2 shortened epochs" in str(report.extent)


def test_last_batch_of_a_shortened_epoch_is_compared():
    summed = "loss = cross_entropy(model(x), y, reduction='sum') / 4"
    assert check_scripts(KERAS, TORCH | {LOSS: summed}).stages["loss"] == "different"


def test_sample_weight_beyond_the_shortened_validation_does_not_pass():
    keras = {"(x_val, y_val)": "(x_val, y_val, 1.0 + 9 * (np.arange(30) == 21))"}
    torch = {"y_val, batch_size=16": "y_val, batch_size=2", LOOP: SHORT_VALIDATION}
    report = check_scripts(keras, torch)
    assert report.extent.validation_batches < 15
    assert get_finding_ids(report) == ["validation/not-followed"]
    check_scripts(None, torch).assert_passed()
