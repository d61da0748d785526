"""Which conditions with a single observed outcome can have the other one in a real run."""

import pytest

from parity.checks.simulation.reachability import ObservedRun, Reachability
from parity.protocol.conditions import Approach, Condition, ConditionTrace
from parity.protocol.torch_records import SourceLocation

CONDITION = Condition(SourceLocation("train.py", 1), 0, "value > threshold")
EPOCH_LIMIT = 10


def observe(distances, rates=None, is_in_step=False, has_whole_epochs=True, condition=CONDITION):
    kind = "integer" if isinstance(distances[0], int) else "float"
    approaches = map(Approach, distances, rates or [0.1] * len(distances))
    trace = ConditionTrace(kind, {False}, dict(enumerate(approaches, 1)), is_in_step=is_in_step)
    return ObservedRun({condition: trace}, has_whole_epochs)


def build_reachability(*runs):
    return Reachability(runs, EPOCH_LIMIT, reaches_limit=True)


@pytest.mark.parametrize(
    ("lockstep", "simulation", "expected"),
    [
        pytest.param([2.0, 2.0], [2.0, 2.0], False, id="setting"),
        pytest.param([96.0, 96.0], [48.0, 48.0], False, id="sum over the batches"),
        pytest.param([0.9, 0.8], [0.9, 0.8, 0.7], False, id="schedule"),
        pytest.param([0.9, 0.2], [0.9, 0.2, 0.7], True, id="seeded random number"),
        pytest.param([9.1, 9.2], [9.3, 9.3], True, id="loss"),
        pytest.param([10, 10], [10, 9, 8], False, id="counter that ends short"),
        pytest.param([9, 9], [9, 8, 7], True, id="counter that can arrive"),
    ],
)
def test_can_change(lockstep, simulation, expected):
    reachability = build_reachability(observe(lockstep), observe(simulation))
    assert reachability.can_change(CONDITION) == expected


def test_step_counter_needs_whole_epochs():
    shortened = observe([900, 899], is_in_step=True, has_whole_epochs=False)
    assert build_reachability(shortened).can_change(CONDITION)
    for step_count, expected in ((50, False), (100, True)):
        whole = observe([900, 900 - step_count], is_in_step=True)
        assert build_reachability(shortened, whole).can_change(CONDITION) == expected


def test_flag_can_change_if_its_source_does():
    flag = Condition(SourceLocation("train.py", 2), 0, "is_large", sources=(CONDITION,))
    for outcomes in ({False}, {False, True}):
        traces = {
            flag: ConditionTrace(outcomes={False}),
            CONDITION: ConditionTrace("flag", outcomes),
        }
        assert build_reachability(ObservedRun(traces, True)).can_change(flag) == (True in outcomes)


def test_only_a_function_of_the_rate_follows_it():
    rates = [0.1, 0.1, 0.05]
    assert build_reachability(observe([0.2, 0.2, 0.1], rates)).follows_learning_rate(CONDITION)
    assert not build_reachability(observe([0.3, 0.2, 0.1], rates)).follows_learning_rate(CONDITION)
