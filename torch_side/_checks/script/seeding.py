"""Derive the seeds of a port's weights, dropout and shuffling from the seed of a real run."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from parity.core.patching import intercept_calls
from parity.runner.run_seeds import RunSeeds, has_caller
from torch_side._checks.port.calls import Args, Kwargs
from torch_side._checks.port.random_ops import RANDOM_FUNCTIONS
from torch_side._checks.script.hooks import Hooks
from torch_side._checks.script.tracer import ScriptTracer

_INITIALIZER_MODULES = (nn.init.__name__,)


class SeedingHooks(Hooks):
    """`Hooks` under which the script's own seeds decide only its data and its splits."""

    def __init__(self, tracer: ScriptTracer, seeds: RunSeeds) -> None:
        super().__init__(tracer)
        self._seeds = seeds
        self._saved_states: dict[torch.Generator, Tensor] = {}

    def install(self) -> None:
        super().install()
        replace_seed = self._seeds.replace_seed
        intercept_calls(torch, "manual_seed", lambda original, seed: original(replace_seed(seed)))

    @contextmanager
    def reseed_generators(self) -> Iterator[None]:
        """Reseed torch's generators for a block, and then restore them."""
        self._saved_states = {torch.default_generator: torch.get_rng_state()}
        torch.default_generator.manual_seed(self._seeds.draw_seed())
        yield
        for generator, state in self._saved_states.items():
            generator.set_state(state)

    def __torch_function__(
        self, function: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        if self._seeds.is_training:
            if kwargs and kwargs.get("generator"):
                kwargs = kwargs | {"generator": self._derive_generator(kwargs["generator"])}
        elif self._is_initializer(function, args):
            if kwargs and kwargs.get("generator"):
                kwargs = kwargs | {"generator": None}
            with self.reseed_generators():
                return super().__torch_function__(function, types, args, kwargs)
        return super().__torch_function__(function, types, args, kwargs)

    def _derive_generator(self, generator: torch.Generator) -> torch.Generator:
        """Advance `generator`, and return one that depends on its state and the run's seed."""
        self._saved_states.setdefault(generator, generator.get_state())
        value = int(torch.randint(2**62, (), generator=generator))
        return torch.Generator().manual_seed(self._seeds.derive_seed(value))

    def _is_initializer(self, function: Any, args: Args) -> bool:
        """Return whether the call draws random values for a module."""
        if getattr(function, "__module__", None) in _INITIALIZER_MODULES:
            return True
        name = getattr(function, "__name__", "")
        if name.rstrip("_") not in RANDOM_FUNCTIONS:
            return False
        if has_caller(sys._getframe(), (nn.Module,), _INITIALIZER_MODULES):
            return True
        return name.endswith("_") and self._is_weight(args[0])

    def _is_weight(self, tensor: Tensor) -> bool:
        modules = self._tracer.recorder.modules
        weights = (weight for module in modules for weight in module.parameters())
        addresses = (w.untyped_storage().data_ptr() for w in weights if not is_lazy(w))
        return tensor.untyped_storage().data_ptr() in addresses
