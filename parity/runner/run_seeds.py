"""Give a real run its own randomness during each training, and keep the script's outside it."""

import gc
import itertools
import random
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import numpy as np

from parity.core.patching import intercept_calls, patched
from parity.runner.randomness import NumpyRandomTracker


class RunSeeds(NumpyRandomTracker):
    """Reseeds the generators of NumPy and `random`. The sides add their framework's generators."""

    def __init__(self) -> None:
        self.run_seed = 0
        self.is_training = False
        self._counter = itertools.count()
        super().__init__()
        intercept_calls(random, "seed", self._seed_python)

    def derive_seed(self, *values: object) -> int:
        """Return a 31-bit seed that depends only on `run_seed` and the `repr` of `values`."""
        return zlib.crc32(repr((self.run_seed, values)).encode()) >> 1

    def draw_seed(self) -> int:
        """Return the next seed of a sequence that depends only on `run_seed`."""
        return self.derive_seed("sequence", next(self._counter))

    def replace_seed(self, seed: Any) -> Any:
        """Return the seed to use where the script passes `seed`."""
        if self.is_training and isinstance(seed, int | np.integer | list | tuple):
            return self.derive_seed(np.asarray(seed).tolist())
        return seed

    @contextmanager
    def reseed_generators(self) -> Iterator[None]:
        """Reseed all generators for a training, and then restore them for the next split."""
        gc.unfreeze()  # `get_objects` omits frozen objects.
        objects = gc.get_objects()
        python: list[Any] = [item for item in objects if type(item) is random.Random]
        numpy = [item for item in objects if issubclass(type(item), np.random.BitGenerator)]
        del objects
        python_states = [generator.getstate() for generator in python]
        numpy_states = [generator.state for generator in numpy]
        salt = self.draw_seed()
        for generator in python:
            generator.seed(self.derive_seed(salt, generator.random()))
        for generator in numpy:
            generator.state = type(generator)(self.derive_seed(salt, generator.random_raw())).state
        with patched(self, is_training=True, _seeds=itertools.count(salt)):
            yield
        for generator, state in zip(python, python_states, strict=True):
            generator.setstate(state)
        for generator, state in zip(numpy, numpy_states, strict=True):
            generator.state = state

    def _resolve_seed(self, seed: Any) -> Any:
        return self.replace_seed(super()._resolve_seed(seed))

    def _seed_python(self, original: Any, a: Any = None, version: int = 2) -> None:
        original(self.replace_seed(a), version)


def has_caller(
    frame: FrameType | None, classes: tuple[type, ...], modules: Collection[str]
) -> bool:
    """Return whether `frame` or a caller runs a method of `classes`, or code of `modules`."""
    while frame:
        is_method = frame.f_code.co_varnames[:1] == ("self",)
        if is_method and issubclass(type(frame.f_locals.get("self")), classes):
            return True
        if frame.f_globals.get("__name__") in modules:
            return True
        frame = frame.f_back
    return False
