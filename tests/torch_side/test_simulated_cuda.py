"""Test CUDA behaviour with mocks and fake tensors, without a GPU."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import parity
import torch_side
from tests.torch_side.optimizer_cases import NAMES


@pytest.fixture
def simulate_capture(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)


@pytest.mark.usefixtures("simulate_capture")
@pytest.mark.parametrize("name", NAMES)
def test_optimizer_rejects_capture_before_any_change(name):
    weight = torch.zeros(3)
    weight.grad = torch.ones(3)
    optimizer = getattr(torch_side, name)([weight])
    initial_state = optimizer.state_dict()
    with pytest.raises(parity.InputError, match=rf"{name}\.step\(\) cannot be captured"):
        optimizer.step()
    assert optimizer.state_dict() == initial_state
    assert not weight.any()


@pytest.mark.usefixtures("simulate_capture")
def test_only_calls_with_host_state_reject_capture():
    values = torch.rand(4, 2)
    assert torch_side.BatchNormalization(2)(values).shape == values.shape
    for call in (
        torch_side.Mean().update,
        lambda values: torch_side.AUC().update(values, values),
        torch_side.BatchNormalization(2, momentum=None),
    ):
        with pytest.raises(parity.InputError, match="cannot be captured in a CUDA graph"):
            call(values)


def test_metric_updates_read_no_device_values():
    """Metric updates succeed on fake CUDA tensors, which raise an error if a value is read."""
    with FakeTensorMode():
        scores = torch.empty(8, device="cuda")
        auc, mean = torch_side.AUC(), torch_side.Mean()
        for _ in range(2):
            auc.update(scores > 0, scores)
            mean.update(scores.mean(), weight=8)
    assert [counts.device.type for counts in auc._counts.values()] == ["cuda"]
    assert mean._total.device.type == "cuda"
