"""Make Keras's directory loaders decode and resize as the port does, and measure the difference.

The samples of both scripts are then equal, unless they differ for another reason.
"""

import io
import sys
from functools import partial
from typing import Any

import numpy as np

from keras_side.scripts.augmentation import SWITCH
from parity.core.arrays import Array
from parity.core.import_hooks import call_on_import
from parity.core.patching import intercept_calls, patched, wrap_function
from parity.protocol.augmentation import ImageLoading, LoadingDifference

_PILLOW_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_TENSORFLOW_LOADERS = {
    "keras.src.utils.image_dataset_utils": ("_load_image_tf", "load_image"),
    "tf_keras.src.utils.image_dataset": ("load_image",),
}


class ImageFileHooks:
    def __init__(self) -> None:
        self.is_used = False
        """Whether the script has created a directory loader."""
        self.difference = LoadingDifference()

    def install(self) -> None:
        for name in _TENSORFLOW_LOADERS:
            call_on_import(name, self._intercept_dataset_loader)
        for name in ("keras.src.legacy.preprocessing.image", "tf_keras.src.preprocessing.image"):
            call_on_import(name, self._intercept_iterator_loader)

    def set_port_loading(self, loading: ImageLoading) -> None:
        self.difference = LoadingDifference(loading)

    @property
    def _port(self) -> ImageLoading:
        return self.difference.port if SWITCH.is_disabling else ImageLoading()

    def _intercept_dataset_loader(self, module: Any) -> None:
        for name in _TENSORFLOW_LOADERS[module.__name__]:
            if hasattr(module, name):
                intercept_calls(module, name, self._trace_loader)

    def _intercept_iterator_loader(self, module: Any) -> None:
        intercept_calls(module.BatchFromFilesMixin, "set_processing_attrs", self._record_usage)
        intercept_calls(module.image_utils, "load_img", self._load_image)

    def _record_usage(self, original: Any, /, *args: Any, **options: Any) -> Any:
        self.is_used = True
        return original(*args, **options)

    def _load_image(self, original: Any, /, *args: Any, **options: Any) -> Any:
        image = original(*args, **options)
        is_resized = options.get("target_size") and options.get("keep_aspect_ratio") is False
        if not (self._port.interpolation and is_resized):
            return image
        decoded = np.atleast_3d(original(*args, **options | {"target_size": None}))
        return self._resize_image(options["interpolation"], True, decoded, np.atleast_3d(image))

    def _trace_loader(self, original: Any, /, *args: Any, **options: Any) -> Any:
        self.is_used = True
        image = sys.modules["tensorflow"].image
        decode = wrap_function(image.decode_image, self._trace_decode)
        resize = wrap_function(image.resize, self._trace_resize)
        with patched(image, decode_image=decode, resize=resize):
            return original(*args, **options)

    def _trace_decode(self, original: Any, contents: Any, **options: Any) -> Any:
        return _trace_replacement(self._decode_image, contents, original(contents, **options))

    def _trace_resize(self, original: Any, images: Any, /, *args: Any, **options: Any) -> Any:
        resized = original(images, *args, **options)
        if images.shape.rank != 3:
            return resized
        resize = partial(self._resize_image, options.get("method", "bilinear"), False)
        return _trace_replacement(resize, images, resized)

    def _decode_image(self, contents: bytes, expected: Array) -> Array:
        if not self._port.uses_pillow:
            return expected
        from PIL import Image

        image = Image.open(io.BytesIO(contents)).convert(_PILLOW_MODES[expected.shape[-1]])
        actual: Array = np.atleast_3d(np.asarray(image))
        decoding = max(self.difference.decoding, _compute_distance(actual, expected))
        self.difference = self.difference._replace(decoding=decoding)
        return actual

    def _resize_image(self, method: str, uses_pillow: bool, image: Array, expected: Array) -> Array:
        """Return `image` as the port resizes it. `expected` is the result of Keras's `method`."""
        port = self._port
        if not port.interpolation or image.shape == expected.shape:
            return expected
        from PIL import Image

        size, resample = expected.shape[:2], Image.Resampling[port.interpolation.upper()]
        channels = np.moveaxis(image if port.is_rounded else image.astype(np.float32), -1, 0)
        resized = [Image.fromarray(channel).resize(size[::-1], resample) for channel in channels]
        actual = np.stack(list(map(np.asarray, resized)), -1).astype(np.float32)
        resizing = max(self.difference.resizing, _compute_distance(actual, expected))
        self.difference = self.difference._replace(
            resizing=resizing, interpolation=method, resizes_with_pillow=uses_pillow, size=size
        )
        return actual if uses_pillow else actual.astype(expected.dtype)


IMAGE_FILES = ImageFileHooks()


def _trace_replacement(function: Any, source: Any, expected: Any) -> Any:
    result = sys.modules["tensorflow"].numpy_function(function, [source, expected], expected.dtype)
    result.set_shape(expected.shape)
    return result


def _compute_distance(actual: Array, expected: Array) -> float:
    return float(np.abs(actual.astype(float) - expected).max())
