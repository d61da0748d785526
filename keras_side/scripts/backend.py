"""Select TensorFlow as the script's Keras backend, before Keras is imported."""

import json
import os
from contextlib import suppress
from pathlib import Path


def select_tensorflow() -> str | None:
    """Set KERAS_BACKEND to `tensorflow`. Describe the user's backend setting if it differed."""
    source = "KERAS_BACKEND"
    backend = os.environ.get(source)
    if not backend:
        source = "keras.json"
        with suppress(OSError, ValueError):
            backend = json.loads((_get_keras_home() / source).read_bytes()).get("backend")
    os.environ["KERAS_BACKEND"] = "tensorflow"
    return None if backend in (None, "", "tensorflow") else f"{backend} in {source}"


def _get_keras_home() -> Path:
    if "KERAS_HOME" in os.environ:
        return Path(os.environ["KERAS_HOME"]).expanduser()
    home = os.path.expanduser("~")  # noqa: PTH111  `Path.home` raises if there is none.
    return Path(home if os.access(home, os.W_OK) else "/tmp", ".keras")
