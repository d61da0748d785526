"""Compare an optimizer in any dtype, size and device with its float64 result on a small CPU tensor.

`test_optimizers.py` tests that float64 path against Keras. Every tensor here repeats one short
pattern, so the expected values depend on no size threshold.
"""

import math

import torch

import torch_side

BETAS = {"beta_1": 0.8, "beta_2": 0.9, "epsilon": 1e-3}
CASES = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9}),
    ("SGD", {"momentum": 0.8, "nesterov": True, "weight_decay": 0.5}),
    ("Adam", {}),
    ("Adam", {**BETAS, "amsgrad": True}),
    ("AdamW", {"weight_decay": 0.5}),
    ("RMSprop", {}),
    ("RMSprop", {"rho": 0.8, "momentum": 0.7, "centered": True, "epsilon": 1e-4}),
    ("Nadam", {}),
    ("Nadam", BETAS),
    ("Adamax", {}),
    ("Adagrad", {}),
    ("Adagrad", {"initial_accumulator_value": 0.0, "epsilon": 1e-3, "weight_decay": 0.5}),
    ("Adadelta", {"rho": 0.8, "epsilon": 1e-3}),
]
NAMES = sorted({name for name, _ in CASES})
REAL_DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16]
DTYPES = [*REAL_DTYPES, torch.complex128, torch.complex64]
LEARNING_RATES = (0.1, 0.1, 0.1, 0.03, 0.0, 0.05)
PATTERN_LENGTH = 67
TOLERANCES = {
    torch.float64: 1e-13,
    # The CUDA kernel of Adam may round beta_2 to float32, which changes a step by 7e-6.
    torch.float32: 1e-5,
    torch.bfloat16: 4 * torch.finfo(torch.bfloat16).eps,
    torch.float16: 4 * torch.finfo(torch.float16).eps,
}
"""The per-element tolerance for each dtype, relative to the largest expected weight."""


def make_gradient_patterns(step_count):
    """Return `step_count` gradient rows that are exact in every dtype. Column 0 is zero."""
    generator = torch.Generator().manual_seed(0)
    shape = step_count, PATTERN_LENGTH
    magnitudes = torch.randint(16, 64, shape, generator=generator) / 32
    signs = torch.randint(2, shape, generator=generator) * 2 - 1
    patterns = (magnitudes * signs).double()
    patterns[:, 0] = 0
    return patterns


def tile_pattern(pattern, like):
    """Return `pattern` repeated, with the shape, strides, dtype and device of `like`."""
    result = torch.empty_like(like)
    real_view = torch.view_as_real(result) if result.is_complex() else result
    count = real_view.numel()
    values = pattern.to(like.device).repeat(math.ceil(count / len(pattern)))[:count]
    real_view.copy_(values.view(real_view.shape))
    return result


def run_steps(optimizer, learning_rates=LEARNING_RATES):
    (group,) = optimizer.param_groups
    for lr, pattern in zip(
        learning_rates, make_gradient_patterns(len(learning_rates)), strict=True
    ):
        group["lr"] = lr
        for weight in group["params"]:
            weight.grad = tile_pattern(pattern, weight)
        optimizer.step()


def assert_matches_reference(name, options, weights, learning_rates=LEARNING_RATES):
    """Train `weights`, which must be zero, and compare every element with the reference."""
    reference = torch.zeros(PATTERN_LENGTH, dtype=torch.float64)
    for parameters in ([reference], weights):
        run_steps(getattr(torch_side, name)(parameters, **options), learning_rates)
    scale = reference.abs().max().item()
    assert scale > 0
    for weight in weights:
        actual = (torch.view_as_real(weight) if weight.is_complex() else weight).detach()
        expected = tile_pattern(reference, actual.double())
        tolerance = TOLERANCES[actual.dtype] * scale
        torch.testing.assert_close(actual.double(), expected, rtol=0, atol=tolerance)


def assert_clips_like_reference(option, dtype, device):
    """Assert that clipping by `option` in `dtype` on `device` matches the float64 reference.

    The first gradient's squared norm overflows float16. The last gradient is below the limit.
    """
    pattern = make_gradient_patterns(1)[0]
    gradients = [pattern.repeat(50) * 16, pattern, pattern / 64]
    norms = [gradient.norm() for gradient in gradients]
    if option == "global_clipnorm":
        norms = [torch.cat(gradients).norm()] * len(gradients)
    weights = [torch.zeros_like(gradient, dtype=dtype, device=device) for gradient in gradients]
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.grad = gradient.to(weight, copy=True)
    torch_side.SGD(weights, lr=1.0, **{option: 1.5}).step()
    for weight, gradient, norm in zip(weights, gradients, norms, strict=True):
        clipped = gradient * min(1.5 / norm, 1)
        if option == "clipvalue":
            clipped = gradient.clamp(-1.5, 1.5)
        tolerance = TOLERANCES[dtype] * clipped.abs().max().item()
        torch.testing.assert_close(weight.cpu().double(), -clipped, rtol=0, atol=tolerance)
        assert torch.equal(weight.grad.cpu().double(), gradient)
