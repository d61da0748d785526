"""Disable the random transforms of the data that `fit` reads, and measure them separately.

This module is imported before the script selects and imports its Keras.
"""

import copy
import itertools
import os
import sys
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from parity.core.arrays import Array
from parity.core.import_hooks import call_on_import
from parity.core.patching import intercept_calls
from parity.protocol.augmentation import Transform, TransformKind
from parity.runner.augmentation import TransformCall

SWITCH_NAME = "augmentation_switch"
"""The name of the op that disables a transform in a `tf.data` function."""
_LAYER_KINDS: dict[str, TransformKind] = {
    **dict.fromkeys(
        ["RandomFlip", "RandomRotation", "RandomShear", "RandomTranslation", "RandomZoom"],
        "geometric",
    ),
    **dict.fromkeys(
        [
            "RandomBrightness", "RandomColorJitter", "RandomContrast", "RandomHue",
            "RandomSaturation",
        ],
        "color",
    ),
    **dict.fromkeys(
        [
            "RandomColorDegeneration", "RandomElasticTransform", "RandomErasing",
            "RandomGaussianBlur", "RandomGrayscale", "RandomInvert", "RandomPerspective",
            "RandomPosterization", "RandomSharpness",
        ],
        "other",
    ),
}  # fmt: skip
_FUNCTION_KINDS: dict[str, TransformKind] = {
    **dict.fromkeys(["random_flip_left_right", "random_flip_up_down"], "geometric"),
    **dict.fromkeys(
        ["random_brightness", "random_contrast", "random_hue", "random_saturation"], "color"
    ),
}
_GENERATOR_COLOR_KEYS = ("brightness", "channel_shift_intensity")
_MAX_RECORDED_IMAGES = 16


class _ThreadState(threading.local):
    is_tracing_map = False


