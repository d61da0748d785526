"""Record the torch calls of one training step, and replay them.

A model call is one entry, and each replay runs the user's `forward`. Outside those calls, each
torch function that takes a weight or a tensor derived from one is an entry. Batches are constants.
The signature of a step is everything in it except its batch and its learning rate.
"""

import functools
import inspect
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from parity.protocol.simulations import ComparedSteps, StepSignature
from parity.protocol.torch_records import SourceLocation
from parity.runner.script import get_current_location
from torch_side._checks.port.containers import iterate_leaves, iterate_tensors, map_leaves
from torch_side.keras_optimizer import STEP_STATE_KEYS
from torch_side.modules import get_module_options

Kind = Literal["module", "function", "backward", "update"]
Modes = list[tuple[nn.Module, bool]]
SavedValues = list[tuple[Tensor, Tensor]]

_IN_PLACE = ("__set__", "__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__")
_PRODUCTS = ("mul", "rmul", "div", "truediv")
_READS_VALUES = ("item", "tolist", "numpy", "__bool__", "__float__", "__int__", "__array__")
_IGNORED_GROUP_KEYS = ("params", "lr", "initial_lr", *STEP_STATE_KEYS)


class Slot(NamedTuple):
    """A placeholder for a tensor in the arguments of an entry."""

    number: int


@dataclass(frozen=True)
class LossScale:
    """Replays the calls of a `GradScaler` whose scale was `factor`, without its state.

    `factor` is no argument of the entries, so a signature does not change when the scale grows.
    """

    factor: float

    def scale(self, outputs: Any) -> Any:
        return GradScaler("cpu", self.factor).scale(outputs)

    def unscale_(self, optimizer: Optimizer) -> None:
        scaler = GradScaler("cpu", self.factor)
        scaler.scale(torch.ones(()))  # A scaler creates its state in the first `scale` call.
        scaler.unscale_(optimizer)


@dataclass(eq=False)
class Entry:
    kind: Kind
    function: Any
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    inputs: list[int]
    location: SourceLocation
    has_gradients: bool = field(default_factory=torch.is_grad_enabled)
    outputs: list[int] = field(default_factory=list)
    modes: Modes = field(default_factory=list)
    initial_weights: SavedValues = field(default_factory=list)
    generator_state: Tensor | None = None
    stack: tuple[int, ...] = ()
    callers: list[SourceLocation] = field(default_factory=list)
    """The user's call stack, outermost first. It is recorded only in the first step."""

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", "")

    @property
    def loss_scale(self) -> LossScale | None:
        """The scale, if the entry is a call of a `GradScaler`."""
        owner = self.function.__self__ if inspect.ismethod(self.function) else None
        return owner if isinstance(owner, LossScale) else None

    @property
    def has_effects(self) -> bool:
        return self.kind != "function" or is_in_place_call(self.function, self.arguments[1])


def is_in_place_call(function: Any, kwargs: Mapping[str, Any]) -> bool:
    name = getattr(function, "__name__", "")
    has_suffix = name.endswith("_") and not name.endswith("__")
    return has_suffix or name in _IN_PLACE or kwargs.get("out") is not None


def clone_weights(module: nn.Module) -> SavedValues:
    weights = (*module.parameters(), *module.buffers())
    return [(weight, weight.detach().clone()) for weight in weights if not is_lazy(weight)]


def restore_values(saved: SavedValues) -> None:
    for tensor, values in saved:
        tensor.data.copy_(values)


def get_modes(model: nn.Module) -> Modes:
    return [(module, module.training) for module in model.modules()]


def set_modes(modes: Modes) -> None:
    for module, training in modes:
        vars(module)["training"] = training


