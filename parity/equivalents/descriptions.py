"""Framework-independent records of a Keras layer call and a torch module."""

from dataclasses import dataclass
from typing import Any

from parity.core.arrays import Array, Shape


@dataclass(frozen=True, eq=False)
class LayerCall:
    """One call of a Keras layer. A layer's `activation=` is recorded as a separate call."""

    name: str
    """The layer's path through the enclosing models and layers."""
    kind: str
    """The layer's builtin class or base class, or `CUSTOM_LAYER`."""
    config: dict[str, Any]
    training: bool
    weights: dict[str, int]
    """Maps a Keras role, such as `kernel`, to the index in the model's weight list."""
    input: Array | None
    output: Array | None
    mask: Array | None = None
    """The Keras mask that the layer applies. Entries are `False` at padded positions."""

    def __str__(self) -> str:
        return f"{self.name} ({self.kind})"


CUSTOM_LAYER = "own layer"


def get_qualified_name(cls: type) -> str:
    """Return the "module.Class" name of `cls`, the registry key for a user's class."""
    return f"{cls.__module__}.{cls.__qualname__}"


@dataclass(frozen=True, eq=False)
class TorchModule:
    """The description of a torch module that has weights."""

    name: str
    kind: str | None
    """The name of the module's `LayerRule`, or `None` if no rule applies."""
    text: str
    """The module's `repr`."""
    shapes: dict[str, Shape]
    """The shapes of the parameters and buffers, by role."""
    options: dict[str, Any]
    """The non-tensor attributes, such as `eps` and `training`."""
    frozen: frozenset[str] = frozenset()
    """The roles of the tensors that receive no gradient."""
    is_duck_typed: bool = False
    """Whether `kind` was inferred from the module's attributes instead of its class."""

    def get_tensor_name(self, role: str) -> str:
        """Return the qualified name of the tensor with the local name `role`, such as `bias`."""
        return f"{self.name}.{role}" if self.name else role

    @property
    def tensors(self) -> list[str]:
        """The qualified names of all tensors of this module."""
        return [self.get_tensor_name(role) for role in self.shapes]

    def __str__(self) -> str:
        return f"{self.name or 'model'} = {self.text}"
