"""Deterministic limits on work, which the machine's speed and load do not affect.

A cost is computed from counts and sizes. Its unit is scaled to about one millisecond of CPU time.
"""

from typing import NamedTuple


class Budget:
    def __init__(self, limit: float) -> None:
        self._remaining = limit

    @property
    def is_exhausted(self) -> bool:
        return self._remaining < 0

    def spend(self, cost: float) -> None:
        self._remaining -= cost


class ForwardSize(NamedTuple):
    """The amount of computation in a model's forward pass on one batch."""

    operation_count: int = 0
    activation_count: int = 0
    """The number of elements in the results of all operations."""
    multiplication_count: int = 0
    """The number of multiplications by a weight."""

    def add(self, other: "ForwardSize") -> "ForwardSize":
        return ForwardSize(*map(sum, zip(self, other, strict=True)))


def estimate_loading_cost(sample_count: int, byte_count: int) -> float:
    """Return the cost of loading one batch and passing it through a stubbed model."""
    return 0.8 + sample_count / 100 + byte_count / 400_000


def estimate_evaluation_cost(size: ForwardSize) -> float:
    """Return the cost of one validation batch in both frameworks."""
    operations, activations, multiplications = size
    return 1 + operations / 20 + activations / 400_000 + multiplications / 20_000_000


def estimate_step_cost(size: ForwardSize, parameter_count: int) -> float:
    """Return the cost of one lockstep step in both frameworks, including the comparison."""
    operations, activations, multiplications = size
    forward = operations / 3 + activations / 60_000 + multiplications / 4_000_000
    return 5 + forward + parameter_count / 25_000


def estimate_epoch_cost(parameter_count: int) -> float:
    """Return the cost of one simulated epoch, which may copy the weights, without its batches."""
    return 2 + parameter_count / 200_000
