"""The records of measurements in the user's port, and the overrides that the port accepts."""

import linecache
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from parity.core.arrays import Array, Shape
from parity.equivalents.activations import Activation
from parity.equivalents.descriptions import TorchModule
from parity.protocol.keras_records import Distribution, SparseRows
from parity.protocol.notebooks import format_location, get_source_line

Tensors = dict[str, Array]
"""Arrays by the names of the model's parameters and buffers."""


class SourceLocation(NamedTuple):
    """A line of the user's code, and the module that it calls, if any."""

    file: str | None
    line: int | None
    module: str | None = None

    @property
    def text(self) -> str:
        origin = get_source_line(self.file, self.line)
        return (
            origin.text if origin else linecache.getline(self.file or "", self.line or 0)
        ).strip()

    @property
    def label(self) -> str:
        """The location for a message: `train.py:12`, or `train.ipynb:cell 3:12`."""
        if origin := get_source_line(self.file, self.line):
            return format_location(self.file or "", origin.line, origin.cell)
        return format_location(self.file or "", self.line)


class Operation(NamedTuple):
    """A call of an activation, pooling, padding or upsampling function."""

    name: str
    location: SourceLocation
    input: Array
    activation_number: int | None = None
    output: Array | None = None


class TorchRandomOp(NamedTuple):
    """A random op that the port is about to run."""

    function: str
    distribution: Distribution
    shape: Shape
    location: SourceLocation
    rate: float | None = None
    input: Array | None = None
    """The input tensor of a dropout function. Like `rate`, it is `None` for other functions."""
    generator_state: int | None = None
    """The hash of the generator's state, if the observer has `needs_details`."""


class SharedRandomSample(NamedTuple):
    """The values that replace the result of one of the port's random ops."""

    values: Array | None
    """The replacement values, or `None` to disable a dropout."""
    rate: float | None = None
    """Keras's dropout rate, if the port's dropout rate differs."""


@dataclass(frozen=True)
class Repairs:
    """Corrections to apply while the port runs, so that later values can be compared."""

    replaced_activations: Mapping[int, Activation] = field(default_factory=dict)
    """Replacement activations, by their number among the `activations` of a forward pass."""
    activation_count: int = 0
    appended_activations: Mapping[str, Activation] = field(default_factory=dict)
    """Activations to append, by the name of the preceding module."""
    attributes: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """Attribute overrides, by module name."""


class Interrupt(BaseException):
    """Raised by an observer to abort the port. The user's `except Exception` does not catch it."""


class ForwardObserver:
    """Hooks that observe and may override the port's forward pass. The defaults do nothing.

    The arrays share memory with the port's tensors, so a hook must copy those that it retains.
    """

    repairs = Repairs()
    needs_details = False
    """Whether to call the hooks for inputs, operations and the output, and resolve locations."""
    needs_random_ops = False
    needs_output_gradients = False
    last_bit = 0
    """The direction in which to move each probability by its last bit."""

    def on_module_input(
        self, module: TorchModule, input: Array | None, location: SourceLocation
    ) -> Array | None:
        """Return replacement values for the input of `module`, or `None` to keep it."""
        return None

    def on_module_output(self, module: TorchModule, outputs: list[Array]) -> Array | None:
        """Return replacement values for the first of `outputs`, or `None` to keep it."""
        return None

    def on_output_gradient(self, module: TorchModule, gradient: Array) -> None:
        """Called in the backward pass with the gradient of the module's output."""

    def on_operation(self, operation: Operation) -> None:
        return None

    def on_mask(self) -> None:
        """Called when the port applies a mask, or packs its sequences."""

    def on_random_op(self, draw: TorchRandomOp) -> SharedRandomSample | None:
        """Return the values for the random op, or `None` to let the port sample them."""
        return None

    def on_model_output(self, outputs: Mapping[str | int, Array]) -> None:
        """Called with the model's `outputs`, keyed by name for a dict and by index otherwise."""


class StepOverrides(NamedTuple):
    """The overrides for one update."""

    gradients: Callable[[Tensors], Tensors] | None = None
    """Maps the computed gradients to the gradients that the backward pass leaves in `.grad`."""
    rates: Callable[[list[float]], list[float]] | None = None
    """Maps the parameter groups' learning rates to the rates to use for this update."""
    records_applied: bool = False
    rows: Callable[[str, SparseRows, Array], SparseRows] | None = None
    """Maps a tensor's name, its sparse gradient and its result of `gradients` (as a matrix) to the
    rows to leave in `.grad`. If `None`, a replaced sparse gradient is coalesced."""


@dataclass
class TorchStep:
    """One call of the user's `train_step`."""

    loss: float = 0.0
    backward_calls: int = 0
    backward_value: float | None = None
    """The number that `backward()` was called on."""
    gradients: Tensors = field(default_factory=dict)
    stale_gradient_norms: dict[str, float] = field(default_factory=dict)
    """The norm of each `.grad` that was not cleared before the backward pass."""
    locations: dict[str, SourceLocation] = field(default_factory=dict)
    """The source locations of the `backward` and `step` calls."""
    recomputes: bool = False
    """Whether modules ran again during the backward pass, as they do under checkpointing."""
    update_count: int = 0
    """The number of `optimizer.step()` calls."""
    rates: list[float] = field(default_factory=list)
    applied_gradients: Tensors = field(default_factory=dict)
    """The gradients at `optimizer.step()`, if `records_applied` was set."""
    uncoalesced: set[str] = field(default_factory=set)
    """The tensors whose gradient was sparse and uncoalesced at `optimizer.step()`."""


@dataclass(frozen=True)
class ParameterGroup:
    """One of the optimizer's groups, with its options under Keras's names."""

    optimizer: str
    source: str | None
    """The optimizer's package, `torch.optim` or `torch_side`, if it has an `OptimizerRule`."""
    options: dict[str, Any]
    has_l2_decay: bool
    parameters: list[str]
    builtin_options: dict[str, Any] = field(default_factory=dict)
    """The options that have no Keras equivalent."""
    has_stepped: bool = False
    """Whether the optimizer holds state from earlier updates."""

    @property
    def is_builtin(self) -> bool:
        return self.source == "torch.optim"
