"""One torch module and its corresponding Keras weights."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from parity.core.arrays import Array
from parity.equivalents.descriptions import LayerCall, TorchModule
from parity.equivalents.layers import RULES
from parity.equivalents.layers.recurrent import get_required_options
from parity.equivalents.layers.rule import LayerRule
from parity.protocol.torch_records import Tensors


@dataclass
class Pair:
    module: TorchModule
    layers: list[LayerCall]
    """The first call of each corresponding Keras layer; empty if no layer corresponds."""
    positions: Tensors = field(default_factory=dict)
    """For each role, the indices of the tensor's entries in the flat Keras weights."""
    fits: bool = False
    """Whether the shapes agree, so that Keras's weights can be copied into the module."""
    is_by_shape: bool = False
    """Whether the weights are paired by shape (`layers` is empty) and verified only downstream."""
    is_ambiguous: bool = False
    """Whether the port may store these weights in a layout that was not tried."""

    @property
    def rule(self) -> LayerRule:
        assert self.module.kind
        return RULES[self.module.kind]

    @property
    def unsupported_options(self) -> list[tuple[LayerCall, str, Any]]:
        """Each layer and argument whose value the module lacks, with the module's own value."""
        return [
            (call, name, value)
            for call in self.layers
            for name, value in get_required_options(self.rule, self.module, call).items()
            if call.config.get(name, value) != value
        ]

    @property
    def missing_roles(self) -> list[str]:
        """The roles of the Keras weights that have no tensor in the module."""
        return [role for role in self.positions if role not in self.module.shapes]

    def to_torch(self, flat: Array, scale: float) -> Tensors:
        """Convert `flat`, which has one value per Keras weight entry, to the module's tensors.

        Where Keras lacks a tensor, a normalization's weight gets `scale`, and a bias gets 0.
        """
        tensors = {}
        for role, shape in self.module.shapes.items():
            if role in self.positions:
                values = flat.take(self.positions[role])
            elif self.is_by_shape:  # A constant that only the port has.
                continue
            else:
                values = np.full(shape, scale if role == "weight" else 0, flat.dtype)
            tensors[self.module.get_tensor_name(role)] = values
        return tensors
