"""Transforms of one float32 array of shape (height, width, channels). They use torch's seed."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import ImageEnhance

from parity.core.errors import InputError
from torch_side.choices import validate_choice
from torch_side.preprocessing import array_to_img, img_to_array

Pixels = NDArray[Any]


class ImagePipeline:
    """Applies `transforms` in order, and then multiplies by `rescale`.

    `validation_split` is the leading fraction of a dataset that `subset="validation"` selects.
    """

    def __init__(
        self,
        *transforms: Callable[[Pixels], Pixels],
        rescale: float | None = None,
        validation_split: float = 0.0,
    ) -> None:
        if validation_split and not 0 < validation_split < 1:
            raise InputError(f"validation_split must be between 0 and 1, not {validation_split}.")
        self.transforms = transforms
        self.rescale = rescale
        self.validation_split = validation_split

    def __call__(self, image: Pixels) -> Pixels:
        for transform in self.transforms:
            image = transform(image)
        return image * self.rescale if self.rescale else image

    def select_subset(self, sample_count: int, subset: str | None) -> slice:
        """Return the indices of `subset`, which is "training", "validation" or `None` for all."""
        if subset is None:
            return slice(None)
        validate_choice("subset", subset, ("training", "validation"))
        split = int(sample_count * self.validation_split)
        return slice(split, None) if subset == "training" else slice(split)


@dataclass(eq=False, kw_only=True)
class RandomWarp:
    """A random affine map and random flips, for `ImageDataGenerator`'s arguments of these names.

    As in Keras, `height_shift_range` shifts horizontally, and `width_shift_range` vertically.
    """

    rotation_range: float = 0
    width_shift_range: float | Sequence[float] = 0.0
    height_shift_range: float | Sequence[float] = 0.0
    shear_range: float = 0.0
    zoom_range: float | Sequence[float] = 0.0
    horizontal_flip: bool = False
    vertical_flip: bool = False
    fill_mode: str = "nearest"
    cval: float = 0.0

    def __post_init__(self) -> None:
        validate_choice("fill_mode", self.fill_mode, ("nearest", "reflect", "constant", "wrap"))

    def __call__(self, image: Pixels) -> Pixels:
        return self.forward(image)

    def forward(self, image: Pixels) -> Pixels:
        zoom = self.zoom_range
        low, high = (1 - zoom, 1 + zoom) if isinstance(zoom, int | float) else zoom
        image = self.warp_image(
            image,
            angle=_draw_uniform(-self.rotation_range, self.rotation_range),
            shift=(
                _draw_shift(self.height_shift_range, image.shape[0]),
                _draw_shift(self.width_shift_range, image.shape[1]),
            ),
            shear=_draw_uniform(-self.shear_range, self.shear_range),
            zoom=(_draw_uniform(low, high), _draw_uniform(low, high)),
        )
        flips = (0, self.vertical_flip), (1, self.horizontal_flip)
        axes = [axis for axis, is_enabled in flips if is_enabled and _draw_uniform(0, 1) < 0.5]
        return np.flip(image, tuple(axes)).copy()

    def warp_image(
        self,
        image: Pixels,
        angle: float,
        shift: Sequence[float],
        shear: float,
        zoom: Sequence[float],
    ) -> Pixels:
        """Resample `image`. The angles are in degrees, and `shift` and `zoom` are (x, y)."""
        if not (angle or shear or any(shift)) and all(factor == 1 for factor in zoom):
            return image
        angle, shear = math.radians(angle), math.radians(shear)
        cos, sin = math.cos(angle), math.sin(angle)
        rotation = np.array([[cos, -sin], [sin, cos]])
        matrix = rotation @ np.array([[1, -math.sin(shear)], [0, math.cos(shear)]]) @ np.diag(zoom)
        height, width = image.shape[:2]
        center = np.array([height, width]) / 2 - 0.5  # Keras swaps the axes of the center.
        points = np.stack(np.meshgrid(np.arange(width), np.arange(height)), -1)
        return self._sample_points(image, (points - center) @ matrix.T + center + rotation @ shift)

    def _sample_points(self, image: Pixels, points: Pixels) -> Pixels:
        """Interpolate `image` at the (x, y) `points`, with the border modes of `scipy.ndimage`."""
        size = np.array(image.shape[1::-1])
        is_outside = (points < 0) | (points > size - 1)
        if self.fill_mode == "wrap":
            points = np.where(is_outside, points % np.maximum(size - 1, 1), points)
        sampled = torch.nn.functional.grid_sample(
            torch.from_numpy(image.astype(np.float64)).permute(2, 0, 1)[None],
            torch.from_numpy((2 * points + 1) / size - 1)[None],
            padding_mode="reflection" if self.fill_mode == "reflect" else "border",
            align_corners=False,
        )
        result: Pixels = sampled[0].permute(1, 2, 0).float().numpy()
        if self.fill_mode == "constant":
            result[is_outside.any(-1)] = self.cval
        return result


@dataclass(eq=False, kw_only=True)
class RandomIntensity:
    """A random offset and brightness, for `ImageDataGenerator`'s arguments of these names."""

    channel_shift_range: float = 0.0
    brightness_range: Sequence[float] | None = None

    def __call__(self, image: Pixels) -> Pixels:
        return self.forward(image)

    def forward(self, image: Pixels) -> Pixels:
        if limit := self.channel_shift_range:
            image = np.clip(image + _draw_uniform(-limit, limit), image.min(), image.max())
        if self.brightness_range is None:
            return image
        low, high = image.min(), image.max()
        is_scaled = bool(low < 0 or high > 255)
        enhancer = ImageEnhance.Brightness(array_to_img(image, scale=is_scaled))
        image = img_to_array(enhancer.enhance(_draw_uniform(*self.brightness_range)))
        return image / 255 * (high - low) + low if is_scaled else image


def _draw_uniform(low: float, high: float) -> float:
    return low + (high - low) * torch.rand(()).item()


def _draw_shift(limit: float | Sequence[float], length: int) -> float:
    """Return a shift in pixels. An integer or a sequence lists the possible magnitudes."""
    if not limit:
        return 0.0
    if isinstance(limit, float | np.floating):
        shift = _draw_uniform(-limit, limit)
    else:
        magnitudes = range(limit) if isinstance(limit, int | np.integer) else limit
        magnitude = magnitudes[int(torch.randint(len(magnitudes), ()))]
        shift = math.copysign(magnitude, _draw_uniform(-1, 1))
    return shift * length if np.max(limit) < 1 else shift