class Tape:
    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.constants: dict[int, Tensor] = {}
        self.parameters: dict[int, Tensor] = {}
        self.loss: int | None = None
        self.loss_value = 0.0
        self.backward_value = 0.0  # The loss with its final factors, except that of a `GradScaler`.
        self.gradient_scale = 1.0  # The factor by which a `GradScaler` multiplied the gradients.
        self.skips_update = False  # Whether a `GradScaler` found a NaN or an infinity.
        self.loss_divisor = 1.0  # The factor of a `GradScaler` that remains in `loss`.
        self.clears_gradients = True  # Whether they were clear before the backward pass.
        self.groups: list[dict[str, Any]] = []  # The optimizer's options at the update.
        self.sampler = ""
        self.reads_values = False
        """Whether the script read a tensor as a Python number that later entries may depend on."""
        self._reads: list[tuple[int, int]] = []
        self._slots: dict[int, int] = {}
        self._tensors: list[Tensor] = []
        self._dropped_slots: set[int] = set()

    @property
    def calls(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.kind == "module"]

    def locate_entry(self, kind: Kind) -> SourceLocation | None:
        return next((entry.location for entry in self.entries if entry.kind == kind), None)

    def find_index(self, kind: Kind) -> int:
        """Return the index of the first entry of `kind`, or the entry count if there is none."""
        return [*(entry.kind for entry in self.entries), kind].index(kind)

    def locate_scaler_misuse(self) -> SourceLocation | None:
        """Return the first line that uses scaled gradients, or unscales those that never were."""
        later = self.entries[self.find_index("backward") : self.find_index("update") + 1]
        if self.gradient_scale == 1:
            return later[0].location if any(entry.loss_scale for entry in later) else None
        unscaling = (index for index, entry in enumerate(later) if entry.loss_scale)
        while_scaled = later[1 : next(unscaling, None)]
        uses = (e for e in while_scaled if e.kind == "update" or self.parameters.keys() & e.inputs)
        return next((entry.location for entry in uses), None)

    def is_computed(self, tensor: Tensor) -> bool:
        return id(tensor) in self._slots or isinstance(tensor, nn.Parameter)

    def begin_entry(self, kind: Kind, function: Any, args: Any, kwargs: Any) -> Entry:
        """Create an entry before the call runs, because the call may mutate its arguments."""
        inputs: list[int] = []

        def to_slot(tensor: Tensor) -> Slot:
            inputs.append(self._get_slot(tensor))
            return Slot(inputs[-1])

        arguments = map_leaves((tuple(args), dict(kwargs)), Tensor, to_slot)
        self._freeze_dropped_slots(inputs)
        entry = Entry(kind, function, arguments, inputs, get_current_location())
        if args and isinstance(args[0], Tensor) and is_in_place_call(function, kwargs):
            self._slots[id(args[0])] = inputs[0]
        if entry.name in _READS_VALUES:
            self._reads.append((len(self.entries), inputs[0]))
        return entry

    def end_entry(self, entry: Entry, result: Any = None) -> None:
        for tensor in iterate_tensors(result):
            entry.outputs.append(self._add_slot(tensor))
            # A parameter that a call returns, as `to` does, stays valid if the entry is dropped.
            if not isinstance(tensor, nn.Parameter):
                self._slots[id(tensor)] = entry.outputs[-1]
        if entry.outputs or entry.has_effects:
            self.entries.append(entry)

    def end_forward_pass(self, loss: Tensor | None, has_trainer: bool = False) -> None:
        """Record `loss`, which defaults to the latest scalar that has a `grad_fn`.

        With `has_trainer`, a division by 1 may follow the accumulation factor, as in accelerate.
        """
        scalars = (t for t in reversed(self._tensors) if t.grad_fn and t.numel() == 1)
        loss = next(scalars, None) if loss is None else loss
        if loss is None or loss.numel() != 1:
            return
        self.loss = self._slots.get(id(loss))
        self.gradient_scale = self._find_scaler_factor()
        self.backward_value = loss.item() / self.gradient_scale
        has_product = False
        for entry in reversed(self.entries):
            if not self._is_loss_scaling(entry) or (has_product and not entry.loss_scale):
                break
            is_unit_factor = has_trainer and entry.arguments[0][1:] == (1,)
            has_product |= not entry.loss_scale and not is_unit_factor
            self.loss = entry.inputs[0]
            loss = self._tensors[self.loss]
        self.loss_divisor = self._find_scaler_factor()
        self.loss_value = loss.item() / self.loss_divisor

    def _is_loss_scaling(self, entry: Entry) -> bool:
        """Return whether `entry` applies a factor, as in `scaler.scale(loss / 4).backward()`."""
        if entry.outputs != [self.loss]:
            return False
        is_product = entry.name.strip("_") in _PRODUCTS and entry.location == get_current_location()
        has_one_scalar = [self._tensors[slot].numel() for slot in entry.inputs] == [1]
        return has_one_scalar and (is_product or entry.loss_scale is not None)

    def _find_scaler_factor(self) -> float:
        """Return the scale of the `GradScaler` call that `loss` depends on, or 1 without one."""
        sources = self._find_dependencies({self.loss}, with_effects=False)
        return next((entry.loss_scale.factor for entry in sources if entry.loss_scale), 1.0)

    def drop_earlier_passes(self) -> None:
        """Drop the entries that precede the first step, such as a test call of the model."""
        needed = self._find_dependencies({self.loss}, with_effects=False)
        start = next((entry for entry in needed if entry.kind == "module"), None)
        earlier = self.entries[: self.entries.index(start)] if start else []
        dropped = {entry for entry in earlier if entry not in needed or self._is_initializer(entry)}
        self.entries = [entry for entry in self.entries if entry not in dropped]
        # Later calls in this step may still use the results of the dropped entries.
        self._dropped_slots = {slot for entry in dropped for slot in entry.outputs}
        for entry in self.entries:
            self._freeze_dropped_slots(entry.inputs)
        offset = len(earlier)
        self._reads = [(index - offset, slot) for index, slot in self._reads if index > offset]

    def _is_initializer(self, entry: Entry) -> bool:
        """Return whether `entry` writes to a parameter."""
        is_in_place = entry.kind == "function" and entry.has_effects
        return is_in_place and any(slot in self.parameters for slot in entry.inputs[:1])

    def _freeze_dropped_slots(self, slots: list[int]) -> None:
        """Turn each of `slots` whose entry was dropped into a constant."""
        for slot in self._dropped_slots.intersection(slots):
            self.constants[slot] = self._tensors[slot].detach().clone()
            self._dropped_slots.remove(slot)

    def close(self) -> None:
        """Keep only the entries that the loss or a side effect needs, and release the tensors."""
        needed = self._find_dependencies({self.loss}, with_effects=True)
        self.reads_values = any(self._can_affect_step(*read, needed) for read in self._reads)
        self.entries = needed
        self._slots.clear()
        self._tensors.clear()

    def replay(self, run: Callable[[Entry, Any, Any], Any]) -> float:
        """Execute each entry through `run`, and return the loss."""
        values = dict(self.parameters)
        loss = None

        def get_value(slot: Slot) -> Tensor:
            if slot.number not in values:
                values[slot.number] = self.constants[slot.number].clone()
            return values[slot.number]

        for entry in self.entries:
            if entry.kind == "update" and self.skips_update:
                continue
            set_modes(entry.modes)
            with torch.set_grad_enabled(entry.has_gradients):
                result = run(entry, *map_leaves(entry.arguments, Slot, get_value))
            values.update(zip(entry.outputs, iterate_tensors(result), strict=False))
            if entry.kind == "backward" and self.loss is not None:
                loss = values[self.loss].item()  # Later entries may mutate it.
        if loss is None and self.loss in values:
            loss = values[self.loss].item()
        return 0.0 if loss is None else loss / self.loss_divisor

    def _get_slot(self, tensor: Tensor) -> int:
        if id(tensor) in self._slots:
            return self._slots[id(tensor)]
        slot = self._add_slot(tensor)
        if isinstance(tensor, nn.Parameter):
            self.parameters[slot] = tensor
            self._slots[id(tensor)] = slot
        else:
            self.constants[slot] = tensor.detach().clone()
        return slot

    def _add_slot(self, tensor: Tensor) -> int:
        self._tensors.append(tensor)  # The reference prevents reuse of its `id`.
        return len(self._tensors) - 1

    def _find_dependencies(self, slots: set[int | None], with_effects: bool) -> list[Entry]:
        needed = []
        for entry in reversed(self.entries):
            written = list(entry.outputs)
            if entry.kind == "function" and entry.has_effects:
                written += entry.inputs[:1]
            is_needed = not slots.isdisjoint(written)
            if is_needed or (with_effects and entry.has_effects):
                needed.append(entry)
                slots.update(entry.inputs)
        return needed[::-1]

    def _can_affect_step(self, index: int, slot: int, needed: list[Entry]) -> bool:
        """Return whether the read at `index` can affect the step, as a norm for clipping does."""
        update = self.find_index("update")
        backward = self.find_index("backward") if self.locate_entry("backward") else update
        later = self.entries[index : backward if index <= backward else update]
        sources = self._find_dependencies({slot}, with_effects=False)
        reads_gradients = any(entry in sources for entry in self.entries[backward:])
        can_affect = index <= backward or reads_gradients
        return can_affect and any(entry in needed for entry in later)


