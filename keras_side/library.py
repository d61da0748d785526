"""Import the Keras that `tf.keras` selects: 3, 2.15, or tf-keras with TF_USE_LEGACY_KERAS=1."""

import importlib
import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib.metadata import version
from typing import Any

import tensorflow

from parity.core.errors import InputError

tf: Any = tensorflow
_OTHER_BACKEND = (
    "Keras is set to a backend other than TensorFlow, which the reference requires. Set "
    "KERAS_BACKEND=tensorflow, which overrides keras.json."
)
try:
    _PACKAGE = tf.keras.Model.__module__.partition(".")[0]
except ImportError as error:
    raise InputError(f"{_OTHER_BACKEND} Importing Keras fails: {error}") from error
keras: Any = importlib.import_module(_PACKAGE)
IS_KERAS_2 = version(_PACKAGE).startswith("2.")

if keras.backend.backend() != "tensorflow":
    raise InputError(f"{_OTHER_BACKEND} It is set to {keras.backend.backend()}.")


def get_versions() -> dict[str, str]:
    return {_PACKAGE.replace("_", "-"): version(_PACKAGE), "tensorflow": tensorflow.__version__}


def get_release() -> str:
    """Return the installed Keras release, as a `like=` name."""
    return f"{_PACKAGE.replace('_', '-')}-{version(_PACKAGE)}"


@contextmanager
def _override(setter: Callable[[Any], object], value: Any, original: Any) -> Iterator[None]:
    try:
        setter(value)
        yield
    finally:
        setter(original)


def silence_logger() -> AbstractContextManager[None]:
    """Silence TensorFlow's logger, which warns of retracing when many small models are built."""
    return _override(tf.get_logger().setLevel, logging.ERROR, tf.get_logger().level)


def disable_tf32() -> AbstractContextManager[None]:
    was_enabled = tf.config.experimental.tensor_float_32_execution_enabled()
    return _override(tf.config.experimental.enable_tensor_float_32_execution, False, was_enabled)


@contextmanager
def disable_debugging_limits() -> Iterator[None]:
    """Lift KERAS_MAX_EPOCHS and KERAS_MAX_STEPS_PER_EPOCH, which would truncate only Keras."""
    config = getattr(keras, "config", None)
    with ExitStack() as stack:
        for limit in ("max_epochs", "max_steps_per_epoch"):
            if set_limit := getattr(config, f"set_{limit}", None):
                stack.enter_context(_override(set_limit, None, getattr(config, limit)()))
        yield


@contextmanager
def temporary_settings(dtype: str) -> Iterator[None]:
    """Compute in `dtype` on the CPU, and restore the caller's settings afterwards."""
    policy = keras.mixed_precision.global_policy()
    with (
        _override(keras.backend.set_floatx, dtype, keras.backend.floatx()),
        _override(keras.mixed_precision.set_global_policy, dtype, policy),
        silence_logger(),
        disable_debugging_limits(),
        tf.device("/CPU:0"),
    ):
        yield
