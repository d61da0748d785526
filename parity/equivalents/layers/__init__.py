"""The registry of `LayerRule`s for layers with weights. Each layer family has one module."""

from collections.abc import Sequence

from parity.equivalents.descriptions import TorchModule
from parity.equivalents.layers import attention, convolution, dense, normalization, recurrent
from parity.equivalents.layers.rule import LayerRule

RULES: dict[str, LayerRule] = {
    rule.name: rule
    for family in (dense, convolution, normalization, recurrent, attention)
    for rule in family.RULES
}


def find_torch_rule(classes: Sequence[str]) -> LayerRule | None:
    """Return the first rule for `classes`, a module's class names in resolution order."""
    return next((rule for name in classes for rule in RULES.values() if name in rule.torch), None)


def has_keras_layer(module: TorchModule) -> bool:
    """Return whether a rule maps `module` to any Keras layer class."""
    return module.kind is not None and bool(RULES[module.kind].keras)


def find_keras_rule(kind: str) -> LayerRule | None:
    return next((rule for rule in RULES.values() if kind in rule.keras), None)
