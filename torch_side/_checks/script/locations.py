"""Record where the script creates its modules, optimizer, loaders and arrays, for findings."""

import traceback
from collections.abc import Sized
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset

import torch_side
from parity.core.arrays import Shape
from parity.protocol.names import ScriptNames
from parity.protocol.randomness import NumpyRandomUsage
from parity.protocol.scripts import ScriptLocations
from parity.protocol.torch_records import SourceLocation
from parity.runner.permutations import PermutationLog
from parity.runner.rewriting import Site
from parity.runner.script import get_current_location, get_current_locations, is_user_file
from torch_side._checks.port.containers import iterate_tensors
from torch_side._checks.script.names import NameRecorder
from torch_side._checks.script.tape import Tape, is_in_place_call

_MAX_TUPLE_LENGTH = 6
_STOPPERS = ("EarlyStopping", "KerasEarlyStopping", "EarlyStoppingCallback")
_TRAINER_SETTINGS = frozenset(("NeuralNet", "TrainingArguments"))
"""The base classes whose constructors take a trainer's epoch limit."""


class LocationRecorder:
    def __init__(self) -> None:
        self.modules: WeakKeyDictionary[nn.Module, SourceLocation] = WeakKeyDictionary()
        self.optimizers: dict[Optimizer, SourceLocation] = {}
        self.loaded_optimizers: WeakSet[Optimizer] = WeakSet()
        self.locations: dict[str, SourceLocation] = {}
        self.names = NameRecorder()
        self._arrays: dict[int, tuple[SourceLocation, bool, list[Shape]]] = {}
        self._loaders: dict[int, tuple[SourceLocation, int]] = {}
        self._constructors: dict[int, SourceLocation] = {}
        self._largest_random_size = 0
        self._permutation_log = PermutationLog()
        self._last_writes: dict[int, SourceLocation] = {}
        self._initialized: dict[SourceLocation, SourceLocation] = {}

    def record_value(self, site_index: int, site: Site, value: Any) -> None:
        """Record the location of `value`, the result of the expression at `site`."""
        kind = type(value)  # `isinstance` would ask a proxy for its `__class__`.
        if issubclass(kind, nn.Module):
            self.modules.setdefault(value, site.location)
        elif issubclass(kind, Optimizer):
            self.optimizers.setdefault(value, site.location)
            self.names.record_optimizer(value)
        elif issubclass(kind, LRScheduler | torch_side.ReduceLROnPlateau):
            self.locations["scheduler"] = site.location
        elif issubclass(kind, DataLoader):
            if isinstance(value.dataset, Sized):
                self._loaders.setdefault(id(value), (site.location, len(value.dataset)))
        elif kind.__name__ in _STOPPERS:
            self.locations["stopper"] = self._constructors.setdefault(id(value), site.location)
        elif kind.__name__ == "LRScheduler":  # The callback of skorch.
            self.locations["scheduler"] = site.location
        elif any(base.__name__ in _TRAINER_SETTINGS for base in kind.__mro__):
            self.locations["epochs"] = self._constructors.setdefault(id(value), site.location)
        elif site_index not in self._arrays and (shapes := _list_shapes(value)):
            self._arrays[site_index] = site.location, site.is_arithmetic, shapes

    def record_write(self, function: Any, args: Any, kwargs: Any) -> None:
        """Record the last line that wrote to a tensor, such as that of an initializer."""
        name = getattr(function, "__name__", "")
        if name == "requires_grad_" or not is_in_place_call(function, kwargs):
            return
        # After `weight.data = values`, the weight has the memory of the values.
        written = args[1:] if name == "__set__" else (args, kwargs)
        tensor = next(iterate_tensors(written), None)
        if tensor is None or tensor.layout is not torch.strided or is_lazy(tensor):
            return
        address = tensor.untyped_storage().data_ptr()
        if name != "__set__" or not _is_converting_module():
            self._last_writes[address] = get_current_location()
        elif args[0].layout is torch.strided and not is_lazy(args[0]):
            # The values keep their initializer.
            previous_write = self._last_writes.pop(args[0].untyped_storage().data_ptr(), None)
            self._last_writes.pop(address, None)
            if previous_write:
                self._last_writes[address] = previous_write

    def record_detach(self, function: Any, tensor: Tensor, caller: FrameType) -> None:
        name = getattr(getattr(function, "__self__", function), "__name__", "")
        is_user_call = name in ("detach", "data") and is_user_file(caller.f_code.co_filename)
        if is_user_call and tensor.requires_grad:
            self.locations["detach"] = get_current_location()

    def record_first_step(self, tape: Tape) -> None:
        """Record the locations of the activations, the loss, its caller and the initializers."""
        self.names.record_step()
        depth = len(get_current_locations())
        for entry in tape.entries:
            if entry.name in ("softmax", "sigmoid"):
                self.locations[entry.name] = entry.location
            if tape.loss in entry.outputs and entry.callers:
                self.locations["loss"] = entry.location
                self.locations["loss call"] = entry.callers[:depth][-1] if depth else entry.location
        for module, location in self.modules.items():
            storages = [tensor.untyped_storage().data_ptr() for tensor in module.parameters(False)]
            writes = (self._last_writes.get(address, location) for address in storages)
            self._initialized[location] = next((w for w in writes if w != location), location)

    def record_random_op(self, result: Any) -> None:
        if not isinstance(result, Tensor) or not result.ndim:
            return
        if _is_permutation(result):
            self._permutation_log.record(len(result), result.tolist)
        else:
            self._largest_random_size = max(self._largest_random_size, len(result))

    def locate_modules(self, running: list[nn.Module]) -> SourceLocation | None:
        """Return where the innermost `running` module was constructed, if it is a built-in one."""
        if running and type(running[-1]).__module__.startswith(("torch.", "torch_side.")):
            return self.modules.get(running[-1])
        return None

    def build_locations(
        self,
        sites: list[Site],
        random_usage: NumpyRandomUsage,
        step_reads_values: bool,
        names: ScriptNames,
        **locations: SourceLocation | None,
    ) -> ScriptLocations:
        lines = [site.location for site in sites]
        by_keyword = {
            name: next((line for line in lines if keyword in line.text), None)
            for name, keyword in (("rate", "param_groups"), ("clipping", "clip_grad_"))
        }
        merged = {**by_keyword, **self.locations, **locations}
        permutations = *random_usage.permutations, *self._permutation_log.permutations
        return ScriptLocations(
            locations={name: location for name, location in merged.items() if location},
            arrays=list(self._arrays.values()),
            loaders=list(self._loaders.values()),
            initialized=self._initialized,
            numpy_random_usage=random_usage._replace(permutations=permutations),
            max_random_row_count=self._largest_random_size,
            may_set_rates=bool(merged["rate"]),
            step_reads_values=step_reads_values,
            names=names,
        )


def _is_permutation(tensor: Tensor) -> bool:
    if tensor.ndim != 1 or tensor.is_floating_point():
        return False
    return sorted(tensor.tolist()) == list(range(len(tensor)))


def _is_converting_module() -> bool:
    """Return whether `Module.to`, `Module.cuda` or a similar method is running."""
    return any(frame.f_code.co_name == "_apply" for frame, _ in traceback.walk_stack(None))


def _list_shapes(value: Any) -> list[Shape]:
    is_sequence = type(value) in (tuple, list) and len(value) <= _MAX_TUPLE_LENGTH
    shapes: list[Shape] = []
    for item in value if is_sequence else [value]:
        kind = type(item)
        if issubclass(kind, Dataset) and kind.__name__ == "Subset":
            shapes.append((len(item),))
        elif kind.__name__ in ("ndarray", "Tensor", "DataFrame"):
            with torch._C.DisableTorchFunction():
                shapes.append(tuple(item.shape))
    return [shape for shape in shapes if shape]
