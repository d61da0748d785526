"""Run the self-test that guards the fused CUDA kernels on the CPU kernels."""

import pytest
import torch

from parity.stopping.rule import float32
from torch_side.fused_kernels import _SELF_TESTS, _passes_self_test, apply_sgd

CPU = torch.device("cpu")
passes_uncached_self_test = _passes_self_test.__wrapped__


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("kernel", _SELF_TESTS)
def test_correct_kernel_passes(kernel, dtype):
    assert passes_uncached_self_test(kernel, CPU, dtype)


def test_sgd_kernel_that_rounds_dampening_to_float32_fails(monkeypatch):
    original = torch._fused_sgd_

    def run_with_rounding(weights, *args, dampening, **kwargs):
        if weights[0].dtype == torch.float32:
            dampening = float32(dampening)
        original(weights, *args, dampening=dampening, **kwargs)

    monkeypatch.setattr(torch, "_fused_sgd_", run_with_rounding)
    assert not passes_uncached_self_test(apply_sgd, CPU, torch.float32)
