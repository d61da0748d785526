"""Map each torch module to its Keras layers, and each Keras weight to its torch tensor."""

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from parity.checks.matching.by_shape import find_weight_mappings
from parity.checks.matching.choices import Choices
from parity.checks.matching.layouts import Layout, align, find_next_shape, find_spatial_shape
from parity.checks.matching.pair import Pair
from parity.core.arrays import Array, unflatten
from parity.core.distances import norm
from parity.equivalents.descriptions import LayerCall, TorchModule
from parity.equivalents.layers import RULES, find_keras_rule, has_keras_layer
from parity.equivalents.layers.rule import LayerRule
from parity.protocol.keras_records import KerasModel
from parity.protocol.torch_records import Tensors

_MAX_CANDIDATES = 8
_INT32_MIN_SIZE = 10_000_000
"""The weight entry count above which positions are stored as `int32`, to save memory."""
_MIN_CORRELATION = 0.5
"""The correlation above which two inputs count as outputs of the same layer."""


class _Rank(NamedTuple):
    """The match quality of a Keras layer for a module. Fields are in order of priority."""

    is_perfect: bool
    fits: bool
    has_same_input: bool
    has_related_input: bool


@dataclass(frozen=True)
class EquivalentForms:
    """Equivalent model representations to allow after the default pairing has failed."""

    modules_by_shape: frozenset[str] = frozenset()
    layers_by_shape: frozenset[str] = frozenset()
    """The layers to pair by shape, like `modules_by_shape`, although a rule covers them."""
    never_called: frozenset[str] = frozenset()
    """The modules whose weights the port may use without calling them."""
    reorders: bool = False
    """Whether the input features of a layer may be permuted."""
    swapped_halves: frozenset[str] = frozenset()
    """The layers whose two halves of output features are swapped in the port, as in a GLU."""


