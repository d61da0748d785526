"""Keras-compatible weight initialization, and the layers that have a kernel and a bias."""

import math
from functools import partial

import keras
import numpy as np
from keras import layers
from torch import nn
from torch.nn import functional

from tests.checks.generated.chains import Call

# The standard deviation of a unit normal truncated at two standard deviations.
TRUNCATED_STDDEV = 0.87962566
INITIALIZERS = (
    *["glorot_uniform"] * 5,
    *["he_normal"] * 2,
    "glorot_normal",
    "he_uniform",
    "lecun_normal",
    "lecun_uniform",
    "random_normal",
)


def initialize_weight(context, weight, initializer, fan_in, fan_out):
    """Initialize `weight`. `fan_in` and `fan_out` are Keras's, which can differ from torch's."""
    family, distribution = initializer.split("_")
    variances = {
        "glorot": 2 / (fan_in + fan_out),
        "he": 2 / fan_in,
        "lecun": 1 / fan_in,
        "random": 0.05**2,
    }
    stddev = math.sqrt(variances[family])
    if family == "random":
        nn.init.normal_(weight, std=stddev)
    elif distribution == "uniform":
        nn.init.uniform_(weight, -math.sqrt(3) * stddev, math.sqrt(3) * stddev)
    else:
        untruncated_stddev = stddev / TRUNCATED_STDDEV
        nn.init.trunc_normal_(
            weight, std=untruncated_stddev, a=-2 * untruncated_stddev, b=2 * untruncated_stddev
        )

    if weight.numel() < 100:  # Too few values to distinguish standard deviations.
        return
    register_fault = partial(context.faults.register_setup_fault, "weights")
    register_fault("kernel twice as wide", lambda: nn.init.normal_(weight, std=2 * stddev))
    register_fault(
        "kernel from [0, limit]", lambda: nn.init.uniform_(weight, 0, math.sqrt(3) * stddev)
    )
    if stddev > 1.6 / math.sqrt(3 * weight[0].numel()):
        register_fault(
            "torch's default kernel", lambda: nn.init.kaiming_uniform_(weight, math.sqrt(5))
        )


def add_dense(chain, units, activation=None, head=False):
    context = chain.context
    chain.set_layout(channels_first=False)
    options = _choose_options(context, always_bias=head)
    layer = layers.Dense(units, activation=activation, **options)
    module = nn.Linear(chain.width, units, bias=options["use_bias"])
    order, chain.feature_order = chain.feature_order, slice(None)
    context.link_weight(module.weight, layer, "kernel", lambda kernel: kernel[order].T)
    _set_up_weights(context, layer, module, options, chain.width, units)
    if not head:
        context.faults.register_override(
            "gradients", "kernel frozen", module.weight, "requires_grad", False
        )
    chain.add(layer, module)


def add_convolution(chain, filters, activation=None, keep_size=False):
    context, rank = chain.context, chain.rank
    chain.set_layout(channels_first=True)
    size = context.choose(2, 3, 3, 3, 4, 5)
    stride, dilation = context.choose((1, 1), (1, 1), (1, 2), (2, 1))
    padding = context.choose("same", "valid", "causal" if rank == 1 else "same")
    dilated_size = dilation * (size - 1) + 1
    if keep_size or min(chain.shape[:-1]) < dilated_size + 4:
        stride, padding = 1, padding.replace("valid", "same")
    options = _choose_options(context)
    layer = getattr(layers, f"Conv{rank}D")(
        filters, size, stride, padding, dilation_rate=dilation, activation=activation, **options
    )
    module_padding = _resolve_padding(chain, padding, dilated_size, stride)
    module = getattr(nn, f"Conv{rank}d")(
        chain.width, filters, size, stride, module_padding, dilation, bias=options["use_bias"]
    )
    if module_padding:
        context.faults.register_override(
            "forward", "edges replicated", module, "padding_mode", "replicate"
        )
    context.link_weight(module.weight, layer, "kernel", _move_channels_first)
    _set_up_weights(context, layer, module, options, chain.width * size**rank, filters * size**rank)
    context.add_label(
        f"conv{rank}d({padding}{', strided' * (stride > 1)}{', dilated' * (dilation > 1)})"
    )
    chain.add(layer, module)


