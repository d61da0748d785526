"""The messages between the processes of `parity check`.

The torch process sends a `KerasRequest`. The Keras process responds with the type that the request
names, with a `Failure`, or with an `UnsupportedScriptError`. A `Heartbeat` may precede each.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from parity.core.arrays import Array
from parity.protocol.batches import Batch
from parity.protocol.keras_records import ReferenceLimit
from parity.protocol.simulations import KerasSimulation, Monitor
from parity.protocol.trace import Logs

Message = TypeVar("Message")


def check_type(message: object, expected_type: type[Message]) -> Message:
    if not isinstance(message, expected_type):
        raise TypeError(f"Received {type(message).__name__}, expected {expected_type.__name__}.")
    return message


@dataclass(frozen=True)
class DescribeFit:
    """Request a `KerasFit`. Each stream of samples is read up to a cost of `budget`."""

    budget: float


@dataclass(frozen=True, eq=False)
class RunProbes:
    """Request `KerasProbes`. `validation_batches`, if given, replace the Keras script's."""

    first_batch: Batch
    validation_batches: Sequence[Batch] | None


class ImageLoadingRequest:
    """Request the port's `ImageLoading`. It may precede the response to `DescribeFit`."""


@dataclass(frozen=True)
class MeasureAugmentations:
    """Request `KerasAugmentations`. `includes_model` also disables the model's random layers."""

    includes_model: bool


class SampleAugmentation:
    """Request `AugmentedInputs`."""


class ListMonitors:
    """Request `Monitors`."""


@dataclass(frozen=True)
class Simulate:
    """Request `Simulations`, one for each of `histories`. The cost `budget` applies to each."""

    histories: list[list[Logs]]
    updates_per_epoch: int
    budget: float


class Train:
    """Request a `KerasRun`. `BatchRequest`, `KerasStep` and `KerasEpoch` messages precede it."""


class DescribeShape:
    """Request the `FitShape` of the pending `fit`, without reading its data."""


class SkipFit:
    """Run the pending `fit` for one step, without checking it. There is no response."""


@dataclass(frozen=True)
class Finish:
    """Request an `AfterFit`, and end this `fit`. Also valid as the response to any request."""

    history: Sequence[Logs] | None = None
    """The logs on which the callbacks finish the training. The default is those of `Train`."""


KerasRequest = (
    DescribeFit
    | MeasureAugmentations
    | RunProbes
    | SampleAugmentation
    | ListMonitors
    | Simulate
    | Train
)


@dataclass(frozen=True, eq=False)
class AugmentedInputs:
    values: Array | None


@dataclass(frozen=True)
class Monitors:
    monitors: list[Monitor]


@dataclass(frozen=True, eq=False)
class Simulations:
    simulations: list[KerasSimulation]
    limits: Sequence[ReferenceLimit] = ()


class BatchRequest:
    """Request a `NextBatch` or an `EndOfEpoch` from the torch process."""


@dataclass(frozen=True, eq=False)
class NextBatch:
    batch: Batch


class EndOfEpoch:
    """The response to a `BatchRequest` when the torch script's epoch has no more batches."""


@dataclass(frozen=True)
class StopDecision:
    """The response to a `KerasEpoch`."""

    should_stop: bool


@dataclass(frozen=True)
class ProgressUpdate:
    """A message to the supervisor, which displays `text` and resets its watchdog."""

    text: str


class Heartbeat:
    """A message to the torch process that the Keras script or a fork makes progress."""


class ScriptCompleted:
    """A message to the supervisor that the script of a control run ended without an error."""
