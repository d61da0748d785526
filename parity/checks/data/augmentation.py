"""Report how the measured augmentations, and the image loading, of the two scripts differ."""

from collections.abc import Iterator, Sequence

import numpy as np

from parity.checks import causes
from parity.checks.data.augmentation_parameters import PARAMETERS, find_differences, get_values
from parity.checks.data.torchvision_code import get_range, has_additive_brightness, write_transforms
from parity.checks.findings import Finding
from parity.protocol.augmentation import Augmentation, Fill, LoadingDifference
from parity.protocol.torch_records import SourceLocation

_FILL_TOLERANCE = 0.01
_LOADING_TOLERANCE = 0.005
"""The difference, of 255, between two float32 implementations of one resize."""


def diagnose_augmentation(
    keras: Augmentation, torch: Augmentation, part: str, loader: SourceLocation | None
) -> Iterator[Finding]:
    """Yield the differences for `part`, which is "training" or "validation"."""
    location = _locate_transform(torch, []) or loader
    is_plain = any(not (side.transforms or side.limit) for side in (keras, torch))
    if is_plain and (keras.transforms or torch.transforms):
        if keras.limit or torch.limit or any(find_differences(keras, torch)):
            yield _report_one_side(keras, torch, part, location)
    elif keras.limit or torch.limit:
        evidence = {"keras": keras.limit, "torch": torch.limit}
        yield causes.AUGMENTED.report(evidence, location)
    elif findings := list(_compare_measurements(keras, torch, part, location)):
        yield from findings
    elif _depends_on_order(keras) and _list_kinds(keras) != _list_kinds(torch):
        reason = "the color changes reach the filled borders on one side only"
        yield causes.AUGMENTED.report({"not compared": reason}, location)


def diagnose_loading(
    difference: LoadingDifference, loader: SourceLocation | None
) -> Iterator[Finding]:
    port = difference.port
    if difference.decoding:
        evidence = {"largest difference": f"{difference.decoding:.0f} of 255"}
        yield causes.IMAGE_DECODING.report(evidence, loader)
    if difference.resizing > _LOADING_TOLERANCE:
        method = difference.interpolation
        keras = f"{'Pillow' if difference.resizes_with_pillow else 'TensorFlow'}'s {method}"
        torch = f"Pillow's {port.interpolation}"
        yield causes.RESIZE.report(
            {"largest difference": f"{difference.resizing:.3g} of 255"},
            port.location or loader,
            snippet=_write_resize(difference),
            keras=keras,
            torch=torch if port.is_rounded else f"antialiased {port.interpolation}",
        )


def _write_resize(difference: LoadingDifference) -> str:
    method = difference.interpolation.upper()
    call = f"transforms.Resize({difference.size}, transforms.InterpolationMode.{method}"
    if difference.resizes_with_pillow or method == "NEAREST":
        return f"{call}),"
    return f"transforms.ToTensor(),\n{call}, antialias=False)," if method == "BILINEAR" else ""


def _report_one_side(
    keras: Augmentation, torch: Augmentation, part: str, location: SourceLocation | None
) -> Finding:
    side = keras if keras.transforms else torch
    names = ", ".join(dict.fromkeys(transform.name for transform in side.transforms))
    evidence = {"keras" if side is keras else "torch": names}
    snippet = write_transforms(keras)
    if part == "validation":
        sides = ("Keras", "with") if side is keras else ("the port", "without")
        cause = causes.VALIDATION_AUGMENTATION
        return cause.report(evidence, location, snippet, side=sides[0], preposition=sides[1])
    cause = causes.MISSING_AUGMENTATION if side is keras else causes.EXTRA_AUGMENTATION
    return cause.report(evidence, location, snippet=snippet)


