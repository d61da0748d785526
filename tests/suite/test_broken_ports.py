"""Test that the comparison fails when a fault is injected into the PyTorch side."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import parity
from parity.stopping.rule import Rule
from torch_side import loop, optimizers, snapshot
from torch_side.metrics import Mean
from torch_side.model import Model

SETTINGS = {"patience": [1, 3], "restore_best_weights": True}


def use_torch_adam(monkeypatch):
    monkeypatch.setattr(
        optimizers, "Adam", lambda params, lr: torch.optim.Adam(params, lr, eps=1e-7)
    )
    return "quadratic", SETTINGS, "curves-part"


def use_shallow_snapshot(monkeypatch):
    monkeypatch.setattr(snapshot.Snapshot, "take", lambda self, live: setattr(self, "_saved", live))
    return "classifier", SETTINGS, "decisions-differ"


def ties_improve(monkeypatch):
    original = Rule.is_improvement
    monkeypatch.setattr(
        Rule,
        "is_improvement",
        lambda self, value, best: value == best or original(self, value, best),
    )
    return "scripted", {"monitor": "ties", "mode": "min", "patience": 2}, "decisions-differ"


def disable_eval_mode(monkeypatch):
    monkeypatch.setattr(Model, "eval", lambda self: self)
    return "classifier", SETTINGS, "curves-part"


def use_unweighted_mean(monkeypatch):
    original_update = Mean.update
    monkeypatch.setattr(
        loop.Mean, "update", lambda self, value, weight: original_update(self, value, 1)
    )
    return "classifier", SETTINGS, "curves-part"


def skip_buffer_restore(monkeypatch):
    write = snapshot.Weights.write
    monkeypatch.setattr(
        snapshot.Weights,
        "write",
        lambda self, saved: write(
            self, saved | {k: v for k, v in self.read().items() if "running" in k}
        ),
    )
    return "classifier", SETTINGS, "decisions-differ"


@pytest.mark.parametrize(
    "inject_fault",
    [
        use_torch_adam,
        use_shallow_snapshot,
        ties_improve,
        disable_eval_mode,
        use_unweighted_mean,
        skip_buffer_restore,
    ],
)
def test_injected_fault_is_detected(inject_fault, monkeypatch):
    problem, settings, expected_name = inject_fault(monkeypatch)
    report = parity.run(problem, **settings)
    assert report.verdict == "different"
    assert report.findings[0].name == expected_name


def test_fault_is_not_classified_as_rounding_in_float32(monkeypatch):
    use_torch_adam(monkeypatch)
    assert parity.run("quadratic", dtype="float32", patience=25, direct=0).verdict == "different"


def test_mismatch_reports_epoch_values_and_reproduction_command(cli, monkeypatch):
    use_unweighted_mean(monkeypatch)
    completed = cli("run", "classifier", "--seed", 3, "--patience", 2)
    assert completed.code == 1
    text = " ".join(completed.out.split())
    assert "first differs at epoch 1 val_loss keras" in text
    assert "parity run classifier --seed 3 --dtype float64 --patience 2" in text


def test_rounding_verdict_requires_agreement_in_float64():
    """A `baseline` between the two sides' float32 best values gives the verdict `rounding`."""
    problem = replace(parity.built_in("classifier"), epochs=12)
    probe = parity.run(problem, dtype="float32", patience=50, direct=0).results[0]
    values = probe.keras.best_value, probe.torch.best_value
    assert np.float32(values[0]) != np.float32(values[1])
    best_epoch = probe.keras.best_epoch
    report = parity.run(
        problem, dtype="float32", baseline=max(values), patience=best_epoch + 1, direct=0
    )
    [result] = report.results
    assert result.keras.decision != result.torch.decision
    assert (report.verdict, bool(report)) == ("rounding", True)
