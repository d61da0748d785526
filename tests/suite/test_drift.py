"""Test that amplified float64 rounding on a custom problem passes, and masks no fault."""

from dataclasses import replace

import numpy as np
import pytest

import parity
from parity import layers
from parity.suite import drift
from tests.suite.test_broken_ports import use_unweighted_mean
from torch_side import optimizers
from torch_side.plateau import ReduceLROnPlateau
from torch_side.stopper import EarlyStopping

TANH = layers.Activation("tanh")
LATE_EPOCH = 22
"""An epoch well after rounding makes the chaotic problem's two trainings diverge."""


def build_chaotic_problem(seed=0, **overrides):
    """Build a problem whose rounding error grows tenfold per epoch, to 1e-6 near epoch 12."""
    random = np.random.RandomState(seed)
    x = random.randn(200, 5)
    y = np.sin(x[:, 0] * x[:, 1]) + 0.3 * random.randn(200)
    model_layers = [layers.Dense(32), TANH, layers.Dense(32), TANH, layers.Dense(1)]
    problem = parity.Problem(
        "chaotic",
        (x[:160], y[:160]),
        (x[160:], y[160:]),
        model_layers,
        "mse",
        epochs=24,
        batch_size=16,
        optimizer="RMSprop",
        optimizer_options={"learning_rate": 0.07},
        seed=seed,
    )
    return replace(problem, **overrides)


def run_problem(problem, **options):
    return parity.run(problem, **{"patience": 50, "direct": 0} | options, restore_best_weights=True)


def scale_learning_rate(monkeypatch, factor, from_epoch):
    update = optimizers.RMSprop._update
    steps = build_chaotic_problem().steps_per_epoch

    def update_with_scaled_rate(self, batch, lr, group):
        is_active = group["iterations"] > (from_epoch - 1) * steps
        update(self, batch, lr * factor if is_active else lr, group)

    monkeypatch.setattr(optimizers.RMSprop, "_update", update_with_scaled_rate)
    monkeypatch.setattr(drift, "_MAX_PERTURBATIONS", 3)  # A fault uses every perturbation.


BATCH_NORM_LAYERS = [layers.Dense(32), layers.BatchNormalization(), TANH, layers.Dropout(0.1)]
PROBLEMS = {
    "rmsprop": build_chaotic_problem(0),
    # Keras's weights are insufficient here: rounding also grows in the optimizer's variables.
    "adam": build_chaotic_problem(
        1, optimizer="Adam", optimizer_options={"learning_rate": 0.2}, epochs=30
    ),
    "statistics and plateau": build_chaotic_problem(
        2,
        layers=[*BATCH_NORM_LAYERS, layers.Dense(32), TANH, layers.Dense(1)],
        optimizer_options={"learning_rate": 0.1, "momentum": 0.5, "centered": True},
        plateau={"patience": 3, "factor": 0.9},
    ),
}


@pytest.mark.parametrize("name", PROBLEMS)
def test_amplified_rounding_passes(name):
    report = run_problem(PROBLEMS[name], patience=[2, 5, 8, 50], direct=1)
    report.assert_passed()
    assert report.results[-1].curve_gap > 1e-4
    assert "rounding grows" in report.notes[0]
    for result in report.results:
        agreed = result.keras.decision == result.torch.decision
        assert result.verdict == ("same" if agreed else "rounding")


def test_float32_accepts_rounding_that_grows_in_float64_too():
    report = run_problem(build_chaotic_problem(), dtype="float32", patience=[8, 50])
    report.assert_passed()
    assert "rounding grows" in report.notes[0]


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_rounding_that_grows_within_an_epoch_is_inconclusive(dtype):
    problem = build_chaotic_problem(
        batch_size=1, epochs=1, optimizer_options={"learning_rate": 0.1}
    )
    report = run_problem(problem, dtype=dtype)
    assert (report.verdict, bool(report)) == ("inconclusive", False)
    assert [finding.name for finding in report.findings] == ["too-sensitive"]


def test_fault_in_first_epoch_is_detected(monkeypatch):
    use_unweighted_mean(monkeypatch)
    [finding] = run_problem(build_chaotic_problem()).findings
    assert (finding.verdict, finding.evidence["first differs at epoch"]) == ("different", 1)


def test_late_fault_is_reported_at_its_epoch(monkeypatch):
    scale_learning_rate(monkeypatch, 1.001, LATE_EPOCH)
    [finding] = run_problem(build_chaotic_problem()).findings
    assert (finding.verdict, finding.evidence["first differs at epoch"]) == (
        "different",
        LATE_EPOCH,
    )


def test_destabilizing_fault_is_not_classified_as_rounding(monkeypatch):
    scale_learning_rate(monkeypatch, 100, 1)
    problem = build_chaotic_problem(
        batch_size=1, epochs=1, optimizer_options={"learning_rate": 0.001}
    )
    assert run_problem(problem).verdict == "different"


def test_fault_within_per_epoch_tolerance_is_detected(monkeypatch):
    scale_learning_rate(monkeypatch, 1 + 1e-10, 1)
    assert run_problem(build_chaotic_problem()).verdict == "different"


def test_reduce_lr_on_plateau_fault_is_detected(monkeypatch):
    monkeypatch.setattr(drift, "_MAX_PERTURBATIONS", 3)
    monkeypatch.setattr(ReduceLROnPlateau, "_reduce", lambda self: False)
    [finding] = run_problem(build_chaotic_problem(plateau={"patience": 1, "factor": 0.9})).findings
    assert finding.verdict == "different"
    assert "relative gap in learning_rate" in finding.evidence


def test_fault_after_keras_stop_epoch_is_detected(monkeypatch):
    """A fault that starts after Keras's stop epoch, in torch's extra epochs, gives `different`."""
    problem = build_chaotic_problem()
    history = run_problem(problem).histories["chaotic"]
    keras, torch = (
        -np.diff([logs["val_loss"] for logs in history[side]], prepend=np.nan).clip(max=0)
        for side in ("keras", "torch")
    )
    # A min_delta between the two sides' improvements stops Keras in an epoch where torch continues.
    index = np.nanargmax((torch - keras)[:-1])
    min_delta = float(keras[index] + torch[index]) / 2
    epoch = int(index) + 1
    scale_learning_rate(monkeypatch, 1.001, epoch + 1)
    report = run_problem(problem, start_from_epoch=epoch - 2, min_delta=min_delta, patience=1)
    assert report.results[0].keras.stop_epoch == epoch
    assert report.verdict == "different"
    assert report.findings[0].evidence["first differs at epoch"] == epoch + 1


def test_stopper_fault_is_not_classified_as_rounding(monkeypatch):
    step = EarlyStopping.step
    monkeypatch.setattr(
        EarlyStopping, "step", lambda self, logs: step(self, {"val_loss": -logs["val_loss"]})
    )
    [finding] = run_problem(build_chaotic_problem()).findings
    assert (finding.verdict, finding.name) == ("different", "decisions-differ")


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    path = tmp_path_factory.mktemp("drift") / "keras.json"
    parity.record(build_chaotic_problem(), out=path, patience=[0, 50])
    return path


def test_verify_is_inconclusive_after_rounding_diverges(recording):
    report = parity.verify(recording, build_chaotic_problem())
    assert [result.verdict for result in report.results] == ["same", "inconclusive"]
    assert "parity.run" in report.findings[0].fix


def test_verify_detects_fault_before_rounding_diverges(recording, monkeypatch):
    scale_learning_rate(monkeypatch, 1.001, 5)
    assert parity.verify(recording, build_chaotic_problem()).verdict == "different"
