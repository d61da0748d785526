"""Test the optimizers on CUDA against the float64 CPU path, which is tested against Keras."""

import functools
import io

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import torch_side
from tests.torch_side.optimizer_cases import (
    CASES,
    DTYPES,
    NAMES,
    REAL_DTYPES,
    assert_clips_like_reference,
    assert_matches_reference,
    run_steps,
)
from torch_side import fused_kernels
from torch_side.optimizers import _MIN_FUSED_SGD_LR

pytestmark = pytest.mark.gpu

CLIPPING_OPTIONS = ["clipnorm", "global_clipnorm", "clipvalue"]
FUSED_CASES = [
    ("SGD", {"momentum": 0.9}, "_fused_sgd_"),
    ("Adam", {}, "_fused_adamw_"),
    ("AdamW", {"amsgrad": True}, "_fused_adamw_"),
    ("Adagrad", {}, "_fused_adagrad_"),
]
BLOCK_ELEMENTS = 2**16
"""The number of elements that one thread block of torch's multi-tensor kernels processes."""

zeros = functools.partial(torch.zeros, device="cuda")


class OperatorRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.names.add(operator.overloadpacket.__name__)
        return operator(*args, **(kwargs or {}))


def record_step_operators(optimizer):
    with OperatorRecorder() as recorder:
        optimizer.step()
    return recorder.names


@pytest.fixture
def clear_self_test_cache():
    fused_kernels._passes_self_test.cache_clear()
    yield
    fused_kernels._passes_self_test.cache_clear()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("name", "options"), CASES, ids=str)
def test_steps_match_reference(name, options, dtype):
    shapes = [(), (3,), (0,), (BLOCK_ELEMENTS,), (BLOCK_ELEMENTS + 1,), (700, 301), (0, 2)]
    unaligned = zeros(1001, dtype=dtype)[1:]
    weights = [unaligned, *(zeros(shape, dtype=dtype) for shape in shapes)]
    assert_matches_reference(name, options, weights)


@pytest.mark.parametrize(("name", "options"), CASES, ids=str)
def test_steps_that_need_several_kernel_launches_match_reference(name, options):
    weights = [zeros(321 * BLOCK_ELEMENTS + 1), *(zeros(5) for _ in range(120))]
    assert_matches_reference(name, options, weights)


@pytest.mark.parametrize(("name", "options"), CASES, ids=str)
def test_non_contiguous_weights_match_reference(name, options):
    channels_last = zeros(8, 4, 3, 3).to(memory_format=torch.channels_last)
    assert_matches_reference(name, options, [channels_last, zeros(30, 20).t()])
    assert_matches_reference(name, options, [zeros(30, 20)[:, ::2]])


@pytest.mark.parametrize(("name", "options"), CASES, ids=str)
def test_one_group_may_mix_devices_and_dtypes(name, options):
    devices = "cpu", "cuda"
    weights = [zeros(99, dtype=dtype, device=device) for dtype in DTYPES for device in devices]
    assert_matches_reference(name, options, weights)


@pytest.mark.parametrize("clipping", [None, *CLIPPING_OPTIONS])
@pytest.mark.parametrize(("name", "options"), CASES, ids=str)
def test_float64_matches_cpu_for_gradients_around_epsilon(name, options, clipping):
    generator = torch.Generator().manual_seed(0)
    grads = torch.randn(60, 2, 50, dtype=torch.float64, generator=generator)
    grads *= 10 ** torch.empty_like(grads).uniform_(-8, 0.5, generator=generator)
    options = options | ({clipping: 0.7} if clipping else {})
    results = []
    for device in ("cpu", "cuda"):
        weights = [zeros(50, dtype=torch.float64, device=device) for _ in range(2)]
        optimizer = getattr(torch_side, name)(weights, **options)
        for step_grads in grads.to(device):
            weights[0].grad, weights[1].grad = step_grads
            optimizer.step()
        results.append(torch.cat(weights).cpu())
    expected, actual = results
    assert (actual - expected).norm() / expected.norm() < 1e-13


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("factor", [1e-4, 1, 1.01])
def test_sgd_matches_reference_around_minimum_fused_lr(factor, dtype):
    rates = [_MIN_FUSED_SGD_LR * factor] * 3
    assert_matches_reference("SGD", {"momentum": 0.9}, [zeros(99, dtype=dtype)], rates)


