"""Pair each random op of the port with a random op of Keras."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from parity.checks.matching.choices import Choices
from parity.checks.matching.layouts import SAME, Layout, align, find_spatial_shape, generate_layouts
from parity.core.arrays import Array
from parity.equivalents.descriptions import LayerCall
from parity.equivalents.dropouts import get_mask_option, get_noise_strength
from parity.protocol.keras_records import KerasRandomOp, KerasStep, find_source_layer
from parity.protocol.torch_records import SharedRandomSample, TorchRandomOp

_MARGIN = 1e-6


@dataclass(frozen=True)
class RandomOpPair:
    """A random op of the port, and the Keras op whose values it receives."""

    torch: TorchRandomOp
    site: str | None = None
    """The name of the Keras op; `None` if Keras has no values for this op."""
    layout: Layout = SAME
    mirrored: bool = False
    """Whether the port subtracts noise that Keras adds, or keeps the other side of a threshold."""
    keras_rate: float | None = None
    layer: LayerCall | None = None
    """The Keras dropout or noise layer with the same input as the torch op, or `None`."""
    is_internal: bool = False
    """Whether a recurrent module of `torch_side` runs the op. Its options determine such ops."""

    @property
    def key(self) -> str:
        return f"{self.site} {self.layout} {self.mirrored}"

    @property
    def is_dropout(self) -> bool:
        return self.torch.rate is not None

    @property
    def is_extra_dropout(self) -> bool:
        """Whether the op is a dropout of the user's that has no Keras op."""
        return self.is_dropout and self.site is None and not self.is_internal

    @property
    def has_other_rate(self) -> bool:
        if self.keras_rate is None or self.torch.rate is None:
            return False
        return not math.isclose(self.keras_rate, self.torch.rate, abs_tol=1e-6)

    def to_shared_sample(
        self, values: Array | None, op: TorchRandomOp
    ) -> SharedRandomSample | None:
        """Return the sample for the torch op `op`, given the Keras `values` at this site."""
        if values is None:
            return SharedRandomSample(None) if self.is_dropout else None
        if values.size != math.prod(op.shape):
            return None
        values = self.layout.apply(values, op.shape)
        if self.keras_rate is not None and not self.is_dropout:
            # A hand-written mask may round a number next to the threshold the other way.
            above = np.maximum(values, self.keras_rate + _MARGIN)
            below = np.minimum(values, self.keras_rate - _MARGIN)
            values = np.where(values >= self.keras_rate, above, below)
        if self.mirrored:
            values = -values if op.distribution == "normal" else 1 - values
        return SharedRandomSample(values, self.keras_rate if self.has_other_rate else None)


def find_recurrent_sites(step: KerasStep) -> set[str]:
    """Return the sites of recurrent dropout masks, which validation samples but does not use."""
    layers = {op.site: find_source_layer(step, op) for op in step.draws}
    return {site for site, layer in layers.items() if layer and layer.weights}


def is_sampled_in_loop(step: KerasStep, op: KerasRandomOp) -> bool:
    """Return whether `op` is in a recurrent layer's `tf.while_loop`, where it cannot be read."""
    layer = find_source_layer(step, op)
    return layer is not None and "recurrent_dropout" in layer.config and op.distribution == "other"


def find_mask_option(step: KerasStep, op: KerasRandomOp) -> str | None:
    """Return the dropout option of the recurrent layer that applies `op`, if one does."""
    layer = find_source_layer(step, op)
    if layer is None or "recurrent_dropout" not in layer.config:
        return None
    if is_sampled_in_loop(step, op):
        return "recurrent_dropout" if layer.config["recurrent_dropout"] else "dropout"
    masks = [
        other
        for other in step.draws
        if find_source_layer(step, other) is layer and not is_sampled_in_loop(step, other)
    ]
    return get_mask_option(layer, masks.index(op), len(masks))


def find_keras_rate(step: KerasStep, op: KerasRandomOp) -> float | None:
    """Return the rate or standard deviation with which a built-in layer applies `op`, if any."""
    layer = find_source_layer(step, op)
    if layer is None or not layer.training:
        return None
    if "recurrent_dropout" in layer.config:
        option = find_mask_option(step, op)
        return float(layer.config[option]) if option else None
    return get_noise_strength(layer) or None


