import copy
from pathlib import Path

import pytest
import torch
from torch import nn

import parity
import torch_side
from tests.torch_side import resumable
from torch_side import EarlyStopping
from torch_side._checks.stopper_probe import Probe

MAX_EPOCHS = 30


class KilledError(Exception):
    pass


def run_training(file, restore, kill_after=None):
    """Run a complete training, resuming from the checkpoint `file` if it exists."""
    torch.manual_seed(0)
    x, noise = torch.randn(60, 4), torch.randn(60, 1)
    y = x[:, :1] + noise
    model = nn.Sequential(
        nn.Linear(4, 32), torch_side.BatchNormalization(32, 0.5), nn.ReLU(), nn.Linear(32, 1)
    )
    optimizer = torch_side.Adam(model.parameters(), 0.02)
    components = {
        "model": model,
        "optimizer": optimizer,
        "plateau": torch_side.ReduceLROnPlateau(optimizer, patience=2, factor=0.5, cooldown=1),
        "stopper": EarlyStopping(model, patience=5, min_delta=1e-3, restore_best_weights=restore),
    }
    if file.exists():
        for name, state in torch.load(file, weights_only=True).items():
            components[name].load_state_dict(state)
    with components["stopper"] as stopper:
        for epoch in stopper.epochs(MAX_EPOCHS):
            optimizer.zero_grad()
            nn.functional.mse_loss(model.train()(x[:30]), y[:30]).backward()
            optimizer.step()
            logs = {"val_loss": nn.functional.mse_loss(model.eval()(x[30:]), y[30:])}
            components["plateau"].step(logs)
            stopper.step(logs)
            torch.save(
                {name: component.state_dict() for name, component in components.items()}, file
            )
            if epoch == kill_after:
                raise KilledError
    return stopper.outcome, model.state_dict()


@pytest.mark.parametrize("restore", [True, False])
def test_resume_after_kill_at_any_epoch_matches_uninterrupted_run(tmp_path, restore):
    outcome, weights = run_training(tmp_path / "whole.pt", restore)
    assert 1 < outcome.best_epoch < outcome.stop_epoch < MAX_EPOCHS
    for epoch in range(1, outcome.stop_epoch + 1):
        with pytest.raises(KilledError):
            run_training(tmp_path / f"{epoch}.pt", restore, kill_after=epoch)
        resumed, resumed_weights = run_training(tmp_path / f"{epoch}.pt", restore)
        assert resumed.as_dict() == outcome.as_dict()
        torch.testing.assert_close(resumed_weights, weights, rtol=0, atol=0)


def make_stopper(model=None, **changes):
    return EarlyStopping(
        model or Probe(), **{"patience": 2, "restore_best_weights": True} | changes
    )


@pytest.fixture
def state():
    with make_stopper() as first:
        first.step({"val_loss": 1.0})
        return first.state_dict()


@pytest.mark.parametrize(
    ("other", "change", "message"),
    [
        (
            lambda: make_stopper(patience=3, min_delta=0.1),
            {},
            r"min_delta=0.0 \(now 0.1\), patience=2 \(now 3\)",
        ),
        (lambda: make_stopper(like="keras-2.15"), {}, "like='default'"),
        (lambda: make_stopper(nn.Linear(3, 3)), {}, "for another model: bias"),
        (make_stopper, {"format_version": 3}, "Upgrade stop-parity"),
        (make_stopper, {"kind": "ReduceLROnPlateau"}, r"\['kind'\] is not 'EarlyStopping'"),
        (make_stopper, {"state": {"what": 1}}, "damaged"),
        (make_stopper, {"weights": {}}, "missing in the saved state"),
    ],
)
def test_incompatible_state_is_rejected(state, other, change, message):
    with pytest.raises(parity.InputError, match=message):
        other().load_state_dict(state | change)


def test_a_loaded_state_is_not_changed_by_later_snapshots(state):
    before, model = copy.deepcopy(state), Probe()
    with make_stopper(model) as second:
        second.load_state_dict(state)
        model.bias.detach().fill_(7)
        second.step({"val_loss": 0.5})
    assert second.outcome.best_epoch == 2
    torch.testing.assert_close(state["weights"], before["weights"])


def test_format_version_1_loads():
    model = Probe()
    resumed = make_stopper(model)
    resumed.load_state_dict(
        torch.load(Path(__file__).with_name("stopper-v1.pt"), weights_only=True)
    )
    with resumed:
        assert resumed.step({"val_loss": 3.0})
    assert resumed.outcome.as_dict() == {
        "stop_epoch": 4, "stopped_early": True, "best_epoch": 2, "best_value": 1.0, "kept_epoch": 2,
        "kept_logs": {"val_loss": 1.0},
    }  # fmt: skip
    assert model.bias.tolist() == [2, 2]


@pytest.mark.parametrize("name", resumable.OPTIMIZERS)
def test_training_saved_by_first_release_resumes_to_the_same_result(name, tmp_path):
    saved = torch.load(Path(__file__).with_name("training-v1.pt"), weights_only=True)
    early, late, decision, weights = saved[name]
    actual_late, actual_decision, actual_weights = resumable.train(name, tmp_path, 40, early)
    assert actual_decision == decision
    assert decision[0] > 4
    torch.testing.assert_close(actual_weights, weights, rtol=1e-10, atol=1e-12)
    torch.testing.assert_close(actual_late["model"], late["model"], rtol=1e-10, atol=1e-12)
