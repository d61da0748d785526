"""Record the variables that hold the script's modules and optimizers, for the printed fixes."""

from collections.abc import Iterable
from types import FrameType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import nn
from torch.optim import Optimizer

from parity.protocol.names import ScriptNames
from parity.runner.script import iterate_user_frames

_Scope = dict[int, str]
"""The expression for each module and optimizer in one frame, by the object's `id`."""


class _Construction(NamedTuple):
    scopes: list[_Scope]
    """The scopes of the user's call stack, innermost first."""
    lightning_package: str | None


class NameRecorder:
    def __init__(self) -> None:
        self._constructions: WeakKeyDictionary[Optimizer, _Construction] = WeakKeyDictionary()
        self._step_scopes: list[_Scope] = []
        self._trainers: WeakKeyDictionary[Optimizer, str] = WeakKeyDictionary()

    def record_trainer(self, optimizer: Optimizer, package: str) -> None:
        self._trainers[optimizer] = package

    def record_optimizer(self, optimizer: Optimizer) -> None:
        if optimizer in self._constructions:
            return
        frames = list(iterate_user_frames())
        for depth, frame in enumerate(frames, 1):
            if package := _find_lightning_package(frame):
                scopes = list(map(_read_scope, frames[:depth]))
                self._constructions[optimizer] = _Construction(scopes, package)
                return
        self._constructions[optimizer] = _Construction(list(map(_read_scope, frames)), None)

    def record_step(self) -> None:
        self._step_scopes = list(map(_read_scope, iterate_user_frames()))

    def resolve_names(self, model: nn.Module, optimizer: Optimizer | None) -> ScriptNames:
        construction = self._constructions.get(optimizer) if optimizer else None
        scopes, package = construction or (self._step_scopes, None)
        # A `LightningModule` has the same attributes in all its methods.
        step_scopes = scopes[-1:] if package else self._step_scopes
        return ScriptNames(
            model=_find_name(model, reversed(scopes)),
            optimized_model=_find_name(model, scopes),
            step_model=_find_name(model, step_scopes),
            step_optimizer=_find_name(optimizer, step_scopes),
            optimizer_class=type(optimizer).__name__,
            trainer=package or (self._trainers.get(optimizer) if optimizer else None),
        )


def _find_name(target: object, scopes: Iterable[_Scope]) -> str | None:
    return next((scope[id(target)] for scope in scopes if id(target) in scope), None)


def _read_scope(frame: FrameType) -> _Scope:
    variables = dict(frame.f_locals)
    attributes = _get_attributes(variables.get("self"))
    variables |= {f"self.{name}": value for name, value in attributes.items()}
    scope: _Scope = {}
    for name, value in variables.items():
        # `isinstance` would ask a proxy for its `__class__`.
        if issubclass(type(value), nn.Module | Optimizer):
            scope.setdefault(id(value), name)
    # The trained model is a child of the script's if that calls `forward` directly.
    modules = {name: item for name, item in variables.items() if issubclass(type(item), nn.Module)}
    for name, module in modules.items():
        for child_name, child in vars(module).get("_modules", {}).items():
            accessor = f".{child_name}" if child_name.isidentifier() else f"[{child_name}]"
            scope.setdefault(id(child), name + accessor)
    return scope


def _get_attributes(instance: Any) -> dict[str, Any]:
    attributes = dict(getattr(instance, "__dict__", {}))
    if issubclass(type(instance), nn.Module):
        attributes |= attributes.get("_modules", {})
    return attributes


def _find_lightning_package(frame: FrameType) -> str | None:
    if frame.f_code.co_name != "configure_optimizers":
        return None
    classes = type(frame.f_locals.get("self")).__mro__
    modules = (cls.__module__ for cls in classes if cls.__name__ == "LightningModule")
    return next((module.partition(".")[0] for module in modules), None)
