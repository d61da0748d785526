"""Disable the known random transforms in a script's loaders, and measure them separately."""

import random
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data._utils.fetch import _MapDatasetFetcher

from parity.core.arrays import Array
from parity.core.import_hooks import call_on_import
from parity.core.patching import find_imported, intercept_calls, patched, wrap_function
from parity.protocol.augmentation import Augmentation, ImageLoading, Transform, TransformKind
from parity.protocol.torch_records import SourceLocation
from parity.runner.augmentation import TransformCall, measure_augmentation
from parity.runner.randomness import SEED
from parity.runner.script import get_current_location
from torch_side._checks.port.containers import iterate_tensors

_CLASS_NAMES: dict[TransformKind, Sequence[str]] = {
    "geometric": (
        "RandomAffine", "RandomCrop", "RandomHorizontalFlip", "RandomResizedCrop",
        "RandomRotation", "RandomVerticalFlip", "RandomWarp",
    ),
    "color": ("ColorJitter", "RandomIntensity"),
    "fixed": ("CenterCrop", "Pad", "Resize"),
    "other": (
        "AugMix", "AutoAugment", "ElasticTransform", "RandAugment", "RandomAdjustSharpness",
        "RandomAutocontrast", "RandomChannelPermutation", "RandomEqualize", "RandomErasing",
        "RandomGrayscale", "RandomInvert", "RandomPerspective", "RandomPhotometricDistort",
        "RandomPosterize", "RandomSolarize", "TrivialAugmentWide",
    ),
}  # fmt: skip
_MODULE_NAMES = ("torchvision.transforms", "torchvision.transforms.v2", "torch_side.images")
_PROBED_SAMPLE_COUNT = 16


class _ThreadState(threading.local):
    is_fetching = False
    calls: list[tuple[Any, Transform, Any]] | None = None
    """The module, the description and the input of each transform call, while they are recorded."""


class TransformHooks:
    """Replaces each random transform with its deterministic part while a loader fetches samples."""

    def __init__(self) -> None:
        self.augments_in_step = False
        self.disabled: dict[Transform, None] = {}
        """The random transforms that were disabled in this process, in order."""
        self._state = _ThreadState()
        self._locations: weakref.WeakKeyDictionary[Any, SourceLocation] = (
            weakref.WeakKeyDictionary()
        )

    def install(self) -> None:
        intercept_calls(_MapDatasetFetcher, "fetch", self._fetch_samples)
        for name in _MODULE_NAMES:
            call_on_import(name, self._intercept_transforms)

    @property
    def is_used(self) -> bool:
        return any(find_imported(name, "") for name in _MODULE_NAMES)

    @property
    def has_random_transforms(self) -> bool:
        """Whether the script has created a transform that a loader would disable."""
        return any(type(module).__name__ not in _CLASS_NAMES["fixed"] for module in self._locations)

    def list_random_transforms(self, dataset: Any) -> list[Transform]:
        calls = self._record_sample(dataset, 0)[0]
        return [transform for _, transform, _ in calls if transform.kind != "fixed"]

    def measure_dataset(self, dataset: Any) -> Augmentation:
        """Measure the disabled transforms of `dataset`. This reseeds the global generators."""
        indices = np.unique(np.linspace(0, len(dataset) - 1, _PROBED_SAMPLE_COUNT).astype(int))
        torch.manual_seed(SEED)
        before = _read_generator_states()
        samples = [self._record_sample(dataset, int(index)) for index in indices]
        is_deterministic = before == _read_generator_states()
        chains = [_build_chain(calls) for calls, _ in samples]
        images = [tensor for tensor in samples[0][1] if tensor.ndim > 1]
        is_channels_last = any(isinstance(image, np.ndarray) for *_, image in samples[0][0])
        axes = slice(-3, -1) if is_channels_last else slice(-2, None)
        result = measure_augmentation(chains, images[0].shape[axes] if images else ())
        if result.transforms and not is_deterministic:
            return replace(result, limit="its dataset also draws other random numbers")
        if result.transforms and len(images) > 1:
            return replace(result, limit="each of its samples has several images")
        return result

    def describe_loading(self, dataset: Any) -> ImageLoading:
        """Return how `dataset` decodes and resizes its image files."""
        pillow = find_imported("PIL.Image", "")
        opened = []

        def open_image(original: Any, /, *args: Any, **options: Any) -> Any:
            opened.append(args)
            return original(*args, **options)

        with _preserve_generators(), patched(pillow, open=wrap_function(pillow.open, open_image)):
            calls = self._record_sample(dataset, 0)[0]
        resizes = [call for call in calls if call[1].name in ("Resize", "RandomResizedCrop")]
        if not opened or len(resizes) != 1:
            return ImageLoading(bool(opened))
        [(module, transform, image)] = resizes
        is_tensor = isinstance(image, torch.Tensor)
        name = getattr(module.interpolation, "value", module.interpolation)
        is_filtered = is_tensor and image.is_floating_point() and module.antialias
        is_like_pillow = not is_tensor or (is_filtered and name in ("bilinear", "bicubic"))
        interpolation = name.removesuffix("-exact") if is_like_pillow else None
        return ImageLoading(True, interpolation, not is_tensor, transform.location)

    def _record_sample(self, dataset: Any, index: int) -> tuple[list[Any], list[torch.Tensor]]:
        """Return the transform calls and the tensors of the sample at `index`."""
        calls = self._state.calls = []
        try:
            sample = _MapDatasetFetcher(dataset, False, lambda item: item, False).fetch(index)  # type: ignore[no-untyped-call]
        finally:
            self._state.calls = None
        return calls, list(iterate_tensors(sample))

    def _intercept_transforms(self, module: Any) -> None:
        for kind, names in _CLASS_NAMES.items():
            for cls in filter(None, (getattr(module, name, None) for name in names)):
                intercept_calls(cls, "__init__", self._record_location)
                intercept_calls(cls, "forward", partial(self._run_transform, cls, kind))

    def _record_location(self, original: Any, module: Any, /, *args: Any, **options: Any) -> None:
        original(module, *args, **options)
        self._locations[module] = get_current_location()

    def _fetch_samples(self, original: Any, fetcher: Any, indices: Any) -> Any:
        was_fetching, self._state.is_fetching = self._state.is_fetching, True
        try:
            return original(fetcher, indices)
        finally:
            self._state.is_fetching = was_fetching

    def _run_transform(
        self, cls: type, kind: TransformKind, original: Any, module: Any, /, *inputs: Any, **kw: Any
    ) -> Any:
        is_image = len(inputs) == 1 and _is_single_image(inputs[0])
        if not (self._state.is_fetching and is_image and type(module) is cls):
            is_batch = any(getattr(item, "ndim", 0) == 4 for item in inputs)
            self.augments_in_step |= is_batch and kind != "fixed"
            return original(module, *inputs, **kw)
        transform = Transform(cls.__name__, kind, self._locations.get(module))
        if self._state.calls is not None:
            self._state.calls.append((module, transform, inputs[0]))
        if kind == "fixed":
            return original(module, *inputs)
        self.disabled[transform] = None
        return _apply_disabled(module, inputs[0])