class Pairing:
    """The pairs of torch modules and Keras layers. A pair is added when its module first runs."""

    def __init__(
        self, keras: KerasModel, mapping: Mapping[str, str], forms: EquivalentForms
    ) -> None:
        self.forms = forms
        self._weights = keras.weights
        self._calls = keras.step.calls
        self._mapping = mapping
        self._template = keras.own_weights
        shapes = [weight.shape for weight in keras.weights]
        size = keras.own_weights.size
        self._positions = unflatten(np.arange(size, dtype=_select_index_dtype(size)), shapes)
        first_calls: dict[str, LayerCall] = {}
        for call in self._calls:
            if self.has_rule(call):
                first_calls.setdefault(call.name, call)
        self.unpaired = list(first_calls.values())
        self._input_norms = {call: _compute_norm(call.input) for call in self.unpaired}
        self.pairs: dict[str, Pair] = {}
        covered = {index for call in self.unpaired for index in call.weights.values()}
        self._free = {
            index: positions
            for index, positions in enumerate(self._positions)
            if index not in covered and not keras.weights[index].is_constant
        }
        """The positions of the weights that are still to be paired by shape."""

    def has_rule(self, call: LayerCall) -> bool:
        """Return whether a rule covers `call`. A subclass with additional weights has none."""
        if not call.weights or call.name in self.forms.layers_by_shape:
            return False
        has_extra_weights = any(role.startswith("weight_") for role in call.weights)
        return find_keras_rule(call.kind) is not None and not has_extra_weights

    def is_paired_by_shape(self, module: TorchModule) -> bool:
        return not has_keras_layer(module) or module.name in self.forms.modules_by_shape

    def add_by_shape(self, module: TorchModule, choices: Choices) -> Pair:
        pair = Pair(module, [], fits=True, is_by_shape=True)
        names = [weight.name for weight in self._weights]
        for role, shape in module.shapes.items():
            mappings = find_weight_mappings(shape, self._free, names)
            if not mappings:
                if role not in module.frozen:  # A frozen one may be a constant of the port's.
                    pair.fits = False
                continue
            mapping = choices.select(module.get_tensor_name(role), mappings)
            pair.positions[role] = np.ascontiguousarray(mapping.positions).reshape(shape)
            if mapping.positions.ndim > 1 or self.forms.layers_by_shape:
                pair.is_ambiguous = True
            for index in mapping.weights:
                del self._free[index]
        self.pairs[module.name] = pair
        return pair

    @property
    def unassigned_weights(self) -> list[str]:
        """The Keras weights not assigned to a module, except constants of custom layers."""
        by_shape = (call for call in self._calls if call.name in self.forms.layers_by_shape)
        needed = {index for call in by_shape for index in call.weights.values()}
        needed |= {index for index, weight in enumerate(self._weights) if weight.is_trained}
        return [self._weights[index].name for index in self._free if index in needed]

    def add(self, module: TorchModule, input: Array | None, choices: Choices) -> Pair:
        """Pair `module` with the Keras layer that best matches its kind, shapes and `input`."""
        pair = self._select_pair(module, input, choices)
        if pair.fits and pair.layers[0].name in self.forms.swapped_halves:
            pair.positions = {role: _swap_halves(array) for role, array in pair.positions.items()}
        # A port may view a dense layer's outputs as an image with its channels first.
        is_dense = pair.fits and module.kind == "Linear"
        shape = find_next_shape(self._calls, pair.layers[0]) if is_dense else None
        if shape:
            order = Layout((-1, 1), shape).get_feature_order()
            reordered = {role: array[order] for role, array in pair.positions.items()}
            options = {"as in Keras": pair.positions, "channels first": reordered}
            pair.positions = choices.select(f"outputs of {module.name}", options)
        pair.positions = {role: np.ascontiguousarray(x) for role, x in pair.positions.items()}
        self.pairs[module.name] = pair
        self.unpaired = [call for call in self.unpaired if call not in pair.layers]
        return pair

    @property
    def fitting_pairs(self) -> list[Pair]:
        return [pair for pair in self.pairs.values() if pair.fits]

    @property
    def is_complete(self) -> bool:
        """Whether every Keras layer and torch module that ran is paired, with matching shapes."""
        return (
            not self.unpaired
            and not self.unassigned_weights
            and len(self.fitting_pairs) == len(self.pairs)
        )

    def get_names(self) -> dict[str, str]:
        return {call.name: pair.module.name for pair in self.fitting_pairs for call in pair.layers}

    def to_torch(self, flat: Array, scale: float = 0) -> Tensors:
        """Convert `flat`, which has one value per Keras weight entry, to the port's tensors."""
        tensors: Tensors = {}
        for pair in self.fitting_pairs:
            tensors |= pair.to_torch(flat, scale)
        return tensors

    def convert_weights(self, flat: Array) -> Tensors:
        """Convert the Keras weights `flat` to port tensors. A scale that Keras lacks becomes 1."""
        return self.to_torch(flat, scale=1)

    def to_keras(self, tensors: Mapping[str, Array]) -> Array:
        """Convert `tensors` to a flat Keras array, with NaN for entries missing in `tensors`."""
        flat = np.full_like(self._template, np.nan)
        for pair in self.fitting_pairs:
            for role, positions in pair.positions.items():
                if pair.module.get_tensor_name(role) in tensors:
                    flat[positions] = tensors[pair.module.get_tensor_name(role)]
        return flat

    def create_sampler(self, sample: Array) -> Callable[[Mapping[str, Array]], Array]:
        """Return a fast equivalent of `to_keras(tensors)[sample]`. `sample` must be sorted."""
        is_sampled = np.zeros(self._template.shape, bool)
        is_sampled[sample] = True
        indices = {}
        for pair in self.fitting_pairs:
            for role, positions in pair.positions.items():
                entries = np.flatnonzero(is_sampled[positions])
                columns = np.searchsorted(sample, positions.take(entries))
                indices[pair.module.get_tensor_name(role)] = entries, columns

        def take_sample(tensors: Mapping[str, Array]) -> Array:
            values = np.full(len(sample), np.nan)
            for name in indices.keys() & tensors:
                entries, columns = indices[name]
                # With "clip", a tensor of one number gives that number for every entry.
                values[columns] = tensors[name].take(entries, mode="clip")
            return values

        return take_sample

    def get_weight_indices(self) -> dict[str, list[int]]:
        """Return the indices of the Keras weights in each of the port's tensors."""
        ends = np.cumsum([array.size for array in self._positions])
        indices = {}
        for pair in self.fitting_pairs:
            for role in pair.module.shapes:
                # Where one tensor holds several weights, each has whole rows or whole columns.
                rows = np.atleast_1d(pair.positions.get(role, np.empty((0, 1), int)))
                rows = rows.reshape(len(rows), rows.size // max(len(rows), 1))
                edges = np.concatenate([rows[:, :1].ravel(), rows[:1].ravel()])
                owners = np.searchsorted(ends, edges, side="right")
                indices[pair.module.get_tensor_name(role)] = list(dict.fromkeys(owners.tolist()))
        return indices

    def _select_pair(self, module: TorchModule, input: Array | None, choices: Choices) -> Pair:
        ranked = (self._rank_pair(module, first, input) for first in self._sort_unpaired(input))
        candidates = list(itertools.islice(filter(None, ranked), _MAX_CANDIDATES))
        if not candidates:
            return Pair(module, [])
        best = max(rank for rank, _ in candidates)
        pairs = [pair for rank, pair in candidates if rank == best]
        pairs.sort(key=lambda pair: self.unpaired.index(pair.layers[0]))
        if not best.is_perfect:
            return pairs[0]
        return choices.select(module.name, {pair.layers[0].name: pair for pair in pairs})

    def _sort_unpaired(self, input: Array | None) -> list[LayerCall]:
        """Return the unpaired layers, starting with layers whose input norm equals `input`'s."""
        input_norm = _compute_norm(input)

        def has_another_norm(call: LayerCall) -> bool:
            return not math.isclose(self._input_norms[call], input_norm, rel_tol=1e-3)

        return sorted(self.unpaired, key=has_another_norm)

    def _rank_pair(
        self, module: TorchModule, first: LayerCall, input: Array | None
    ) -> tuple[_Rank, Pair] | None:
        rule = RULES.get(module.kind or "")
        if rule is None or first.kind not in rule.keras or not self._is_allowed(module, first):
            return None
        layers = rule.layers(module, first, self.unpaired)
        if not layers:
            return None
        positions = [
            {role: self._positions[index] for role, index in call.weights.items()}
            for call in layers
        ]
        tensors = rule.arrange(rule, module, positions)
        fits = _has_matching_shapes(rule, module, tensors)
        alignment = align(
            first.input, input, find_spatial_shape(self._calls, first), self.forms.reorders
        )
        order = alignment.layout.get_feature_order() if alignment else None
        if fits and order is not None:
            tensors = _permute_inputs(module, tensors, order)
        same_input = alignment is not None and alignment.matches
        related = alignment is not None and alignment.correlation > _MIN_CORRELATION
        rank = _Rank(same_input and fits, fits, same_input, related)
        return rank, Pair(module, layers, tensors, fits)

    def _is_allowed(self, module: TorchModule, first: LayerCall) -> bool:
        """Return whether the user's `mapping` permits pairing `module` with the layer `first`."""
        owners = [owner for name, owner in self._mapping.items() if is_within(first.name, name)]
        is_mapped = bool(owners) or module.name in self._mapping.values()
        return not is_mapped or module.name in owners


def is_within(path: str, name: str) -> bool:
    """Return whether `name` identifies the layer at `path` or its parent attention layer."""
    return f"/{name}/" in f"/{path}/"


def _has_matching_shapes(rule: LayerRule, module: TorchModule, tensors: Tensors) -> bool:
    """Return whether `tensors` have the shapes of `module`, ignoring a bias on only one side."""
    for role in {*tensors, *module.shapes}:
        if role in tensors and role in module.shapes:
            if tensors[role].shape != module.shapes[role]:
                return False
        elif not rule.is_optional(role):
            return False
    return True


def _permute_inputs(module: TorchModule, tensors: Tensors, order: Array) -> Tensors:
    """Permute the input features of `tensors`, for another flattening or concatenation order."""
    if all(array.ndim == 1 for array in tensors.values()):
        return {role: x[order] if len(x) == len(order) else x for role, x in tensors.items()}
    axis = 0 if module.options.get("transposed") else 1
    reordered = dict(tensors)
    for role in tensors.keys() & ("weight", "weight_ih_l0", "weight_ih_l0_reverse"):
        if tensors[role].shape[axis] == len(order):
            reordered[role] = tensors[role].take(order, axis)
    return reordered


def _swap_halves(positions: Array) -> Array:
    """Swap the halves of axis 0, the output axis of `Linear` and convolution tensors."""
    return np.roll(positions, len(positions) // 2, axis=0)


def _select_index_dtype(size: int) -> type:
    """Return the index dtype for `size` entries: the faster `intp`, or `int32` to halve memory."""
    return np.int32 if _INT32_MIN_SIZE < size < 2**31 else np.intp


def _compute_norm(array: Array | None) -> float:
    return 0.0 if array is None else norm(array)
