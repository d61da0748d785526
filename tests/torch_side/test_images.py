"""`torch_side.images` against Keras's `ImageDataGenerator`."""

import numpy as np
import pandas as pd
import pytest
import torch
from keras.src.legacy.preprocessing.image import ImageDataGenerator
from PIL import Image
from scipy.stats import ks_2samp
from torch.utils.data import DataLoader

from torch_side.images import (
    ImageArrays,
    ImageDirectory,
    ImagePipeline,
    ImageTable,
    RandomIntensity,
    RandomWarp,
)

# Keras imports `affine_transform` from a deprecated module.
pytestmark = pytest.mark.filterwarnings("ignore:Please import `affine_transform`")

IMAGE = np.random.default_rng(0).uniform(0, 255, (9, 13, 3)).astype(np.float32)
SCALING = {"rescale": 1 / 255, "validation_split": 0.3}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    root, generator = tmp_path_factory.mktemp("images"), np.random.default_rng(0)
    for index in range(22):
        path = root / "ba"[index % 2] / ("nested" if index % 3 else "") / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(generator.integers(0, 256, (9, 13, 3), np.uint8)).save(path)
    (root / "a" / "notes.txt").touch()
    return root


def assert_same_samples(dataset, iterator):
    [actual] = DataLoader(dataset, batch_size=32)
    expected = iterator[0]
    pairs = [(actual, expected)] if torch.is_tensor(actual) else zip(actual, expected, strict=True)
    for tensor, array in pairs:
        np.testing.assert_array_equal(tensor.numpy(), array, strict=True)


@pytest.mark.parametrize(
    "options",
    [
        {"subset": "training"},
        {"subset": "validation", "class_mode": "binary", "color_mode": "grayscale"},
        {"class_mode": "sparse", "classes": ["b", "a"], "interpolation": "bilinear"},
        {"class_mode": "input", "color_mode": "rgba", "keep_aspect_ratio": True},
        {"class_mode": None},
    ],
)
def test_directory_equals_keras(directory, options):
    options = {"target_size": (6, 5), **options}
    dataset = ImageDirectory(directory, transform=ImagePipeline(**SCALING), **options)
    expected = ImageDataGenerator(**SCALING).flow_from_directory(
        directory, shuffle=False, **options
    )
    assert_same_samples(dataset, expected)
    assert (dataset.filenames, dataset.class_indices) == (
        expected.filenames,
        expected.class_indices,
    )


@pytest.mark.parametrize(
    "options",
    [
        {"subset": "training"},
        {"subset": "validation", "classes": ["z", "x"], "class_mode": "sparse"},
        {"y_col": "tags"},
        {"y_col": "score", "class_mode": "raw"},
    ],
)
def test_table_equals_keras(directory, options):
    names = sorted(str(path.relative_to(directory)) for path in directory.rglob("*.png"))
    table = pd.DataFrame({"filename": names, "class": list("xyz" * 8)[:22], "score": range(22)})
    table["tags"] = [[name, "w"] for name in table["class"]]
    options = {"directory": directory, "target_size": (6, 5), **options}
    dataset = ImageTable(table, transform=ImagePipeline(**SCALING), **options)
    expected = ImageDataGenerator(**SCALING).flow_from_dataframe(table, shuffle=False, **options)
    assert_same_samples(dataset, expected)
    assert list(dataset.labels) == list(expected.labels)


@pytest.mark.parametrize("subset", [None, "training", "validation"])
def test_arrays_equal_keras(subset):
    x, y = np.stack([IMAGE + index for index in range(10)]), np.arange(10) % 2
    dataset = ImageArrays(x, y, transform=ImagePipeline(**SCALING), subset=subset)
    expected = ImageDataGenerator(**SCALING).flow(x, y, shuffle=False, subset=subset)
    assert_same_samples(dataset, expected)


@pytest.mark.parametrize("fill_mode", ["nearest", "reflect", "constant", "wrap"])
def test_warp_equals_keras(fill_mode):
    parameters = {"theta": 31, "tx": 2.3, "ty": -1.6, "shear": 12, "zx": 1.4, "zy": 0.8}
    expected = ImageDataGenerator(fill_mode=fill_mode, cval=7).apply_transform(IMAGE, parameters)
    warp = RandomWarp(fill_mode=fill_mode, cval=7)
    actual = warp.warp_image(IMAGE, 31, (2.3, -1.6), 12, (1.4, 0.8))
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("cls", "options"),
    [
        (RandomWarp, {"width_shift_range": 3}),
        (RandomWarp, {"height_shift_range": [1, 4]}),
        (RandomWarp, {"zoom_range": [0.5, 0.9], "vertical_flip": True}),
        (RandomIntensity, {"channel_shift_range": 40, "brightness_range": (0.5, 1.1)}),
    ],
)
def test_distribution_equals_keras(cls, options):
    torch.manual_seed(0)
    np.random.seed(0)
    transforms = cls(**options), ImageDataGenerator(**options).random_transform
    samples = [[transform(IMAGE)[3, 5, 0] for _ in range(400)] for transform in transforms]
    assert ks_2samp(*np.round(samples, 2), method="asymp").pvalue > 1e-4
