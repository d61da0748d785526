"""Measure a chain of random image transforms, by running it repeatedly on probe images.

The pixels of the geometric probe encode their own coordinates, so each output shows the affine map
that produced it. The color probe consists of uniform patches.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from parity.core.arrays import Array
from parity.core.heartbeat import heartbeat
from parity.protocol.augmentation import Augmentation, Fill, FillMode, Transform

_RUN_COUNT = 4000
_LARGE_IMAGE_RUN_COUNT = 2000
_LARGE_IMAGE_PIXEL_COUNT = 100 * 100
_BATCH_SIZE = 50
_GRID_SIZE = 32
"""The maximum number of output rows, and of output columns, that are evaluated."""
_RAMP_CENTER, _RAMP_WIDTH = 0.35, 0.6
_CHECKER_CENTER, _CHECKER_AMPLITUDE = 0.85, 0.1
"""The third channel is a checkerboard above the ramps, so no gray fill resembles the probe."""
_MARGIN = 1.5
"""The distance in pixels from the border within which interpolation mixes image and fill."""
_PATCHES = np.array([
    [0.35] * 3, [0.55] * 3, [0.55, 0.42, 0.35], [0.35, 0.48, 0.55], [0.02] * 3, [0.88] * 3,
])  # fmt: skip
"""Two grays, two complementary colors, a shadow and a highlight. Each channel's mean is 0.45."""


class TransformCall(NamedTuple):
    """A call of a transform in a loader. All images have their channels last."""

    transform: Transform
    image: Array
    """The input of the call."""
    apply: Callable[[Array], Array]
    """Runs the real transform on a batch of images that have the dtype and range of `image`."""


Chain = Sequence[TransformCall]
"""The calls that one sample passes through, in order."""


class UnmeasurableError(Exception):
    """Raised with the reason that an augmentation cannot be measured."""


def measure_augmentation(chains: Sequence[Chain], size: Sequence[int]) -> Augmentation:
    """Measure `chains`, one for each of some samples. `size` is the output's height and width."""
    transforms = list(dict.fromkeys(call.transform for chain in chains for call in chain))
    result = Augmentation([transform for transform in transforms if transform.kind != "fixed"])
    if not result.transforms:
        return result
    try:
        _validate_chains(chains)
        result = replace(result, size=(size[0], size[1]))
        return _measure_color(chains, _measure_geometry(chains, result))
    except UnmeasurableError as error:
        return replace(result, limit=str(error))
    except Exception as error:  # A transform rejects the probe, for example its channel count.
        return replace(result, limit=f"a transform fails on a probe image ({error})")


def _validate_chains(chains: Sequence[Chain]) -> None:
    if len({tuple(call.transform for call in chain) for chain in chains}) > 1:
        raise UnmeasurableError("the samples pass through different transforms")
    for call in chains[0]:
        if call.transform.kind == "other":
            raise UnmeasurableError(f"{call.transform.name} is not among the measured transforms")


def _find_white_level(chains: Sequence[Chain], index: int) -> float | None:
    """Return the value of white in the input of call `index`, or `None` if it is standardized."""
    images = [chain[index].image for chain in chains]
    if min(image.min() for image in images) < 0:
        return None
    highest = max(image.max() for image in images)
    return 255.0 if images[0].dtype.kind != "f" or highest > 1.001 else 1.0


def _run_calls(chains: Sequence[Chain], indices: Sequence[int], images: Array) -> Array:
    """Apply the calls at `indices` of `chains[0]` to `images`, which range from 0 to 1."""
    level = 1.0
    for index in indices:
        call = chains[0][index]
        white = _find_white_level(chains, index) or 1.0
        if white != level or images.dtype != call.image.dtype:
            images = images * np.float32(white / level)
            images = images if call.image.dtype.kind == "f" else images.round().clip(0, 255)
        images, level = call.apply(images.astype(call.image.dtype, copy=False)), white
    heartbeat.record_progress()
    return images / np.float32(level)


def _count_batches(size: Sequence[int]) -> int:
    is_large = math.prod(size) > _LARGE_IMAGE_PIXEL_COUNT
    return (_LARGE_IMAGE_RUN_COUNT if is_large else _RUN_COUNT) // _BATCH_SIZE


