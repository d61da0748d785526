"""A fault that changes the shapes does not make a later dropout misplaced."""

import keras
import numpy as np
import pytest
from keras import layers
from torch import nn

from tests.helpers.small import Apply, Port, get_finding_names, run_check, split_data

SEQUENCES = np.random.RandomState(0).randn(100, 6, 1).astype("float32")


@pytest.mark.parametrize(
    ("padding", "rates", "expected"),
    [
        pytest.param(1, (0.3, 0.3), ["padding"], marks=pytest.mark.slow),
        (1, (0.3, None), ["padding", "dropout-missing"]),
        pytest.param(1, (0.5, 0.3), ["padding", "dropout-rate"], marks=pytest.mark.slow),
        pytest.param("same", (None, 0.3), ["dropout-missing"], marks=pytest.mark.slow),
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_dropout_after_a_padding_fault(padding, rates, expected):
    keras_model = keras.Sequential(
        [
            keras.Input((6, 1)),
            layers.Conv1D(3, 4, padding="same"),
            layers.Dropout(0.3),
            layers.Conv1D(2, 2, strides=2, padding="same"),
            layers.Dropout(0.3),
            layers.Flatten(),
            layers.Dense(1),
        ]
    )
    keras_model.compile(keras.optimizers.SGD(0.1), "mse")
    first, second = (nn.Dropout(rate) if rate else nn.Identity() for rate in rates)
    model = nn.Sequential(
        Apply(lambda self, x: x.transpose(1, 2)),
        nn.Conv1d(1, 3, 4, padding=padding),
        first,
        nn.Conv1d(3, 2, 2, stride=2, padding=int(padding == 1)),
        second,
        nn.Flatten(),
        nn.Linear(6, 1),
    )
    report = run_check(keras_model, Port(model=model), **split_data(SEQUENCES), epochs=0)
    assert get_finding_names(report) == expected, str(report)