def _is_single_image(value: Any) -> bool:
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.ndim == 3
    return isinstance(value, find_imported("PIL.Image", "Image"))


def _apply_disabled(module: Any, image: Any) -> Any:
    """Return `image` unchanged, except that a random crop takes the center or the whole image."""
    functional = find_imported("torchvision.transforms.functional", "")
    match type(module).__name__:
        case "RandomCrop":
            return functional.center_crop(image, module.size)
        case "RandomResizedCrop":
            mode = functional.InterpolationMode(module.interpolation)
            return functional.resize(image, module.size, mode, antialias=module.antialias)
    return image


def _build_chain(calls: Sequence[tuple[Any, Transform, Any]]) -> list[TransformCall]:
    """Return `calls` without the leading resizes and crops, which only produce the sample."""
    chain: list[TransformCall] = []
    for module, transform, image in calls:
        if chain or transform.kind != "fixed" or transform.name == "Pad":
            apply = partial(_apply_to_batch, module, type(image))
            chain.append(TransformCall(transform, _to_array(image), apply))
    return chain


def _apply_to_batch(module: Any, image_type: type, images: Array) -> Array:
    def convert(image: Array) -> Any:
        if image_type is np.ndarray:
            return image
        if issubclass(image_type, torch.Tensor):
            return torch.tensor(image).permute(2, 0, 1)
        return find_imported("PIL.Image", "fromarray")(image[..., 0] if is_gray else image)

    is_gray = images.shape[-1] == 1
    return np.stack([_to_array(module.forward(convert(image))) for image in images])


def _to_array(image: Any) -> Array:
    if isinstance(image, torch.Tensor):
        return np.asarray(image.permute(1, 2, 0).numpy(force=True))
    return np.atleast_3d(np.asarray(image))


def _read_generator_states() -> tuple[Any, ...]:
    numpy_state: Any = np.random.get_state()
    torch_state = torch.get_rng_state().numpy().tobytes()
    return torch_state, numpy_state[1].tobytes(), numpy_state[2], random.getstate()


@contextmanager
def _preserve_generators() -> Iterator[None]:
    states = torch.get_rng_state(), np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        np.random.set_state(states[1])
        random.setstate(states[2])
