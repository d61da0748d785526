"""Tests that need a CUDA device: `pytest -m gpu tests/gpu`. They do not need TensorFlow."""

import warnings
from contextlib import contextmanager

import pytest
import torch
from torch import nn

import torch_side


@pytest.fixture(autouse=True, scope="session")
def require_cuda():
    if not torch.cuda.is_available():
        pytest.fail('These tests need a CUDA device. Deselect them with -m "not gpu".')


@pytest.fixture(autouse=True)
def enable_fast_paths(monkeypatch):
    monkeypatch.setattr("torch_side.cuda_fast_paths.enabled", True)


@pytest.fixture
def forbid_synchronization():
    """A context manager in which torch raises an error if the host waits for the device."""

    @contextmanager
    def forbid():
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
            torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")

    return forbid


@pytest.fixture
def model():
    """A small regression model on the GPU, for the `batch` fixture."""
    torch.manual_seed(0)
    hidden = nn.Linear(8, 32, bias=False)
    layers = hidden, torch_side.BatchNormalization(32), nn.Tanh(), nn.Linear(32, 1)
    return nn.Sequential(*layers).cuda()


@pytest.fixture
def batch():
    inputs = torch.randn(64, 8, generator=torch.Generator().manual_seed(0)).cuda()
    return inputs, inputs[:, :1] - inputs[:, 1:2]
