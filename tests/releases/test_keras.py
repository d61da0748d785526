"""Compare `Rule` with the installed Keras releases, and with recordings of older releases."""

import itertools
import json
from pathlib import Path

import keras
import pytest
import tf_keras

import parity
from parity.stopping.behaviours import RELEASES, get_behaviour
from parity.stopping.rule import Rule
from parity.stopping.settings import DEFAULTS, Settings
from tests.releases import cases, observe_keras

RECORDINGS = {
    path.stem: json.loads(path.read_text())
    for path in sorted(Path(__file__).with_name("recorded").glob("*.json"))
}
CASES = cases.generate_cases()


def format_outcome(outcome):
    stop, stopped, best, kept = outcome.decision
    return f"{stop} {int(stopped)} {best or '-'} {kept or '-'}"


def find_mismatches(record, like):
    behaviour, mismatches = get_behaviour(like), []
    for index, (case, first) in enumerate(zip(CASES, record["first"], strict=True)):
        rule = Rule(
            Settings(**{name: case["settings"][name] for name in record["settings"]}), behaviour
        )
        end = rule.run_to_end(case["values"])
        actual, expected = [format_outcome(rule.get_outcome(end))], [first]
        if index % 4 == 0:
            actual.append(
                format_outcome(
                    rule.get_outcome(
                        rule.run_to_end(case["second_values"], rule.create_initial_state(end))
                    )
                )
            )
            expected.append(record["second"][index // 4])
            if (
                actual[1].endswith("-")
                and behaviour.restore_needs_a_save
                and record.get("keeps_saves")
            ):
                actual[1] = actual[1][:-1] + expected[1].split()[-1]
        if actual != expected:
            mismatches.append((case, actual, expected))
    return mismatches


def assert_rule_matches(record, like):
    assert record["cases"] == observe_keras.hash_cases(), (
        "record['cases'] does not match the generated cases. Run `python -m tests.releases.record`."
    )
    assert len(record["first"]) >= 1000
    assert find_mismatches(record, like)[:2] == []
    assert record["fit"] == record["first"][: observe_keras.FIT_CASE_COUNT]
    behaviour = get_behaviour(like)
    assert set(DEFAULTS) - set(record["settings"]) == set(behaviour.lacks)
    for monitor, direction in record["auto"].items():
        assert direction in (None, Rule(Settings(monitor), behaviour).direction)


@pytest.mark.parametrize("release", RECORDINGS)
def test_rule_matches_recorded_release(release):
    # Up to TensorFlow 2.2, a second fit that saves nothing restores the first fit's weights
    # instead of raising. The rule does not reproduce that, and docs/releases.md says so.
    keeps_saves = release.startswith(("keras-2.2", "keras-2.3", "tf-keras-2.2."))
    assert_rule_matches(RECORDINGS[release] | {"keeps_saves": keeps_saves}, release)


@pytest.mark.parametrize("library", [keras, tf_keras], ids=lambda library: library.__name__)
def test_rule_matches_installed_release(library):
    assert_rule_matches(
        observe_keras.observe_all_cases(library), f"{library.__name__}-{library.__version__}"
    )


def test_recordings_distinguish_adjacent_releases():
    by_row = {
        get_behaviour(name).__class__(**vars(get_behaviour(name)) | {"name": ""}): name
        for name in RECORDINGS
    }
    for row, neighbour in itertools.pairwise(RELEASES):
        for recorded_row, other_row in ((row, neighbour), (neighbour, row)):
            release = by_row[recorded_row.__class__(**vars(recorded_row) | {"name": ""})]
            with pytest.raises((AssertionError, parity.InputError)):
                assert_rule_matches(
                    RECORDINGS[release] | {"keeps_saves": True},
                    other_row.name if other_row.name != "keras-2.2.0" else "keras-2.2.2",
                )


def test_cases_include_edge_cases():
    values = [value for case in CASES for value in case["values"]]
    assert sum(value != value for value in values) > 100
    assert sum(abs(value) == float("inf") for value in values) > 100
    assert sum(case["settings"]["patience"] == 0 for case in CASES) > 100
    assert sum(case["settings"]["baseline"] is not None for case in CASES) > 100
    differences = [
        abs(a - b)
        for case in CASES
        for a, b in zip(case["values"], case["values"][1:], strict=False)
    ]
    assert sum(difference == 0 for difference in differences) > 100
    assert sum(0 < difference < 1e-7 for difference in differences) > 100


def test_float32_overflow_raises_in_keras_3_and_is_infinity_in_rule():
    model = observe_keras.build_one_weight_model(keras)
    with pytest.raises(ValueError, match="out of range"):
        observe_keras.observe_stopper(keras, model, keras.callbacks.EarlyStopping(), [1.0, 1e39])
    assert parity.replay([1.0, 1e39], like="keras").decision == (2, True, 1, 2)
