import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import parity
from parity.core.files import atomic_write
from parity.stopping.behaviours import get_behaviour
from parity.stopping.direction import infer_monitor_direction
from parity.stopping.traits import list_behaviours
from tests.helpers.data import RECORDED_CURVE

curves = st.lists(st.floats(width=32), min_size=1, max_size=15)
settings = st.fixed_dictionaries(
    {
        "patience": st.integers(0, 4),
        "min_delta": st.sampled_from([0, 0.1, -0.1]),
        "baseline": st.none() | st.floats(-2, 2),
        "start_from_epoch": st.integers(0, 2),
        "restore_best_weights": st.booleans(),
    }
)


@pytest.mark.parametrize(
    ("patience", "stop", "best"), [(1, 3, 2), (3, 12, 9), (5, 14, 9), (10, 19, 9)]
)
def test_replay_stops_the_recorded_curve_at_the_expected_epoch(patience, stop, best):
    outcome = parity.replay(RECORDED_CURVE, patience=patience, restore_best_weights=True)
    assert outcome.decision == (stop, True, best, best)


@given(curves, settings)
def test_default_matches_newest_keras_except_for_a_first_nan(values, settings):
    default, keras = (parity.replay(values, like=like, **settings) for like in (None, "keras"))
    assert default.best_value == default.best_value
    counted = values[settings["start_from_epoch"] :]
    if counted and not math.isnan(counted[0]):
        assert default == keras


@given(curves, settings)
def test_max_is_min_of_the_negated_curve(values, settings):
    mirrored = settings | {"baseline": settings["baseline"] and -settings["baseline"]}
    rising = parity.replay([-value for value in values], mode="max", **mirrored)
    assert rising.decision == parity.replay(values, **settings).decision


@pytest.mark.parametrize(
    ("monitor", "direction"),
    [
        ("val/loss", "min"),
        ("val_acc", "max"),
        ("eval_f1", "max"),
        ("val_mae", "min"),
        ("Loss/Validation", "min"),
        ("val_sparse_top_k_categorical_accuracy", "max"),
        ("val_root_mean_squared_error", "min"),
        ("metrics/mAP50(B)", "max"),
        ("val_auc_1", "max"),
        ("val_dice_loss", "min"),
        ("valLoss", "min"),
    ],
)
def test_direction_is_inferred_for_common_names(monitor, direction):
    assert infer_monitor_direction(monitor) == direction


@pytest.mark.parametrize(
    "monitor",
    ["score", "val_lossless_ratio", "neg_log_loss", "accuracy_error", "val_1-acc", "f1_gap"],
)
def test_ambiguous_names_require_a_mode(monitor):
    with pytest.raises(parity.InputError, match="Set mode"):
        infer_monitor_direction(monitor)


@pytest.mark.parametrize(
    "invalid",
    [
        {"patience": -1},
        {"patience": 1.5},
        {"patience": True},
        {"min_delta": math.nan},
        {"mode": "minimum"},
        {"baseline": "0.5"},
        {"monitor": ""},
        {"restore_best_weights": "no"},
        {"start_from_epoch": -1},
    ],
)
def test_error_names_the_invalid_setting(invalid):
    with pytest.raises(parity.InputError, match=next(iter(invalid))):
        parity.Settings(**invalid)


def test_grid_preserves_order_and_converts_numpy_scalars():
    rows = parity.grid(patience=np.array([3, 1]), min_delta=[0.5, 0])
    assert [(row.patience, row.min_delta) for row in rows] == [(3, 0.5), (3, 0), (1, 0.5), (1, 0)]
    assert type(rows[0].patience) is int
    with pytest.raises(parity.InputError, match="limit is 100,000"):
        parity.grid(patience=range(1000), min_delta=range(1000))


def test_get_behaviour_parses_release_names():
    assert get_behaviour("Keras-2.10.1").stops_when_improving
    assert not get_behaviour("tf-keras-2.15").restores_at_limit
    assert get_behaviour("tf_keras-2.16.0rc1").restores_at_limit
    assert get_behaviour("keras-4.1").name == "keras-4.1 (unknown, treated as 3.16)"
    assert [label for label, _ in list_behaviours()][:3] == [
        "keras-2.2.0 to 2.2.2",
        "keras-2.2.3 to 2.3",
        "keras-2.4",
    ]
    for invalid, message in [
        ("keras-2.1", "before 2.2"),
        ("keras-2.17", "tf-keras-2.17"),
        ("fastai", "Unknown like"),
    ]:
        with pytest.raises(parity.InputError, match=message):
            get_behaviour(invalid)


def test_a_failed_write_leaves_the_old_file(tmp_path):
    path = tmp_path / "kept.txt"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic_write(path) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
