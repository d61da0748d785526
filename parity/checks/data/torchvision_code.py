"""Write the torchvision transforms that have the ranges of a measured augmentation."""

import math
from collections.abc import Iterator

import numpy as np

from parity.checks.data.augmentation_parameters import PARAMETERS, compute_tolerance, get_values
from parity.protocol.augmentation import Augmentation

_PADDING_MODES = {"nearest": "edge", "reflect": "symmetric"}
_FLIPS = {"horizontal flip": "RandomHorizontalFlip", "vertical flip": "RandomVerticalFlip"}
_MAX_ROTATION = 89
"""Beyond this angle, a rotation cannot be told from a smaller one with two flips."""


def write_transforms(augmentation: Augmentation) -> str:
    """Return the items of a `Compose`, or an empty string if a range cannot be determined."""
    if np.abs(get_values(augmentation, "rotation")).max() > _MAX_ROTATION:
        return ""
    calls = [*_write_affine(augmentation), *_write_flips(augmentation), *_write_color(augmentation)]
    return "\n".join(f"transforms.{call}," for call in calls)


def get_range(augmentation: Augmentation, name: str) -> tuple[float, float] | None:
    """Return the rounded range of the parameter `name`, or `None` if it keeps its identity."""
    values, parameter = get_values(augmentation, name), PARAMETERS[name]
    error = compute_tolerance(name, augmentation) / 2
    if np.abs(values - parameter.identity).max() <= error * (2 if parameter.unit == "color" else 1):
        return None
    return _round_within(float(values.min()), error), _round_within(float(values.max()), error)


def _round_within(value: float, error: float) -> float:
    """Return `value` with the fewest decimals that change it by at most `error`."""
    candidates = (round(value, digits) + 0.0 for digits in range(4))
    return next((item for item in candidates if abs(item - value) <= error), value)


def has_additive_brightness(augmentation: Augmentation) -> bool:
    return bool(get_range(augmentation, "brightness")) and not get_range(augmentation, "gain")


def _write_flips(augmentation: Augmentation) -> Iterator[str]:
    for name, transform in _FLIPS.items():
        if probability := float(get_values(augmentation, name).mean()):
            yield f"{transform}({0.5 if abs(probability - 0.5) < 0.05 else probability:.2g})"


def _write_affine(augmentation: Augmentation) -> Iterator[str]:
    names = "rotation", "zoom", "shear", "horizontal shift", "vertical shift"
    rotation, zoom, shear, *shifts = ranges = [get_range(augmentation, name) for name in names]
    if not any(ranges):
        return
    fill, size = augmentation.fill, augmentation.size
    padding_mode = _PADDING_MODES.get(fill.mode) if fill else None
    padding = math.ceil(1.1 * fill.max_distance) + 2 if fill and padding_mode else 0
    translate = tuple(
        round(max(map(abs, shift or [0])) * length / (length + 2 * padding), 3)
        for shift, length in zip(shifts, size[::-1], strict=True)
    )
    options = {"degrees": rotation or 0, "translate": any(shifts) and translate}
    arguments = [
        f"{name}={value}"
        for name, value in (options | {"scale": zoom, "shear": shear}).items()
        if value or name == "degrees"
    ]
    if augmentation.interpolation == "bilinear":
        arguments.append("interpolation=transforms.InterpolationMode.BILINEAR")
    if fill and round(255 * fill.value):
        arguments.append(f"fill={round(255 * fill.value)}")
    affine = f"RandomAffine({', '.join(arguments)})"
    padded = f'Pad({padding}, padding_mode="{padding_mode}")', affine, f"CenterCrop({size})"
    yield from padded if padding else [affine]


def _write_color(augmentation: Augmentation) -> Iterator[str]:
    ranges = {name: get_range(augmentation, name) for name in ("brightness", "saturation", "hue")}
    if not has_additive_brightness(augmentation):
        ranges["contrast"] = get_range(augmentation, "contrast")
    if arguments := [f"{name}={bounds}" for name, bounds in ranges.items() if bounds]:
        yield f"ColorJitter({', '.join(arguments)})"
