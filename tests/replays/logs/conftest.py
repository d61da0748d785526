"""Fixtures that run Keras's `fit` with a predefined validation loss curve."""

import warnings

import keras
import numpy as np
import pytest
import tf_keras

from tests.replays.logs.assertions import CURVE


def fit_with_scripted_loss(library, callbacks=(), values=CURVE, verbose=0, **options):
    """Fit a one-weight model whose weight in each epoch, and so `val_loss`, is set by `values`."""

    class WeightSetter(library.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            self.model.set_weights([np.full((1, 1), values[epoch])])

    model = library.Sequential([library.Input((1,)), library.layers.Dense(1, use_bias=False)])
    model.compile(library.optimizers.SGD(0.0), "mae", metrics=["mse"], run_eagerly=True)
    x, y = np.ones((3, 1)), np.zeros(3)
    history = model.fit(
        x,
        y - 1,
        1,
        len(values),
        verbose,
        [WeightSetter(), *callbacks],
        validation_data=(x[:1], y[:1]),
        **options,
    )
    return model, history


@pytest.fixture(scope="session", params=[keras, tf_keras], ids=lambda library: library.__name__)
def library(request):
    return request.param


@pytest.fixture
def fit():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield fit_with_scripted_loss
