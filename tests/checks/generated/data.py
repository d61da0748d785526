"""Synthetic inputs and targets, learnable because both derive from `FACTORS` latent factors."""

import math

import numpy as np

FACTORS = 4
VOCABULARY = 20


class DataGenerator:
    def __init__(self, seed, samples):
        self.rng = np.random.default_rng(seed)
        self.factors = self.rng.normal(size=(samples, FACTORS))

    def generate_values(self, shape):
        """Return float inputs of `shape`, with a channel offset that global pooling preserves."""
        signal = self._project_factors(math.prod(shape), noise=0.3).reshape(-1, *shape)
        offset = self._project_factors(shape[-1], noise=0).reshape(
            -1, *[1] * (len(shape) - 1), shape[-1]
        )
        return (0.7 * (signal + offset)).astype("float32")

    def generate_tokens(self, length):
        logits = 2 * self._project_factors(VOCABULARY, noise=0)[:, None]
        return (logits + self.rng.gumbel(size=(len(logits), length, VOCABULARY))).argmax(-1)

    def generate_regression_targets(self, width):
        return self._project_factors(width, noise=0.2).astype("float32")

    def generate_binary_targets(self, width):
        return (self._project_factors(width, noise=0.2) > 0).astype("float32")

    def generate_class_labels(self, count):
        return self._project_factors(count, noise=0.2).argmax(-1)

    def _project_factors(self, width, noise):
        mixed = self.factors @ self.rng.normal(size=(FACTORS, width)) / math.sqrt(FACTORS)
        return mixed + noise * self.rng.normal(size=mixed.shape)
