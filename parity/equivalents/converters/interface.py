"""The types with which a converter turns the construction of a Keras layer into torch code."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

from parity.core.errors import UnconvertibleError
from parity.equivalents.observed import LiveShape, Value
from parity.equivalents.sizes import Size


class Call(Protocol):
    """A call of a Keras class or function in the user's source.

    A given argument that no method has read must have its default, or the call is not converted.
    """

    name: str
    """The class or function name, such as `Conv2D`."""
    is_keras_2: bool

    def is_given(self, parameter: str) -> bool:
        """Return whether the call passes `parameter`, with another value than a literal `None`."""

    def is_literal(self, parameter: str) -> bool: ...

    def get_code(self, parameter: str) -> str:
        """Return the user's expression, or the default, as code for the port."""

    def get_value(self, parameter: str) -> Any:
        """Return the argument's value. Unless it is a literal, the port asserts that value."""

    def list_values(self, parameter: str) -> Sequence[Value]:
        """Return the values that the argument had when the script ran, with the latest last."""

    def get_size(self, parameter: str) -> Size: ...

    def get_sizes(self, parameter: str, count: int | None = None) -> tuple[Size, ...]:
        """Return the items of a tuple argument. An integer stands for `count` equal items."""

    def get_call(self, parameter: str) -> "Call":
        """Return the call that constructs the argument, such as a wrapper's layer."""

    def get_live_shapes(self) -> tuple[LiveShape, LiveShape]:
        """Return the shapes that the layer's input and output had when the script ran."""

    def ignore(self, *parameters: str) -> None:
        """Accept any value of `parameters`, which do not change the result."""


@dataclass(frozen=True)
class Tensor:
    shape: tuple[Size, ...]
    """The shape in Keras's layout, without the batch axis."""
    is_channels_first: bool = False
    mask: str | None = None
    """The variable that holds the tensor's Keras mask, which is `False` at padded steps."""
    holds_indices: bool = False

    @property
    def features(self) -> Size:
        return self.shape[-1] if self.shape else Size(1)


class Step(NamedTuple):
    """One torch module of a converted layer."""

    module: str
    """The code that constructs it."""
    inline: Callable[[str], str] | None = None
    """Returns an expression that does the same to the given operand, for a `forward` method."""
    has_weights: bool = False
    initializers: str = ""
    """The keyword arguments of `initialize`, if an initializer is not Keras's default."""
    activation: str = ""
    reads_mask: str | None = None
    defines_mask: bool = False


class Operand(NamedTuple):
    code: str
    tensor: Tensor


@dataclass
class Chain:
    """The modules that a tensor passes through, and the tensor after the last of them."""

    tensor: Tensor
    mask_name: str = "mask"
    """The variable for a mask that the next layer defines."""
    steps: list[Step] = field(default_factory=list)

    @property
    def rank(self) -> int:
        """The number of axes, without the batch axis."""
        return len(self.tensor.shape)

    def append(
        self, step: Step, shape: Sequence[Size] | None = None, keeps_mask: bool = False
    ) -> None:
        """Add `step`, whose output has `shape`, or else the shape of its input."""
        tensor = self.tensor
        shape = tensor.shape if shape is None else tuple(shape)
        is_channels_first = tensor.is_channels_first and len(shape) > 1
        self.tensor = Tensor(shape, is_channels_first, tensor.mask if keeps_mask else None)
        self.steps.append(step)

    def move_channels(self, first: bool) -> None:
        """Move the channels to axis 1 for torch's spatial modules, or back to Keras's last axis."""
        if self.rank > 1 and first != self.tensor.is_channels_first:
            axes = "-1, 1" if first else "1, -1"
            module = "ChannelsFirst()" if first else "ChannelsLast()"
            self.steps.append(Step(module, lambda x: f"{x}.movedim({axes})"))
            self.tensor = replace(self.tensor, is_channels_first=first)


Converter = Callable[[Call, Chain], None]
"""Appends the modules for a layer with one input to the chain."""
MergeConverter = Callable[[Call, Sequence[Operand]], Operand]
"""Returns the expression for a layer that has several inputs and no weights."""


def format_call(function: str, *arguments: object, **options: object) -> str:
    """Return the code of a call, without the arguments that are `None` or empty."""
    items = [*arguments, *(f"{name}={code}" for name, code in options.items() if code is not None)]
    return f"{function}({', '.join(str(item) for item in items if item not in (None, ''))})"


def get_option(call: Call, parameter: str) -> str | None:
    """Return the code of `parameter` if it is given, for a default that torch shares."""
    return call.get_code(parameter) if call.is_given(parameter) else None


def get_wrapped_layer(wrapper: Call) -> Call:
    if wrapper.is_given("trainable") and not wrapper.get_value("trainable"):
        raise UnconvertibleError(f"{wrapper.name} is frozen. Pass trainable=False to its layer")
    return wrapper.get_call("layer")


def get_first_given(call: Call, *parameters: str) -> str:
    """Return the first of an argument's names in several Keras releases that `call` passes."""
    return next(filter(call.is_given, parameters), parameters[0])
