"""The arguments of `keras.callbacks.EarlyStopping`, with Keras's names and defaults."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any, Literal

from parity.core.errors import InputError

Mode = Literal["auto", "min", "max"]

MAX_GRID_SIZE = 100_000


@dataclass(frozen=True)
class Settings:
    """The arguments of `EarlyStopping`: when to stop, and which weights to keep."""

    monitor: str = "val_loss"
    min_delta: float = 0.0
    patience: int = 0
    mode: Mode = "auto"
    baseline: float | None = None
    restore_best_weights: bool = False
    start_from_epoch: int = 0

    def __post_init__(self) -> None:
        if not isinstance(self.monitor, str) or not self.monitor:
            raise InputError(f"monitor must be a name such as 'val_loss', not {self.monitor!r}.")
        if self.mode not in ("auto", "min", "max"):
            raise InputError(f"mode must be 'auto', 'min' or 'max', not {self.mode!r}.")
        if self.restore_best_weights not in (True, False):
            raise InputError(
                f"restore_best_weights must be True or False, not {self.restore_best_weights!r}."
            )
        baseline = self.baseline
        # NumPy scalars become Python's, so that settings compare, print and serialise alike.
        normalized = {
            "min_delta": validate_finite("min_delta", self.min_delta),
            "patience": validate_integer("patience", self.patience),
            "baseline": None if baseline is None else validate_finite("baseline", baseline),
            "restore_best_weights": bool(self.restore_best_weights),
            "start_from_epoch": validate_integer("start_from_epoch", self.start_from_epoch),
        }
        for name, value in normalized.items():
            object.__setattr__(self, name, value)

    def as_dict(self) -> dict[str, Any]:
        """Return all settings, for `EarlyStopping(**...)` in Keras or `torch_side`."""
        return {name: getattr(self, name) for name in DEFAULTS}

    def keys(self) -> Iterable[str]:
        """Return the setting names. `keys` and `__getitem__` make `**settings` work."""
        return DEFAULTS.keys()

    def __getitem__(self, name: str) -> Any:
        return self.as_dict()[name]

    def get_changed_names(self) -> dict[str, Any]:
        """Return the settings that differ from Keras's defaults, by name."""
        return {name: value for name, value in self.as_dict().items() if value != DEFAULTS[name]}

    def __str__(self) -> str:
        """Return the non-default settings as keyword arguments, or "" if there are none."""
        return ", ".join(f"{name}={value!r}" for name, value in self.get_changed_names().items())


DEFAULTS: Mapping[str, Any] = {field.name: field.default for field in fields(Settings)}


def validate_finite(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
        raise InputError(f"{name} must be a finite number, not {value!r}.")
    return float(value)


def validate_integer(name: str, value: object, least: int = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number, {least} or more, not {value!r}.")
    return int(value)


def expand_axes(axes: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return the Cartesian product of `axes`, with the first name varying slowest."""
    lists = {name: _as_list(values) for name, values in axes.items()}
    for name, values in lists.items():
        if not values:
            raise InputError(f"{name} is an empty list. Pass at least one value, or omit it.")
    size = math.prod(map(len, lists.values()))
    if size > MAX_GRID_SIZE:
        raise InputError(
            f"The grid has {size:,} settings; the limit is {MAX_GRID_SIZE:,}. Pass fewer values."
        )
    return [dict(zip(lists, row, strict=True)) for row in itertools.product(*lists.values())]


def _as_list(values: Any) -> list[Any]:
    is_collection = isinstance(values, Iterable) and not isinstance(values, str)
    return list(values) if is_collection else [values]


def validate_setting_names(names: Iterable[str]) -> None:
    for name in names:
        if name not in DEFAULTS:
            raise InputError(f"Unknown setting {name!r}. The settings are {', '.join(DEFAULTS)}.")


def grid(**axes: Any) -> list[Settings]:
    """Return every combination of the given values: `grid(patience=[1, 3], min_delta=0.01)`.

    Args:
        axes: the arguments of Keras's `EarlyStopping`, each one value or a list.
    """
    validate_setting_names(axes)
    return [Settings(**row) for row in expand_axes(axes)]


def get_varied_names(settings: Sequence[Settings]) -> list[str]:
    return [name for name in DEFAULTS if len({getattr(row, name) for row in settings}) > 1]
