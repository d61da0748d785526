"""Keras optimizers and their counterparts in `torch.optim`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from parity.core.arrays import Array

CLIPPING = ("clipnorm", "clipvalue", "global_clipnorm")

ELEMENTWISE = (
    "SGD", "Adam", "AdamW", "RMSprop", "Adagrad", "Adadelta", "Adamax", "Nadam", "Ftrl", "Lion",
)  # fmt: skip
"""The optimizers that, apart from clipping, update each element from its gradients alone."""


@dataclass(frozen=True)
class OptimizerRule:
    """The Keras-to-torch mapping of an optimizer family. `builtin*` describes `torch.optim`."""

    names: tuple[str, ...]
    """The class names, which are equal in Keras and `torch_side`."""
    builtin: tuple[str, ...]
    """The class names in `torch.optim`, in the order of `names`."""
    options: Mapping[str, str]
    """Maps Keras option names to `torch.optim` option names."""
    builtin_cause: str
    """The cause to report if `torch.optim` uses a different update equation."""
    builtin_difference: str
    """The finding's text on how the `torch.optim` equation differs from Keras's."""
    decoupled: str | None = None
    """The `torch.optim` class with Keras's decoupled weight decay. `builtin[0]` uses an L2 term."""
    builtin_only: tuple[str, ...] = ()
    """The options that affect the update and exist only in the `torch.optim` class."""
    differing_defaults: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    """The defaults of Keras and of `torch.optim`, by Keras's option name."""


_ADAM_OPTIONS = {"beta_1": "betas[0]", "beta_2": "betas[1]", "epsilon": "eps"}
_EPSILON_INSIDE_ROOT = "Keras adds epsilon inside the square root, and torch.optim outside it"

OPTIMIZERS = (
    OptimizerRule(
        names=("SGD",),
        builtin=("SGD",),
        options={"momentum": "momentum", "nesterov": "nesterov"},
        builtin_cause="momentum-form",
        builtin_difference=(
            "Keras applies the learning rate as a gradient enters the velocity, and torch.optim "
            "applies it to the whole velocity"
        ),
        builtin_only=("dampening",),
    ),
    OptimizerRule(
        names=("Adam", "AdamW"),
        builtin=("Adam", "AdamW"),
        options={**_ADAM_OPTIONS, "amsgrad": "amsgrad"},
        builtin_cause="epsilon-placement",
        builtin_difference=(
            "Keras adds epsilon before the bias correction, and torch.optim after it"
        ),
        decoupled="AdamW",
        differing_defaults={"weight_decay": (0.004, 0.01)},
    ),
    OptimizerRule(
        names=("RMSprop",),
        builtin=("RMSprop",),
        options={"rho": "alpha", "momentum": "momentum", "epsilon": "eps", "centered": "centered"},
        builtin_cause="epsilon-placement",
        builtin_difference=_EPSILON_INSIDE_ROOT,
        differing_defaults={"rho": (0.9, 0.99)},
    ),
    OptimizerRule(
        names=("Nadam",),
        builtin=("NAdam",),
        options=_ADAM_OPTIONS,
        builtin_cause="equation",
        builtin_difference=(
            "Keras warms the momentum up with 0.96 ** step, and torch.optim with "
            "0.96 ** (step * momentum_decay)"
        ),
        builtin_only=("momentum_decay",),
        differing_defaults={"epsilon": (1e-7, 1e-8)},
    ),
    OptimizerRule(
        names=("Adamax",),
        builtin=("Adamax",),
        options=_ADAM_OPTIONS,
        builtin_cause="epsilon-placement",
        builtin_difference=(
            "Keras adds epsilon after the running maximum, and torch.optim before it"
        ),
    ),
    OptimizerRule(
        names=("Adagrad",),
        builtin=("Adagrad",),
        options={"initial_accumulator_value": "initial_accumulator_value", "epsilon": "eps"},
        builtin_cause="epsilon-placement",
        builtin_difference=_EPSILON_INSIDE_ROOT,
        builtin_only=("lr_decay",),
        differing_defaults={"initial_accumulator_value": (0.1, 0)},
    ),
    OptimizerRule(
        names=("Adadelta",),
        builtin=("Adadelta",),
        options={"rho": "rho", "epsilon": "eps"},
        builtin_cause="equation",
        builtin_difference=(
            "Keras decays the weights directly, and torch.optim through the gradient"
        ),
        differing_defaults={"rho": (0.95, 0.9), "epsilon": (1e-7, 1e-6)},
    ),
)


def get_optimizer_rule(name: str) -> OptimizerRule | None:
    """Return the rule for the class `name` in Keras, `torch_side` or `torch.optim`."""
    return next((rule for rule in OPTIMIZERS if name in rule.names + rule.builtin), None)


def get_clipping_options(options: Mapping[str, Any]) -> dict[str, float]:
    return {name: options[name] for name in CLIPPING if options.get(name)}


def clip_gradients(gradients: Sequence[Array], options: Mapping[str, Any]) -> list[Array]:
    """Return `gradients` clipped as by a Keras optimizer with `options`."""
    if limit := options.get("clipvalue"):
        return [np.clip(array, -limit, limit) for array in gradients]
    if limit := options.get("clipnorm"):
        return [array * (limit / max(_compute_global_norm([array]), limit)) for array in gradients]
    if limit := options.get("global_clipnorm"):
        factor = limit / max(_compute_global_norm(gradients), limit)
        return [array * factor for array in gradients]
    return list(gradients)


def _compute_global_norm(arrays: Sequence[Array]) -> float:
    return float(np.sqrt(sum(np.square(array).sum(dtype=float) for array in arrays)))
