"""Run the check on a subset of the seeds of `python -m tests.checks.generated`."""

import pytest

import parity
from tests.checks.generated.pairs import build_pair
from tests.helpers.marks import mark_slow

SEEDS = [*range(5), *mark_slow(range(5, 16))]
PASSING_VERDICTS = ("same", "rounding")


@pytest.mark.parametrize("seed", SEEDS)
def test_correct_port_passes(seed):
    correct = build_pair(seed)
    report = parity.check_port(**correct.arguments)
    assert report.verdict in PASSING_VERDICTS, f"{correct.description}\n{report}"


@pytest.mark.parametrize("seed", SEEDS)
def test_faulty_port_does_not_pass(seed):
    faulty = build_pair(seed, faulty=True)
    report = parity.check_port(**faulty.arguments)
    assert report.verdict not in PASSING_VERDICTS, f"{faulty.fault}; {faulty.description}"
