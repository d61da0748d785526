"""Convert one use of a layer or a nested model to the modules of a `Chain`."""

from dataclasses import replace

import libcst as cst

from parity.conversion.calls import KerasCall, find_construction, open_call
from parity.conversion.rewriter import Rewriter
from parity.core.errors import UnconvertibleError
from parity.equivalents.converters import append_layer
from parity.equivalents.converters.interface import Chain, Step, Tensor, format_call
from parity.equivalents.converters.reshaping import match_live_shape
from parity.equivalents.observed import LiveShape
from parity.equivalents.sizes import Size
from parity.protocol.script_trace import ModelRecord

LOGITS_COMMENT = "# The model returns logits. The loss and predict() apply the {}."
INPUT_PARAMETERS = ("input_shape", "shape", "batch_input_shape", "batch_shape", "input_dim")


def convert_layer(rewriter: Rewriter, node: cst.BaseExpression, chain: Chain) -> None:
    """Append the layer or model `node` to `chain`. A layer without a converter is left out."""
    if rewriter.source.has_kind(node, "model"):
        _append_nested_model(rewriter, node, chain)
        return
    call = find_construction(rewriter, node)
    tensor, step_count = chain.tensor, len(chain.steps)
    try:
        with open_call(rewriter, call) as layer:
            layer.ignore(*INPUT_PARAMETERS)
            if layer.is_literal("trainable"):  # A layer with weights reads it again.
                layer.ignore("trainable")
            append_layer(layer, chain)
        if layer.name in rewriter.source.trace.mask_dropping_layers:
            chain.tensor = replace(chain.tensor, mask=None)
    except UnconvertibleError as error:
        shapes = rewriter.source.trace.layer_shapes.get(rewriter.source.get_site(call))
        if shapes is None:
            raise
        rewriter.pending.append(rewriter.mark_unconverted(call, str(error)))
        del chain.steps[step_count:]
        shape = match_live_shape(tensor.shape, *shapes)
        chain.tensor = Tensor(tuple(shape), tensor.is_channels_first and len(shape) > 1)


def remove_final_activation(chain: Chain) -> None:
    """Remove the softmax or sigmoid that ends `chain`, as the loss takes the logits."""
    if chain.steps and chain.steps[-1].activation in ("softmax", "sigmoid"):
        del chain.steps[-1]
    else:
        raise UnconvertibleError("the loss needs a final sigmoid, or a softmax over the last axis")


def format_module(rewriter: Rewriter, step: Step) -> str:
    """Return the code that constructs the module of `step`, with any initializers of its own."""
    rewriter.plan.keeps_initial_weights |= bool(step.initializers)
    return (
        format_call("initialize", step.module, step.initializers)
        if step.initializers
        else step.module
    )


def format_completion(rewriter: Rewriter, model: str) -> str:
    """Return the expression that initializes the built `model`, and moves it to the device."""
    keeps_weights = rewriter.plan.keeps_initial_weights
    function = "initialize_new_layers" if keeps_weights else "torch_side.init_like_keras"
    return f"{function}({model}).to(DEVICE)"


def read_input_shape(layer: KerasCall) -> tuple[Size, ...] | None:
    """Return the shape that an `Input` or a model's first layer declares, if it does."""
    for parameter in filter(layer.is_given, INPUT_PARAMETERS):
        if parameter != "input_dim" or layer.name != "Embedding":
            return layer.get_sizes(parameter)[parameter.startswith("batch") :]
    return None


def to_sizes(shape: LiveShape) -> tuple[Size, ...]:
    return tuple(map(Size.from_live, shape))


def list_records(rewriter: Rewriter, node: cst.BaseExpression) -> list[ModelRecord]:
    """Return the distinct built models that the expression `node` had as its value."""
    origins = {value.origin for value in rewriter.source.list_values(node)}
    records = (
        item for item in rewriter.source.trace.models if item.origin in origins and item.inputs
    )
    return list({record.shapes: record for record in records}.values())


def _append_nested_model(rewriter: Rewriter, node: cst.BaseExpression, chain: Chain) -> None:
    records = list_records(rewriter, node)
    if len(records) != 1 or len(records[0].outputs) != 1:
        raise UnconvertibleError("the nested model has no single output shape")
    if chain.tensor.mask:
        raise UnconvertibleError("the input of the nested model has a mask")
    if any(rewriter.plan.recipes.get_logit_activations(records[0])):
        raise UnconvertibleError("the nested model is also trained by itself, on its logits")
    rewriter.plan.keeps_initial_weights = True  # Its weights may be trained already.
    chain.move_channels(first=False)
    chain.append(Step(rewriter.get_code(node)), to_sizes(records[0].outputs[0].shape))
