"""The client of the Keras script, which is suspended at `fit` in a separate process."""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

from parity.core.arrays import Array
from parity.core.heartbeat import heartbeat
from parity.protocol import messages
from parity.protocol.augmentation import ImageLoading, KerasAugmentations
from parity.protocol.batches import Batch
from parity.protocol.channel import Channel
from parity.protocol.keras_records import (
    KerasEpoch,
    KerasProbes,
    KerasRun,
    KerasStep,
    ReferenceLimit,
    TrainingObserver,
)
from parity.protocol.reference import Reference
from parity.protocol.scripts import AfterFit, Failure, FitShape, KerasFit, UnsupportedScriptError
from parity.protocol.simulations import KerasSimulation, Monitor
from parity.protocol.trace import Logs

Response = TypeVar("Response")


class RemoteError(Exception):
    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.failure = failure


class UnsupportedKerasScriptError(UnsupportedScriptError):
    pass


class BatchProvider(TrainingObserver, Protocol):
    """A `TrainingObserver` that also supplies the batches."""

    @property
    def should_continue(self) -> bool: ...

    def get_next_batch(self) -> Batch | None:
        """Return the next batch, or `None` at the end of the epoch."""


def request_fit_shape(channel: Channel) -> FitShape:
    """Return the shape of the pending `fit`, which has no `RemoteKeras` yet."""
    channel.send(messages.DescribeShape())
    return messages.check_type(_receive_message(channel), FitShape)


def _receive_message(channel: Channel) -> object:
    while isinstance(message := channel.receive(), messages.Heartbeat):
        heartbeat.record_progress()
    return message


class RemoteKeras(Reference):
    """The next `fit` of the Keras process, which trains on the batches of `batch_provider`."""

    fit: KerasFit
    batch_provider: BatchProvider

    def __init__(self, channel: Channel, budget: float) -> None:
        self._channel = channel
        self._after_fit: AfterFit | None = None
        self._probes: KerasProbes | None = None
        self.epoch_steps: list[int] = []
        """The number of steps in each epoch of `train`."""
        self.simulation_limits: list[ReferenceLimit] = []
        channel.send(messages.DescribeFit(budget))

    def wait_for_fit(self, describe_loading: Callable[[], ImageLoading] = ImageLoading) -> None:
        if not hasattr(self, "fit"):
            while isinstance(
                response := self._receive_response(object), messages.ImageLoadingRequest
            ):
                self._channel.send(describe_loading())
            self.fit = messages.check_type(response, KerasFit)
        self.release = self.fit.release
        self.versions = self.fit.versions

    def measure_augmentations(self, includes_model: bool) -> KerasAugmentations:
        self._channel.send(messages.MeasureAugmentations(includes_model))
        return self._receive_response(KerasAugmentations)

    def start_probes(self, first_batch: Batch, validation: Sequence[Batch] | None) -> None:
        self._channel.send(messages.RunProbes(first_batch, validation))

    def get_probes(self) -> KerasProbes:
        self._probes = self._probes or self._receive_response(KerasProbes)
        return self._probes

    def sample_augmented_inputs(self) -> Array | None:
        self._channel.send(messages.SampleAugmentation())
        return self._receive_response(messages.AugmentedInputs).values

    def train(self, observer: TrainingObserver) -> KerasRun:
        self._channel.send(messages.Train())
        step_count = 0
        while True:
            match self._receive_response(object):
                case messages.BatchRequest():
                    batch = self.batch_provider.get_next_batch()
                    response = messages.EndOfEpoch() if batch is None else messages.NextBatch(batch)
                    self._channel.send(response)
                case KerasStep() as step:
                    step_count += 1
                    observer.on_step((), step)
                case KerasEpoch() as epoch:
                    self.epoch_steps.append(step_count)
                    step_count = 0
                    observer.on_epoch_end(epoch)
                    self._channel.send(
                        messages.StopDecision(should_stop=not self.batch_provider.should_continue)
                    )
                case run:
                    return messages.check_type(run, KerasRun)

    def list_monitors(self) -> list[Monitor]:
        self._channel.send(messages.ListMonitors())
        return self._receive_response(messages.Monitors).monitors

    def start_simulations(self, histories: list[list[Logs]], updates: int, budget: float) -> None:
        self._channel.send(messages.Simulate(histories, updates, budget))

    def receive_simulations(self) -> list[KerasSimulation]:
        response = self._receive_response(messages.Simulations)
        self.simulation_limits += response.limits
        return response.simulations

    def finish(self, history: Sequence[Logs] | None = None) -> AfterFit:
        """Resume the Keras script after `fit`, and return the `AfterFit` record of its actions."""
        if self._after_fit is None:
            self._channel.send(messages.Finish(history))
            while not isinstance(message := _receive_message(self._channel), AfterFit):
                pass  # Discard the responses to abandoned requests.
            self._after_fit = message
        return self._after_fit

    def _receive_response(self, expected_type: type[Response]) -> Response:
        match _receive_message(self._channel):
            case Failure() as failure:
                raise RemoteError(failure)
            case UnsupportedScriptError(reason=reason, location=location):
                raise UnsupportedKerasScriptError(reason, location)
            case response:
                return messages.check_type(response, expected_type)
