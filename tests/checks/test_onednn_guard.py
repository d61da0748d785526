"""A check survives oneDNN's buffer overflow in strided 1x1 convolutions.

Without the guard, these tests may end in a signal or a deadlock, so most run in a subprocess.
"""

import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

from torch_side._checks.port.batches import as_tensors
from torch_side._checks.port.onednn import guard_convolution_backward

CHECK_PORT = """
import keras, numpy as np, parity, torch, torch_side
from tests.checks.examples.common import build_port_arguments

keras.utils.set_random_seed(0)
original = keras.Sequential([keras.Input((32, 32, 3)), keras.layers.Conv2D(8, 1, strides=2)])
original.compile("sgd", "mse")
model = torch_side.init_like_keras(torch.nn.Conv2d(3, 8, 1, stride=2))

def measure(x, y):
    return {"loss": (model(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1) - y).square().mean()}

rng = np.random.default_rng(0)
data = rng.random((32, 32, 32, 3), "float32"), rng.random((32, 16, 16, 8), "float32")
code = build_port_arguments(model, torch_side.SGD(model.parameters()), measure)
report = parity.check_port(original, **code, train=data, validation=data, batch_size=8, epochs=2)
report.assert_passed()
"""

GRADIENTS = """
import copy, torch
from torch import nn
from torch_side._checks.port.onednn import guard_convolution_backward

def make_channels_last(channel_count, *size):
    return torch.randn(32, *size, channel_count).movedim(-1, 1)

cases = [(nn.Conv2d(count, 8, 1, 2), make_channels_last(count, 32, 32)) for count in range(1, 18)]
cases += [
    (nn.Conv2d(3, 8, 1, (1, 2), bias=False), make_channels_last(3, 32, 32)),
    (nn.Conv2d(3, 8, 1, 2).to(memory_format=torch.channels_last), torch.randn(32, 3, 32, 32)),
    (nn.ConvTranspose2d(16, 3, 1, 2, output_padding=1), make_channels_last(16, 16, 16)),
    (nn.Conv1d(1, 8, 1, 2), make_channels_last(1, 1024)),
    (nn.Conv3d(3, 8, 1, 2), make_channels_last(3, 8, 8, 8)),
]

def compute_gradients(module, x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(module(x).square().mean(), [x, *module.parameters()])

for thread_count in (1, 2):
    torch.set_num_threads(thread_count)
    for module, x in cases:
        expected = compute_gradients(copy.deepcopy(module).double(), x.double())
        with guard_convolution_backward():
            actual = compute_gradients(module, x)
        torch.testing.assert_close(actual, [gradient.float() for gradient in expected])
"""


@pytest.mark.parametrize("source", [CHECK_PORT, GRADIENTS], ids=["check_port", "gradients"])
def test_strided_pointwise_convolution_on_channels_last_input_succeeds(source, pytestconfig):
    process = subprocess.run(
        [sys.executable, "-c", source],
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert process.returncode == 0, process.stderr


def record_backward_dtypes(module):
    """Return the operand types that reach the kernels of `convolution_backward`."""
    with torch.profiler.profile(record_shapes=True, acc_events=True) as profile:
        module(torch.randn(2, 3, 8, 8)).sum().backward()
    events = [event for event in profile.events() if "conv" in event.name]
    return {dtype for event in events for dtype in event.input_dtypes} & {"float", "double"}


def test_guard_is_reentrant_skips_other_convolutions_and_is_removed():
    with guard_convolution_backward():
        with guard_convolution_backward():
            assert "double" in record_backward_dtypes(nn.Conv2d(3, 8, 1, 2))
        assert "double" in record_backward_dtypes(nn.Conv2d(3, 8, 1, 2))
        assert record_backward_dtypes(nn.Conv2d(3, 8, 3, 2)) == {"float"}
    assert record_backward_dtypes(nn.Conv2d(3, 8, 1, 2)) == {"float"}


@pytest.mark.parametrize("channel_count", [1, 3])
@pytest.mark.parametrize("dtype", ["float32", "float64", "uint8"])
def test_batches_are_row_major_copies(channel_count, dtype):
    images = np.arange(32 * channel_count, dtype=dtype).reshape(2, 4, 4, channel_count)
    transposed = images.transpose(0, 3, 1, 2)
    [tensor] = as_tensors((transposed,), torch.float32)
    assert tensor.stride() == (16 * channel_count, 16, 4, 1)
    assert not np.shares_memory(tensor.numpy(), images)
    np.testing.assert_array_equal(tensor, transposed)
