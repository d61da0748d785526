"""The finished calls of `fit`. This module does not import Keras."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from parity.core.digests import compute_digest


@dataclass
class FinishedFit:
    optimizer: Any
    callbacks: Any
    skipped_callbacks: Any
    """The callbacks whose effect on later trainings the check did not reproduce."""
    is_compared: bool
    is_reloaded: bool = False
    """Whether the script then loaded a checkpoint, which also holds an optimizer state."""


@dataclass
class FitLog:
    """Identifies trained weights by value, which also follows them through copies and files."""

    fits: list[FinishedFit] = field(default_factory=list)
    _trained_digests: set[str] = field(default_factory=set)

    def add_fit(self, fit: FinishedFit, initial: list[str], model: Any) -> None:
        """Add `fit`, which started from the weights whose digests are `initial`."""
        self.fits.append(fit)
        self._trained_digests |= set(hash_weights(model)).difference(initial)

    def find_trained_weights(self, model: Any) -> frozenset[int]:
        """Return the indices of the weights of `model` that an earlier `fit` has trained."""
        digests = hash_weights(model) if self.fits else []
        return frozenset(i for i, digest in enumerate(digests) if digest in self._trained_digests)


def hash_weights(model: Any) -> list[str]:
    weights = model.weights if model.built else []
    return [compute_digest([np.asarray(weight.numpy())]) for weight in weights]
