"""Record the scalars that a script computes in each epoch, or override them with synthetic ones."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from parity.protocol.scripts import ScalarKey, ScalarValues
from parity.protocol.simulations import MetricOverride
from parity.protocol.trace import Logs

_FLOAT32_ROUNDING = 3e-7


def as_number(value: Any) -> float | bool | None:
    kind = type(value)
    if kind is float or kind is bool or kind is int:
        return value  # type: ignore[no-any-return]
    if issubclass(kind, np.generic | np.ndarray):
        return value.item() if value.size == 1 and value.dtype.kind in "fiub" else None
    if issubclass(kind, Tensor):
        with torch._C.DisableTorchFunction():
            is_scalar = value.ndim <= 1 and value.numel() == 1 and not value.is_meta
            return value.item() if is_scalar and not value.is_complex() else None
    return None


class NumberRecorder:
    def __init__(self) -> None:
        self._numbers: ScalarValues = defaultdict(list)
        self._tensors: dict[ScalarKey, Tensor] = {}
        self._overrides: Mapping[ScalarKey, MetricOverride] = {}
        self._logs: Logs = {}
        self._extremes: dict[str, tuple[float, float]] = {}
        self.computed_metrics: Logs = {}
        """For each metric overridden in this epoch, the value that the script computed."""

    def take_numbers(self) -> ScalarValues:
        numbers = dict(self._numbers)
        self._numbers.clear()
        self._tensors.clear()
        return numbers

    def set_overrides(self, overrides: Mapping[ScalarKey, MetricOverride], logs: Logs) -> None:
        """Set the overrides and the metric values for the next epoch."""
        self._overrides = overrides
        self._logs = logs
        self.computed_metrics = {}
        for metric, value in logs.items():
            lowest, highest = self._extremes.get(metric, (value, value))
            self._extremes[metric] = min(lowest, value), max(highest, value)
        # A simulation starts at the first backward pass, when the first loss exists already.
        for key, tensor in self._tensors.items():
            new_value = self._compute_override(key, math.nan)
            if new_value is not None:
                tensor.data.fill_(new_value)

    def record_value(self, key: ScalarKey, number: float, value: Any) -> Any:
        """Record `number`, and return `value` or its override."""
        if not self._overrides:
            self._numbers[key].append(number if type(number) is int else float(number))
            if isinstance(value, Tensor):
                self._tensors[key] = value
            return value
        new_value = self._compute_override(key, number)
        if new_value is None:
            return value
        if isinstance(value, Tensor) and value.grad_fn and not value._is_view():
            value.data.fill_(new_value)  # In place, to keep the autograd graph.
            return value
        if isinstance(value, Tensor):
            dtype = value.dtype if value.is_floating_point() else torch.float64
            return torch.full_like(value, new_value, dtype=dtype)
        if isinstance(value, np.ndarray):
            return np.full(value.shape, new_value)
        return type(value)(new_value) if isinstance(value, float | np.floating) else new_value

    def _compute_override(self, key: ScalarKey, number: float) -> float | None:
        override = self._overrides.get(key)
        if override is None or override.metric not in self._logs:
            return None
        metric, scale, shift = override
        new_value = scale * self._logs[metric] + shift
        known = [new_value, *(scale * extreme + shift for extreme in self._extremes[metric])]
        # Do not override values derived from an override, such as min(best, value).
        is_derived = any(math.isclose(number, value, rel_tol=_FLOAT32_ROUNDING) for value in known)
        if metric in self.computed_metrics and is_derived:
            return None
        self.computed_metrics.setdefault(metric, number)
        return new_value
