"""The initializers that torch's own modules apply in `reset_parameters`."""

import math

from parity.equivalents.descriptions import TorchModule
from parity.equivalents.initializers import Initializer, constant, glorot_uniform, uniform


def get_torch_default(module: TorchModule, role: str) -> Initializer | None:
    """Return the default initializer of the tensor `role`, if it may differ from Keras's."""
    if module.kind == "Embedding":
        return Initializer("normal", std=1.0)
    if module.kind == "PReLU":
        return constant(0.25)
    if role.endswith("_proj_weight"):
        return glorot_uniform(*module.shapes[role])
    kernel = module.shapes.get("weight") or module.shapes.get("out_proj.weight", ())
    if len(kernel) < 2 and "hidden_size" not in module.options:
        return None
    bound = module.options.get("hidden_size", math.prod(kernel[1:])) ** -0.5
    return uniform(-bound, bound)
