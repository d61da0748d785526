"""The records of a script's random number usage before its training."""

from typing import NamedTuple

from parity.core.arrays import Array
from parity.protocol.torch_records import SourceLocation


class Permutation(NamedTuple):
    """A random permutation that a script generated, as `shuffle` and `train_test_split` do."""

    indices: Array
    location: SourceLocation
    is_reproducible: bool
    """Whether a seeded NumPy generator produced `indices`, so the other script could too."""


class NumpyRandomUsage(NamedTuple):
    """Whether a script used NumPy's generators before training, and whether any was unseeded."""

    is_used: bool = False
    is_unseeded: bool = False
    permutations: tuple[Permutation, ...] = ()
    """The longest permutations from NumPy, `random` and torch, in call order."""
