"""Look up samples whose columns are grouped otherwise than Keras's, or that have two shapes."""

from dataclasses import MISSING, fields

import numpy as np
import pytest

from parity.checks.data.input_columns import regroup_inputs
from parity.checks.data.row_index import UNKNOWN
from parity.checks.data.validation_shapes import create_matcher
from parity.protocol.scripts import KerasFit, KerasSamples, ScriptBatch

TABLE = np.random.default_rng(0).normal(size=(40, 5))
TARGETS = np.arange(40.0)


def create_samples(inputs, targets=TARGETS):
    return KerasSamples((tuple(inputs), targets), inputs, 8, len(targets))


def create_fit(train, validation=None):
    required = {field.name: None for field in fields(KerasFit) if field.default is MISSING}
    return KerasFit(**required | {"train": train, "validation": validation})


def select_columns(groups, table=TABLE):
    return [table[:, group] for group in groups]


@pytest.mark.parametrize(
    ("keras_groups", "torch_groups"),
    [
        ([0, 1, 2], [[0, 1, 2]]),
        ([0, 1, 2], [[2, 0, 1]]),
        ([[0, 1, 2]], [[2], [0, 1]]),
        ([0, 1, 2], [[0, 2], [1]]),
        ([[3, 4, 2], 0, 1], [[3, 4, 2], [1, 0]]),
    ],
)
def test_keras_columns_are_regrouped_as_in_the_port(keras_groups, torch_groups):
    samples = create_samples(select_columns(keras_groups))
    batch = ScriptBatch(select_columns(torch_groups, TABLE[::-1]), {})
    fit = regroup_inputs(create_fit(samples, samples), [batch])
    for part in (fit.train, fit.validation):
        np.testing.assert_equal(part.inputs, select_columns(torch_groups))
        assert part.data is samples.data


def test_port_input_without_keras_columns_is_ignored():
    fit = create_fit(create_samples(select_columns([0, 1])))
    batch = ScriptBatch([TARGETS, TABLE[:, :2]], {})
    np.testing.assert_equal(regroup_inputs(fit, [batch]).train.inputs, [TABLE[:, :2]])


@pytest.mark.parametrize("torch_input", [TABLE[:, [0, 1, 4]], TABLE[:, :2], TABLE[:, :3] * 2])
def test_columns_with_other_values_are_not_regrouped(torch_input):
    fit = create_fit(create_samples(select_columns([0, 1, 2])))
    assert regroup_inputs(fit, [ScriptBatch([torch_input], {})]) is fit


def test_validation_samples_of_another_length_follow_the_training_rows():
    train = create_samples([TABLE[:30]], TABLE[:30] + 1)
    validation = create_samples([TABLE[30:, :3]], TABLE[30:, :3] + 1)
    first = ScriptBatch([TABLE[:8]], {"target": TABLE[:8] + 1})
    matcher = create_matcher(create_fit(train, validation), first)
    training_mapping = matcher.infer_mapping([first])
    inputs = TABLE[[35, 31, 32, 0], :3]
    batches = [ScriptBatch([inputs], {"target": inputs + 1})]
    mapping = matcher.infer_mapping(batches, training_mapping)
    matches = matcher.match_rows(mapping, batches)
    assert matcher.validation_rows.tolist() == list(range(30, 40))
    assert matches.labelled_rows.tolist() == [35, 31, 32, UNKNOWN]
    keras_batch = matcher.build_keras_batch(mapping, batches, matches)
    np.testing.assert_equal(keras_batch, ((inputs,), inputs + 1))
    assert matcher.match_rows(training_mapping, [first]).rows.tolist() == list(range(8))
