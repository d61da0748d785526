"""Find the model's preprocessing layers, which a port may apply in its data pipeline."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from keras_side.library import tf
from keras_side.probes.adapters import to_tensors
from keras_side.probes.layers import Leaf
from parity.core.arrays import Array
from parity.core.patching import patched
from parity.protocol.batches import Data, as_array, is_text, list_arrays, map_arrays
from parity.protocol.keras_records import Preprocessing

LOOKUPS = (
    "CategoryEncoding", "Discretization", "Hashing", "IntegerLookup", "StringLookup",
    "TextVectorization",
)  # fmt: skip
SCALINGS = ("Normalization", "Rescaling")


class _LayerCall(NamedTuple):
    leaf: Leaf
    input: Any
    output: Any


def find_preprocessings(model: Any, leaves: Sequence[Leaf], x: Data) -> Iterator[Preprocessing]:
    """Yield the preprocessing that a port may apply to `x`: lookups, then lookups and scalings."""
    leaves = [leaf for leaf in leaves if leaf.kind in (*LOOKUPS, *SCALINGS)]
    if not leaves:
        return
    calls = _trace_calls(model, leaves, x)
    seen: list[list[str]] = [[]]
    for kinds in (LOOKUPS, (*LOOKUPS, *SCALINGS)):
        usable = [call for call in calls if call.leaf.kind in kinds]
        chains = [_find_chain(array, usable) for array in list_arrays(x)]
        names = [call.leaf.name for chain in chains for call in chain]
        if names not in seen:
            seen.append(names)
            yield Preprocessing(names, partial(_apply_chains, chains))


def _trace_calls(model: Any, leaves: Sequence[Leaf], x: Data) -> list[_LayerCall]:
    calls = []

    def wrap_call(leaf: Leaf) -> Any:
        original = leaf.layer.call

        def call_and_record(inputs: Any, *args: Any, **kwargs: Any) -> Any:
            calls.append(_LayerCall(leaf, inputs, original(inputs, *args, **kwargs)))
            return calls[-1].output

        return call_and_record

    with ExitStack() as stack:
        for leaf in leaves:
            stack.enter_context(patched(leaf.layer, call=wrap_call(leaf)))
        model(to_tensors(x), training=False)
    return [call for call in calls if isinstance(call.input, tf.Tensor)]


def _find_chain(array: Array, calls: Sequence[_LayerCall]) -> list[_LayerCall]:
    """Return the consecutive `calls` that transform the input `array`."""
    chain = []
    for call in calls:
        actual = as_array(call.input.numpy())
        if actual.size != array.size or is_text(actual) != is_text(array):
            continue
        expected = array if is_text(array) else array.astype(actual.dtype)
        if np.array_equal(actual.ravel(), expected.ravel()):
            chain.append(call)
            array = as_array(call.output.numpy())
    return chain


def _apply_chains(chains: list[list[_LayerCall]], x: Data) -> Data:
    remaining = iter(chains)
    return map_arrays(lambda array: _apply_chain(array, next(remaining)), x)


def _apply_chain(array: Array, chain: list[_LayerCall]) -> Array:
    for call in chain:
        if array.ndim != call.input.ndim:
            array = array.reshape(len(array), *call.input.shape[1:])
        array = as_array(call.leaf.layer(tf.cast(to_tensors(array), call.input.dtype)).numpy())
    return array
