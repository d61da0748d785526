"""The signature of a step has its operations, constants and options, but not its batch."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.checks.tracer.test_tape import record_call
from torch_side._checks.script.tape import (
    SignatureRecorder,
    Tape,
    compute_signature,
    extract_features,
)


class Model(nn.Module):
    def __init__(self, temperature=1.0, latest_loss=0.0, dropout=0.0, is_frozen=False):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 3), nn.Dropout(dropout))
        self.layers.requires_grad_(not is_frozen)
        self.temperature = temperature
        self.latest_loss = latest_loss

    def forward(self, x):
        return self.scale_logits(self.layers(x))

    def scale_logits(self, logits):
        return logits / self.temperature


def record_features(weight=1.0, scale=1, lr=0.1, momentum=0.0, max_weight=None, **options):
    tape, model = Tape(), Model(**options)
    logits = record_call(tape, model, torch.randn(4, 2))
    weights = torch.full((3,), weight)
    loss = record_call(tape, functional.cross_entropy, logits, torch.rand(4, 3), weights)
    record_call(tape, torch.mul, loss, scale)
    tape.groups = torch.optim.SGD(model.parameters(), lr, momentum).param_groups
    tape.end_entry(tape.begin_entry("update", None, (), {}))
    if max_weight:
        with torch.no_grad():
            record_call(tape, torch.clamp_max_, model.layers[0].weight, max_weight)
    return extract_features(tape, model)


def is_compared(step, epochs, is_whole=True):
    """Return whether a lockstep over `epochs`, lists of step options, covers `step`."""
    recorder = SignatureRecorder()
    for steps in epochs:
        for number, options in enumerate(steps, 1):
            recorder.record_step(record_features(**options), ends_epoch=number == len(steps))
    signatures, batch_keys = recorder.summarize(is_whole)
    return compute_signature(record_features(**step), batch_keys) in signatures


@pytest.mark.parametrize(
    "change",
    [
        {"weight": 2.0},
        {"scale": 2},
        {"momentum": 0.9},
        {"max_weight": 1.0},
        {"temperature": 2.0},
        {"dropout": 0.5},
        {"is_frozen": True},
    ],
    ids=str,
)
def test_changed_step_is_covered_only_if_the_lockstep_had_it(change):
    assert not is_compared(change, [[{}, {}], [{}, {}]])
    assert is_compared(change, [[{}, {}], [change, change]])


@pytest.mark.parametrize("epochs", [[[{}, {}]], [[{}], [{}]]])
def test_batch_rate_and_logged_attribute_are_not_in_the_signature(epochs):
    assert is_compared({"lr": 0.01, "latest_loss": 0.3}, epochs)


def test_constant_that_changes_between_epochs_is_not_batch_data():
    assert not is_compared({"weight": 3.0}, [[{}, {}], [{"weight": 2.0}] * 2])


@pytest.mark.parametrize("is_whole", [True, False])
def test_varying_float_is_covered_only_by_a_whole_lockstep(is_whole):
    assert is_compared({"scale": 0.3}, [[{"scale": 0.1}, {"scale": 0.2}]], is_whole) == is_whole


@pytest.mark.parametrize(
    "constant",
    [
        torch.ones(1, 3)[:, 0],
        torch.ones(0),
        torch.tensor(True),
        torch.ones(2, dtype=torch.bfloat16),
        torch.eye(2).to_sparse(),
    ],
    ids=["strided", "empty", "boolean scalar", "bfloat16", "sparse"],
)
def test_constant_of_any_layout_is_hashed(constant):
    tape = Tape()
    record_call(tape, torch.clone, constant)
    shape, _ = extract_features(tape, nn.Identity())[("clone", 1), 0].value
    assert shape == constant.shape
