"""All of Fashion-MNIST, from Debian's package or the folder that FASHION_MNIST names."""

import gzip
import os
from pathlib import Path

import numpy as np

DATA_DIRECTORY = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))


def load(part):
    def read(name, header):
        return np.frombuffer(
            gzip.decompress((DATA_DIRECTORY / name).read_bytes()), np.uint8, offset=header
        )

    images = read(f"{part}-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28)
    labels = read(f"{part}-labels-idx1-ubyte.gz", 8)
    return images.astype("float32") / 255, labels.astype("int64")
