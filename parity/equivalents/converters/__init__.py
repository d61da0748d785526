"""The converter of each Keras layer, by class name. Each layer family has one module."""

from parity.core.errors import UnconvertibleError
from parity.equivalents.converters import dense, elementwise, recurrent, reshaping, spatial
from parity.equivalents.converters.interface import (
    Call,
    Chain,
    Converter,
    Step,
    Tensor,
    get_wrapped_layer,
)
from parity.equivalents.converters.weights import create_weighted_step
from parity.equivalents.sizes import Size

_LAST_AXIS_LAYERS = ("Dense", "Dropout", "Activation", "LayerNormalization", "LeakyReLU", "ReLU")


def append_layer(layer: Call, chain: Chain) -> None:
    """Append the modules for `layer` to `chain`."""
    if layer.name not in CONVERTERS:
        raise UnconvertibleError(f"the layer {layer.name} has no converter")
    CONVERTERS[layer.name](layer, chain)


def create_attention_step(layer: Call, query: Size, value: Size, key: Size) -> Step:
    """Return the step for a `MultiHeadAttention` whose inputs have these feature counts."""
    layer.ignore("seed")
    arguments = [query, layer.get_code("num_heads"), layer.get_code("key_dim")]
    if (value, key) != (query, query):
        arguments.append(f"value_features={value}, key_features={key}")
    if layer.is_given("dropout"):
        arguments.append(f"dropout={layer.get_code('dropout')}")
    module = f"MultiHeadAttention({', '.join(map(str, arguments))})"
    if layer.is_keras_2:
        module = f"initialize_with_keras_2_fans({module})"
    return create_weighted_step(layer, module, {})


def _convert_time_distributed(layer: Call, chain: Chain) -> None:
    inner = get_wrapped_layer(layer)
    if inner.name in _LAST_AXIS_LAYERS:
        append_layer(inner, chain)
        return
    if inner.name == "BatchNormalization" and not layer.is_keras_2:
        raise UnconvertibleError("TimeDistributed gives each time step its own batch statistics")
    if chain.tensor.mask:
        raise UnconvertibleError(f"TimeDistributed passes a mask to {inner.name}")
    chain.move_channels(first=False)
    length, *shape = chain.tensor.shape
    step_chain = Chain(Tensor(tuple(shape)))
    append_layer(inner, step_chain)
    step_chain.move_channels(first=False)
    steps = step_chain.steps
    if any(step.initializers or step.defines_mask for step in steps):
        raise UnconvertibleError("TimeDistributed has a layer with an initializer or a mask")
    module = f"EachStep({', '.join(step.module for step in steps)})"
    step = Step(module, has_weights=any(step.has_weights for step in steps))
    chain.append(step, [length, *step_chain.tensor.shape])


CONVERTERS: dict[str, Converter] = {
    **dense.CONVERTERS,
    **elementwise.CONVERTERS,
    **recurrent.CONVERTERS,
    **reshaping.CONVERTERS,
    **spatial.CONVERTERS,
    "TimeDistributed": _convert_time_distributed,
}
