"""Each entry of the converter gives Keras's numbers, or reports its statement as unconverted."""

import os
import re
import subprocess
import sys
from concurrent.futures import Future
from pathlib import Path

import pytest

from parity.conversion.training import callbacks, optimizers
from parity.equivalents import converters
from parity.equivalents.converters import merging, objectives, operations, weights
from parity.equivalents.optimizers import OPTIMIZERS
from tests.conversion.entries import layer_cases, training_cases

MAJOR_VERSION = 2 if os.environ.get("TF_USE_LEGACY_KERAS") == "1" else 3
GROUPS = {
    "dense": layer_cases.DENSE,
    "spatial": layer_cases.SPATIAL,
    "recurrent": layer_cases.RECURRENT,
    "merging": layer_cases.MERGING,
    "distributions": layer_cases.DISTRIBUTIONS,
    "operations": layer_cases.OPERATIONS,
    "objectives": training_cases.OBJECTIVES,
    "optimizers": training_cases.OPTIMIZERS,
    "training": training_cases.TRAINING,
}
ENTRIES = {
    "layers": [*converters.CONVERTERS, *merging.CONVERTERS, "MultiHeadAttention"],
    "initializers": [*weights._INITIALIZERS, *weights._PARAMETERIZED],
    "regularizers": weights._PENALTIES,
    "losses": [*objectives.LOSSES, *objectives.LOGIT_LOSSES],
    "metrics": [*objectives.MEAN_METRICS, *objectives.STATEFUL_METRICS],
    "operations": operations.OPERATIONS,
    "optimizers": [name for rule in OPTIMIZERS for name in rule.names],
    "schedules": optimizers._SCHEDULES,
    "callbacks": callbacks._ROLES,
}


def list_cases(group):
    return [case for case in GROUPS[group] if MAJOR_VERSION in case.major_versions]


def normalize_name(name):
    return name.lower().replace("_", "")


@pytest.fixture(scope="module")
def conversions():
    """The `Future` of each group's conversion, so that a failed one is not repeated either."""
    return {}


@pytest.fixture
def converted(group, case, conversions, preloaded, request, tmp_path_factory, monkeypatch):
    """Return the `ConvertedCase`. Its script has all the selected cases of `group`."""
    from tests.conversion.entries.comparison import convert_cases

    if group not in conversions:
        items = (item for item in request.session.items if "converted" in item.fixturenames)
        selected = (item.callspec.params for item in items)
        cases = [params["case"] for params in selected if params["group"] == group]
        conversions[group] = Future()
        monkeypatch.chdir(tmp_path_factory.mktemp(group))
        try:
            conversions[group].set_result(convert_cases(cases, Path.cwd()))
        except Exception as error:
            conversions[group].set_exception(error)
    return conversions[group].result(timeout=0)[case.name]


@pytest.mark.parametrize("kind", ENTRIES)
def test_each_entry_has_a_converted_case(kind):
    bodies = (case.body for cases in GROUPS.values() for case in cases if case.is_converted)
    names = {
        normalize_name(name) for body in bodies for name in re.findall(r'[."](\w+)(?=[(")])', body)
    }
    assert [name for name in ENTRIES[kind] if normalize_name(name) not in names] == []


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("group", "case"),
    [pytest.param(g, case, id=f"{g}: {case.name}") for g in GROUPS for case in list_cases(g)],
)
def test_port_equals_keras(case, converted, tmp_path, monkeypatch):
    from tests.conversion.entries.comparison import compare_case, start_original

    monkeypatch.chdir(tmp_path)
    if case.is_converted:
        assert converted.reasons == []
        compare_case(case.comparison, converted)
    else:
        list(start_original(converted)[0])  # The case is valid Keras.
        assert converted.reasons
        with pytest.raises(NotImplementedError):
            list(converted.port())


@pytest.mark.slow
def test_ports_equal_tf_keras():
    """Run the cases in which the releases differ. With TF_USE_LEGACY_KERAS=1, pytest runs all."""
    keywords = "hard_sigmoid or (sequential and mask_zero and GRU) or trainable or loss_weights"
    arguments = ["--quiet", "-k", keywords, f"{__file__}::test_port_equals_keras"]
    process = subprocess.run(
        [sys.executable, "-m", "pytest", *arguments],
        env=os.environ | {"TF_USE_LEGACY_KERAS": "1"},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stdout
