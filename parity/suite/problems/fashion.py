"""A multilayer perceptron on Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017; MIT licence)."""

import hashlib
import os
import urllib.request
import zlib
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from parity.core.arrays import Array
from parity.core.errors import InputError
from parity.core.files import atomic_write
from parity.protocol.layers import Activation, Dense, Dropout, Layer
from parity.protocol.problem import Problem

BASE_URL = "https://storage.googleapis.com/tensorflow/tf-keras-datasets/"
_IMAGES = "train-images-idx3-ubyte"
_LABELS = "train-labels-idx1-ubyte"
# Digests of the decompressed content, since distributions compress the files differently.
_SHA256 = {
    _IMAGES: "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    _LABELS: "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
}
_MAX_BYTES = 48_000_000
_TRAIN = slice(10_000)
_VALIDATION = slice(10_000, 12_000)


def build_baseline(seed: int | None, data_dir: Path | None) -> Problem:
    # The files start with headers of 16 and 8 bytes.
    pixels = _load_array(_IMAGES, data_dir)[16:].reshape(-1, 784)
    images = pixels[: _VALIDATION.stop] / np.float32(255)
    labels = _load_array(_LABELS, data_dir)[8:]
    relu = Activation("relu")
    return Problem(
        "fashion-mnist",
        train=(images[_TRAIN], labels[_TRAIN]),
        validation=(images[_VALIDATION], labels[_VALIDATION]),
        layers=[Dense(256), relu, Dense(256), relu, Dense(10)],
        loss="crossentropy",
        batch_size=64,
        epochs=30,
        seed=42 if seed is None else seed,
    )


def build_regularised(seed: int | None, data_dir: Path | None) -> Problem:
    hidden: list[Layer] = [Dense(256), Activation("relu"), Dropout(0.3)]
    return replace(
        build_baseline(seed, data_dir),
        name="fashion-mnist-regularised",
        layers=[*hidden, *hidden, Dense(10)],
        optimizer_options={"weight_decay": 1e-4},
    )


def _load_array(name: str, data_dir: Path | None) -> Array:
    cache_dir = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "stop-parity")
    directory = data_dir or cache_dir
    for path in (directory / f"{name}.gz", directory / name):
        if path.is_file():
            with path.open("rb") as file:
                return _decode_array(name, file.read(_MAX_BYTES), f"{path}. Delete or replace it")
    if data_dir is not None:
        raise InputError(f"data_dir='{data_dir}' has no {name}.gz. Pass Fashion-MNIST's directory.")

    try:
        with urllib.request.urlopen(f"{BASE_URL}{name}.gz", timeout=30) as response:
            content = response.read(_MAX_BYTES)
    except OSError as error:
        raise InputError(
            f"Cannot download {BASE_URL}{name}.gz ({error}). Get Fashion-MNIST's files and pass "
            "their directory as --data-dir."
        ) from error
    array = _decode_array(name, content, "the download. Retry, or pass --data-dir")
    with atomic_write(cache_dir / f"{name}.gz") as file:
        file.write(content)
    return array


def _decode_array(name: str, content: bytes, context: str) -> Array:
    with suppress(zlib.error):  # Uncompressed or corrupt: the checksum distinguishes them.
        content = zlib.decompressobj(wbits=31).decompress(content, _MAX_BYTES)
    if hashlib.sha256(content).hexdigest() != _SHA256[name]:
        raise InputError(f"Fashion-MNIST's {name} is damaged (SHA-256 mismatch) in {context}.")
    return np.frombuffer(content, np.uint8)
