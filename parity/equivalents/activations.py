"""Map Keras activations to the equivalent torch functions and modules."""

from typing import NamedTuple

from parity.equivalents.descriptions import LayerCall


class TorchActivation(NamedTuple):
    function: str
    """The function's name in `torch.nn.functional`."""
    module: str


ACTIVATIONS = {
    "relu": TorchActivation("relu", "ReLU"),
    "relu6": TorchActivation("relu6", "ReLU6"),
    "leaky_relu": TorchActivation("leaky_relu", "LeakyReLU"),
    "elu": TorchActivation("elu", "ELU"),
    "selu": TorchActivation("selu", "SELU"),
    "celu": TorchActivation("celu", "CELU"),
    "gelu": TorchActivation("gelu", "GELU"),
    "silu": TorchActivation("silu", "SiLU"),
    "swish": TorchActivation("silu", "SiLU"),
    "mish": TorchActivation("mish", "Mish"),
    "tanh": TorchActivation("tanh", "Tanh"),
    "sigmoid": TorchActivation("sigmoid", "Sigmoid"),
    "hard_sigmoid": TorchActivation("hardsigmoid", "Hardsigmoid"),
    "hard_silu": TorchActivation("hardswish", "Hardswish"),
    "hard_tanh": TorchActivation("hardtanh", "Hardtanh"),
    "softplus": TorchActivation("softplus", "Softplus"),
    "softsign": TorchActivation("softsign", "Softsign"),
    "softmax": TorchActivation("softmax", "Softmax"),
    "log_softmax": TorchActivation("log_softmax", "LogSoftmax"),
}
TORCH_FUNCTIONS = frozenset(activation.function for activation in ACTIVATIONS.values())
ACTIVATION_LAYERS = {"ReLU": "relu", "LeakyReLU": "leaky_relu", "ELU": "elu", "Softmax": "softmax"}


class Activation(NamedTuple):
    name: str
    slope: float = 0.0
    axis: int = -1
    """The axis of a softmax, in the port's layout."""

    def format_torch_code(self) -> str:
        if self == KERAS_2_HARD_SIGMOID:
            return "(0.2 * x + 0.5).clamp(0, 1)"
        module = ACTIVATIONS[self.name].module
        if self.name.endswith("softmax"):
            return f"nn.{module}(dim={self.axis})"
        return f"nn.{module}({self.slope:g})" if self.slope else f"nn.{module}()"

    def __str__(self) -> str:
        return f"{self.name}({self.slope:g})" if self.slope else self.name


NO_ACTIVATION = Activation("linear")
KERAS_2_HARD_SIGMOID = Activation("hard_sigmoid", 0.2)
"""Keras 2's `hard_sigmoid`, with a slope of 0.2. The slope in Keras 3 and torch is 1/6."""


def get_activation(call: LayerCall) -> Activation | None:
    """Return the activation that `call` applies, or `None` if torch has no equivalent."""
    if call.kind != "Activation":
        return None
    config = call.config
    name = config["activation"]
    if name == "relu" and config.get("max_value") == 6:
        return Activation("relu6")
    if name == "hard_sigmoid" and config.get("is_keras_2"):
        return KERAS_2_HARD_SIGMOID
    slope = config.get("negative_slope")
    if slope is None and name == "leaky_relu":
        slope = config.get("alpha", 0.2)  # Keras 2's name, and the function's default.
    if slope:
        return Activation("leaky_relu", float(slope))
    return Activation(name) if name in ACTIVATIONS else None
