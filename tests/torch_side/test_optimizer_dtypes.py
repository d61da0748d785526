"""Test every optimizer in every dtype, on both sides of each threshold that selects a kernel."""

import pytest
import torch

import torch_side
from tests.torch_side.optimizer_cases import (
    CASES,
    DTYPES,
    NAMES,
    REAL_DTYPES,
    assert_clips_like_reference,
    assert_matches_reference,
)
from torch_side.optimizers import _MIN_FUSED_SGD_LR
from torch_side.weight_batch import _CHUNK_ELEMENTS, _LARGE_WEIGHT_ELEMENTS

SIZES = {
    "scalar, empty and shorter than a SIMD vector": [(), (0,), (3,)],
    "largest small weight": [(_LARGE_WEIGHT_ELEMENTS,)],
    "smallest large weight": [(_LARGE_WEIGHT_ELEMENTS + 1,)],
    "one chunk": [(_CHUNK_ELEMENTS - 1,), (5,)],
    "two chunks": [(_CHUNK_ELEMENTS,), (5,)],
}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("name", "options"), CASES, ids=str)
def test_steps_match_reference_at_every_size(name, options, dtype):
    for shapes in SIZES.values():
        weights = [torch.zeros(shape, dtype=dtype) for shape in shapes]
        assert_matches_reference(name, options, weights)


@pytest.mark.parametrize("dtype", REAL_DTYPES, ids=str)
@pytest.mark.parametrize(("name", "options"), CASES, ids=str)
def test_non_contiguous_weights_match_reference(name, options, dtype):
    assert_matches_reference(name, options, [torch.zeros(200, 100, dtype=dtype).t()])


@pytest.mark.parametrize(("name", "options"), CASES, ids=str)
def test_one_group_may_mix_dtypes(name, options):
    weights = [torch.zeros(_LARGE_WEIGHT_ELEMENTS + 1, dtype=dtype) for dtype in DTYPES]
    assert_matches_reference(name, options, weights)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("factor", [1e-4, 1, 1.01])
def test_sgd_matches_reference_around_minimum_fused_lr(factor, dtype):
    weights = [torch.zeros(_LARGE_WEIGHT_ELEMENTS + 1, dtype=dtype)]
    assert_matches_reference("SGD", {"momentum": 0.9}, weights, [_MIN_FUSED_SGD_LR * factor] * 3)


@pytest.mark.parametrize("dtype", REAL_DTYPES, ids=str)
@pytest.mark.parametrize("name", NAMES)
def test_default_epsilon_prevents_nan_for_zero_gradient(name, dtype):
    for weight in (torch.ones(40, 2, dtype=dtype), torch.ones(2, 40, dtype=dtype).t()):
        weight.grad = torch.zeros_like(weight)
        getattr(torch_side, name)([weight], weight_decay=0.0).step()
        assert torch.equal(weight, torch.ones_like(weight))


@pytest.mark.parametrize("dtype", REAL_DTYPES, ids=str)
@pytest.mark.parametrize("option", ["clipnorm", "global_clipnorm", "clipvalue"])
def test_clipping_matches_reference(option, dtype):
    assert_clips_like_reference(option, dtype, "cpu")
