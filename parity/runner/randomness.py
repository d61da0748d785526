"""Detect whether a script uses NumPy's random generators, and whether it seeds them."""

import itertools
import random
from multiprocessing.process import BaseProcess
from typing import Any

import numpy as np

from parity.core.patching import intercept_calls, patched
from parity.protocol.randomness import NumpyRandomUsage
from parity.runner import permutations

SEED = 20_011
"""The initial seed of both scripts, so equal code samples equal data. It is an unusual value."""


class NumpyRandomTracker:
    def __init__(self) -> None:
        self._usage = NumpyRandomUsage()
        self._log = permutations.PermutationLog()
        self._global_generator = permutations.replace_global_generator(self._log)
        permutations.intercept_library_shuffles(self._log, self._global_generator)
        self._seeds = itertools.count(SEED + 1)
        self._worker_numbers = itertools.count()
        np.random.seed(SEED)
        random.seed(SEED)  # Keras takes the seeds of its initial weights from it.
        self._start = _read_global_state()
        intercept_calls(np.random, "seed", self._seed_global_generator)
        intercept_calls(np.random, "default_rng", self._create_generator)
        # scikit-learn and pandas create a RandomState for each `random_state=`.
        intercept_calls(np.random, "RandomState", self._create_random_state)
        intercept_calls(BaseProcess, "start", self._start_process)

    def get_usage(self) -> NumpyRandomUsage:
        if _read_global_state() != self._start:
            self._record_usage(self._global_generator.is_seeded)
        return self._usage._replace(permutations=tuple(self._log.permutations))

    def _record_usage(self, is_seeded: bool) -> None:
        self._usage = NumpyRandomUsage(True, self._usage.is_unseeded or not is_seeded)

    def _seed_global_generator(self, original: Any, seed: Any = None) -> None:
        self.get_usage()
        self._global_generator.is_seeded = seed is not None
        original(self._resolve_seed(seed))
        self._start = _read_global_state()

    def _create_generator(self, original: Any, seed: Any = None) -> Any:
        generator = original(self._resolve_seed(seed))
        if generator is seed:
            self._record_usage(is_seeded=True)
            return generator
        return self._track_generator(permutations.RecordingGenerator(generator.bit_generator), seed)

    def _create_random_state(self, original: Any, seed: Any = None) -> Any:
        generator = permutations.RecordingRandomState(self._resolve_seed(seed))
        return self._track_generator(generator, seed)

    def _track_generator(self, generator: Any, seed: Any) -> Any:
        generator.log, generator.is_seeded = self._log, seed is not None
        self._record_usage(generator.is_seeded)
        return generator

    def _start_process(self, original: Any, process: BaseProcess) -> None:
        """Give each worker distinct seeds. Otherwise every epoch would repeat the same values."""
        worker_seeds = itertools.count(hash((SEED, next(self._worker_numbers))) % 2**31)
        with patched(self, _seeds=worker_seeds):
            original(process)

    def _resolve_seed(self, seed: Any) -> Any:
        return next(self._seeds) if seed is None else seed


def _read_global_state() -> tuple[bytes, int]:
    state: Any = np.random.get_state()
    return state[1].tobytes(), state[2]