class Feature(NamedTuple):
    """One item of a step's signature."""

    kind: Literal["structure", "float", "value"]
    """`float` for a Python float, `value` for a tensor or another constant, else `structure`."""
    value: Hashable
    location: SourceLocation | None


Features = dict[Hashable, Feature]


class SignatureRecorder:
    """Collect the lockstep's signatures. A constant that varies in an epoch is batch data."""

    def __init__(self) -> None:
        self._signatures: set[StepSignature] = set()
        self._varying: dict[str, set[Hashable]] = {"float": set(), "value": set()}
        self._previous: Features = {}
        self._step_count = 0

    def record_step(self, features: Features, ends_epoch: bool) -> None:
        for key, (kind, value, _) in features.items():
            if kind != "structure" and self._previous.get(key, features[key]).value != value:
                self._varying[kind].add(key)
        self._signatures.add(compute_signature(features, self._varying["value"]))
        self._step_count += 1
        # If each epoch is one step, the first two epochs show what varies.
        self._previous = {} if ends_epoch and self._step_count > 1 else self._previous | features

    def summarize(self, is_whole: bool) -> ComparedSteps:
        """Return `ComparedSteps`. Varying floats count as batch data only if `is_whole`.

        In a partial lockstep, a varying float may be a schedule with values not yet seen.
        """
        keys = frozenset(self._varying["value"].union(self._varying["float"] if is_whole else ()))
        masked = (
            frozenset(item for item in items if item[0] not in keys) for items in self._signatures
        )
        return ComparedSteps(frozenset(masked), keys)


