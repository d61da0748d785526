"""Benchmark `check_port` on large models and long streams, against training in both frameworks.

Each measurement runs in a process, `python -m benchmarks.bench_scale check|plain CASE`, so its time
includes the imports and building the models.
"""

import functools
import sys

import keras
import tensorflow as tf
import torch
from keras import layers
from torch import nn

import parity
import torch_side
from benchmarks.harness import Row, time_command
from tests.helpers import applications

BATCH_SIZE = 32
SHAPE = (32, 32, 3)


class SmallCnn(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(3, 8, 3, stride=2)
        self.second = nn.Conv2d(8, 16, 3, stride=2)
        self.head = nn.Linear(16, 10)

    def forward(self, x):
        x = self.first(x.permute(0, 3, 1, 2)).relu()
        x = self.second(x).relu()
        return self.head(x.mean((2, 3)))


def generate_batch(index):
    x = tf.random.stateless_normal((BATCH_SIZE, *SHAPE), seed=tf.stack([index, 0]))
    return x, tf.argmax(x[:, 0, :10, 0], axis=1)


def build_stream_case(image_count):
    """Return `check_port` arguments with lazy images, so that only the check's memory can grow."""
    applications.seed_everything()
    keras_model = keras.Sequential(
        [
            keras.Input(SHAPE),
            layers.Conv2D(8, 3, strides=2, activation="relu"),
            layers.Conv2D(16, 3, strides=2, activation="relu"),
            layers.GlobalAveragePooling2D(),
            layers.Dense(10, "softmax"),
        ]
    )
    keras_model.compile("adam", applications.LOSS)
    model = torch_side.init_like_keras(SmallCnn())
    code = applications.build_training_code(model, torch_side.Adam(model.parameters()))
    dataset = tf.data.Dataset.range(image_count // BATCH_SIZE).map(generate_batch)
    data = {"train": dataset, "validation": dataset, "epochs": 1}
    return {"keras_model": keras_model, **code, **data}


CASES = {
    "resnet50": applications.build_resnet50,
    "transformer": functools.partial(applications.build_transformer, vocabulary=100),
    "short-stream": functools.partial(build_stream_case, 20_000),
    "long-stream": functools.partial(build_stream_case, 200_000),
}


def run_check(arguments):
    parity.check_port(**arguments).assert_passed()


def train_baselines(arguments):
    """Train and validate in both frameworks: one batch if `epochs` is 0, otherwise one epoch."""
    train = arguments["train"]
    validation = arguments["validation"]
    if arguments["epochs"] == 0:
        train = take_first_batch(train)
        validation = take_first_batch(validation)
    arguments["keras_model"].fit(train, validation_data=validation, shuffle=False, verbose=0)
    for x, y in iterate_tensors(train):
        arguments["train_step"](x, y)
    arguments["validate"](iterate_tensors(validation))


def take_first_batch(arrays):
    return tf.data.Dataset.from_tensors(tuple(array[:BATCH_SIZE] for array in arrays))


def iterate_tensors(dataset):
    for x, y in dataset.as_numpy_iterator():
        yield torch.tensor(x), torch.tensor(y)


def measure_case(label, case, baseline_name):
    command = sys.executable, "-m", "benchmarks.bench_scale"
    cost = time_command(*command, "check", case, repeats=1)
    baseline = time_command(*command, "plain", case, repeats=1)
    return Row(label, cost, f"{baseline_name} ({baseline.peak_mb:,.0f} MB)", baseline)


def measure_rows():
    step = "one plain step in each framework"
    epoch = "one plain epoch in each framework"
    yield measure_case("ResNet50 at 224 pixels, batch 32, `epochs=0`", "resnet50", step)
    yield measure_case(
        "12 transformer layers of BERT-base width, batch 32, `epochs=0`", "transformer", step
    )
    yield measure_case("a small CNN on a stream of 20,000 images", "short-stream", epoch)
    yield measure_case("the same on 200,000 images", "long-stream", epoch)


if __name__ == "__main__":
    mode, case = sys.argv[1:]
    {"check": run_check, "plain": train_baselines}[mode](CASES[case]())
