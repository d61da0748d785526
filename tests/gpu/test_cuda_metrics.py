"""Test that the metrics on CUDA equal their CPU results, and update without synchronizing."""

import pytest
import torch

import parity
import torch_side

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("label_device", ["cuda", "cpu"])
@pytest.mark.parametrize("curve", ["ROC", "PR"])
def test_auc_equals_cpu(curve, label_device, dtype, forbid_synchronization):
    torch.manual_seed(0)
    expected, actual = torch_side.AUC(curve=curve), torch_side.AUC(curve=curve)
    for size in (100_000, 300, 0):
        labels = torch.rand(size) < 0.3
        scores = (torch.rand(size) * 0.8 + 0.2 * labels).to(dtype)
        if size:
            scores[:200] = torch.linspace(0, 1, 200)  # On the thresholds.
            scores[200] = torch.nan
        expected.update(labels, scores)
        arguments = labels.to(label_device), scores.cuda()
        with forbid_synchronization():
            actual.update(*arguments)
    assert actual.result() == expected.result()


def test_auc_combines_batches_from_two_devices():
    auc = torch_side.AUC()
    with torch.inference_mode():
        auc.update([0], torch.tensor([0.1], device="cuda"))
    auc.update([0], torch.tensor([0.6], device="cuda"))
    auc.update(torch.ones(2, device="cuda"), [0.4, 0.9])
    assert auc.result() == 0.75


@pytest.mark.parametrize("value", [-0.5, 3.0, torch.inf, -torch.inf, 1e30])
def test_auc_result_rejects_values_outside_0_to_1(value):
    auc = torch_side.AUC()
    auc.update([0, 1], torch.tensor([0.5, value], device="cuda"))
    with pytest.raises(parity.InputError, match="sigmoid"):
        auc.result()


@pytest.mark.parametrize("default_device", ["cpu", "cuda"])
def test_mean_accepts_every_kind_of_weight(default_device, forbid_synchronization):
    values = torch.tensor([1.0, 3.0], device="cuda")
    cpu_weights = torch.tensor([3, 1])
    mean = torch_side.Mean()
    with torch.device(default_device), forbid_synchronization():
        mean.update(values[1], weight=4)
        mean.update(values)
        mean.update(values, weight=values)
        mean.update(values, weight=cpu_weights)
        mean.update(values, weight=[1, 1])
    assert mean.weight == 4 + 2 + 4 + 4 + 2
    assert mean.result() == (12 + 4 + 10 + 6 + 4) / 16


def test_pinned_weights_may_be_overwritten_after_an_update():
    values = torch.tensor([1.0, 3.0], device="cuda")
    weights = torch.tensor([3.0, 1.0], dtype=torch.float64).pin_memory()
    mean = torch_side.Mean()
    torch.cuda._sleep(200_000_000)
    mean.update(values, weights)
    weights.zero_()
    assert mean.result() == 1.5