def _measure_color(chains: Sequence[Chain], result: Augmentation) -> Augmentation:
    indices = [index for index, call in enumerate(chains[0]) if call.transform.kind == "color"]
    if not indices:
        return result
    if not all(_find_white_level(chains, index) for index in indices):
        raise UnmeasurableError("it changes the colors of standardized images")
    is_gray = chains[0][indices[0]].image.shape[-1] == 1
    patches = (_PATCHES[:, 1:2] if is_gray else _PATCHES).round(2)
    patches = (patches * 255).round() / 255
    probes = np.tile(patches, (_BATCH_SIZE, len(patches), 1, 1))
    batches = (_run_calls(chains, indices, probes) for _ in range(_count_batches(result.size)))
    outputs = np.concatenate([batch[:, 0] for batch in batches])
    gray, expected = outputs.mean(-1), patches.mean(-1)
    brightness = gray[:, :2].mean(1) / expected[:2].mean()
    gain = (gray[:, 1] - gray[:, 0]) / (expected[1] - expected[0])
    parameters = {
        "brightness": brightness,
        "contrast": gain / np.maximum(brightness, 1e-3),
        "gain": gain,
        "overflow": np.maximum(np.maximum(gray.max(1) - 1, -gray.min(1)), 0),
    }
    if not is_gray:
        chroma = np.exp(2j * np.pi * np.arange(3) / 3)
        ratio = (outputs[:, 2] - outputs[:, 3]) @ chroma / ((patches[2] - patches[3]) @ chroma)
        parameters["saturation"] = np.abs(ratio) / np.maximum(gain, 1e-3)
        parameters["hue"] = np.angle(ratio) / (2 * np.pi)
    return replace(result, parameters={**result.parameters, **parameters})


class _Runs(NamedTuple):
    """The outputs of the geometric probe on a grid. Points are `(x, y)` pixels from the center."""

    values: Array
    matrices: Array
    """For each run, the 3 x 2 matrix that maps an output point `(x, y, 1)` to its source."""
    sources: Array
    """The source of each grid point, according to `matrices`."""
    extent: Array
    """The width and the height of the probe."""


def _measure_geometry(chains: Sequence[Chain], result: Augmentation) -> Augmentation:
    kinds = [call.transform.kind for call in chains[0]]
    if "geometric" not in kinds:
        return result
    indices = [index for index, kind in enumerate(kinds) if kind in ("geometric", "fixed")]
    fixed = [index for index in indices if kinds[index] == "fixed"]
    count = _count_batches(result.size)
    batches, scales = [], []
    for number in range(count):
        rotated = [*chains[number % len(chains) :], *chains[: number % len(chains)]]
        probe = _create_geometric_probe(*rotated[0][indices[0]].image.shape[:2])
        if number < len(chains):
            scales.append(_measure_fixed_scale(rotated, fixed, probe, result.size))
        outputs = _run_calls(rotated, indices, np.repeat(probe[None], _BATCH_SIZE, 0))
        if outputs.shape[1:3] != result.size:
            raise UnmeasurableError("other code changes the size of the transformed images")
        batches.append(_fit_affine_maps(outputs, probe))
    scaled = zip(batches, itertools.cycle(scales))
    matrices = np.concatenate([runs.matrices / scale for runs, scale in scaled])
    fill = _classify_fill(batches)
    is_standardized = not all(_find_white_level(chains, index) for index in indices)
    if fill and fill.mode == "constant" and is_standardized:
        raise UnmeasurableError("it fills the borders of standardized images")
    parameters = _decompose_maps(matrices, result.size)
    is_resampled = max(np.ptp(parameters[name]) for name in ("rotation", "shear", "zoom")) > 0.02
    # A resize mixes the pixels of the checkerboard, whatever the random transforms do.
    is_visible = is_resampled and np.allclose(scales, 1, atol=0.01)
    interpolation = _classify_interpolation(batches) if is_visible else None
    return replace(result, parameters=parameters, fill=fill, interpolation=interpolation)


def _create_geometric_probe(height: int, width: int) -> Array:
    y, x = np.indices((height, width))
    ramps = (
        _RAMP_CENTER + _RAMP_WIDTH * ((v + 0.5) / n - 0.5) for v, n in ((x, width), (y, height))
    )
    checker = _CHECKER_CENTER + _CHECKER_AMPLITUDE * (-1) ** (x + y)
    return np.stack([*ramps, checker], -1).astype(np.float32)


def _measure_fixed_scale(
    chains: Sequence[Chain], fixed: Sequence[int], probe: Array, size: tuple[int, int]
) -> Array:
    """Return the probe's pixels per output pixel, along x and y, without the random transforms."""
    output = _run_calls(chains, fixed, probe[None])
    scale = np.diag(_fit_affine_maps(output, probe).matrices[0])
    # A random crop that is smaller than its input keeps the scale, and a resized crop does not.
    if any(call.transform.name == "RandomResizedCrop" for call in chains[0]):
        return np.asarray(scale * np.divide(output.shape[1:3], size)[::-1])
    return scale


