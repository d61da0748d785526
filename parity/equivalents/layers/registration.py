"""Registration of custom layer pairs."""

from collections.abc import Callable, Mapping, Sequence

from parity.core.arrays import Array
from parity.core.errors import InputError
from parity.equivalents.descriptions import TorchModule, get_qualified_name
from parity.equivalents.layers import RULES
from parity.equivalents.layers.rule import LayerRule, Option, Tensors, rename_weights


def register_layer(
    keras: type | str,
    torch: type,
    weights: Mapping[str, str],
    *,
    arrange: Callable[[dict[str, Array]], Mapping[str, Array]] | None = None,
    options: Mapping[str, str] | None = None,
) -> None:
    """Register how the weights of a custom Keras layer map to those of a torch module.

    Weights that differ only in the order of their axes need not be registered.

    Args:
        keras: the Keras layer's class, or its name as "module.Class" if TensorFlow is absent.
        torch: the torch module's class.
        weights: maps each attribute of the layer that holds a weight to the parameter's name.
        arrange: a function that converts the Keras arrays, keyed by parameter name, to the
            parameters' layout. The function may reshape, transpose, split and concatenate the
            arrays. The arrays hold indices instead of values, so arithmetic is not allowed.
        options: maps each layer attribute to the module attribute that must have the same value.
    """
    if not isinstance(keras, type | str) or not isinstance(torch, type):
        raise InputError(f"register_layer got keras={keras!r}, torch={torch!r}. Pass classes.")

    def arrange_weights(rule: LayerRule, module: TorchModule, layers: Sequence[Tensors]) -> Tensors:
        tensors = rename_weights(rule, module, layers)
        tensors = dict(arrange(tensors)) if arrange else tensors
        if any(array.dtype.kind != "i" for array in tensors.values()):
            raise InputError(
                f"arrange for {torch.__name__} may reshape, transpose, split and join the arrays, "
                "but must not compute with their values."
            )
        return tensors

    rule = LayerRule(
        keras=(keras if isinstance(keras, str) else get_qualified_name(keras),),
        torch=(get_qualified_name(torch),),
        weights=dict(weights),
        initializers=None,
        options=tuple(
            Option(torch=in_torch, keras=in_keras) for in_keras, in_torch in (options or {}).items()
        ),
        arrange=arrange_weights,
    )
    RULES[rule.name] = rule
