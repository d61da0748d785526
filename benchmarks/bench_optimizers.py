"""Compare each optimizer's step, and BatchNormalization, with torch's fastest implementation."""

import inspect

import torch

import torch_side
from benchmarks.harness import Cost, Row, time_call

SIZES = {
    "120 small tensors": ([(32, 32), (32,)] * 60, 200),
    "10 million parameters": ([(1000, 1000), (1000,)] * 10, 8),
}
"""The parameter shapes and the number of steps per timed round, by case name."""
OPTIMIZERS = [
    ("SGD", "SGD", {}),
    ("SGD", "SGD", {"momentum": 0.9}),
    ("SGD", "SGD", {"momentum": 0.9, "nesterov": True}),
    ("Adam", "Adam", {}),
    ("AdamW", "AdamW", {}),
    ("RMSprop", "RMSprop", {}),
    ("Nadam", "NAdam", {}),
    ("Adamax", "Adamax", {}),
    ("Adagrad", "Adagrad", {}),
    ("Adadelta", "Adadelta", {}),
]
VARIANTS = {"default": {}, "foreach": {"foreach": True}, "fused": {"fused": True}}
INPUTS = {"32 x 64": ((32, 64), 500), "10 million values": ((50, 64, 56, 56), 3)}
ROUND_COUNT = 7


def measure_interleaved(calls, call_count):
    """Return the minimum time per call of each of `calls`, interleaved to equalize system load."""
    rounds = [
        {
            name: time_call(lambda c=call: [c() for _ in range(call_count)], 1)
            for name, call in calls.items()
        }
        for _ in range(ROUND_COUNT)
    ]
    return {
        name: Cost(min(timings[name].seconds for timings in rounds) / call_count) for name in calls
    }


def make_step(optimizer, shapes, **options):
    parameters = [torch.nn.Parameter(torch.randn(shape)) for shape in shapes]
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    return optimizer(parameters, lr=1e-3, **options).step


def make_forward_backward(layer, shape):
    x = torch.randn(shape, requires_grad=True)
    grad = torch.randn(shape)
    return lambda: torch.autograd.grad(layer(x), [x, layer.weight, layer.bias], grad) and None


def measure_rows():
    for size, (shapes, call_count) in SIZES.items():
        for name, torch_name, options in OPTIMIZERS:
            torch_class = getattr(torch.optim, torch_name)
            steps = {
                variant: make_step(torch_class, shapes, **options, **flags)
                for variant, flags in VARIANTS.items()
                if flags.keys() <= inspect.signature(torch_class).parameters.keys()
            }
            steps["torch_side"] = make_step(getattr(torch_side, name), shapes, **options)
            costs = measure_interleaved(steps, call_count)
            cost = costs.pop("torch_side")
            label = ", ".join([name, *list(options)[-1:], size])
            fastest = min(costs, key=lambda variant: costs[variant].seconds)
            for variant in [fastest, *(["default"] if name == "Adam" else [])]:
                yield Row(label, cost, f"torch's {variant}", costs[variant])

    for size, (shape, call_count) in INPUTS.items():
        torch_class = torch.nn.BatchNorm1d if len(shape) == 2 else torch.nn.BatchNorm2d
        layers = {"torch_side": torch_side.BatchNormalization(64), "torch": torch_class(64)}
        costs = measure_interleaved(
            {name: make_forward_backward(layer, shape) for name, layer in layers.items()},
            call_count,
        )
        label = f"BatchNormalization, forward and backward, {size}"
        yield Row(label, costs["torch_side"], f"`nn.{torch_class.__name__}`", costs["torch"])
