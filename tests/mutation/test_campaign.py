from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.mutation.campaign import ResultStore, Trial, check_mutants, select_mutants
from tests.mutation.catalog import PAIRS, Mutant
from tests.mutation.summary import format_summary, meets_targets

MUTANTS = [Mutant(PAIRS[0], "torch", "change_constant", f"x = {index}\n") for index in range(3)]


@pytest.fixture
def executor():
    with ThreadPoolExecutor(1) as executor:
        yield executor


def create_trials(group, effect, *verdicts):
    return [Trial(MUTANTS[0], group, effect, verdict) for verdict in verdicts]


@pytest.mark.parametrize(
    ("trials", "expected"),
    [
        (create_trials("harmful", "changed", "different", "inconclusive", "error"), True),
        (create_trials("harmful", "changed", "different", "rounding"), False),
        (create_trials("harmless", "unchanged", *["same"] * 19, "inconclusive"), True),
        (create_trials("harmless", "unchanged", *["same"] * 18, "inconclusive"), False),
        (create_trials("harmless", "crashed", None), True),
        (create_trials("baseline", "unchanged", "inconclusive"), False),
    ],
)
def test_targets(trials, expected):
    assert meets_targets(trials) == expected


def test_summary_has_a_diff_only_for_a_wrong_verdict():
    assert "+x = 0" in format_summary(create_trials("harmful", "changed", "same"))
    assert "+x = 0" not in format_summary(create_trials("harmful", "changed", "different"))


def test_interrupted_run_resumes_after_its_last_complete_record(tmp_path, executor):
    path, calls = tmp_path / "results.jsonl", []

    def get_source(mutant):
        calls.append(mutant)
        return mutant.source

    for mutant in MUTANTS[:2]:
        ResultStore(path).compute_results(get_source, [mutant], executor)
    path.write_bytes(path.read_bytes()[:-5])
    for _ in range(2):
        results = ResultStore(path).compute_results(get_source, MUTANTS, executor)
        assert results == [mutant.source for mutant in MUTANTS]
    assert calls == MUTANTS[:2] + MUTANTS[1:]


@pytest.mark.slow
def test_sample_meets_the_targets(tmp_path, executor):
    store = ResultStore(tmp_path / "results.jsonl")
    trials = select_mutants(0, {"harmful": 4, "harmless": 2}, store, executor)
    check_mutants(trials, store, executor)
    verdicts = [trial.verdict for trial in trials if trial.is_selected]
    assert len(verdicts) == 6
    assert "error" not in verdicts, format_summary(trials)
    assert meets_targets(trials), format_summary(trials)
