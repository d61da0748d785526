"""Keras's dropout and noise layers, and their counterparts in torch."""

from typing import NamedTuple

from parity.equivalents.descriptions import LayerCall
from parity.equivalents.layers.recurrent import (
    has_dropout_per_step,
    is_bidirectional,
    uses_keras_2_fused_kernel,
)

RECURRENT_RATES = ("dropout", "recurrent_dropout")
"""The dropout options of a recurrent layer, in the order in which it samples their masks."""


class NoiseRule(NamedTuple):
    option: str
    """The name of the layer argument that sets the rate or standard deviation."""
    effect: str
    torch_function: str | None
    code: str
    """The equivalent torch code, with `{0}` as the placeholder for the strength."""


_DROPOUT = NoiseRule("rate", "drops single values", "dropout", "nn.Dropout({0:g})")
_PER_SEQUENCE = NoiseRule(
    "dropout",
    "drops the same inputs in every time step",
    "dropout",
    "x * F.dropout(torch.ones_like(x[:, :1]), {0:g}, self.training)",
)
NOISE_LAYERS = {
    "Dropout": _DROPOUT,
    "SpatialDropout1D": NoiseRule("rate", "drops channels", "dropout1d", "nn.Dropout1d({0:g})"),
    "SpatialDropout2D": NoiseRule("rate", "drops channels", "dropout2d", "nn.Dropout2d({0:g})"),
    "SpatialDropout3D": NoiseRule("rate", "drops channels", "dropout3d", "nn.Dropout3d({0:g})"),
    "AlphaDropout": NoiseRule(
        "rate", "sets values to SELU's floor", "alpha_dropout", "nn.AlphaDropout({0:g})"
    ),
    "GaussianDropout": NoiseRule(
        "rate",
        "multiplies by Gaussian noise",
        None,
        "x * (1 + self.training * ({0:g} / (1 - {0:g})) ** 0.5 * torch.randn_like(x))",
    ),
    "GaussianNoise": NoiseRule(
        "stddev", "adds Gaussian noise", None, "x + self.training * {0:g} * torch.randn_like(x)"
    ),
    "Attention": _DROPOUT._replace(option="dropout"),
    "AdditiveAttention": _DROPOUT._replace(option="dropout"),
    "LSTM": _PER_SEQUENCE,
    "GRU": _PER_SEQUENCE,
    "SimpleRNN": _PER_SEQUENCE,
}


def get_noise_rule(call: LayerCall) -> NoiseRule | None:
    if has_dropout_per_step(call):
        return _DROPOUT._replace(option="dropout")
    noise_shape = call.config.get("noise_shape")
    if call.kind != "Dropout" or not noise_shape:
        return NOISE_LAYERS.get(call.kind)
    # Stochastic depth is the usual case: one random value per sample.
    sizes = (str(size or f"x.shape[{axis}]") for axis, size in enumerate(noise_shape))
    code = f"x * F.dropout(x.new_ones({', '.join(sizes)}), {{0:g}}, self.training)"
    return NoiseRule("rate", f"has noise_shape={tuple(noise_shape)}", None, code)


def get_mask_option(call: LayerCall, index: int, mask_count: int) -> str | None:
    """Return the option for which the recurrent `call` sampled mask `index` of `mask_count`.

    Return `None` for an unused mask: Keras 2 samples one for each gate, and may use only the first.
    """
    config = call.config
    options = [option for option in RECURRENT_RATES if config.get(option)]
    if not options:
        return None
    masks_per_direction = max(mask_count // (2 if is_bidirectional(call) else 1), 1)
    index %= masks_per_direction
    has_gate_masks = config.get("implementation") == 1 and not uses_keras_2_fused_kernel(call)
    if index and config.get("is_keras_2") and options == ["dropout"] and not has_gate_masks:
        return None
    return options[index * len(options) // masks_per_direction]


def get_noise_strength(call: LayerCall) -> float:
    """Return the rate or standard deviation of `call`, or 0 if `call` applies no noise."""
    rule = NOISE_LAYERS.get(call.kind)
    if rule is None or not call.training:
        return 0.0
    return float(call.config.get(rule.option) or 0)
