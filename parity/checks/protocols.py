"""The interfaces that `keras_side` and `torch_side` implement for the port check."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from parity.core.arrays import Array
from parity.equivalents.descriptions import TorchModule
from parity.protocol import torch_records
from parity.protocol.batches import Batch, Data, Source
from parity.protocol.keras_records import KerasModel
from parity.protocol.reference import Reference
from parity.protocol.torch_records import ForwardObserver, ParameterGroup, Tensors, TorchStep
from parity.protocol.trace import Logs
from parity.protocol.workload import Workload


class KerasSide(Protocol):
    def open_stream(self, name: str, data: Any) -> Source: ...

    def describe_model(self, model: Any, x: Data) -> KerasModel: ...

    def open_reference(
        self, model: Any, workload: Workload, callbacks: Sequence[Any]
    ) -> AbstractContextManager[Reference]: ...


class ScratchOptimizer(Protocol):
    """A separate optimizer on one flat array. `step` returns the change to `weights`."""

    def step(self, weights: Array, gradients: Array, rate: float) -> Array: ...


class TorchPort(Protocol):
    was_trained: bool
    used_autocast: bool
    exposes_schedule: bool
    """Whether steps use the port's schedule; if not, the schedule is compared separately."""
    preprocess: Callable[[Data], Data] | None
    """A transform applied to the inputs `x` before they are passed to the user's code."""
    defers_hooks: bool
    """Whether the parameters' gradient hooks count as a part of the update."""
    reset: Callable[[], None]
    """Restore the state from the start of the check, with a new optimizer state."""

    def list_modules(self) -> list[TorchModule]: ...

    def list_parameter_groups(self) -> list[ParameterGroup]: ...

    def create_scratch_optimizer(self, group: ParameterGroup, size: int) -> ScratchOptimizer:
        """Return a new optimizer with the options of `group`, for `size` entries."""

    def locate_function(self, function: str) -> torch_records.SourceLocation:
        """Return the source location of `function`: "train_step" or "validate"."""

    def save_state(self) -> Callable[[], None]:
        """Return a function that restores all state accessible to the user's code."""

    def read_tensors(self) -> Tensors:
        """Return the model's tensors as arrays, which may alias the tensors' memory."""

    def write_tensors(self, arrays: Mapping[str, Array]) -> None: ...

    def list_other_tensors(self) -> list[Array]:
        """Return the user's tensors outside the model, such as moving averages."""

    def limit_threads(self) -> AbstractContextManager[None]:
        """Limit torch's threads while Keras computes its next step concurrently."""

    def set_training(self, training: bool) -> None: ...

    def zero_gradients(self) -> None: ...

    def forward(self, batch: Batch, observer: ForwardObserver) -> None:
        """Run `train_step` up to its backward pass."""

    def step(
        self, batch: Batch, observer: ForwardObserver, overrides: torch_records.StepOverrides = ...
    ) -> TorchStep: ...

    def validate(self, batches: Sequence[Batch], observer: ForwardObserver) -> Logs: ...

    def run_module(
        self, name: str, x: Array, attributes: Mapping[str, Any], pad: Sequence[int] = ...
    ) -> list[Array]:
        """Return the outputs of module `name` with `attributes` set, or `[]` if it rejects `x`."""


class TorchSide(Protocol):
    def get_versions(self) -> dict[str, str]: ...

    def preserve_random_state(self, model: Any) -> AbstractContextManager[None]: ...

    def open_port(
        self, model: Any, optimizer: Any, train_step: Any, validate: Any, example: Batch
    ) -> AbstractContextManager[TorchPort]: ...