class TransformSwitch:
    """Disables the known transforms within `disable_transforms`, and records their calls."""

    def __init__(self) -> None:
        self.calls: dict[Hashable, list[TransformCall]] = {}
        """The first calls of each disabled transform, in the order of the pipeline."""
        self.is_in_graph = False
        """Whether a `tf.data` function contains a switch."""
        self._process_id: int | None = None
        self._state = _ThreadState()

    def install(self) -> None:
        call_on_import("tensorflow", self._intercept_tensorflow)
        for package in ("keras", "tf_keras"):
            call_on_import(package, self._intercept_layers)
        for name in ("keras.src.legacy.preprocessing.image", "tf_keras.src.preprocessing.image"):
            call_on_import(name, self._intercept_iterators)

    @property
    def is_disabling(self) -> bool:
        return self._process_id == os.getpid()  # The calls of another process are not recorded.

    @contextmanager
    def disable_transforms(self) -> Iterator[None]:
        self.calls = {}
        self._process_id = os.getpid()
        try:
            yield
        finally:
            self._process_id = None

    def _intercept_tensorflow(self, tf: Any) -> None:
        intercept_calls(tf.data.Dataset, "map", self._trace_map)
        for name, kind in _FUNCTION_KINDS.items():
            intercept_calls(tf.image, name, partial(self._call_function, Transform(name, kind)))

    def _intercept_layers(self, keras: Any) -> None:
        for name in _LAYER_KINDS:
            if cls := getattr(keras.layers, name, None):
                intercept_calls(cls, "call", self._call_layer)

    def _intercept_iterators(self, module: Any) -> None:
        read_batch = partial(self._read_batch, module.ImageDataGenerator)
        for cls in (module.BatchFromFilesMixin, module.NumpyArrayIterator):
            intercept_calls(cls, "_get_batches_of_transformed_samples", read_batch)

    def _trace_map(self, original: Any, /, *args: Any, **options: Any) -> Any:
        was_tracing, self._state.is_tracing_map = self._state.is_tracing_map, True
        try:
            return original(*args, **options)
        finally:
            self._state.is_tracing_map = was_tracing

    def _call_function(
        self, transform: Transform, original: Any, image: Any, *args: Any, **options: Any
    ) -> Any:
        output = original(image, *args, **options)
        if not self._can_switch(image, [*args, *options.values()]):
            return output
        if transform.kind == "color" and image.shape.rank == 4:
            transform = Transform(f"{transform.name} with one draw for a whole batch", "other")

        def apply(images: Array) -> Array:
            return np.stack([original(item, *args, **options).numpy() for item in images])

        return self._add_switch(transform, apply, image, output)

    def _call_layer(self, original: Any, layer: Any, /, *args: Any, **options: Any) -> Any:
        output = original(layer, *args, **options)
        transform = describe_layer(layer)
        if not (transform and args and self._can_switch(args[0], [*args[1:], *options.values()])):
            return output
        apply = partial(apply_layer, partial(original, layer), args[1:], options)
        return self._add_switch(transform, apply, args[0], output)

    def _can_switch(self, images: Any, arguments: Sequence[Any]) -> bool:
        """Return whether a map function passes `images` and constant `arguments` to a transform."""
        tf = sys.modules["tensorflow"]
        if not self._state.is_tracing_map or any(map(tf.is_tensor, arguments)):
            return False
        return tf.is_symbolic_tensor(images) and images.shape.rank in (3, 4)

    def _add_switch(
        self, transform: Transform, apply: Callable[[Array], Array], images: Any, output: Any
    ) -> Any:
        """Return a tensor that is `images` while the transforms are disabled, else `output`."""
        tf = sys.modules["tensorflow"]
        self.is_in_graph = True
        if getattr(output.graph, "is_control_flow_graph", False):
            transform = Transform(f"{transform.name} in a condition or a loop", "other")

        def record_images(values: Array) -> np.bool_:
            if is_disabling := self.is_disabling:
                for image in values.reshape(-1, *values.shape[-3:])[:_MAX_RECORDED_IMAGES]:
                    self._record_call(apply, TransformCall(transform, image, apply))
            return np.bool_(is_disabling)

        is_disabled = tf.numpy_function(record_images, [images], tf.bool, name=SWITCH_NAME)
        unchanged = tf.cast(images, output.dtype)
        selected = tf.cond(tf.reshape(is_disabled, []), lambda: unchanged, lambda: output)
        selected.set_shape(output.shape)
        return selected

    def _read_batch(self, cls: Any, original: Any, iterator: Any, index_array: Array) -> Any:
        """Read a batch of an `ImageDataGenerator`, of the class `cls`, without its transform."""
        generator = iterator.image_data_generator
        if not self.is_disabling or generator.__class__ is not cls:
            return original(iterator, index_array)
        kinds = _list_generator_kinds(generator)
        if not kinds or generator.data_format != "channels_last":
            return original(iterator, index_array)

        def record_image(image: Array, _: Any) -> Array:
            for kind in kinds:
                apply = partial(_apply_generator, generator, kind)
                call = TransformCall(Transform(cls.__name__, kind), image, apply)
                self._record_call((generator, kind), call)
            return image

        iterator = copy.copy(iterator)
        iterator.image_data_generator = copy.copy(generator)
        iterator.image_data_generator.apply_transform = record_image
        return original(iterator, index_array)

    def _record_call(self, key: Hashable, call: TransformCall) -> None:
        calls = self.calls.setdefault(key, [])
        if len(calls) < _MAX_RECORDED_IMAGES:
            calls.append(call._replace(image=call.image.copy()))


SWITCH = TransformSwitch()


def describe_layer(layer: Any) -> Transform | None:
    """Return the description of `layer` if it is one of Keras's known random image layers."""
    cls = type(layer)
    is_builtin = cls.__module__.partition(".")[0] in ("keras", "tf_keras")
    is_channels_last = getattr(layer, "data_format", None) != "channels_first"
    kind = _LAYER_KINDS.get(cls.__name__)
    return Transform(cls.__name__, kind) if kind and is_builtin and is_channels_last else None


def apply_layer(call: Any, args: Sequence[Any], options: Mapping[str, Any], images: Array) -> Array:
    return np.asarray(call(sys.modules["tensorflow"].constant(images), *args, **options))


def _list_generator_kinds(generator: Any) -> list[TransformKind]:
    names = "rotation_range", "width_shift_range", "height_shift_range", "shear_range"
    settings = [getattr(generator, name) for name in (*names, "horizontal_flip", "vertical_flip")]
    is_geometric = any(map(np.any, settings)) or list(generator.zoom_range) != [1, 1]
    is_color = generator.brightness_range is not None or generator.channel_shift_range
    kinds: list[TransformKind] = ["geometric", "color"]
    return list(itertools.compress(kinds, (is_geometric, is_color)))


def _apply_generator(generator: Any, kind: TransformKind, images: Array) -> Array:
    def transform_image(image: Array) -> Any:
        drawn = generator.get_random_transform(image.shape).items()
        is_color = kind == "color"
        kept = {key: value for key, value in drawn if (key in _GENERATOR_COLOR_KEYS) == is_color}
        return generator.apply_transform(image, kept)

    return np.stack(list(map(transform_image, images)))
