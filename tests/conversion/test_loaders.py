"""`parity convert` on scripts that train on `ImageDataGenerator` or `tf.data`."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import parity

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("preloaded")]

HEADER = """\
import keras
import numpy as np
import tensorflow as tf
from tensorflow.keras.preprocessing.image import ImageDataGenerator

model = keras.Sequential([
    keras.Input((16, 16, 3)),
    keras.layers.Conv2D(2, 3, activation="tanh"),
    keras.layers.Flatten(),
    keras.layers.Dense(3, activation="softmax"),
])
model.compile("sgd", "categorical_crossentropy", metrics=["accuracy"])
stopper = keras.callbacks.EarlyStopping(patience=2)
"""
DIRECTORY_SCRIPT = """
augmented = ImageDataGenerator(
    rescale=1 / 255, rotation_range=20, zoom_range=0.2, width_shift_range=0.1,
    horizontal_flip=True, brightness_range=(0.8, 1.2), validation_split=0.25,
)
plain = ImageDataGenerator(rescale=1 / 255, validation_split=0.25)
training = augmented.flow_from_directory("images", (16, 16), batch_size=8, subset="training")
held_out = plain.flow_from_directory(
    "images", (16, 16), batch_size=5, subset="validation", shuffle=False
)
model.fit(
    training, steps_per_epoch=len(training), validation_data=held_out, epochs=6,
    validation_steps=held_out.n // held_out.batch_size, callbacks=[stopper],
)
loss, accuracy = model.evaluate(held_out)
assert model.predict(held_out).shape == (held_out.samples, training.num_classes) == (12, 3)
assert model.predict(held_out, steps=2).shape == (10, 3)
assert list(held_out.classes) == [0] * 4 + [1] * 4 + [2] * 4
next(held_out)
assert np.array_equal(next(held_out)[0], held_out[1][0])
held_out.reset()
for images, labels in held_out:
    assert np.array_equal(images, held_out[0][0])
    break
"""
ARRAY_SCRIPT = """
x = np.random.default_rng(0).random((50, 16, 16, 3), dtype="float32")
y = np.eye(3)[np.arange(50) % 3]
generator = ImageDataGenerator(shear_range=10, height_shift_range=0.1, fill_mode="reflect")
generator.fit(x)
model.fit(
    generator.flow(x[:36], y[:36], batch_size=8, seed=1), validation_data=(x[36:], y[36:]),
    epochs=6, class_weight={0: 1.0, 1: 2.0, 2: 0.5}, callbacks=[stopper],
)
"""
DATASET_SCRIPT = """
x = np.random.default_rng(0).random((50, 16, 16, 3))
y = np.eye(3)[np.arange(50) % 3]
training = tf.data.Dataset.from_tensor_slices((x[:36], y[:36]))
training = training.cache().shuffle(100).batch(8).prefetch(tf.data.AUTOTUNE)
held_out = tf.data.Dataset.from_tensor_slices((x[36:], y[36:])).batch(5)
model.fit(training, validation_data=held_out, epochs=6, callbacks=[stopper])
assert model.predict(held_out).shape == (14, 3)
"""
UNSUPPORTED_SCRIPT = """
plain = ImageDataGenerator()
batches = plain.flow_from_directory("images", (16, 16), batch_size=10)
ordered = plain.flow_from_directory("images", (16, 16), shuffle=False)
model.fit(batches, steps_per_epoch=batches.n // batches.batch_size)
model.fit(ordered)
pairs = zip(batches, ordered)
centered = ImageDataGenerator(featurewise_center=True)
rows = tf.data.Dataset.from_tensor_slices((np.arange(9), np.arange(9)))
partly_shuffled = rows.shuffle(4).batch(2)
frozen = rows.shuffle(9).batch(2).cache()
"""


@pytest.fixture(autouse=True)
def write_images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    generator = np.random.default_rng(0)
    for index in range(48):
        path = Path("images", f"class_{index % 3}", f"{index}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(generator.integers(0, 256, (20, 24, 3), np.uint8)).save(path)


def convert_script(body, **options):
    Path("original.py").write_text(HEADER + body)
    return parity.convert("original.py", out="port.py", **options)


def test_directory_port_passes_and_reads_the_same_attributes():
    report = convert_script(DIRECTORY_SCRIPT)
    assert report, str(report)
    runpy.run_path("port.py")


def test_port_with_flow_and_validation_arrays_passes():
    report = convert_script(ARRAY_SCRIPT)
    assert report, str(report)


def test_dataset_port_passes_and_predicts():
    report = convert_script(DATASET_SCRIPT)
    assert report, str(report)
    runpy.run_path("port.py")


def test_unsupported_statements_are_unconverted():
    report = convert_script(UNSUPPORTED_SCRIPT, check=False)
    expected = ["epochs are uneven", "shuffles whole batches", "to zip", "featurewise_center"]
    expected += ["buffer_size", "cache after shuffle"]
    for item, text in zip(report.unconverted, expected, strict=True):
        assert text in item.reason
