"""A report has every difference. It shows faults first, then one differing default for each fix."""

import re

import keras
import numpy as np
import pytest
import torch
from keras import layers
from torch import nn

from tests.helpers.small import (
    Apply,
    Port,
    X,
    apply_to_channels,
    build_keras_model,
    get_finding_names,
    run_check,
    wrap_as_sequence,
)

DEFAULTS_HEADING = "Defaults that differ between Keras and torch"


def list_headings(report):
    pattern = r'<h2 class="\w+">(?:\w+: )?(.*)</h2>'
    headings = re.findall(pattern, report.to_html())
    assert re.search(".*".join(map(re.escape, headings)), str(report).partition("\n")[2], re.DOTALL)
    return headings


def check_defaults(dropout_rate, normalization, **options):
    hidden_layers = layers.BatchNormalization(), layers.Dropout(0.25)
    keras_model = build_keras_model(*hidden_layers, optimizer="rmsprop")
    port = Port(
        normalization,
        nn.Dropout(dropout_rate),
        optimizer=lambda parameters: torch.optim.RMSprop(parameters, 1e-3),
    )
    port.model[0].reset_parameters()
    return run_check(keras_model, port, epochs=0, **options)


def test_fault_precedes_the_defaults_which_are_grouped_by_fix():
    report = check_defaults(0.5, nn.BatchNorm1d(16))
    assert report.format_headline().endswith("forward stage (dropout-rate)")
    assert list_headings(report) == [
        "dropout-rate", DEFAULTS_HEADING, "initializer", "epsilon-placement", "batchnorm-variance",
    ]  # fmt: skip
    assert "also batchnorm-momentum" in str(report)
    assert [(item["name"], item["fixed_by"]) for item in report.as_dict()["findings"]] == [
        ("initializer", None),
        ("normalization-epsilon", "batchnorm-variance"),
        ("dropout-rate", None),
        ("rho", "epsilon-placement"),
        ("epsilon-placement", None),
        ("batchnorm-momentum", "batchnorm-variance"),
        ("batchnorm-variance", None),
    ]


def test_accepted_default_does_not_hide_those_that_share_its_fix():
    report = check_defaults(
        0.25, nn.BatchNorm1d(16), accept=["initializer", "update", "batchnorm-variance"]
    )
    assert report.format_headline().endswith("(normalization-epsilon, batchnorm-momentum)")
    assert list_headings(report)[-2:] == ["normalization-epsilon", "batchnorm-momentum"]


def test_value_that_the_user_wrote_is_a_fault():
    port = Port(nn.BatchNorm1d(16, eps=0.1, momentum=0.99))
    nn.init.normal_(port.model[0].weight)
    report = run_check(build_keras_model(layers.BatchNormalization()), port, epochs=0)
    faults = [finding.name for finding in report.findings if not finding.is_default]
    assert faults == ["initializer", "normalization-epsilon", "batchnorm-momentum"]


@pytest.mark.third_party_warnings
def test_lost_mask_does_not_hide_the_faults_after_it():
    keras.utils.set_random_seed(0)
    table = layers.Embedding(9, 4, mask_zero=True)
    hidden_layers = table, layers.Bidirectional(layers.GRU(3)), layers.LayerNormalization()
    keras_model = keras.Sequential([keras.Input((4,), dtype="int32"), *hidden_layers])
    keras_model.add(layers.Dense(1))
    keras_model.compile(keras.optimizers.SGD(0.1), "mse")
    model = Apply(
        lambda self, x: self.head(self.norm(self.rnn(self.table(x))[0][:, -1])),
        table=nn.Embedding(9, 4),
        rnn=nn.GRU(4, 3, batch_first=True, bidirectional=True),
        norm=nn.LayerNorm(6, eps=0.1),
        head=nn.Linear(6, 1),
    )
    tokens = (abs(X) * 2).astype(int).clip(0, 7) + np.array([0, 1, 1, 1])
    report = run_check(keras_model, Port(model=model), x=tokens, epochs=0)
    assert get_finding_names(report) == ["lost-mask", "time-step", "normalization-epsilon"]


def test_each_unrepaired_segment_is_reported():
    pooling = wrap_as_sequence(layers.AveragePooling1D(2))
    keras_model = build_keras_model(*pooling, layers.Dense(8), layers.Dense(6))
    port = Port(
        apply_to_channels(nn.MaxPool1d(2)),
        nn.Linear(8, 8),
        Apply(lambda self, x: 3 * x),
        nn.Linear(8, 6),
        Apply(lambda self, x: x.square()),
        head=nn.Linear(6, 1),
    )
    report = run_check(keras_model, port, epochs=0)
    assert get_finding_names(report) == ["pooling-kind", "scale", "unknown"]
