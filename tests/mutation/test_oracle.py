from dataclasses import replace
from functools import cache

import pytest

from tests.helpers.scripts import apply_edits
from tests.mutation.catalog import PAIRS, create_baseline
from tests.mutation.oracle import Outcome, compare_outcomes, run_script

pytestmark = pytest.mark.slow

DROPOUT_PAIR = PAIRS[3]
EPOCH_LIMIT = 12


@cache
def run_baseline(pair, side):
    return run_script(create_baseline(pair, side))


@pytest.mark.parametrize("pair", PAIRS, ids=lambda pair: pair.name)
def test_port_stops_early_and_restores_an_earlier_epoch(pair):
    outcome = run_baseline(pair, "torch")
    assert outcome.retained_epoch < outcome.stop_epoch < EPOCH_LIMIT


@pytest.mark.parametrize(
    ("edits", "expected_effect"),
    [
        ({"wait == 3": "wait == 4"}, "changed"),
        ({"model.load_state_dict(best_weights)": ""}, "changed"),
        ({"2.5": "2.49"}, "changed"),
        ({"output = model(x)": "output = model(x * 7 / 3 / 7 * 3)"}, "rounding"),
        ({"wait == 3": "wait >= 3"}, "unchanged"),
        ({"model.train()": "model.train(); torch.rand(3); list(train_loader)"}, "unchanged"),
        ({"wait = 0\nfor": "for"}, "crashed"),
    ],
    ids=["stop", "restore", "weights", "rounding", "equivalent", "random-stream", "exception"],
)
def test_oracle_classifies_an_edit_of_the_port(edits, expected_effect):
    baseline = create_baseline(DROPOUT_PAIR, "torch")
    outcome = run_script(replace(baseline, source=apply_edits(baseline.source, edits)))
    assert compare_outcomes(run_baseline(DROPOUT_PAIR, "torch"), outcome) == expected_effect


def test_oracle_classifies_edits_of_the_keras_script():
    baseline, expected = create_baseline(PAIRS[0], "keras"), run_baseline(PAIRS[0], "keras")
    longer_run, equivalent_run = (
        run_script(replace(baseline, source=apply_edits(baseline.source, edits)))
        for edits in ({"patience=2": "patience=3"}, {"epochs=12": "epochs=12, steps_per_epoch=3"})
    )
    assert expected.retained_epoch == expected.stop_epoch - 2
    assert compare_outcomes(expected, longer_run) == "changed"
    assert compare_outcomes(expected, equivalent_run) == "unchanged"


def test_nan_weights_are_a_changed_outcome():
    assert compare_outcomes(Outcome(3, 1, [1.0]), Outcome(3, 1, [float("nan")])) == "changed"
