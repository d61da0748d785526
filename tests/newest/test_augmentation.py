"""`parity check` compares image pipelines without their random transforms, and measures those."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import parity
from tests.helpers.scripts import get_finding_ids

pytestmark = [pytest.mark.newest, pytest.mark.usefixtures("preloaded")]

KERAS = """\
import keras, tensorflow as tf
from keras import layers
{data}
model = keras.Sequential([
    keras.Input((32, 32, 3)), {layers}
    layers.Conv2D(2, 3, activation="tanh"), layers.GlobalAveragePooling2D(),
    layers.Dense(2, "softmax"),
])
model.compile(keras.optimizers.SGD(0.1), "sparse_categorical_crossentropy")
model.fit(train, validation_data=validation, epochs=2)
"""
GENERATORS = """\
from tensorflow.keras.preprocessing.image import ImageDataGenerator
options = dict(target_size=(32, 32), batch_size=8, class_mode="sparse")
train = ImageDataGenerator(rescale=1 / 255, {}).flow_from_directory("train", **options)
validation = ImageDataGenerator(rescale=1 / 255).flow_from_directory("val", **options)
"""
DATASETS = """\
train, validation = (
    keras.utils.image_dataset_from_directory(name, image_size=(32, 32), batch_size=8)
    for name in ("train", "val")
)
"""
TORCH = """\
import torch, torch_side
from torch import nn
from torch.utils.data import DataLoader
from torchvision import datasets
{imports}
resize = [
{resize}
]
augment = [
{augment}
]
to_tensor = [{to_tensor}]
train_data = datasets.ImageFolder("train", transforms.Compose(resize + augment + to_tensor))
train = DataLoader(train_data, batch_size=8, shuffle=True, num_workers={workers})
validation_data = datasets.ImageFolder("val", transforms.Compose({validation} + to_tensor))
validation = DataLoader(validation_data, batch_size=8)
model = nn.Sequential(
    nn.Conv2d(3, 2, 3), nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2, 2)
)
torch_side.init_like_keras(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for epoch in range(2):
    model.train()
    for x, y in train:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    model.eval()
    with torch.no_grad():
        total = sum(nn.functional.cross_entropy(model(x), y).item() * len(x) for x, y in validation)
    print(total / len(validation_data))
"""
TORCH_DEFAULTS = {
    "imports": "from torchvision import transforms",
    "resize": "transforms.Resize((32, 32)),",
    "to_tensor": "transforms.ToTensor()",
    "validation": "resize",
    "workers": 0,
}
RESCALING = "layers.Rescaling(1 / 255),"


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_images(suffix="png", size=(45, 40)):
    generator = np.random.default_rng(0)
    for part, count in (("train", 20), ("val", 6)):
        for label in "ab":
            Path(part, label).mkdir(parents=True)
            for index in range(count):
                pixels = generator.integers(0, 256, (6, 6, 3), np.uint8)
                image = Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC)
                image.save(Path(part, label, f"{index}.{suffix}"))


def check_pipelines(data, augment, layers="", **torch):
    Path("train_keras.py").write_text(KERAS.format(data=data, layers=layers))
    Path("train_torch.py").write_text(TORCH.format(**TORCH_DEFAULTS | torch, augment=augment))
    return parity.check("train_keras.py", "train_torch.py")


def test_image_data_generator_findings_are_resolved_by_their_snippets():
    write_images()
    data = GENERATORS.format("rotation_range=30, horizontal_flip=True, brightness_range=(0.7, 1.1)")
    augment = "transforms.RandomHorizontalFlip(),\ntransforms.RandomRotation(15),"
    report = check_pipelines(data, augment, validation="resize + augment")
    names = ["resize", "augmentation", "augmentation-fill", "validation-augmentation"]
    assert [finding.name for finding in report.findings] == names, str(report)
    resize, ranges, *_ = report.findings
    assert resize.source.startswith("transforms.Resize")
    assert ranges.source.startswith("transforms.RandomRotation")
    assert list(ranges.evidence) == ["rotation", "brightness", "interpolation"]
    check_pipelines(data, ranges.snippet, resize=resize.snippet, workers=1).assert_passed()


def test_keras_layers_in_the_model_are_compared_with_the_loader():
    write_images()
    layers = f'{RESCALING} layers.RandomFlip("horizontal"), layers.RandomRotation(0.1),'
    imports = "from torchvision.transforms import v2 as transforms"
    report = check_pipelines(DATASETS, "transforms.RandomVerticalFlip(),", layers, imports=imports)
    assert get_finding_ids(report) == ["data/resize", "data/augmentation"], str(report)
    resize, ranges = report.findings
    options = {"resize": resize.snippet, "to_tensor": "", "imports": imports}
    check_pipelines(DATASETS, ranges.snippet, layers, **options).assert_passed()


def test_jpeg_decoding_and_additive_brightness_in_a_dataset_map_are_reported():
    write_images("jpg", (32, 32))
    data = (
        f"{DATASETS}"
        "train, validation = (d.map(lambda x, y: (x / 255, y)) for d in (train, validation))\n"
        "flip = keras.Sequential([layers.RandomFlip('horizontal')])\n"
        "train = train.unbatch().map(lambda x, y: (tf.image.random_brightness(x, 0.09), y))\n"
        "train = train.batch(8).map(lambda x, y: (flip(x, training=True), y))"
    )
    augment = "transforms.RandomHorizontalFlip(),\ntransforms.ColorJitter(brightness=0.2),"
    report = check_pipelines(data, augment)
    expected = ["data/image-decoding", "data/augmentation-distribution"]
    assert get_finding_ids(report) == expected, str(report)


@pytest.mark.parametrize(
    ("keras_step", "augment"),
    [
        (".cache().unbatch().shuffle(40).batch(8)", "transforms.RandomHorizontalFlip(),"),
        ("", "transforms.RandomApply([transforms.RandomHorizontalFlip()], 0.9),"),
        ("", "lambda image: image.transpose(0) if torch.rand(()) < 0.5 else image,"),
    ],
    ids=["cached in Keras", "applied at random", "unknown transform"],
)
def test_unmeasurable_augmentation_is_inconclusive(keras_step, augment):
    write_images(size=(32, 32))
    flip = "lambda x, y: (tf.image.random_flip_left_right(x), y)"
    report = check_pipelines(f"{DATASETS}train = train.map({flip}){keras_step}", augment, RESCALING)
    assert get_finding_ids(report) == ["data/augmented"], str(report)