def _fit_affine_maps(outputs: Array, probe: Array) -> _Runs:
    """Fit the map of each output near its center, then extend it to the points that agree."""
    height, width = outputs.shape[1:3]
    rows, columns = (np.unique(np.linspace(0, n - 1, _GRID_SIZE).round()) for n in (height, width))
    y, x = (grid.ravel().astype(int) for grid in np.meshgrid(rows, columns, indexing="ij"))
    points = np.stack([x - (width - 1) / 2, y - (height - 1) / 2, np.ones(len(x))], -1)
    values = outputs[:, y, x].astype(float)
    extent = np.array(probe.shape[1::-1])
    decoded = _decode_sources(values, extent)
    is_image = ~_is_constant_fill(values) & (np.abs(decoded) < extent / 2 - 0.75).all(-1)
    radii = np.abs(points[:, :2] / (width, height)).max(1)
    tolerance = 1 + extent.max() / 100
    selected = is_image & (radii <= max(0.1, 2 / min(width, height)))
    for radius in (0.2, 0.35, 0.5, 0.5):
        weighted = (selected[..., None] * points).swapaxes(1, 2)
        matrices = np.linalg.pinv(weighted @ points) @ (weighted @ decoded)
        sources = points @ matrices
        is_inside = (np.abs(sources) < extent / 2 - _MARGIN).all(-1)
        is_close = np.abs(sources - decoded).max(-1) < tolerance
        selected = is_image & is_inside & (radii <= radius) & (is_close | (radius < 0.3))
    # In a chain, a later transform moves the fill of an earlier one to points inside the probe.
    is_affine = selected.sum(1) > np.maximum(is_inside.sum(1) / 2, 8)
    if is_affine.mean() < 0.9:
        raise UnmeasurableError("its images are too small, or are moved too far, for a measurement")
    return _Runs(values[is_affine], matrices[is_affine], sources[is_affine], extent)


def _decode_sources(values: Array, extent: Array) -> Array:
    return np.asarray((values[..., :2] - _RAMP_CENTER) / _RAMP_WIDTH * extent)


def _is_constant_fill(values: Array) -> Array:
    is_checker = np.abs(values[..., 2] - _CHECKER_CENTER) < _CHECKER_AMPLITUDE + 0.03
    is_ramp = (np.abs(values[..., :2] - _RAMP_CENTER) < _RAMP_WIDTH / 2 + 0.03).all(-1)
    return np.asarray(~(is_checker & is_ramp))


def _decompose_maps(matrices: Array, size: tuple[int, int]) -> dict[str, Array]:
    """Factor each map into a rotation of at most 90 degrees, a shear, a zoom, flips and a shift."""
    linear, offset = matrices[:, :2].swapaxes(1, 2), matrices[:, 2]
    (a, b), (c, d) = linear.transpose(1, 2, 0)
    angle = np.arctan(c / np.where(a == 0, 1e-12, a))
    cos, sin = np.cos(angle), np.sin(angle)
    scale_x, scale_y = cos * a + sin * c, cos * d - sin * b
    shift = -np.linalg.solve(linear, offset[..., None])[..., 0]
    return {
        "horizontal flip": (scale_x < 0) * 1.0,
        "vertical flip": (scale_y < 0) * 1.0,
        "rotation": np.degrees(angle),
        "shear": np.degrees(np.arctan((cos * b + sin * d) / scale_y)),
        "horizontal shift": shift[:, 0] / size[1],
        "vertical shift": shift[:, 1] / size[0],
        "zoom": np.abs(scale_x * scale_y) ** -0.5,
        "aspect ratio": np.abs(scale_y / scale_x),
        "both flips": ((scale_x < 0) & (scale_y < 0)) * 1.0,
    }


def _classify_fill(batches: Sequence[_Runs]) -> Fill | None:
    columns = zip(*map(_select_outside_points, batches), strict=True)
    values, sources, distances = map(np.concatenate, columns)
    if len(values) < _RUN_COUNT / 10:
        return None
    is_constant = _is_constant_fill(values)
    if is_constant.mean() > 0.01:
        return Fill("constant", float(np.median(values[is_constant])), float(distances.max()))
    expected: dict[FillMode, Array] = {
        "nearest": sources.clip(-0.5, 0.5),
        "reflect": np.arcsin(np.sin(np.pi * sources)) / np.pi,
        "wrap": (sources + 0.5) % 1 - 0.5,
    }
    actual = _decode_sources(values, np.ones(2))
    mode = min(expected, key=lambda mode: float(np.abs(expected[mode] - actual).mean()))
    return Fill(mode, 0.0, float(distances.max()))


def _select_outside_points(runs: _Runs) -> Iterator[Array]:
    """Yield the values, the relative sources and the distances of the points outside the probe."""
    distances = (np.abs(runs.sources) - runs.extent / 2).max(-1)
    is_outside = distances > _MARGIN / 2
    yield from (array[is_outside] for array in (runs.values, runs.sources / runs.extent, distances))


def _classify_interpolation(batches: Sequence[_Runs]) -> Literal["nearest", "bilinear"]:
    checker = np.concatenate([runs.values[..., 2].ravel() for runs in batches])
    is_mixed = np.abs(checker - _CHECKER_CENTER) < 0.8 * _CHECKER_AMPLITUDE
    return "bilinear" if is_mixed.mean() > 0.01 else "nearest"
