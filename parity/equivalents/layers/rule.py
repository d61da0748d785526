"""`LayerRule`: the Keras-to-torch correspondence for one kind of layer."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from parity.core.arrays import Array
from parity.equivalents.descriptions import LayerCall, TorchModule
from parity.equivalents.initializers import Initializer

Tensors = dict[str, Array]


@dataclass(frozen=True)
class Option:
    """An attribute of the torch module that must equal one of the Keras layer's arguments."""

    torch: str
    keras: str | Callable[[LayerCall], Any]
    cause: str | None = "layer-option"
    """The finding's name, or `None` if the attribute is derived from another attribute."""
    latent: bool = False
    """Whether a mismatch can be undetectable on one batch and still affect later training."""
    defaults: tuple[float, float] | None = None
    """The default values of Keras and of torch, if they differ."""

    def get_expected_value(self, call: LayerCall) -> Any:
        value = call.config[self.keras] if isinstance(self.keras, str) else self.keras(call)
        return tuple(value) if isinstance(value, list) else value


@dataclass(frozen=True)
class Padding:
    """The changes that make a module pad like its Keras layer."""

    attributes: Mapping[str, Any]
    keras_behaviour: str
    code: str
    pad: tuple[int, ...] = ()
    """The argument of `F.pad`, applied to the module's input."""
    crop: tuple[slice, ...] = ()
    """The slices of the module's output to keep."""


def rename_weights(rule: "LayerRule", module: TorchModule, layers: Sequence[Tensors]) -> Tensors:
    """Return `layers[0]` keyed by torch roles. Roles not in `rule.weights` are unchanged."""
    return {rule.weights.get(role, role): array for role, array in layers[0].items()}


def select_first(
    module: TorchModule, first: LayerCall, calls: Sequence[LayerCall]
) -> list[LayerCall]:
    return [first]


@dataclass(frozen=True)
class LayerRule:
    keras: tuple[str, ...]
    """The class names in `keras.layers`. If empty, the weights are paired by shape."""
    torch: tuple[str, ...]
    """The class names in `torch.nn`. The first entry is also the rule's name."""
    weights: Mapping[str, str]
    """Maps Keras roles to torch roles."""
    initializers: Callable[[TorchModule], Mapping[str, Initializer]] | None
    """Returns Keras's default initializers by torch role. `init_like_keras` skips other roles.

    `module.shapes` may lack a standard tensor that is tied or reparametrized.
    """
    options: tuple[Option, ...] = ()
    arrange: Callable[["LayerRule", TorchModule, Sequence[Tensors]], Tensors] = rename_weights
    """Converts the Keras weights to the module's layout.

    The function receives indices instead of values, so one result maps the weights, their gradients
    and their updates, in both directions.
    """
    layers: Callable[[TorchModule, LayerCall, Sequence[LayerCall]], list[LayerCall]] = select_first
    """Selects the unpaired Keras layers, starting at `first`, that one module implements."""
    padding: Callable[[LayerCall], Padding] | None = None
    optional: tuple[str, ...] = ("bias",)
    """The weights that the layer or the module may be built without."""
    required: Mapping[str, Any] = field(default_factory=dict)
    """Maps each Keras argument for which the module supports only one value to that value."""
    inputs: int = 1
    """The number of tensors that the module is called with."""
    is_recurrent: bool = False

    @property
    def name(self) -> str:
        return self.torch[0]

    def is_optional(self, role: str) -> bool:
        """Return whether `role` is torch's name for one of the `optional` weights.

        The whole name must match, because an optional tensor that Keras lacks is overwritten.
        """
        patterns = (rf"(.+\.|in_proj_)?{name}(_[ih]h_l\d+(_reverse)?)?" for name in self.optional)
        return any(re.fullmatch(pattern, role) for pattern in patterns)
