"""Rules for normalization layers. The default epsilon is 1e-3 in Keras and 1e-5 in torch."""

import numpy as np

from parity.equivalents.descriptions import LayerCall, TorchModule
from parity.equivalents.initializers import ONES, ZEROS, Initializer
from parity.equivalents.layers.rule import LayerRule, Option

_AFFINE_ROLES = {"gamma": "weight", "beta": "bias"}
_EPSILON = Option("eps", "epsilon", "normalization-epsilon", latent=True, defaults=(1e-3, 1e-5))
DEFAULT_FRACTIONS = 0.01, 0.1
"""The default weight of one batch in the running statistics, in Keras and in torch."""


def uses_batch_statistics(call: LayerCall) -> bool:
    """Return whether `call` uses batch statistics. A frozen layer uses moving statistics."""
    return call.training and bool(call.config["trainable"])


def estimate_summation_error(call: LayerCall) -> float:
    """Return the float32 error bound of the per-channel sums in a batch normalization `call`."""
    if call.kind != "BatchNormalization" or call.input is None or not uses_batch_statistics(call):
        return 0.0
    axis = call.config["axis"]
    channels = call.input.shape[axis if isinstance(axis, int) else axis[0]]
    return call.input.size / int(channels) * 2**-25


def estimate_cancellation_error(call: LayerCall) -> float:
    """Return the error in `call` due to Keras scaling low-variance inputs before centering."""
    if call.kind != "BatchNormalization" or call.input is None or not uses_batch_statistics(call):
        return 0.0
    channels = np.moveaxis(call.input, np.ravel(call.config["axis"])[0], 0)
    rows = channels.reshape(len(channels), -1).astype(float)
    stds = np.sqrt(rows.var(1) + call.config["epsilon"])
    return float((np.abs(rows.mean(1)) / stds).max()) * 2**-23


def _get_batch_norm_initializers(module: TorchModule) -> dict[str, Initializer]:
    if module.is_duck_typed:  # Its `weight` need not be Keras's `gamma`.
        return {}
    return {"weight": ONES, "bias": ZEROS, "running_mean": ZEROS, "running_var": ONES}


BATCH_NORMALIZATION = LayerRule(
    keras=("BatchNormalization",),
    torch=("BatchNorm1d", "BatchNorm2d", "BatchNorm3d", "SyncBatchNorm"),
    weights={**_AFFINE_ROLES, "moving_mean": "running_mean", "moving_variance": "running_var"},
    initializers=_get_batch_norm_initializers,
    options=(
        _EPSILON,
        Option("epsilon", "epsilon", "normalization-epsilon", latent=True),  # In `torch_side`.
        Option("training", uses_batch_statistics, "frozen-normalization", latent=True),
    ),
    optional=("weight", "bias"),
)

RULES = (
    BATCH_NORMALIZATION,
    LayerRule(
        keras=("LayerNormalization",),
        torch=("LayerNorm",),
        weights=_AFFINE_ROLES,
        initializers=lambda module: {"weight": ONES, "bias": ZEROS},
        options=(_EPSILON,),
        optional=("weight", "bias"),
    ),
    LayerRule(
        keras=("GroupNormalization",),
        torch=("GroupNorm",),
        weights=_AFFINE_ROLES,
        initializers=lambda module: {"weight": ONES, "bias": ZEROS},
        options=(_EPSILON, Option("num_groups", "groups")),
        optional=("weight", "bias"),
    ),
    LayerRule(
        keras=("RMSNormalization",),
        torch=("RMSNorm",),
        weights={"scale": "weight"},
        initializers=lambda module: {"weight": ONES},
        options=(_EPSILON,),
    ),
)
