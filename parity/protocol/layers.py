"""The layers of a problem, as data. Shapes and weights are laid out as in Keras: channels last."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from parity.core.arrays import Array, Shape
from parity.core.errors import InputError
from parity.stopping.settings import validate_integer

ActivationName = Literal["relu", "tanh", "sigmoid"]


@dataclass(frozen=True)
class Dense:
    units: int


@dataclass(frozen=True)
class Conv2D:
    filters: int
    kernel_size: int
    padding: Literal["valid", "same"] = "valid"


@dataclass(frozen=True)
class MaxPooling2D:
    pool_size: int = 2


@dataclass(frozen=True)
class Flatten:
    pass


@dataclass(frozen=True)
class Activation:
    name: ActivationName


@dataclass(frozen=True)
class BatchNormalization:
    momentum: float = 0.99
    epsilon: float = 1e-3


@dataclass(frozen=True)
class Dropout:
    """A dropout layer. Both sides use the same masks, sampled from the problem's seed."""

    rate: float


Layer = Dense | Conv2D | MaxPooling2D | Flatten | Activation | BatchNormalization | Dropout


def compute_output_shape(layer: Layer, shape: Shape) -> Shape:
    """Return the shape of one sample after `layer`, given its input `shape`."""
    match layer, shape:
        case Dense(units), (_,):
            return (validate_integer("units", units, least=1),)
        case Conv2D(filters, size, "valid" | "same" as padding), (height, width, _):
            validate_integer("kernel_size", size, least=1)
            border = size - 1 if padding == "valid" else 0
            if min(height, width) > border:
                filters = validate_integer("filters", filters, least=1)
                return height - border, width - border, filters
        case MaxPooling2D(size), (height, width, channels) if 1 <= size <= min(height, width):
            return height // size, width // size, channels
        case Flatten(), _:
            return (math.prod(shape),)
        case Activation(name), _ if name in get_args(ActivationName):
            return shape
        case Dropout(int() | float() as rate), _ if 0 <= rate < 1:
            return shape
        case BatchNormalization(), _:
            return shape
    raise InputError(
        f"Cannot apply {layer!r} to samples of shape {shape}. Use the layers of parity.layers: "
        "Dense takes flat samples, Conv2D and MaxPooling2D take (height, width, channels), a "
        f"dropout rate is below 1, and the activations are {', '.join(get_args(ActivationName))}."
    )


def pair_with_input_shapes(layers: Sequence[Layer], shape: Shape) -> Iterator[tuple[Layer, Shape]]:
    for layer in layers:
        yield layer, shape
        shape = compute_output_shape(layer, shape)


def sample_initial_weights(
    layer: Layer, shape: Shape, random: np.random.RandomState
) -> list[Array]:
    """Sample Keras's default initial weights for `layer`, in the order of `get_weights()`."""
    inputs = shape[-1]
    match layer:
        case Dense(outputs):
            window: Shape = ()
        case Conv2D(outputs, size):
            window = (size, size)
        case BatchNormalization():
            return [np.full(inputs, value, np.float32) for value in (1, 0, 0, 1)]
        case _:
            return []
    limit = math.sqrt(6 / (math.prod(window) * (inputs + outputs)))
    kernel = random.uniform(-limit, limit, (*window, inputs, outputs))
    return [kernel.astype(np.float32), np.zeros(outputs, np.float32)]
