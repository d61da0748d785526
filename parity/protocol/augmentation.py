"""The records that describe a script's random image transforms, and how it loads image files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from parity.core.arrays import Array
from parity.protocol.torch_records import SourceLocation

TransformKind = Literal["geometric", "color", "fixed", "other"]
"""`fixed` is a deterministic pad, crop or resize. `other` is random, and cannot be measured."""
FillMode = Literal["constant", "nearest", "reflect", "wrap"]


class Transform(NamedTuple):
    name: str
    kind: TransformKind
    location: SourceLocation | None = None


class Fill(NamedTuple):
    """The content of the output pixels whose source is outside the image."""

    mode: FillMode
    value: float
    """The value of a `constant` fill, from 0 for black to 1 for white."""
    max_distance: float
    """The largest distance of a source from the image, in pixels."""


@dataclass(frozen=True, eq=False)
class Augmentation:
    """The measured effect of the random transforms that were disabled in one loader."""

    transforms: Sequence[Transform] = ()
    parameters: Mapping[str, Array] = field(default_factory=dict)
    """The value of each parameter in each run. A missing parameter has its identity value."""
    size: tuple[int, int] = (1, 1)
    """The height and the width of the output."""
    fill: Fill | None = None
    interpolation: Literal["nearest", "bilinear"] | None = None
    limit: str | None = None
    """The reason that the transforms could not be measured."""


@dataclass(frozen=True, eq=False)
class KerasAugmentations:
    train: Augmentation = field(default_factory=Augmentation)
    validation: Augmentation = field(default_factory=Augmentation)


@dataclass(frozen=True, eq=False)
class PortAugmentations:
    train: Augmentation = field(default_factory=Augmentation)
    evaluations: Mapping[tuple[int, ...], Augmentation] = field(default_factory=dict)
    """The augmentation of each evaluation pass that reads a loader, by the key of the pass."""
    augments_in_step: bool = False
    """Whether a random transform of torchvision also ran outside the loaders."""


class ImageLoading(NamedTuple):
    """How the port reads image files. The default is a method that Keras's side cannot repeat."""

    uses_pillow: bool = False
    interpolation: str | None = None
    """The name of the Pillow filter that is equivalent to the port's resize, if there is one."""
    is_rounded: bool = True
    """Whether the resized values are rounded to integers."""
    location: SourceLocation | None = None


class LoadingDifference(NamedTuple):
    """The largest differences, of 255, between Keras's images and those of `port`."""

    port: ImageLoading = ImageLoading()
    decoding: float = 0.0
    resizing: float = 0.0
    interpolation: str = ""
    resizes_with_pillow: bool = False
    size: tuple[int, ...] = ()
