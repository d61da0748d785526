"""`parity check` survives oneDNN's buffer overflow in strided 1x1 convolutions."""

import pytest

from tests.helpers.scripts import check_scripts

pytestmark = pytest.mark.usefixtures("preloaded")

DATA_EDITS = {
    "Y = (X": "IMAGES = rng.random((100, 32, 32, 3), 'float32')\nY = (X",
    "X[:70], Y[:70], X[70:]": "IMAGES[:70], Y[:70], IMAGES[70:]",
}


def test_strided_pointwise_convolution_in_channels_last_format_passes():
    keras_edits = {
        'keras.Input((4,)), keras.layers.Dense(8, "tanh")': "keras.Input((32, 32, 3)), "
        "keras.layers.Conv2D(8, 1, strides=2), keras.layers.GlobalAveragePooling2D()"
    }
    torch_edits = {
        "torch.tensor(x),": "torch.tensor(x).permute(0, 3, 1, 2),",
        "nn.Linear(4, 8), nn.Tanh()": "nn.Conv2d(3, 8, 1, 2), nn.AvgPool2d(16), nn.Flatten()",
        "optimizer = ": "model.to(memory_format=torch.channels_last)\noptimizer = ",
    }
    check_scripts(DATA_EDITS | keras_edits, DATA_EDITS | torch_edits).assert_passed()
