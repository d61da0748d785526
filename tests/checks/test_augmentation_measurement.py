"""The measurement recovers the settings of real transforms, and the comparison tests them."""

import numpy as np
import pytest
from keras.src.legacy.preprocessing.image import ImageDataGenerator

from parity.checks import causes
from parity.checks.data.augmentation import diagnose_augmentation
from parity.checks.data.augmentation_parameters import find_differences
from parity.checks.data.torchvision_code import get_range
from parity.protocol.augmentation import Augmentation, Transform
from parity.runner import augmentation
from parity.runner.augmentation import TransformCall, measure_augmentation

# `ImageDataGenerator` calls SciPy through a deprecated module.
pytestmark = pytest.mark.filterwarnings("ignore:Please import `affine_transform`")

SIZE = 32, 32
IMAGE = np.full((*SIZE, 3), 200, np.float32)
RUN_COUNT = 4000


@pytest.fixture(autouse=True)
def reduce_run_count(monkeypatch):
    monkeypatch.setattr(augmentation, "_RUN_COUNT", 400)


def create_call(function, kind="geometric", image=IMAGE):
    def apply(images):
        return np.stack(list(map(function, images)))

    return TransformCall(Transform("transform", kind), image, apply)


def measure_generator(kind="geometric", **options):
    call = create_call(ImageDataGenerator(**options).random_transform, kind)
    result = measure_augmentation([[call]], SIZE)
    assert result.limit is None
    return result


def create_measurement(**parameters):
    return Augmentation([Transform("transform", "geometric")], parameters, (224, 224))


def list_causes(keras, torch, part="training"):
    return [finding.cause for finding in diagnose_augmentation(keras, torch, part, None)]


@pytest.mark.parametrize("fill_mode", ["nearest", "reflect", "wrap", "constant"])
def test_rotation_flip_and_fill_are_recovered(fill_mode):
    result = measure_generator(rotation_range=40, vertical_flip=True, fill_mode=fill_mode, cval=51)
    assert get_range(result, "rotation") == pytest.approx((-40, 40), abs=1.5)
    assert result.parameters["vertical flip"].mean() == pytest.approx(0.5, abs=0.12)
    assert not result.parameters["horizontal flip"].any()
    assert not any(get_range(result, name) for name in ("zoom", "shear", "vertical shift"))
    assert (result.fill.mode, result.interpolation) == (fill_mode, "bilinear")
    assert result.fill.value == pytest.approx(0.2 * (fill_mode == "constant"), abs=1e-3)


def test_brightness_is_recovered():
    result = measure_generator("color", brightness_range=(0.6, 1.3))
    assert get_range(result, "brightness") == pytest.approx((0.6, 1.3), abs=0.03)
    assert not any(get_range(result, name) for name in ("contrast", "saturation", "hue"))


@pytest.mark.parametrize(
    "chains",
    [
        [[create_call(np.flipud, "other")]],
        [[create_call(np.flipud)], []],
        [[create_call(np.negative, "color", IMAGE - 300)]],
        [[create_call(lambda image: image[:20])]],
        [[create_call(np.random.permutation)]],
    ],
    ids=["unknown kind", "some samples only", "standardized", "another size", "not affine"],
)
def test_unmeasurable_transform_is_inconclusive(chains):
    result = measure_augmentation(chains, SIZE)
    assert list_causes(result, result) == [causes.AUGMENTED]


def test_equal_distributions_have_no_differences():
    def draw_parameters():
        flips = np.random.randint(0, 2, RUN_COUNT) * 1.0
        rotations = np.random.uniform(-20, 20, RUN_COUNT)
        return create_measurement(rotation=rotations, **{"horizontal flip": flips})

    for _ in range(10):
        assert not list(find_differences(draw_parameters(), draw_parameters()))


@pytest.mark.parametrize(
    ("name", "keras", "torch", "expected"),
    [
        ("rotation", (-20, 20), (-18, 18), causes.AUGMENTATION_RANGE),
        ("rotation", (-20, 20), (0, 20), causes.AUGMENTATION_RANGE),
        ("zoom", (0.9, 1.1), (1, 1), causes.AUGMENTATION_RANGE),
        ("aspect ratio", (0.9, 1.1), (1, 1), causes.AUGMENTATION_DISTRIBUTION),
    ],
)
def test_different_ranges_are_reported(name, keras, torch, expected):
    values = (np.linspace(*bounds, RUN_COUNT) for bounds in (keras, torch))
    assert list_causes(*(create_measurement(**{name: item}) for item in values)) == [expected]


def test_different_flip_probability_is_reported():
    values = ((np.linspace(0, 1, RUN_COUNT) < rate) * 1.0 for rate in (0.5, 0.4))
    sides = (create_measurement(**{"horizontal flip": item}) for item in values)
    assert list_causes(*sides) == [causes.AUGMENTATION_RANGE]


def test_one_sided_augmentation_is_reported():
    rotated = create_measurement(rotation=np.linspace(-5, 5, RUN_COUNT))
    assert list_causes(rotated, Augmentation()) == [causes.MISSING_AUGMENTATION]
    assert list_causes(Augmentation(), rotated) == [causes.EXTRA_AUGMENTATION]
    assert list_causes(rotated, Augmentation(), "validation") == [causes.VALIDATION_AUGMENTATION]
    assert list_causes(rotated, Augmentation(limit="unreadable")) == [causes.AUGMENTED]
