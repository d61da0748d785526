import json
import subprocess
import sys

import pytest

import parity
from tests.helpers.data import RECORDED_CURVE

VALUES = " ".join(map(str, RECORDED_CURVE))
HISTORY = {
    "loss": [0.9, 0.6, 0.4, 0.3, 0.2],
    "val_loss": [0.8123456789, 0.5, 0.6, 0.7, 0.75],
    "accuracy": [0.5, 0.7, 0.8, 0.9, 0.99],
    "val_accuracy": [0.6, 0.7, 0.8, 0.75, 0.7],
}


def render_report(values, **settings):
    return " ".join(str(parity.replay_report(values, **settings)).split())


def test_replay_reads_stdin_without_importing_a_framework():
    code = (
        "import atexit, sys; atexit.register(lambda: sys.stderr.write(str({'torch', 'keras', "
        "'numpy'} & set(sys.modules)))); import parity.__main__"
    )
    command = [sys.executable, "-c", code, "replay", "--patience", "1,3,5,10", "--json"]
    process = subprocess.run(command, input=VALUES, capture_output=True, text=True, check=True)
    outcomes = [result["outcome"] for result in json.loads(process.stdout)["results"]]
    assert [(outcome["stop_epoch"], outcome["best_epoch"]) for outcome in outcomes] == [
        (3, 2),
        (12, 9),
        (14, 9),
        (19, 9),
    ]
    assert process.stderr == "set()"


def test_combinations_follow_flag_order(cli):
    def get_result_order(*flags):
        results = json.loads(cli("replay", "--values", VALUES, "--json", *flags).out)["results"]
        return [(result["like"], result["settings"]["patience"]) for result in results]

    like, patience = ("--like", "skorch,keras-2.10"), ("--patience", "5,1")
    assert get_result_order(*like, *patience) == [
        ("skorch", 5),
        ("skorch", 1),
        ("keras-2.10", 5),
        ("keras-2.10", 1),
    ]
    assert get_result_order(*patience, *like) == [
        ("skorch", 5),
        ("keras-2.10", 5),
        ("skorch", 1),
        ("keras-2.10", 1),
    ]


def test_json_encodes_nan_as_string(cli):
    document = json.loads(
        cli("replay", "--values", "nan 1", "--like", "keras", "--json").out,
        parse_constant=pytest.fail,
    )
    assert document["results"][0]["outcome"]["best_value"] == "nan"


def test_each_epoch_is_explained():
    text = render_report(
        [9, 1.0, 0.75, 0.75, 0.7, 0.9], start_from_epoch=1, min_delta=0.1, baseline=1.0, patience=3
    )
    for reason in (
        "before start_from_epoch",
        "short of the baseline",
        "improved by 0.25",
        "a tie",
        "does not exceed min_delta",
        "worse by 0.15; stop",
    ):
        assert reason in text
    assert "lost in float32" in render_report([1.0, 1 - 1e-9])


def test_report_compares_kept_and_last_epoch_metrics():
    text = render_report(HISTORY, patience=[1, 3], restore_best_weights=True)
    assert "metric kept epoch 2 last epoch 5" in text
    assert "accuracy - val_accuracy 0 0.29" in text
    assert "Patience 1 is the smallest that reaches the best epoch of patience 3, epoch 2" in text
    assert "best val_loss (0.5) is at epoch 2 and the best val_accuracy (0.8) is at epoch 3" in text


def test_like_all_explains_group_differences():
    report = parity.replay_report(
        [3.0, 2.0, 2.5], like="all", patience=5, restore_best_weights=True
    )
    kept = {result.like: result.outcome.kept_epoch for result in report.results}
    assert (kept["keras-2.12 to 2.15"], kept["tf-keras-2.16 to 2.22"], kept["lightning"]) == (
        3,
        2,
        2,
    )
    [groups] = [block for block in report.render_body() if hasattr(block, "rows")]
    assert [row[-1] for row in groups.rows] == [
        "",
        "it does not restore when the epoch limit ends the run",
    ]
    assert "has no restore_best_weights" in report.as_dict()["refused"]["keras-2.2.0 to 2.2.2"]


@pytest.mark.parametrize(
    ("values", "settings", "note"),
    [
        (HISTORY, {"monitor": "val_accuracy", "baseline": 50}, "for 50%, write 0.5"),
        (HISTORY, {"monitor": "val_accuracy", "mode": "min"}, "You probably want mode='max'"),
        (
            {"val_recall": [0.1, 0.2]},
            {"monitor": "val_recall", "like": "keras-2.15"},
            "You probably want mode='max'",
        ),
        (HISTORY, {"min_delta": 1}, "absolute, not a percentage"),
        (HISTORY, {"start_from_epoch": 5}, "ignores every epoch"),
        (HISTORY, {"patience": 9}, "before the stopper fires"),
        ([0.5123, 0.5123, 0.4], {"patience": 1}, "epoch 2 (0.5123) is too close to call"),
        (
            [1, 2],
            {"like": "keras-2.4", "baseline": 0, "restore_best_weights": True},
            "raises at the stop",
        ),
    ],
)
def test_report_includes_expected_note(values, settings, note):
    assert note in " ".join(parity.replay_report(values, **settings).notes)


def test_unambiguous_outcome_has_no_notes():
    assert parity.replay_report([0.5123, 0.4, 0.4123, 0.4123], patience=2).notes == []


def test_log_shorter_than_patience_does_not_stop_early():
    assert parity.replay(HISTORY, patience=9).decision == (5, False, 2, 5)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--like", "lightning", "--baseline", "1"], "lightning has no baseline"),
        (["--like", "keras-2.10", "--start-from-epoch", "1"], "keras-2.10 has no start_from_epoch"),
        (["--run", "2"], "contains 1 run"),
        (["log.csv"], "not both"),
    ],
)
def test_invalid_flags_are_rejected(cli, flags, message):
    process = cli("replay", "--values", VALUES, *flags)
    assert (process.code, message in process.err) == (2, True)
