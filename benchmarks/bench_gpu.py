"""Time optimizer steps and snapshots on CUDA, compared with torch: `python -m benchmarks gpu`."""

import functools
import inspect
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

import torch_side
from benchmarks.bench_optimizers import OPTIMIZERS
from benchmarks.harness import Cost, Row
from torch_side import cuda_fast_paths

Calls = dict[str, Callable[[], object]]

SIZES = {
    "160 small tensors": ([(64, 64), (64,)] * 80, torch.float32),
    "200 million parameters": ([(2048, 2048), (2048,)] * 48, torch.float32),
    "200 million in bfloat16": ([(2048, 2048), (2048,)] * 48, torch.bfloat16),
}
SNAPSHOT_MODELS = {"2 GB in 60 tensors": (4096, 30), "2 GB in 3,840 tensors": (512, 1920)}
"""The layer width and the number of linear layers, by model name."""


def measure_medians(calls: Calls, round_count: int, call_count: int = 1) -> dict[str, Cost]:
    """Return the median synchronized time of each of `calls`, interleaved, after one warm-up."""
    durations: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(round_count + 1):
        for name, call in calls.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            results = [call() for _ in range(call_count)]
            torch.cuda.synchronize()
            durations[name].append((time.perf_counter() - start) / call_count)
            del results  # Freeing them is not timed.
    return {name: Cost(statistics.median(values[1:])) for name, values in durations.items()}


def make_parameters(shapes: list[tuple[int, ...]], dtype: torch.dtype) -> list[nn.Parameter]:
    parameters = [nn.Parameter(torch.randn(shape, device="cuda", dtype=dtype)) for shape in shapes]
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    return parameters


def make_torch_steps(name: str, parameters: list[nn.Parameter], options: dict[str, Any]) -> Calls:
    """Return a step for each implementation of `torch.optim.<name>` that runs on CUDA."""
    optimizer_class = getattr(torch.optim, name)
    variants = {"for-loop": {"foreach": False}, "foreach": {"foreach": True}}
    if "fused" in inspect.signature(optimizer_class).parameters:
        variants["fused"] = {"fused": True}
    steps = {}
    for variant, flags in variants.items():
        try:
            step = optimizer_class(parameters, lr=1e-3, **options, **flags).step
            step()
            steps[variant] = step
        except RuntimeError:
            if (name, variant) != ("Adagrad", "fused"):  # Some versions allow it only on a CPU.
                raise
    return steps


def measure_optimizers() -> Iterator[Row]:
    for size, (shapes, dtype) in SIZES.items():
        parameters = make_parameters(shapes, dtype)
        for name, torch_name, options in OPTIMIZERS:
            steps = make_torch_steps(torch_name, parameters, options)
            steps["torch_side"] = getattr(torch_side, name)(parameters, lr=1e-3, **options).step
            costs = measure_medians(steps, round_count=9, call_count=10)
            cost = costs.pop("torch_side")
            fastest = min(costs, key=lambda variant: costs[variant].seconds)
            label = ", ".join([name, *list(options)[-1:], size])
            yield Row(label, cost, f"torch's {fastest}", costs[fastest])


def measure_snapshots(label: str, model: nn.Module) -> Iterator[Row]:
    losses = itertools.count(0, -1)

    def start_stopper(**options: Any) -> torch_side.EarlyStopping:
        stopper = torch_side.EarlyStopping(model, restore_best_weights=True, **options)
        stopper.begin()
        return stopper

    def take_snapshot(stopper: torch_side.EarlyStopping) -> torch_side.EarlyStopping:
        stopper.step({"val_loss": next(losses)})
        return stopper

    def copy_to_cpu() -> dict[str, torch.Tensor]:
        return {name: tensor.cpu() for name, tensor in model.state_dict().items()}

    calls = {
        "snapshot": functools.partial(take_snapshot, start_stopper()),
        "first snapshot": lambda: take_snapshot(start_stopper()),
        "snapshot on the GPU": functools.partial(
            take_snapshot, start_stopper(snapshot_device="model")
        ),
        "baseline": copy_to_cpu,
    }
    costs = measure_medians(calls, round_count=5)
    baseline = costs.pop("baseline")
    for name, cost in costs.items():
        yield Row(f"{name}, {label}", cost, "`.cpu()`", baseline)


def measure_rows() -> Iterator[Row]:
    cuda_fast_paths.enabled = True
    yield from measure_optimizers()
    thread_count = torch.get_num_threads()
    for label, (width, depth) in SNAPSHOT_MODELS.items():
        model = nn.Sequential(*(nn.Linear(width, width, device="cuda") for _ in range(depth)))
        for threads in (1, thread_count):  # torchrun sets one thread by default.
            torch.set_num_threads(threads)
            yield from measure_snapshots(f"{label}, CPU threads: {threads}", model)
