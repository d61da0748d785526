"""An explicit PyTorch training loop, equivalent to `model.fit` in `keras_side/loop.py`."""

from collections import defaultdict
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from parity.protocol.problem import Batch, Dtype, Problem
from parity.protocol.trace import Logs
from torch_side.metrics import Mean
from torch_side.plateau import ReduceLROnPlateau


def fit(
    model: nn.Module,
    optimizer: Optimizer,
    problem: Problem,
    dtype: Dtype,
    should_stop: Callable[[Logs], bool],
) -> None:
    """Train `model` for `problem.epochs` epochs, or until `should_stop(logs)` returns `True`."""
    plateau = None
    if problem.plateau is not None:
        plateau = ReduceLROnPlateau(
            optimizer, **problem.plateau, validation_freq=problem.validation_freq, distributed=False
        )

    for epoch in range(1, problem.epochs + 1):
        logs = train_one_epoch(
            model, optimizer, problem, problem.iterate_train_batches(epoch, dtype)
        )
        if problem.validates(epoch):
            logs |= validate(model, problem, dtype) | problem.get_scripted_logs(epoch)
        if plateau:
            plateau.step(logs)
        if should_stop(logs):
            break


def train_one_epoch(
    model: nn.Module, optimizer: Optimizer, problem: Problem, batches: Iterable[Batch]
) -> Logs:
    model.train()  # Validation left it in evaluation mode.
    means: dict[str, Mean] = defaultdict(Mean)
    for batch in batches:
        metrics = compute_metrics(model, problem, batch)
        optimizer.zero_grad()
        torch.autograd.backward(metrics["loss"])
        optimizer.step()
        # Like Keras, log each batch's metrics from before its update, weighted by the batch size.
        for name, value in metrics.items():
            means[name].update(value, weight=len(batch.x))
    return {name: mean.result() for name, mean in means.items()}


@torch.no_grad()
def validate(model: nn.Module, problem: Problem, dtype: Dtype) -> Logs:
    model.eval()  # No dropout, and batch normalization uses its running statistics.
    means: dict[str, Mean] = defaultdict(Mean)
    for batch in problem.iterate_validation_batches(dtype):
        for name, value in compute_metrics(model, problem, batch).items():
            means[name].update(value, weight=len(batch.x))
    return {f"val_{name}": mean.result() for name, mean in means.items()}


def compute_metrics(model: nn.Module, problem: Problem, batch: Batch) -> dict[str, Tensor]:
    """Return the mean loss of `batch` and, for a classifier, its accuracy."""
    x = torch.from_numpy(batch.x)
    y = torch.from_numpy(batch.y)
    masks = [torch.from_numpy(mask) for mask in batch.masks]
    outputs = model(x, masks)
    if problem.loss == "mse":
        # `y` has two axes, like the outputs. With one, this would broadcast to (batch, batch).
        return {"loss": (outputs - y).square().mean()}
    accuracy = (outputs.argmax(1) == y).to(outputs.dtype).mean()
    return {"loss": nn.functional.cross_entropy(outputs, y), "accuracy": accuracy}
