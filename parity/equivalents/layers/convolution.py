"""Rules for convolutions. Keras kernels are (..., in, out), and torch kernels (out, in, ...).

A separable convolution counts as two layers: a depthwise and a pointwise convolution.
"""

import math
from collections.abc import Sequence

import numpy as np

from parity.equivalents.descriptions import LayerCall, TorchModule
from parity.equivalents.initializers import ZEROS, Initializer, glorot_uniform
from parity.equivalents.layers.rule import LayerRule, Option, Padding, Tensors, rename_weights


def _arrange_weights(rule: LayerRule, module: TorchModule, layers: Sequence[Tensors]) -> Tensors:
    tensors = rename_weights(rule, module, layers)
    kernel = tensors["weight"]
    if _is_depthwise(module):  # Keras has (channels, multiplier), and torch one axis for both.
        kernel = kernel.reshape(*kernel.shape[:-2], 1, -1)
    tensors["weight"] = np.moveaxis(kernel, (-1, -2), (0, 1))
    return tensors


def _is_depthwise(module: TorchModule) -> bool:
    return not module.options["transposed"] and module.shapes["weight"][1] == 1


def _get_initializers(module: TorchModule) -> dict[str, Initializer]:
    if "weight" not in module.shapes:
        return {"bias": ZEROS}
    outputs, inputs, *window = module.shapes["weight"]
    if _is_depthwise(module):
        inputs = module.options["groups"]
        outputs //= inputs
    kernel = glorot_uniform(math.prod(window) * inputs, math.prod(window) * outputs)
    return {"weight": kernel, "bias": ZEROS}


def get_spatial_axes(call: LayerCall, rank: int) -> tuple[int, ...]:
    first = 2 if call.config.get("data_format") == "channels_first" else 1
    return tuple(range(first, first + rank - 2))


def compute_same_padding(length: int, span: int, stride: int) -> tuple[int, int]:
    """Return Keras's "same" padding as (before, after). For an odd total, after is larger."""
    total = max((math.ceil(length / stride) - 1) * stride + span - length, 0)
    return total // 2, total - total // 2


def to_pad_argument(zeros: Sequence[tuple[int, int]]) -> tuple[int, ...]:
    """Flatten `zeros` for `F.pad`, which takes the last axis first."""
    return tuple(amount for ends in reversed(zeros) for amount in ends)


def _get_spatial_shape(call: LayerCall, shape: Sequence[int]) -> list[int]:
    lengths = [shape[axis] for axis in get_spatial_axes(call, len(shape))]
    return lengths[-len(call.config["kernel_size"]) :]  # `TimeDistributed` adds a leading axis.


def _compute_axis_padding(call: LayerCall, axis: int, length: int) -> tuple[int, int]:
    config = call.config
    stride = config["strides"][axis]
    span = (config["kernel_size"][axis] - 1) * config["dilation_rate"][axis] + 1
    if config["padding"] == "causal":
        return span - 1, 0
    if config["padding"] == "valid":
        return 0, 0
    return compute_same_padding(length, span, stride)


def _build_padding(call: LayerCall) -> Padding:
    assert call.input is not None
    lengths = _get_spatial_shape(call, call.input.shape)
    zeros = [_compute_axis_padding(call, axis, length) for axis, length in enumerate(lengths)]
    pad = to_pad_argument(zeros)
    code = f"padding=0, and call F.pad(x, {pad}) before it"
    if all(before == after for before, after in zeros):
        code = f"padding={tuple(before for before, _ in zeros)}"
    return Padding(
        attributes={"padding": 0, "padding_mode": "zeros"},
        keras_behaviour=f"adds {zeros} zeros, before and after on each axis",
        code=code,
        pad=pad,
    )


def _build_cropping(call: LayerCall) -> Padding:
    assert call.output is not None
    config = call.config
    crop = []
    for axis, length in enumerate(_get_spatial_shape(call, call.output.shape)):
        overhang = max(config["kernel_size"][axis] - config["strides"][axis], 0)
        start = overhang // 2 if config["padding"] == "same" else 0
        crop.append(slice(start, start + length))
    kept = ", ".join(f"{part.start}:{part.stop}" for part in crop)
    return Padding(
        attributes={"padding": (0,) * len(crop), "output_padding": (0,) * len(crop)},
        keras_behaviour="crops the full output differently",
        code=f"padding=0 and output_padding=0, and keep output[..., {kept}]",
        crop=tuple(crop),
    )


_OPTIONS = Option("stride", "strides", "stride"), Option("dilation", "dilation_rate", "dilation")

RULES = (
    LayerRule(
        keras=("Conv1D", "Conv2D", "Conv3D", "DepthwiseConv1D", "DepthwiseConv2D"),
        torch=("Conv1d", "Conv2d", "Conv3d"),
        weights={"kernel": "weight", "depthwise_kernel": "weight", "pointwise_kernel": "weight"},
        initializers=_get_initializers,
        options=_OPTIONS,
        arrange=_arrange_weights,
        padding=_build_padding,
    ),
    LayerRule(
        keras=("Conv1DTranspose", "Conv2DTranspose", "Conv3DTranspose"),
        torch=("ConvTranspose1d", "ConvTranspose2d", "ConvTranspose3d"),
        weights={"kernel": "weight"},
        initializers=_get_initializers,
        options=_OPTIONS,
        arrange=_arrange_weights,
        padding=_build_cropping,
    ),
)
