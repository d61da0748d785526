"""Derive the seeds of Keras's weights, dropout and shuffling from the seed of a real run."""

import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from parity.core.patching import intercept_calls, patched
from parity.runner.randomness import SEED
from parity.runner.run_seeds import RunSeeds, has_caller


class TensorFlowSeeds:
    def __init__(self, seeds: RunSeeds) -> None:
        self.layer_classes: tuple[type, ...] = ()
        """The base classes whose random operations get the run's seed outside `fit` too."""
        self._seeds = seeds

    def install(self, tensorflow: Any) -> None:
        self._tf = tensorflow
        # Every stateless operation, and so every initializer, converts its seed with this function.
        utilities = importlib.import_module("tensorflow.python.ops.random_ops_util")
        intercept_calls(utilities, "get_key_counter_alg", self._convert_stateless_seed)
        intercept_calls(tensorflow.data.Dataset, "shuffle", self._shuffle_dataset)

    @contextmanager
    def reseed_operations(self) -> Iterator[None]:
        """Reseed the stateful operations for one `fit`.

        A script without a global seed gets none: with one, Keras 3 shuffles arrays in the same
        order in every epoch.
        """
        random = self._tf.random
        script_seed = importlib.import_module("tensorflow.python.eager.context").global_seed()
        if script_seed is not None:
            random.set_seed(self._seeds.draw_seed())
            yield
            random.set_seed(script_seed)
            return
        generator = random.Generator.from_seed(self._seeds.draw_seed(), "philox")

        def shuffle(value: Any, seed: Any = None, name: str | None = None) -> Any:
            return random.experimental.stateless_shuffle(value, generator.make_seeds()[:, 0])

        with patched(random, shuffle=shuffle):
            yield

    def _convert_stateless_seed(self, original: Any, seed: Any, alg: Any) -> Any:
        if self._seeds.is_training or has_caller(sys._getframe(), self.layer_classes, ()):
            seed = self._tf.convert_to_tensor(seed)
            seed = self._tf.bitwise.bitwise_xor(seed, self._seeds.derive_seed("stateless"))
        return original(seed, alg)

    def _shuffle_dataset(
        self,
        original: Any,
        dataset: Any,
        buffer_size: Any,
        seed: Any = None,
        reshuffle_each_iteration: bool | None = True,
        name: str | None = None,
    ) -> Any:
        if reshuffle_each_iteration is False:  # The order defines a split.
            seed = SEED if seed is None else seed
        else:  # Datasets with equal seeds stay aligned, as images and their masks must.
            seed = self._seeds.draw_seed() if seed is None else self._seeds.derive_seed(seed)
        return original(dataset, buffer_size, seed, reshuffle_each_iteration, name)
