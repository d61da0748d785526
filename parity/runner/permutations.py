"""Record the permutations that a script draws, as evidence of how it splits its samples.

Each is computed by repeating the call on indices, with a copy of the generator.
"""

import copy
import random
from collections.abc import Callable, Iterator, Sized
from functools import partial
from typing import Any

import numpy as np

from parity.core.arrays import Array
from parity.core.import_hooks import call_on_import
from parity.core.patching import intercept_calls
from parity.protocol.randomness import Permutation
from parity.runner.script import get_current_location

_MAX_PERMUTATION_COUNT = 4
_MAX_PERMUTATION_SIZE = 10_000_000


class PermutationLog:
    """Keeps the `_MAX_PERMUTATION_COUNT` longest permutations, in call order."""

    def __init__(self) -> None:
        self.permutations: list[Permutation] = []

    def record(self, size: int, draw: Callable[[], Any], is_reproducible: bool = False) -> None:
        """`draw` returns distinct indices below `size`. The other indices are appended to them."""
        if size > _MAX_PERMUTATION_SIZE:
            return
        sizes = [len(permutation.indices) for permutation in self.permutations]
        if len(sizes) == _MAX_PERMUTATION_COUNT:
            if size <= min(sizes):
                return
            del self.permutations[sizes.index(min(sizes))]
        drawn = np.asarray(draw(), np.intp).ravel()
        indices = np.concatenate([drawn, np.setdiff1d(np.arange(size), drawn)])
        self.permutations.append(Permutation(indices, get_current_location(), is_reproducible))


class _ShuffleRecorder:
    """Overrides `shuffle`, which NumPy also calls for `permutation` and `RandomState.choice`."""

    log: PermutationLog | None = None
    is_seeded = False

    def shuffle(self, x: Any, *args: Any, **kwargs: Any) -> None:
        self._record(x, lambda generator, size: generator.permutation(size))
        super().shuffle(x, *args, **kwargs)  # type: ignore[misc]

    def _record(self, population: Any, draw: Callable[[Any, int], Array]) -> None:
        size = _get_size(population)
        if self.log and size > 1:  # A copy has NumPy's own class, and so records nothing.
            self.log.record(size, lambda: draw(copy.deepcopy(self), size), self.is_seeded)


class RecordingRandomState(_ShuffleRecorder, np.random.RandomState):
    pass


class RecordingGenerator(_ShuffleRecorder, np.random.Generator):
    def choice(
        self, a: Any, size: Any = None, replace: Any = True, *args: Any, **kwargs: Any
    ) -> Any:
        if not (replace or args or kwargs):
            self._record(a, lambda generator, count: generator.choice(count, size, replace=False))
        return super().choice(a, size, replace, *args, **kwargs)


def replace_global_generator(log: PermutationLog) -> RecordingRandomState:
    """Bind the functions of `np.random` to a generator that records to `log`, and return it."""
    namespace = vars(np.random.mtrand)
    original = namespace["_rand"]
    generator = namespace["_rand"] = RecordingRandomState(original._bit_generator)
    generator.log = log
    for name, function in list(vars(np.random).items()):
        if getattr(function, "__self__", None) is original:
            vars(np.random)[name] = namespace[name] = getattr(generator, name)
    return generator


def intercept_library_shuffles(log: PermutationLog, generator: RecordingRandomState) -> None:
    """Record `random.shuffle` and stratified splits. `generator` is NumPy's global one."""

    def draw_indices(size: int) -> list[int]:
        clone, indices = random.Random(), list(range(size))
        clone.setstate(random.getstate())
        clone.shuffle(indices)
        return indices

    def shuffle(original: Any, x: Any, *args: Any, **kwargs: Any) -> None:
        log.record(len(x), partial(draw_indices, len(x)))
        original(x, *args, **kwargs)

    def record_splits(splits: Iterator[Any], size: int, is_seeded: bool) -> Iterator[Any]:
        for parts in splits:
            log.record(size, partial(np.concatenate, parts), is_seeded)
            yield parts

    def split(original: Any, splitter: Any, X: Any, *args: Any, **kwargs: Any) -> Any:  # noqa: N803
        is_seeded = splitter.random_state is not None or generator.is_seeded
        return record_splits(original(splitter, X, *args, **kwargs), _get_size(X), is_seeded)

    intercept_calls(random, "shuffle", shuffle)
    call_on_import(
        "sklearn.model_selection",
        lambda module: intercept_calls(module.StratifiedShuffleSplit, "split", split),
    )


def _get_size(population: Any) -> int:
    """Return the length of `population`, which may also be given as an integer."""
    if shape := getattr(population, "shape", None):
        return int(shape[0])
    if isinstance(population, int | np.integer):
        return int(population)
    return len(population) if isinstance(population, Sized) and shape is None else 0
