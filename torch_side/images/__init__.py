"""Datasets and transforms with the samples of Keras's `ImageDataGenerator`, channels last."""

from torch_side.images.datasets import ImageArrays, ImageDirectory, ImageTable
from torch_side.images.transforms import ImagePipeline, RandomIntensity, RandomWarp

__all__ = [
    "ImageArrays",
    "ImageDirectory",
    "ImagePipeline",
    "ImageTable",
    "RandomIntensity",
    "RandomWarp",
]
