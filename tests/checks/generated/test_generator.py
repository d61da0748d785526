"""Run the generator's self-check on one seed of each architecture."""

import pytest

from tests.checks.generated import self_check
from tests.checks.generated.pairs import build_pair

SEEDS = (0, 2, 5, 6, 12)


@pytest.mark.parametrize("seed", SEEDS)
def test_correct_port_matches_keras_initialization(seed):
    self_check.verify_initial_weights(seed)


@pytest.mark.parametrize("seed", SEEDS)
def test_correct_port_matches_keras_outputs_and_validation_logs(seed):
    self_check.verify_validation(seed)


@pytest.mark.parametrize("seed", SEEDS)
def test_correct_port_matches_keras_training(seed):
    self_check.verify_training(seed)


@pytest.mark.parametrize("seed", SEEDS)
def test_fault_changes_port_and_late_fault_starts_after_first_epoch(seed):
    self_check.verify_fault(seed)


def test_fault_is_deterministic_for_a_seed():
    assert build_pair(4, faulty=True).fault == build_pair(4, faulty=True).fault
