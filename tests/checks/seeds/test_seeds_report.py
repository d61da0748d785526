import json
import math
from dataclasses import replace

import pytest

import parity
from parity.checks import causes
from parity.checks.scripts.report import ScriptReport, create_inconclusive_report
from parity.checks.seeds.capacity import MemoryBudget
from parity.checks.seeds.comparison import Run, compare_runs
from parity.core.errors import InputError
from parity.protocol.scripts import FitShape, ScalarKey
from parity.protocol.seeds import TrainingPlan
from parity.protocol.simulations import MetricOverride

SCALARS = {ScalarKey(0): MetricOverride("val_loss")}
PLAN = TrainingPlan("val_loss", False, SCALARS, FitShape(), None, True, torch_number=1)
CURVES = [[0.9, 0.50, 0.6], [0.8, None, 0.51, 0.7], [0.9, 0.52, 0.6, 0.7, 0.8]]
HIGHER_CURVES = [[value and value + 1 for value in curve] for curve in CURVES]


def build_report(torch_curves, plans=(PLAN,), failures=(), report=None):
    runs = [
        Run(side, seed, dict.fromkeys(range(len(plans)), curve))
        for side, curves in (("keras", CURVES), ("torch", torch_curves))
        for seed, curve in enumerate(curves, 1)
    ]
    seeds = compare_runs(3, plans, [*runs, *failures])
    return replace(ScriptReport([], [], {}) if report is None else report, seeds=seeds)


def get_text(report):
    return " ".join(str(report).split())


def test_equal_outcomes_state_the_difference_that_the_interval_allows():
    text = get_text(build_report(CURVES))
    assert "seeds: no difference shows, with 3 seeds for each script" in text
    assert "the port's could still be up to 0.0285 better or 0.0285 worse" in text
    assert "the port's could still be up to 2.85 earlier or 2.85 later" in text


@pytest.mark.parametrize(("maximizes", "word"), [(False, "worse"), (True, "better")])
def test_direction_of_the_monitor_decides_which_side_is_better(maximizes, word):
    report = build_report(HIGHER_CURVES, [replace(PLAN, maximizes=maximizes)])
    assert f"The port's best val_loss is {word} than Keras's" in get_text(report)
    assert report.seeds.trainings[0].list_best_values("keras")[0] == (0.9 if maximizes else 0.5)


def test_real_runs_change_no_verdict():
    passing = build_report(HIGHER_CURVES)
    assert (passing.verdict, passing.seeds.differs) == ("same", True)
    failing = build_report(CURVES, report=create_inconclusive_report(causes.TOO_SLOW.report()))
    assert (failing.verdict, failing.seeds.differs) == ("inconclusive", False)


def test_port_without_an_identified_number_still_has_stop_epochs():
    report = build_report([[None] * count for count in (3, 4, 5)], [replace(PLAN, scalars={})])
    assert "The check did not identify the port's val_loss" in get_text(report)
    (training,) = json.loads(report.to_json())["seeds"]["trainings"]
    assert [run["stop_epoch"] for run in training["torch"]] == [3, 4, 5]
    assert (training["differs"], training["best_value_difference"]) == (None, None)
    assert "val_loss by epoch, and the stop epochs" in report.to_html()


def test_failed_and_diverged_runs_are_listed_and_prevent_a_claim_of_no_difference():
    failures = [Run("torch", seed, {}, "port.py failed.") for seed in (4, 5)]
    failed = build_report(CURVES, failures=failures)
    assert "2 runs of the port failed (seed 4, 5): port.py failed." in get_text(failed)
    diverged = build_report([*CURVES, [math.nan] * 4])
    assert "val_loss became NaN or infinite in 1 run of the port." in get_text(diverged)
    assert json.loads(diverged.to_json())["seeds"]["trainings"][0]["torch"][3]["curve"][0] == "nan"
    assert failed.seeds.differs is diverged.seeds.differs is None


def test_other_samples_other_metric_and_ineffective_seeds_get_a_note():
    plan = replace(PLAN, has_same_samples=False, has_same_metric=False)
    text = get_text(build_report([CURVES[0]] * 3, [plan]))
    assert "The port's val_loss is not computed as Keras's" in text
    assert "The scripts do not validate on the same samples" in text
    assert "All runs of the port have the same curve" in text


def test_more_trainings_widen_each_interval():
    report = build_report(CURVES, [PLAN, replace(PLAN, fit_number=2)])
    assert [training.confidence for training in report.seeds.trainings] == [0.9875] * 2
    assert "Training 2:" in get_text(report)


def test_report_without_a_followed_training_says_why_nothing_ran():
    report = build_report([], plans=[])
    assert "seeds: no real runs" in get_text(report)
    assert report.seeds.differs is None


def test_memory_limits_the_concurrent_runs():
    budget = MemoryBudget(1000)
    budget.record_usage("torch", 50)
    assert budget.max_run_count == 2
    budget.record_usage("keras", 100)
    assert budget.max_run_count == 8
    budget.record_usage("torch", 2000)
    assert budget.max_run_count == 1


def test_one_seed_is_rejected():
    with pytest.raises(InputError, match="seeds must be a whole number, 2 or more, not 1"):
        parity.check(__file__, __file__, seeds=1)
