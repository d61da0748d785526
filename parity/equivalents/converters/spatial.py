"""Convert convolutions, pooling, resampling and padding, which need the channels first."""

from collections.abc import Sequence
from typing import NamedTuple

from parity.core.errors import UnconvertibleError
from parity.equivalents.converters.dense import KERNEL_ROLES
from parity.equivalents.converters.elementwise import append_activation
from parity.equivalents.converters.interface import (
    Call,
    Chain,
    Converter,
    Step,
    format_call,
    get_option,
)
from parity.equivalents.converters.weights import create_weighted_step
from parity.equivalents.layers.convolution import to_pad_argument
from parity.equivalents.sizes import Size, format_sizes

_MIN_BLOCKED_CHANNELS = 16
"""Below this, oneDNN's strided 1x1 convolution of a channels-last tensor can crash on AVX2."""
_ONE = Size(1)


class _Window(NamedTuple):
    """The sliding window of a convolution or a pooling, along each spatial axis."""

    spans: Sequence[Size]
    strides: Sequence[Size]
    padding: str

    @property
    def is_strided(self) -> bool:
        return any(stride != _ONE for stride in self.strides)

    def compute_lengths(self, chain: Chain) -> list[Size]:
        axes = zip(chain.tensor.shape, self.spans, self.strides, strict=False)
        if self.padding == "valid":
            return [(length - span + stride) // stride for length, span, stride in axes]
        return [(length + stride - 1) // stride for length, _, stride in axes]

    def append_same_padding(self, chain: Chain, value: str | None = None) -> None:
        sizes = format_sizes(self.spans), format_sizes(self.strides)
        chain.append(Step(format_call("SamePadding", *sizes, value=value)))


def _prepare_input(layer: Call, chain: Chain) -> int:
    """Move the channels first, and return the number of spatial axes."""
    rank = int(next(filter(str.isdigit, layer.name)))
    if layer.get_value("data_format") not in (None, "channels_last"):
        raise UnconvertibleError("it has data_format='channels_first'")
    if chain.rank != rank + 1:
        raise UnconvertibleError(f"the input of {layer.name} has {chain.rank + 1} axes")
    chain.move_channels(first=True)
    return rank


def _append_convolution(
    layer: Call, chain: Chain, filters: Size, role: str, groups: object, bias: str | None
) -> None:
    rank = _prepare_input(layer, chain)
    kernel, dilations = layer.get_sizes("kernel_size", rank), layer.get_sizes("dilation_rate", rank)
    spans = [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)]
    window = _Window(spans, layer.get_sizes("strides", rank), layer.get_value("padding").lower())
    channels, lengths = chain.tensor.features, window.compute_lengths(chain)
    is_pointwise = all(size == _ONE for size in kernel)
    padding = None
    if is_pointwise:
        if window.is_strided and (channels.terms or channels.constant < _MIN_BLOCKED_CHANNELS):
            chain.append(Step("Contiguous()"))
    elif window.padding == "causal":
        chain.append(Step(f"nn.ZeroPad1d(({spans[0] - 1}, 0))"))
    elif window.padding == "same" and window.is_strided:
        window.append_same_padding(chain)
    elif window.padding == "same":
        padding = '"same"'
    module = format_call(
        f"nn.Conv{rank}d",
        channels,
        filters,
        layer.get_code("kernel_size"),
        stride=get_option(layer, "strides"),
        padding=padding,
        dilation=get_option(layer, "dilation_rate"),
        groups=groups,
        bias=bias,
    )
    roles = {role: "weight"} if bias == "False" else {role: "weight", "bias": "bias"}
    chain.append(create_weighted_step(layer, module, roles), (*lengths, filters))


def _convert_convolution(layer: Call, chain: Chain) -> None:
    groups, bias = get_option(layer, "groups"), get_option(layer, "use_bias")
    _append_convolution(layer, chain, layer.get_size("filters"), "kernel", groups, bias)
    append_activation(layer, chain)


def _convert_depthwise(layer: Call, chain: Chain) -> None:
    channels = chain.tensor.features
    filters = channels * layer.get_size("depth_multiplier")
    is_separable = layer.name.startswith("Separable")
    bias = get_option(layer, "use_bias")
    _append_convolution(
        layer, chain, filters, "depthwise", channels, "False" if is_separable else bias
    )
    if is_separable:
        outputs = layer.get_size("filters")
        module = format_call(f"nn.Conv{chain.rank - 1}d", filters, outputs, 1, bias=bias)
        step = create_weighted_step(layer, module, {"pointwise": "weight", "bias": "bias"})
        chain.append(step, (*chain.tensor.shape[:-1], outputs))
    append_activation(layer, chain)


def _get_integers(layer: Call, parameter: str, count: int) -> tuple[int, ...]:
    value = layer.get_value(parameter)
    return (value,) * count if isinstance(value, int) else tuple(value)


def _convert_transposed(layer: Call, chain: Chain) -> None:
    rank = _prepare_input(layer, chain)
    kernel, strides = (_get_integers(layer, name, rank) for name in ("kernel_size", "strides"))
    overhangs = [size - stride for size, stride in zip(kernel, strides, strict=True)]
    is_same = layer.get_value("padding").lower() == "same"
    cropped = [max(overhang, 0) * is_same for overhang in overhangs]
    extra = tuple(max(-overhang, 0) for overhang in overhangs)
    filters = layer.get_size("filters")
    module = format_call(
        f"nn.ConvTranspose{rank}d",
        chain.tensor.features,
        filters,
        kernel,
        stride=strides,
        padding=tuple(count // 2 for count in cropped) if max(cropped) > 1 else None,
        output_padding=extra if any(extra) else None,
        bias=get_option(layer, "use_bias"),
    )
    axes = zip(chain.tensor.shape, strides, overhangs, cropped, strict=False)
    lengths = [length * stride + max(over, 0) - crop for length, stride, over, crop in axes]
    chain.append(create_weighted_step(layer, module, KERNEL_ROLES), (*lengths, filters))
    if any(count % 2 for count in cropped):  # Keras crops the odd element at the end.
        crop = to_pad_argument([(0, -(count % 2)) for count in cropped])
        chain.append(Step(f"nn.ZeroPad{rank}d({crop})", lambda x: f"F.pad({x}, {crop})"))
    append_activation(layer, chain)


def _convert_pooling(layer: Call, chain: Chain) -> None:
    rank = _prepare_input(layer, chain)
    sizes = layer.get_sizes("pool_size", rank)
    strides = layer.get_sizes("strides", rank) if layer.is_given("strides") else sizes
    window = _Window(sizes, strides, layer.get_value("padding").lower())
    kind = "Max" if layer.name.startswith("Max") else "Avg"
    lengths = window.compute_lengths(chain)
    options: dict[str, object] = {"stride": get_option(layer, "strides")}
    if window.padding == "same" and sizes == strides and {*sizes} <= {_ONE, Size(2)}:
        options["ceil_mode"] = True
    elif window.padding == "same" and kind == "Max":
        window.append_same_padding(chain, "-torch.inf")
    elif window.padding == "same":
        if window.is_strided or any(size.terms or size.constant % 2 == 0 for size in sizes):
            raise UnconvertibleError("its average leaves out padding that is not symmetric")
        options |= {
            "padding": format_sizes(size // 2 for size in sizes),
            "count_include_pad": False,
        }
    arguments = layer.get_code("pool_size")
    step = Step(
        format_call(f"nn.{kind}Pool{rank}d", arguments, **options),
        lambda x: format_call(f"F.{kind.lower()}_pool{rank}d", x, arguments, **options),
    )
    chain.append(step, (*lengths, chain.tensor.features))


def _convert_global_pooling(layer: Call, chain: Chain) -> None:
    features, mask = chain.tensor.features, chain.tensor.mask
    is_max = "Max" in layer.name
    if mask and not is_max:
        chain.move_channels(first=False)
        chain.append(Step("MaskedMean()", reads_mask=mask), [features])
        return
    rank = int(layer.name[-2])
    first_axis = 2 if chain.tensor.is_channels_first else 1
    axes = tuple(range(first_axis, first_axis + rank))
    keeps_axes = bool(layer.get_value("keepdims"))
    reduction = "amax" if is_max else "mean"
    options = {"dim": axes if rank > 1 else axes[0], "keepdim": keeps_axes or None}
    step = Step(
        format_call("Max" if is_max else "Mean", **options),
        lambda x: format_call(f"{x}.{reduction}", **options),
    )
    chain.append(step, [*[_ONE] * rank * keeps_axes, features])


def _convert_upsampling(layer: Call, chain: Chain) -> None:
    rank = _prepare_input(layer, chain)
    mode = layer.get_value("interpolation") or "nearest"
    if mode not in ("nearest", "bilinear"):
        raise UnconvertibleError(f"interpolation={mode!r} has no converter")
    factors = layer.get_sizes("size", rank)
    options = {"scale_factor": layer.get_code("size"), "mode": f'"{mode}"'}
    step = Step(
        format_call("nn.Upsample", **options), lambda x: format_call("F.interpolate", x, **options)
    )
    lengths = [length * factor for length, factor in zip(chain.tensor.shape, factors, strict=False)]
    chain.append(step, (*lengths, chain.tensor.features))


def _convert_resizing(layer: Call, chain: Chain) -> None:
    if layer.get_value("interpolation") != "bilinear":
        raise UnconvertibleError("only bilinear resizing has a converter")
    chain.move_channels(first=True)
    size = layer.get_size("height"), layer.get_size("width")
    module = f'nn.Upsample(size={format_sizes(size)}, mode="bilinear")'
    chain.append(Step(module), (*size, chain.tensor.features))


def _convert_padding(layer: Call, chain: Chain) -> None:
    """Convert `ZeroPadding` or `Cropping`, which is a negative padding."""
    rank = _prepare_input(layer, chain)
    sign = -1 if layer.name.startswith("Cropping") else 1
    value = layer.get_value("cropping" if sign < 0 else "padding")
    per_axis = [value] * rank if rank == 1 or isinstance(value, int) else value
    ends = [(item, item) if isinstance(item, int) else item for item in per_axis]
    zeros = [(sign * before, sign * after) for before, after in ends]
    pad = to_pad_argument(zeros)
    lengths = [length + sum(pair) for length, pair in zip(chain.tensor.shape, zeros, strict=False)]
    step = Step(f"nn.ZeroPad{rank}d({pad})", lambda x: f"F.pad({x}, {pad})")
    chain.append(step, (*lengths, chain.tensor.features))


_FAMILIES: dict[str, Converter] = {
    "Conv{}D": _convert_convolution,
    "DepthwiseConv{}D": _convert_depthwise,
    "SeparableConv{}D": _convert_depthwise,
    "Conv{}DTranspose": _convert_transposed,
    "MaxPooling{}D": _convert_pooling,
    "AveragePooling{}D": _convert_pooling,
    "GlobalMaxPooling{}D": _convert_global_pooling,
    "GlobalAveragePooling{}D": _convert_global_pooling,
    "UpSampling{}D": _convert_upsampling,
    "ZeroPadding{}D": _convert_padding,
    "Cropping{}D": _convert_padding,
}
CONVERTERS: dict[str, Converter] = {
    name.format(rank): converter
    for name, converter in _FAMILIES.items()
    for rank in ((1, 2) if converter is _convert_depthwise else (1, 2, 3))
} | {"Resizing": _convert_resizing}