def add_depthwise(chain):
    context, rank, channels = chain.context, chain.rank, chain.width
    chain.set_layout(channels_first=True)
    multiplier, options = context.choose(1, 2), _choose_options(context)
    renamed = {name.replace("kernel", "depthwise"): value for name, value in options.items()}
    layer = getattr(layers, f"DepthwiseConv{rank}D")(
        3, padding="same", depth_multiplier=multiplier, **renamed
    )
    module = getattr(nn, f"Conv{rank}d")(
        channels, channels * multiplier, 3, padding=1, groups=channels, bias=options["use_bias"]
    )

    def convert_depthwise_kernel(kernel):
        return _move_channels_first(kernel.reshape(*kernel.shape[:-2], 1, -1))

    context.link_weight(module.weight, layer, "kernel", convert_depthwise_kernel)
    _set_up_weights(context, layer, module, options, channels * 3**rank, multiplier * 3**rank)
    context.add_label("depthwise")
    chain.add(layer, module)


def add_transposed(chain, filters):
    context, rank = chain.context, chain.rank
    chain.set_layout(channels_first=True)
    size, padding = context.choose((2, "valid"), (3, "valid"), (3, "same"), (4, "same"))
    options = _choose_options(context)
    layer = getattr(layers, f"Conv{rank}DTranspose")(filters, size, 2, padding, **options)
    module = getattr(nn, f"ConvTranspose{rank}d")(
        chain.width, filters, size, 2, padding=int(size == 4), bias=options["use_bias"]
    )
    context.link_weight(module.weight, layer, "kernel", _move_channels_first)
    # Keras stores this kernel as (..., out, in), but computes its fans as for (..., in, out).
    _set_up_weights(context, layer, module, options, filters * size**rank, chain.width * size**rank)
    context.add_label(f"transposed({padding})")
    chain.add(layer, module)
    if (size, padding) == (3, "same"):
        crop = Call(lambda x: x[(..., *[slice(-1)] * rank)])
        faulty_crop = Call(lambda x: x[(..., *[slice(1, None)] * rank)])
        context.faults.register_override(
            "forward", "cropped at the start", crop, "function", faulty_crop.function
        )
        chain.steps.append(crop)


def _resolve_padding(chain, padding, dilated_size, stride):
    """Return the module's `padding` argument. For asymmetric padding, add a step and return 0."""
    if padding == "valid":
        return 0
    sides = []
    for length in reversed(chain.shape[:-1]):
        total = max((math.ceil(length / stride) - 1) * stride + dilated_size - length, 0)
        sides += [dilated_size - 1, 0] if padding == "causal" else [total // 2, total - total // 2]
    if len(set(sides)) == 1:
        return chain.context.choose("same", sides[0]) if stride == 1 else sides[0]
    mirrored = tuple(sides[index ^ 1] for index in range(len(sides)))
    if chain.context.sample_bool(0.5):
        step = getattr(nn, f"ZeroPad{chain.rank}d")(tuple(sides))
        attribute, faulty_value = "padding", mirrored
    else:
        step = Call(partial(functional.pad, pad=tuple(sides)))
        attribute, faulty_value = "function", partial(functional.pad, pad=mirrored)
    if mirrored != tuple(sides):
        chain.context.faults.register_override(
            "forward", "padded on the other side", step, attribute, faulty_value
        )
    chain.steps.append(step)
    return 0


def _move_channels_first(kernel):
    return np.moveaxis(kernel, (-1, -2), (0, 1))


def _choose_options(context, always_bias=False):
    options = {
        "kernel_initializer": context.choose(*INITIALIZERS),
        "use_bias": always_bias or context.sample_bool(0.85),
        "bias_initializer": keras.initializers.Constant(0.1)
        if context.sample_bool(0.1)
        else "zeros",
    }
    if context.sample_bool(0.1):
        options["kernel_regularizer"] = context.choose(
            keras.regularizers.L2(0.01),
            keras.regularizers.L2(0.002),
            keras.regularizers.L1(0.002),
            keras.regularizers.L1L2(0.001, 0.005),
        )
    return options


def _set_up_weights(context, layer, module, options, fan_in, fan_out):
    initialize_weight(context, module.weight, options["kernel_initializer"], fan_in, fan_out)
    if module.bias is not None:
        nn.init.constant_(module.bias, getattr(options["bias_initializer"], "value", 0.0))
        context.link_weight(module.bias, layer, "bias")
        limit = 1 / math.sqrt(fan_in)
        context.faults.register_setup_fault(
            "weights", "torch's default bias", lambda: nn.init.uniform_(module.bias, -limit, limit)
        )
    if regularizer := options.get("kernel_regularizer"):
        l1, l2 = (float(getattr(regularizer, name, 0)) for name in ("l1", "l2"))
        context.penalties.append((module.weight, l1, l2))
        context.add_label("regularizer")
