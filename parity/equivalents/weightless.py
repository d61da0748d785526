"""Map Keras pooling and upsampling layers to equivalent torch code."""

from collections.abc import Callable
from typing import Any

import numpy as np

from parity.equivalents.descriptions import LayerCall
from parity.equivalents.layers.convolution import (
    compute_same_padding,
    get_spatial_axes,
    to_pad_argument,
)

REDUCTIONS: dict[str, Callable[..., Any]] = {"mean": np.mean, "amax": np.max, "sum": np.sum}
"""Maps the name of each torch reduction to the equivalent NumPy function."""


def get_pooling_kind(call: LayerCall) -> str | None:
    """Return torch's prefix, "max" or "avg", for a pooling `call`, and otherwise `None`."""
    if "Pool" not in call.kind:
        return None
    return "max" if "Max" in call.kind else "avg"


def is_global_pooling(call: LayerCall) -> bool:
    return call.kind.startswith("Global") and "Pool" in call.kind


def is_upsampling(call: LayerCall) -> bool:
    return call.kind.startswith("UpSampling")


def get_pooled_axes(call: LayerCall) -> tuple[int, ...]:
    assert call.input is not None
    return get_spatial_axes(call, call.input.ndim)


def get_global_reduction(call: LayerCall) -> str:
    return "amax" if get_pooling_kind(call) == "max" else "mean"


def format_pooling_code(call: LayerCall) -> str:
    """Return the torch code equivalent to `call`, for a channels-first `x`."""
    assert call.input is not None
    config = call.config
    window = tuple(np.ravel(config["pool_size"]).tolist())
    strides = tuple(np.ravel(config["strides"]).tolist())
    lengths = [call.input.shape[axis] for axis in get_pooled_axes(call)]
    zeros = [(0, 0)] * len(window)
    if config["padding"] == "same":
        zeros = [compute_same_padding(*axis) for axis in zip(lengths, window, strides, strict=True)]
    kind = get_pooling_kind(call)

    def format_call(x: str, arguments: str = "") -> str:
        return f"F.{kind}_pool{len(window)}d({x}, {window}, {strides}{arguments})"

    pad = to_pad_argument(zeros)
    if not any(pad):
        return format_call("x")
    # Keras leaves the padding out of each maximum and each average.
    if all(before == after for before, after in zeros):
        padding = tuple(before for before, _ in zeros)
        if kind == "max":
            return format_call("x", f", {padding}")
        return format_call("x", f", {padding}, count_include_pad=False")
    if kind == "max":
        return format_call(f"F.pad(x, {pad}, value=-torch.inf)")
    averages = format_call(f"F.pad(x, {pad})")
    fractions = format_call(f"F.pad(torch.ones_like(x), {pad})")
    return f"{averages} / {fractions}"


def format_upsampling_code(call: LayerCall) -> str | None:
    """Return the torch code equivalent to `call` for a channels-first `x`, if there is any."""
    factors = tuple(np.ravel(call.config["size"]).tolist())
    mode = call.config.get("interpolation", "nearest")
    arguments = f"x, scale_factor={factors}, mode={mode!r}"
    if mode in ("nearest", "bilinear"):
        return f"F.interpolate({arguments})"
    # Only the antialiased kernel has TensorFlow's coefficient, -0.5. TensorFlow rounds each offset
    # to a multiple of 1 / 1024, which is exact only for a factor that is a power of 2.
    if mode == "bicubic" and all(factor.bit_count() == 1 for factor in factors):
        return f"F.interpolate({arguments}, antialias=True)"
    return None