@pytest.mark.parametrize("dtype", REAL_DTYPES, ids=str)
@pytest.mark.parametrize("name", NAMES)
def test_default_epsilon_prevents_nan_for_zero_gradient(name, dtype):
    weight = zeros(80, dtype=dtype) + 1
    weight.grad = torch.zeros_like(weight)
    getattr(torch_side, name)([weight], weight_decay=0.0).step()
    assert torch.equal(weight, torch.ones_like(weight))


@pytest.mark.parametrize("dtype", REAL_DTYPES, ids=str)
@pytest.mark.parametrize("option", CLIPPING_OPTIONS)
def test_clipping_matches_reference(option, dtype):
    assert_clips_like_reference(option, dtype, "cuda")


@pytest.mark.parametrize("option", CLIPPING_OPTIONS)
def test_clipping_matches_cpu_for_sparse_complex_empty_and_infinite_gradients(option):
    finite = [torch.eye(3).to_sparse(), torch.full((3,), 1 - 2j), torch.ones(0), torch.ones(4)]
    for grads in (finite, [*finite, torch.tensor([1, torch.inf])]):
        results = []
        for device in ("cpu", "cuda"):
            weights = [zeros(grad.shape, dtype=grad.dtype, device=device) for grad in grads]
            for weight, grad in zip(weights, grads, strict=True):
                weight.grad = grad.to(device)
            torch_side.SGD(weights, **{option: 0.5}).step()
            results.append(weights)
        torch.testing.assert_close(*results, check_device=False, equal_nan=True, rtol=1e-6, atol=0)


@pytest.mark.parametrize("dtype", REAL_DTYPES[1:], ids=str)
@pytest.mark.parametrize(("name", "options", "kernel"), FUSED_CASES, ids=str)
def test_fused_kernel_runs_without_temporary_tensors(name, options, kernel, dtype):
    weights = [
        zeros(shape, dtype=dtype).to(memory_format=torch.channels_last)
        for shape in [(256, 256, 3, 3), (64, 32, 1, 1)]
    ]
    optimizer = getattr(torch_side, name)(weights, **options)
    run_steps(optimizer)
    weights[1].grad = zeros(64, 32, 1, 1, dtype=dtype)  # Other strides in the dimensions of size 1.
    torch.cuda.reset_peak_memory_stats()
    version = weights[0]._version
    optimizer.step()
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 4096
    assert weights[0]._version > version
    assert kernel in record_step_operators(optimizer)


@pytest.mark.usefixtures("clear_self_test_cache")
@pytest.mark.parametrize("fault", ["missing", "no effect"])
@pytest.mark.parametrize(("name", "options", "kernel"), FUSED_CASES, ids=str)
def test_faulty_fused_kernel_is_not_used(name, options, kernel, fault, monkeypatch):
    original = getattr(torch, kernel)

    def run_faulty_kernel(weights, *args, **kwargs):
        if weights[0].is_cpu:
            original(weights, *args, **kwargs)
        elif fault == "missing":
            raise NotImplementedError

    monkeypatch.setattr(torch, kernel, run_faulty_kernel)
    assert_matches_reference(name, options, [zeros(99)])


@pytest.mark.parametrize("clipping", [None, *CLIPPING_OPTIONS])
@pytest.mark.parametrize(("name", "options"), CASES, ids=str)
def test_step_does_not_synchronize(name, options, clipping, forbid_synchronization):
    weight = zeros(99)
    options = options | ({clipping: 0.7} if clipping else {})
    optimizer = getattr(torch_side, name)([weight], **options)
    run_steps(optimizer)
    previous = weight.clone()
    with forbid_synchronization():
        optimizer.step()
    assert not torch.equal(weight, previous)


@pytest.mark.parametrize(("name", "options"), CASES, ids=str)
def test_state_saved_on_cpu_resumes_on_cuda_in_another_layout(name, options):
    expected = torch.zeros(8, 4, 3, 3, dtype=torch.float64)
    cpu_optimizer = getattr(torch_side, name)([expected], **options)
    run_steps(cpu_optimizer)
    file = io.BytesIO()
    torch.save(cpu_optimizer.state_dict(), file)
    file.seek(0)
    actual = expected.to("cuda", memory_format=torch.channels_last)
    cuda_optimizer = getattr(torch_side, name)([actual])
    cuda_optimizer.load_state_dict(torch.load(file, weights_only=True))
    run_steps(cpu_optimizer)
    run_steps(cuda_optimizer)
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=1e-13)
