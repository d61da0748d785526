"""Describe the user's optimizer with Keras's option names, and run scratch optimizers."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from parity.core.arrays import Array
from parity.equivalents.optimizers import CLIPPING, get_optimizer_rule
from parity.protocol.torch_records import ParameterGroup
from torch_side import optimizers
from torch_side._checks.port.state import has_stepped

_SOURCES = {"torch.optim": torch.optim, "torch_side": optimizers}


def get_learning_rates(optimizer: Optimizer) -> list[float]:
    return [float(group.get("lr") or 0) for group in optimizer.param_groups]


def describe_group(
    optimizer: Optimizer, group: dict[str, Any], names: Mapping[Tensor, str]
) -> ParameterGroup:
    name = type(optimizer).__name__
    rule = get_optimizer_rule(name)
    source = _find_source(type(optimizer)) if rule else None
    torch_options = dict(group)
    for index, beta in enumerate(group.get("betas", ())):
        torch_options[f"betas[{index}]"] = float(beta)
    options = {key: torch_options.get(key) for key in CLIPPING}
    options["lr"] = float(torch_options.get("lr") or 0)
    options["weight_decay"] = torch_options.get("weight_decay") or 0.0
    options["coalesce"] = bool(torch_options.get("coalesce"))
    is_decoupled = source == "torch_side" or torch_options.get("decoupled_weight_decay")
    builtin_options = {}
    if rule and source:
        is_decoupled = is_decoupled or name == rule.decoupled
        for keras_name, torch_name in rule.options.items():
            options[keras_name] = torch_options.get(torch_name, torch_options.get(keras_name))
        if source == "torch.optim":
            builtin_options = {key: torch_options[key] for key in rule.builtin_only}
    parameters = [names[parameter] for parameter in group["params"] if parameter in names]
    has_l2_decay = bool(options["weight_decay"]) and not is_decoupled
    return ParameterGroup(
        name, source, options, has_l2_decay, parameters, builtin_options, has_stepped(optimizer)
    )


def _find_source(cls: type) -> str | None:
    """Return the name of the library that exports `cls`, or `None` for a custom class."""
    for source, library in _SOURCES.items():
        if getattr(library, cls.__name__, None) is cls:
            return source
    return None


class ScratchOptimizer:
    """An optimizer with the options of `group`, on a float64 vector of `size` weights."""

    def __init__(self, group: ParameterGroup, size: int) -> None:
        rule = get_optimizer_rule(group.optimizer)
        assert rule
        assert group.source
        name = rule.names[0]
        options = {key: group.options[key] for key in ("lr", "weight_decay", *rule.options)}
        if group.is_builtin:
            options = {rule.options.get(key, key): value for key, value in options.items()}
            options |= group.builtin_options
            name = rule.builtin[0]
            if "betas[0]" in options:
                options["betas"] = options.pop("betas[0]"), options.pop("betas[1]")
            accepted = inspect.signature(getattr(torch.optim, name)).parameters
            if rule.decoupled and not group.has_l2_decay:
                name = rule.decoupled
            elif "decoupled_weight_decay" in accepted:
                options["decoupled_weight_decay"] = not group.has_l2_decay
        self._weights = torch.zeros(size, dtype=torch.float64)
        cls: Any = getattr(_SOURCES[group.source], name)
        self._optimizer: Optimizer = cls([self._weights], **options)

    def step(self, weights: Array, gradients: Array, rate: float) -> Array:
        """Apply one step with `gradients` and learning rate `rate`. Return the `weights` delta."""
        self._optimizer.param_groups[0]["lr"] = rate
        self._weights.numpy()[:] = weights
        self._weights.grad = torch.tensor(gradients, dtype=torch.float64)
        self._optimizer.step()
        change: Array = self._weights.numpy() - weights
        return change
