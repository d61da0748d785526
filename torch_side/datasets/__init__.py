"""`keras.datasets` without Keras. The modules share its cache, and return the same arrays."""

from torch_side.datasets import (
    boston_housing,
    california_housing,
    cifar10,
    cifar100,
    fashion_mnist,
    imdb,
    mnist,
    reuters,
)
from torch_side.datasets.cache import get_file

__all__ = [
    "boston_housing",
    "california_housing",
    "cifar10",
    "cifar100",
    "fashion_mnist",
    "get_file",
    "imdb",
    "mnist",
    "reuters",
]
