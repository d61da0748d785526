"""Hash a model's weights, and identify their epoch by the digest."""

import hashlib
from collections.abc import Iterable, Sequence

import numpy as np

from parity.core.arrays import Array


def compute_digest(arrays: Iterable[Array]) -> str:
    hasher = hashlib.sha256()
    for array in arrays:
        hasher.update(f"{array.dtype.str}{array.shape}".encode())
        hasher.update(np.ascontiguousarray(array).data)
    return hasher.hexdigest()


def find_epoch_by_digest(final: str, by_epoch: Sequence[str], claimed: int | None) -> int | None:
    """Return the 1-based epoch whose digest in `by_epoch` equals `final`, or `None`.

    If several epochs match, return `claimed` if it matches, and otherwise the last match.
    """
    matching = [epoch for epoch, digest in enumerate(by_epoch, 1) if digest == final]
    return claimed if claimed in matching else max(matching, default=None)
