"""Conversions between image files, Pillow images and NumPy arrays."""

import io
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray
from PIL import Image

from parity.core.errors import InputError
from parity.core.files import FilePath
from torch_side.choices import validate_choice

_IMAGE_MODES = {"grayscale": ("L", "I;16", "I"), "rgb": ("RGB",), "rgba": ("RGBA",)}
"""The Pillow modes that satisfy each `color_mode`. Other modes are converted to the first."""
_FILTERS = {resampling.name.lower(): resampling for resampling in Image.Resampling}


def load_img(
    path: FilePath | bytes | io.BytesIO,
    color_mode: str = "rgb",
    target_size: Sequence[int] | None = None,
    interpolation: str = "nearest",
    keep_aspect_ratio: bool = False,
    *,
    grayscale: bool = False,
) -> Image.Image:
    """Read an image file.

    Args:
        path: the file's path, or its content.
        color_mode: "grayscale", "rgb" or "rgba".
        target_size: the `(height, width)` to resize to. Further elements are ignored.
        interpolation: the lowercase name of a Pillow resampling filter.
        keep_aspect_ratio: whether to crop the center to the aspect ratio of `target_size` first.
        grayscale: tf-keras's equivalent of `color_mode="grayscale"`.
    """
    validate_choice("color_mode", color_mode, _IMAGE_MODES)
    if not isinstance(path, io.BytesIO):
        path = io.BytesIO(Path(os.fsdecode(path)).read_bytes())  # Pillow would keep the file open.
    image: Image.Image = Image.open(path)
    modes = _IMAGE_MODES["grayscale" if grayscale else color_mode]
    if image.mode not in modes:
        image = image.convert(modes[0])
    if target_size is None or image.size == (target_size[1], target_size[0]):
        return image
    validate_choice("interpolation", interpolation, _FILTERS)
    height, width = target_size[:2]
    box = _compute_center_crop(image, width, height) if keep_aspect_ratio else None
    return image.resize((width, height), _FILTERS[interpolation], box)


def img_to_array(
    img: Image.Image | ArrayLike, data_format: str | None = None, dtype: DTypeLike | None = None
) -> NDArray[Any]:
    """Return `img` as a 3D array, by default float32 and with `data_format` "channels_last"."""
    pixels = np.asarray(img, "float32" if dtype is None else dtype)
    if pixels.ndim not in (2, 3):
        raise InputError(f"img must have 2 or 3 dimensions, not shape {pixels.shape}.")
    pixels = np.atleast_3d(pixels)
    return pixels.transpose(2, 0, 1) if _is_channels_first(data_format) else pixels


def array_to_img(
    x: ArrayLike, data_format: str | None = None, scale: bool = True, dtype: DTypeLike | None = None
) -> Image.Image:
    """Return the 3D array `x` as an image. With `scale`, its range is mapped to 0 to 255."""
    pixels = np.asarray(x, "float32" if dtype is None else dtype)
    if pixels.ndim != 3:
        raise InputError(f"x must have 3 dimensions, not shape {pixels.shape}. Pass one image.")
    if _is_channels_first(data_format):
        pixels = pixels.transpose(1, 2, 0)
    validate_choice("The channel count of x", pixels.shape[2], (1, 3, 4))
    if scale:
        pixels = pixels - pixels.min()
        pixels = pixels / (pixels.max() or 1) * 255
    if pixels.shape[2] > 1:
        return Image.fromarray(pixels.astype(np.uint8))
    return Image.fromarray(pixels[..., 0].astype(np.int32 if pixels.max() > 255 else np.uint8))


def _compute_center_crop(image: Image.Image, width: int, height: int) -> tuple[int, int, int, int]:
    """Return the largest centered box in `image` with the aspect ratio of `width` to `height`."""
    crop_width = min(image.width, image.height * width // height)
    crop_height = min(image.height, image.width * height // width)
    left, top = (image.width - crop_width) // 2, (image.height - crop_height) // 2
    return left, top, left + crop_width, top + crop_height


def _is_channels_first(data_format: str | None) -> bool:
    data_format = (data_format or "channels_last").lower()
    validate_choice("data_format", data_format, ("channels_first", "channels_last"))
    return data_format == "channels_first"
