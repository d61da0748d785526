"""The interface through which a check accesses Keras."""

from collections.abc import Iterable
from typing import Protocol

from parity.core.arrays import Array
from parity.protocol.keras_records import KerasProbes, KerasRun, Preprocessing, TrainingObserver


class Reference(Protocol):
    """A source of Keras's results: Keras running in any process, or a recording."""

    release: str
    versions: dict[str, str]

    def get_probes(self) -> KerasProbes: ...

    def sample_augmented_inputs(self) -> Array | None:
        """Return the input of the first layer with weights, in many runs on the probe batch."""
        return None

    def list_preprocessings(self) -> Iterable[Preprocessing]:
        """Return the preprocessing that a port's data pipeline may already have applied to `x`."""
        return []

    def train(self, observer: TrainingObserver) -> KerasRun: ...