class RandomOpPairing:
    """The pairs of random ops in one forward pass, one for each op that the port calls."""

    def __init__(self, step: KerasStep, choices: Choices, reorders: bool) -> None:
        self._reorders = reorders
        self._step = step
        self._choices = choices
        self.unpaired = {
            op.site: op
            for op in step.draws
            if find_source_layer(step, op) is None or find_keras_rate(step, op)
        }
        self.pairs: list[RandomOpPair] = []

    def add(self, op: TorchRandomOp, next_layer: int) -> SharedRandomSample | None:
        """Pair `op` with a Keras op, and return the random sample that `op` must use, if any.

        `next_layer` is the index of the first Keras call that the port has not yet run.
        """
        options = {option.key: option for option in self._list_options(op, next_layer)}
        pair = self._choices.select(f"draw {len(self.pairs)}", options)
        kept_input = None if op.input is None else op.input.copy()
        self.pairs.append(replace(pair, torch=op._replace(input=kept_input)))
        return self._take_sample(pair, op)

    def add_internal(
        self, op: TorchRandomOp, calls: Sequence[LayerCall]
    ) -> SharedRandomSample | None:
        """Pair `op` with the next mask of the recurrent layer in `calls`.

        A recurrent module of `torch_side` samples its masks in Keras's order.
        """
        masks = (
            keras
            for keras in self.unpaired.values()
            if find_source_layer(self._step, keras) in calls and self._can_share(keras, op)
        )
        site = next((keras.site for keras in masks), None)
        self.pairs.append(RandomOpPair(op._replace(input=None), site, is_internal=True))
        return self._take_sample(self.pairs[-1], op)

    def _take_sample(self, pair: RandomOpPair, op: TorchRandomOp) -> SharedRandomSample | None:
        values = self.unpaired.pop(pair.site).values if pair.site else None
        return pair.to_shared_sample(values, op)

    def _list_options(self, op: TorchRandomOp, next_layer: int) -> list[RandomOpPair]:
        same_input = list(self._find_same_input_pairs(op))
        if same_input:
            return [pair for pair in same_input if pair.site] or same_input[:1]
        due: list[RandomOpPair] = []
        later: list[RandomOpPair] = []
        for keras in self.unpaired.values():
            if self._can_share(keras, op):
                options = due if keras.position <= next_layer else later
                options += self._generate_pairs(keras, op)
        if op.rate is not None:  # An extra dropout may precede the one that Keras has.
            return [*due, RandomOpPair(op), *later]
        return [*due, *later] or [RandomOpPair(op)]

    def _find_same_input_pairs(self, op: TorchRandomOp) -> Iterator[RandomOpPair]:
        if op.input is None:
            return
        for keras in self.unpaired.values():
            layer = find_source_layer(self._step, keras)
            if layer is None or layer.input is None or layer.input.size != op.input.size:
                continue
            unflattened = find_spatial_shape(self._step.calls, layer)
            # Dropout before a ReLU is dropout after it.
            alignment = align(
                np.maximum(layer.input, 0), np.maximum(op.input, 0), unflattened, self._reorders
            )
            if alignment is None or not alignment.matches or not op.input.any():
                continue
            if self._can_share(keras, op):
                rate = find_keras_rate(self._step, keras)
                yield RandomOpPair(op, keras.site, alignment.layout, keras_rate=rate, layer=layer)
            else:
                yield RandomOpPair(op, layer=layer)

    def _can_share(self, keras: KerasRandomOp, op: TorchRandomOp) -> bool:
        if keras.distribution != op.distribution or keras.distribution == "other":
            return False
        if keras.values is None:
            return op.rate is not None
        return keras.values.size == math.prod(op.shape)

    def _generate_pairs(self, keras: KerasRandomOp, op: TorchRandomOp) -> Iterator[RandomOpPair]:
        layer = find_source_layer(self._step, keras)
        rate = find_keras_rate(self._step, keras) if keras.distribution == "uniform" else None
        candidates = [SAME]
        if keras.values is not None and keras.values.size > max(keras.values.shape, default=1):
            position = min(keras.position, len(self._step.calls) - 1)
            unflattened = find_spatial_shape(self._step.calls, self._step.calls[position])
            candidates = [*generate_layouts(keras.values.shape, op.shape, unflattened), SAME]
        # Two built-in dropouts both drop the values below their rate.
        may_be_mirrored = layer is None or op.rate is None
        for layout in dict.fromkeys(candidates):
            yield RandomOpPair(op, keras.site, layout, keras_rate=rate)
            if may_be_mirrored:
                yield RandomOpPair(op, keras.site, layout, mirrored=True, keras_rate=rate)
