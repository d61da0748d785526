"""Test that each call either replays correctly in a CUDA graph or rejects the capture."""

import copy

import pytest
import torch

import parity
import torch_side
from tests.torch_side.optimizer_cases import NAMES

pytestmark = pytest.mark.gpu


def assert_rejects_capture(call, name):
    counter = torch.zeros((), device="cuda")
    with (
        pytest.raises(parity.InputError, match=f"{name}.* cannot be captured in a CUDA graph"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        counter += 1  # torch warns about an empty graph.
        call()


@pytest.mark.parametrize("name", NAMES)
def test_optimizer_rejects_capture_and_stays_usable(name):
    weights = [torch.zeros(8, device="cuda") for _ in range(2)]
    optimizers = [getattr(torch_side, name)([weight]) for weight in weights]
    assert_rejects_capture(optimizers[0].step, name)
    for weight, optimizer in zip(weights, optimizers, strict=True):
        weight.grad = torch.ones_like(weight)
        optimizer.step()
    assert torch.equal(*weights)


def test_metrics_and_cumulative_batch_normalization_reject_capture():
    values = torch.rand(4, 2, device="cuda")
    layer = torch_side.BatchNormalization(2, momentum=None).cuda()
    assert_rejects_capture(lambda: torch_side.Mean().update(values), "Mean")
    assert_rejects_capture(lambda: torch_side.AUC().update(values, values), "AUC")
    assert_rejects_capture(lambda: layer(values), "BatchNormalization")


@pytest.mark.third_party_warnings
def test_captured_backward_pass_with_eager_step_matches_eager_training(model, batch):
    inputs, targets = batch
    reference = copy.deepcopy(model)

    def compute_gradients(module):
        module.zero_grad()
        (module(inputs) - targets).square().mean().backward()

    compute_gradients(copy.deepcopy(model))  # Initializes cuBLAS and cuDNN before the capture.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        compute_gradients(model)
    for module, run_pass in (
        (model, graph.replay),
        (reference, lambda: compute_gradients(reference)),
    ):
        optimizer = torch_side.Adam(module.parameters())
        for step in range(1, 21):
            optimizer.param_groups[0]["lr"] = 0.01 / step
            run_pass()
            optimizer.step()
    torch.testing.assert_close(model.state_dict(), reference.state_dict())
