"""The result of training a problem on one side, as numbers and arrays."""

from dataclasses import dataclass, field

from parity.core.arrays import Array
from parity.stopping.outcome import Outcome

Logs = dict[str, float]
Weights = list[Array]
"""A model's weights, in the order and layout of Keras's `get_weights()`."""


@dataclass
class Trace:
    """The logs and the weights at the end of each epoch."""

    history: list[Logs] = field(default_factory=list)
    weights: list[Weights] = field(default_factory=list)

    def get_curve(self, monitor: str) -> list[float | None]:
        return [logs.get(monitor) for logs in self.history]


@dataclass(frozen=True)
class DirectFit:
    """The result of a training in which a single stopper stops and restores the model."""

    trace: Trace
    outcome: Outcome
    """The stopper's outcome. Its `kept_epoch` is unreliable: use `final_weights` instead."""
    final_weights: Weights
    evaluation: Logs
    """The validation metrics of the model with `final_weights`."""
