"""The messages of `--seeds`, which trains each script for real in several runs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from parity.protocol.scripts import FitShape, ScalarKey
from parity.protocol.simulations import MetricOverride
from parity.protocol.torch_records import SourceLocation


@dataclass(frozen=True)
class TrainingPlan:
    """The facts from the check that a real run needs to record one pair of trainings."""

    monitor: str
    maximizes: bool
    scalars: Mapping[ScalarKey, MetricOverride]
    """The port's scalars that hold `monitor`, with their units. Empty if none was identified."""
    fit_shape: FitShape
    epoch_loop: SourceLocation | None
    has_same_samples: bool
    """Whether the port validates on Keras's validation samples, or Keras has none."""
    torch_number: int
    """The 1-based index among all trainings of the port."""
    fit_number: int = 1
    has_same_metric: bool = True
    """Whether `scalars` equal Keras's metric for equal weights."""


class RunRequest(NamedTuple):
    seed: int
    plans: Sequence[TrainingPlan]
    reuses_process: bool
    """Whether the run is a fork, after which the worker accepts another request."""


class EpochEnd(NamedTuple):
    epoch: int


class TrainingCurve(NamedTuple):
    """The result of the training of `RunRequest.plans[plan_index]`."""

    plan_index: int
    values: list[float | None]
    """The monitored value of each epoch that ran, or `None` where the epoch has none."""
