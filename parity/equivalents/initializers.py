"""Resolve Keras initializers for one weight, and map them to equivalent `nn.init` calls."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from parity.core.arrays import Shape

Kind = Literal["constant", "uniform", "normal", "truncated_normal", "orthogonal"]

_TRUNCATED_STD = 0.87962566103423978
"""The standard deviation of a standard normal truncated at 2, as in Keras."""


@dataclass(frozen=True)
class Initializer:
    kind: Kind
    mean: float = 0.0
    std: float = 0.0
    """The standard deviation of the sampled values."""
    blocks: tuple[float, ...] = ()
    """A constant initializer's value for each equal-sized block, such as an LSTM gate."""

    def get_torch_call(self, shape: Shape) -> tuple[str, dict[str, float]]:
        """Return the name and arguments of the equivalent `nn.init` function for `shape`."""
        if self.kind == "constant":
            return "constant_", {"val": self.blocks[0]}
        if self.kind == "uniform":
            limit = self.std * math.sqrt(3)
            return "uniform_", {"a": self.mean - limit, "b": self.mean + limit}
        if self.kind == "normal":
            return "normal_", {"mean": self.mean, "std": self.std}
        if self.kind == "orthogonal":
            longer_side = max(shape[0], math.prod(shape[1:]))
            return "orthogonal_", {"gain": self.std * math.sqrt(longer_side)}
        parent_std = self.std / _TRUNCATED_STD
        limits = {"a": self.mean - 2 * parent_std, "b": self.mean + 2 * parent_std}
        return "trunc_normal_", {"mean": self.mean, "std": parent_std, **limits}

    def __str__(self) -> str:
        if self.kind == "constant":
            return "constant " + ", ".join(f"{value:g}" for value in self.blocks)
        return f"{self.kind.replace('_', ' ')}, mean {self.mean:.3g}, std {self.std:.3g}"


def constant(*blocks: float) -> Initializer:
    return Initializer("constant", blocks=blocks)


def uniform(low: float, high: float) -> Initializer:
    return Initializer("uniform", (low + high) / 2, (high - low) / math.sqrt(12))


def glorot_uniform(fan_in: int, fan_out: int) -> Initializer:
    return Initializer("uniform", std=math.sqrt(2 / (fan_in + fan_out)))


def orthogonal(rows: int, columns: int, gain: float = 1.0) -> Initializer:
    return Initializer("orthogonal", std=gain / math.sqrt(max(rows, columns)))


ZEROS = constant(0.0)
ONES = constant(1.0)


def compute_keras_fans(shape: Shape) -> tuple[int, int]:
    """Return the fan-in and fan-out that Keras computes for a weight of `shape`."""
    if len(shape) < 2:
        return math.prod(shape), math.prod(shape)
    kernel_size = math.prod(shape[:-2])
    return kernel_size * shape[-2], kernel_size * shape[-1]


def parse_keras_initializer(
    kind: str, settings: Mapping[str, Any], shape: Shape, fans: tuple[int, int]
) -> Initializer | None:
    """Return the `Initializer` for the Keras class name `kind`, or `None` if unsupported."""
    match kind:
        case "Zeros":
            return ZEROS
        case "Ones":
            return ONES
        case "Constant" if isinstance(settings.get("value"), int | float):
            return constant(float(settings["value"]))
        case "RandomUniform":
            return uniform(settings["minval"], settings["maxval"])
        case "RandomNormal":
            return Initializer("normal", settings["mean"], settings["stddev"])
        case "TruncatedNormal":
            std = settings["stddev"] * _TRUNCATED_STD
            return Initializer("truncated_normal", settings["mean"], std)
        case "Orthogonal":
            return orthogonal(math.prod(shape[:-1]), shape[-1], settings["gain"])
        case "VarianceScaling":
            return _parse_variance_scaling(settings, *fans)
    return None


def _parse_variance_scaling(settings: Mapping[str, Any], fan_in: int, fan_out: int) -> Initializer:
    """Return the `Initializer` for `VarianceScaling`, the base of Glorot, He and LeCun."""
    fans = {"fan_in": fan_in, "fan_out": fan_out, "fan_avg": (fan_in + fan_out) / 2}
    kinds: dict[str, Kind] = {
        "uniform": "uniform",
        "untruncated_normal": "normal",
        "truncated_normal": "truncated_normal",
    }
    std = math.sqrt(settings["scale"] / max(1.0, fans[settings["mode"]]))
    return Initializer(kinds[settings["distribution"]], std=std)
