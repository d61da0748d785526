"""Find the permutation of a loaded tensor that has Keras's values in another order."""

import itertools
from collections.abc import Iterator, Set
from functools import partial
from typing import NamedTuple

import numpy as np

from parity.checks import causes
from parity.checks.context import CheckContext
from parity.checks.findings import Cause, Finding, Terms
from parity.core.arrays import Array
from parity.protocol.torch_records import Tensors

_TOLERANCE = 1e-6


class _Permutation(NamedTuple):
    cause: Cause
    code: str
    """The torch expression that permutes a tensor named `weight`."""
    values: Array


def diagnose_layouts(
    context: CheckContext, tensors: Tensors, faulty_indices: Set[int]
) -> tuple[list[Finding], set[int]]:
    """Return findings for the permuted `tensors`, and the `faulty_indices` that they explain."""
    expected = context.pairing.convert_weights(context.keras.model.own_weights)
    by_tensor = context.pairing.get_weight_indices()
    fixes: dict[Cause, dict[str, str]] = {}
    unexplained: set[int] = set()
    for name, indices in by_tensor.items():
        if faulty_indices.isdisjoint(indices) or _is_equal(expected[name], tensors[name]):
            continue
        if permutation := _find_permutation(expected[name], tensors[name]):
            fixes.setdefault(permutation.cause, {})[name] = permutation.code
        else:
            unexplained.update(indices)
    findings = []
    explained: set[int] = set()
    for cause, codes in fixes.items():
        names = list(codes)
        location = context.forward.comparison.locations.get(names[0].rpartition(".")[0])
        findings.append(cause.report({}, location, partial(_format_fix, codes)).with_tensors(names))
        explained.update(index for name in names for index in by_tensor[name])
    return findings, explained - unexplained


def _find_permutation(expected: Array, actual: Array) -> _Permutation | None:
    if not _is_equal(np.sort(expected, axis=None), np.sort(actual, axis=None)):
        return None
    candidates = _generate_permutations(actual)
    return next((item for item in candidates if _is_equal(expected, item.values)), None)


def _generate_permutations(weight: Array) -> Iterator[_Permutation]:
    shape = weight.shape
    for axes in itertools.permutations(range(weight.ndim)):
        stored_shape = tuple(shape[axes.index(axis)] for axis in range(weight.ndim))
        code = f"weight.reshape{stored_shape}.permute{axes}"
        yield _Permutation(causes.WEIGHT_LAYOUT, code, weight.reshape(stored_shape).transpose(axes))
    if weight.ndim and len(weight) % 3 == 0:  # A GRU's first two gates are swapped in torch.
        update, reset, new = np.split(weight, 3)
        code = "weight.unflatten(0, (3, -1))[[1, 0, 2]].flatten(0, 1)"
        yield _Permutation(causes.WEIGHT_LAYOUT, code, np.concatenate([reset, update, new]))
    for axis, length in enumerate(shape[:2]):
        for count in (count for count in range(2, length) if length % count == 0):
            sizes = count, length // count
            unflattened = weight.reshape(*shape[:axis], *sizes, *shape[axis + 1 :])
            axes = axis, axis + 1
            code = f"weight.unflatten({axis}, {sizes}).transpose{axes}.flatten{axes}"
            values = unflattened.swapaxes(*axes).reshape(shape)
            yield _Permutation(causes.FLATTEN_ORDER, code, values)


def _is_equal(expected: Array, actual: Array) -> bool:
    return bool(np.allclose(expected, actual, rtol=_TOLERANCE, atol=0))


def _format_fix(codes: dict[str, str], terms: Terms) -> str:
    return "\n".join(
        f"weight = {terms['model']}.state_dict()[{name!r}]\nweight.copy_({code}.clone())"
        for name, code in codes.items()
    )
