"""Compare `mode="auto"` with real Keras on all of its metrics and losses."""

import inspect
from collections import defaultdict
from contextlib import suppress

import keras
import numpy as np
import pytest
from keras.src.trainers.compile_utils import get_metric

import parity
from parity.stopping.direction import infer_monitor_direction


def collect_keras_directions():
    by_name = defaultdict(set)
    for module in (keras.metrics, keras.losses):
        for _, member in inspect.getmembers(module, callable):
            for arguments in ((), (2,), (0.5,), (2, [0])):
                with suppress(Exception):
                    identifier = member(*arguments) if inspect.isclass(member) else member
                    metric = get_metric(identifier, np.ones((2, 2)), np.ones((2, 2)))
                    by_name[f"val_{metric.name}"].add(
                        {"up": "max", "down": "min"}[metric._direction]
                    )
                    break
    return {name: values for name, values in by_name.items() if values}


def test_direction_matches_keras_unless_the_name_is_ambiguous():
    refused = []
    by_name = collect_keras_directions()
    assert len(by_name) >= 50
    for name, directions in by_name.items():
        try:
            assert {infer_monitor_direction(name)} == directions, name
        except parity.InputError:
            refused.append(name)
    assert sorted(refused) == ["val_cosine_similarity", "val_dice", "val_tversky"]
    assert by_name["val_cosine_similarity"] == {"min", "max"}
    assert by_name["val_dice"] == by_name["val_tversky"] == {"min"}


@pytest.mark.parametrize(
    ("monitor", "like", "best"),
    [("val_dice", "keras-3.16", 1), ("val_dice_coef", None, 3), ("val/dice_loss", None, 1)],
)
def test_dice_is_resolved_where_its_kind_is_known(monitor, like, best):
    assert parity.replay([1, 2, 3], monitor=monitor, patience=5, like=like).best_epoch == best


@pytest.mark.parametrize(
    ("monitor", "expected"),
    [("val_los", "val_loss"), ("val_acuracy", "val_accuracy"), ("lsos", "loss")],
)
def test_a_misspelt_monitor_gets_a_suggestion(monitor, expected):
    with pytest.raises(parity.InputError, match=f"misspelling of '{expected}'"):
        infer_monitor_direction(monitor)
