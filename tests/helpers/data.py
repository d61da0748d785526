import os
from pathlib import Path

# Defaults to Debian's dataset-fashion-mnist. Set FASHION_MNIST to use another directory.
FASHION_MNIST = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))

RECORDED_CURVE = [
    0.59, 0.51, 0.54, 0.48, 0.45, 0.44, 0.45, 0.42, 0.40, 0.44, 0.52, 0.41, 0.42, 0.42, 0.42,
    0.41, 0.44, 0.44, 0.45, 0.43, 0.45, 0.45, 0.44, 0.48, 0.51, 0.50, 0.51, 0.48, 0.50, 0.49,
]  # fmt: skip