def _compare_measurements(
    keras: Augmentation, torch: Augmentation, part: str, location: SourceLocation | None
) -> Iterator[Finding]:
    differences = list(find_differences(keras, torch))
    ranges = [name for name, is_in_range in differences if is_in_range]
    if "contrast" in ranges and has_additive_brightness(keras) and not _has_contrast(torch):
        ranges.remove("contrast")
    evidence = {name: _describe_sides(keras, torch, name) for name in ranges}
    if len({keras.interpolation, torch.interpolation} - {None}) == 2:
        evidence["interpolation"] = f"keras {keras.interpolation}, torch {torch.interpolation}"
    snippet = write_transforms(keras)
    if evidence:
        line = _locate_transform(torch, ranges or ["rotation"]) or location
        what = ", ".join(evidence)
        yield causes.AUGMENTATION_RANGE.report(evidence, line, snippet, part=part, what=what)
    # A different range also changes the distributions of the parameters that depend on it.
    if not ranges and (names := [name for name, _ in differences]):
        evidence = {name: _describe_sides(keras, torch, name, quartiles=True) for name in names}
        line = _locate_transform(torch, names) or location
        yield causes.AUGMENTATION_DISTRIBUTION.report(evidence, line, part=part)
    if keras.fill and torch.fill and not _is_same_fill(keras.fill, torch.fill):
        fills = {"keras": _describe_fill(keras.fill), "torch": _describe_fill(torch.fill)}
        line = _locate_transform(torch, ["rotation", "zoom"]) or location
        snippet = "" if keras.fill.mode == "wrap" else snippet
        yield causes.AUGMENTATION_FILL.report({}, line, snippet, **fills)


def _has_contrast(augmentation: Augmentation) -> bool:
    low, high = get_range(augmentation, "contrast") or (1, 1)
    return high - low > 0.15


def _describe_sides(
    keras: Augmentation, torch: Augmentation, name: str, quartiles: bool = False
) -> str:
    def describe_values(side: Augmentation) -> str:
        values, parameter = get_values(side, name), PARAMETERS[name]
        if parameter.unit == "probability":
            return f"in {values.mean():.0%} of the runs"
        if not (bounds := get_range(side, name)):
            return "none"
        unit = {"degrees": " degrees", "fraction": " of the size"}.get(parameter.unit, "")
        middle = "{:.2f}, {:.2f}, {:.2f}".format(*np.quantile(values, [0.25, 0.5, 0.75]))
        return f"{bounds[0]:g} to {bounds[1]:g}{unit}" + f" (quartiles {middle})" * quartiles

    return f"keras {describe_values(keras)}, torch {describe_values(torch)}"


def _locate_transform(torch: Augmentation, parameters: Sequence[str]) -> SourceLocation | None:
    """Return the line of the transform that sets the first of `parameters`, or of the first one."""
    located = [item for item in torch.transforms if item.location and item.location.file]
    names = (name for parameter in parameters for name in PARAMETERS[parameter].transforms)
    setting = (item for name in names for item in located if item.name == name)
    transform = next(setting, next(iter(located), None))
    return transform.location if transform else None


def _is_same_fill(keras: Fill, torch: Fill) -> bool:
    return keras.mode == torch.mode and abs(keras.value - torch.value) <= _FILL_TOLERANCE


def _describe_fill(fill: Fill) -> str:
    return {
        "constant": f"the constant {round(255 * fill.value)}",
        "nearest": "the nearest pixel",
        "reflect": "a reflection of the image",
        "wrap": "the opposite side of the image",
    }[fill.mode]


def _depends_on_order(augmentation: Augmentation) -> bool:
    """Return whether a color transform would change the constant fill of an earlier transform."""
    fill = augmentation.fill
    if not fill or fill.mode != "constant" or "brightness" not in augmentation.parameters:
        return False
    return fill.value > _FILL_TOLERANCE or _has_contrast(augmentation)


def _list_kinds(augmentation: Augmentation) -> list[str]:
    """Return the kinds of the transforms in order, without the flips, which fill nothing."""
    kinds = (item.kind for item in augmentation.transforms if "flip" not in item.name.lower())
    return list(dict.fromkeys(kinds))