def compute_signature(features: Features, batch_keys: Collection[Hashable]) -> StepSignature:
    return frozenset((key, features[key].value) for key in features if key not in batch_keys)


def extract_features(tape: Tape, model: nn.Module) -> Features:
    """Return the features of the calls in `tape`, then of `model` and of the optimizer."""
    features: Features = {}

    def add_constants(key: Hashable, values: Any, location: SourceLocation | None) -> None:
        leaf_type = Slot | Tensor | float | int | str
        leaves = iterate_leaves(values, leaf_type, lambda item: type(item) in (tuple, list, dict))
        for index, leaf in enumerate(leaves):
            constant = tape.constants.get(leaf.number) if isinstance(leaf, Slot) else leaf
            digest = hash_tensor(constant) if isinstance(constant, Tensor) else repr(constant)
            kind: Any = "float" if isinstance(constant, float) else "value"
            features[key, index] = Feature(kind, digest, location)

    counts: Counter[str] = Counter()
    for order, entry in enumerate(_iterate_training_entries(tape, model)):
        name = entry.name or entry.kind
        counts[name] += 1
        structure = order, entry.has_gradients, tuple(training for _, training in entry.modes)
        features[name, counts[name]] = Feature("structure", structure, entry.location)
        add_constants((name, counts[name]), entry.arguments, entry.location)
    forward, update = tape.locate_entry("module"), tape.locate_entry("update")
    modules = list(model.modules())
    read_names = _find_forward_names(frozenset(map(type, modules)))
    for index, module in enumerate(modules):
        for name, value in get_module_options(module).items():
            if name != "training" and name in read_names:
                add_constants(("module", index, name), value, forward)
    trainable = tuple(parameter.requires_grad for parameter in model.parameters())
    features["requires_grad"] = Feature("structure", trainable, forward)
    for index, group in enumerate(tape.groups):
        features["group", index] = Feature("structure", len(group["params"]), update)
        for name in sorted(group.keys() - _IGNORED_GROUP_KEYS):
            add_constants(("group", index, name), group[name], update)
    return features


def _iterate_training_entries(tape: Tape, model: nn.Module) -> Iterator[Entry]:
    """Yield the entries up to the update, and the later ones that write to a weight of `model`."""
    update = tape.find_index("update")
    weights = set(model.parameters())
    aliases = {slot for slot, parameter in tape.parameters.items() if parameter in weights}
    for index, entry in enumerate(tape.entries):
        attribute = getattr(getattr(entry.function, "__self__", None), "__name__", "")
        is_on_weight = attribute != "grad" and not aliases.isdisjoint(entry.inputs[:1])
        if is_on_weight:
            aliases.update(entry.outputs)
        if index <= update or (is_on_weight and entry.has_effects):
            yield entry


def hash_tensor(tensor: Tensor) -> Hashable:
    values = tensor.detach().to_dense().resolve_conj().flatten()
    data = values.clone(memory_format=torch.contiguous_format).view(torch.uint8)
    return tuple(tensor.shape), zlib.crc32(data.numpy().data)


@functools.lru_cache(maxsize=16)
def _find_forward_names(classes: frozenset[type]) -> set[str]:
    """Return the names that `forward` in `classes` uses, directly or through other functions."""
    names: set[str] = set()
    namespaces = [vars(base) for cls in classes for base in cls.__mro__ if base is not nn.Module]
    pending: list[Any] = ["forward"]
    while pending:
        item = pending.pop()
        if isinstance(item, CodeType):
            pending += [*item.co_names, *item.co_consts]
        elif isinstance(item, str) and item not in names:
            names.add(item)
            for namespace in list(namespaces):
                member = namespace.get(item)
                if isinstance(member, property | staticmethod | classmethod):
                    member = member.fget if isinstance(member, property) else member.__func__
                if inspect.isfunction(member):
                    function = inspect.unwrap(member)
                    pending += [function.__code__]
                    if not any(function.__globals__ is known for known in namespaces):
                        namespaces.append(function.__globals__)
    return names
