"""Build a problem's model and optimizer in Keras. `torch_side/model.py` is the counterpart."""

from typing import Any

from keras_side.library import keras, tf
from parity.protocol import layers
from parity.protocol.problem import Problem
from parity.protocol.trace import Weights


class InputMaskDropout(keras.layers.Layer):  # type: ignore[misc]
    """Dropout whose mask is an input, since the frameworks generate different random numbers."""

    def __init__(self, rate: float, name: str) -> None:
        super().__init__(name=name)
        self.rate = rate

    def call(self, inputs: Any, training: bool = False) -> Any:
        x, mask = inputs
        return x * tf.cast(mask, x.dtype) / (1 - self.rate) if training else x


def build_layer(layer: layers.Layer, name: str) -> Any:
    # Any other initializer would consume a seed from the caller's `random` module.
    common_options = {"kernel_initializer": "zeros", "name": name}
    match layer:
        case layers.Dense(units):
            return keras.layers.Dense(units, **common_options)
        case layers.Conv2D(filters, kernel_size, padding):
            return keras.layers.Conv2D(
                filters, kernel_size, padding=padding, data_format="channels_last", **common_options
            )
        case layers.MaxPooling2D(pool_size):
            return keras.layers.MaxPooling2D(pool_size, data_format="channels_last", name=name)
        case layers.Flatten():
            return keras.layers.Flatten("channels_last", name=name)
        case layers.Activation(activation):
            return keras.layers.Activation(activation, name=name)
        case layers.BatchNormalization(momentum, epsilon):
            return keras.layers.BatchNormalization(momentum=momentum, epsilon=epsilon, name=name)
        case layers.Dropout(rate):
            return InputMaskDropout(rate, name)


def build_model(problem: Problem, steps_per_execution: int = 1) -> Any:
    """Build and compile the model. Its inputs are `x`, then a mask for each dropout layer."""
    x = keras.Input(problem.train[0].shape[1:], name="x")
    inputs = [x]
    for index, (layer, shape) in enumerate(problem.shaped_layers):
        if isinstance(layer, layers.Dropout):
            inputs.append(keras.Input(shape, dtype="bool", name=f"mask_{index}"))
            x = [x, inputs[-1]]
        x = build_layer(layer, f"layer_{index}")(x)
    model = keras.Model(inputs, x, name="problem")
    model.set_weights(problem.initial_weights)

    loss = keras.losses.MeanSquaredError()
    metrics = []
    if problem.loss == "crossentropy":
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        metrics = [keras.metrics.SparseCategoricalAccuracy(name="accuracy")]
    model.compile(
        build_optimizer(problem),
        loss,
        metrics=metrics,
        jit_compile=False,
        steps_per_execution=steps_per_execution,
    )
    model.optimizer.build(model.trainable_variables)
    return model


def build_optimizer(problem: Problem) -> Any:
    return getattr(keras.optimizers, problem.optimizer)(**problem.optimizer_options)


def read_weights(model: Any) -> Weights:
    return list(model.get_weights())
