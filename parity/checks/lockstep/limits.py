"""Compute how many steps of a script the lockstep compares, from counts and sizes alone."""

import math
from typing import NamedTuple

from parity.checks.data.coverage import select_extra_batches
from parity.checks.data.script_data import ScriptData
from parity.core.budget import estimate_step_cost

MIN_EPOCH_COUNT = 2
_COST_BUDGET = 15_000
_MAX_STEPS = 2000
_REPEAT_FRACTION = 1 / 16
_MIN_VALIDATION_BATCH_STEPS = 0.4
_MIN_SHORT_EPOCH_STEPS = 2
_MAX_SHORT_EPOCH_STEPS = 150


class LockstepLimits(NamedTuple):
    step_budget: float = math.inf
    """The step count within which another epoch must fit, after `MIN_EPOCH_COUNT` epochs."""
    max_steps: float = math.inf
    """The step count at which the lockstep ends, even within an epoch."""
    validation_steps: float = 0.0
    """The cost of one validation, in steps."""
    epoch_steps: int | None = None
    """The number of leading steps of each epoch, if the epochs are shortened."""
    extra_steps: tuple[int, ...] = ()
    """The indices of the later batches that a shortened first epoch includes for coverage."""


def compute_limits(data: ScriptData, is_repeat: bool = False) -> LockstepLimits:
    """Return the limits. `is_repeat` is whether the same code has already been compared."""
    if data.full:
        return LockstepLimits()
    collection = data.collection
    step_cost = estimate_step_cost(collection.step_size, collection.parameter_count)
    affordable_steps = _COST_BUDGET / step_cost
    budget = min(affordable_steps, _MAX_STEPS) * (_REPEAT_FRACTION if is_repeat else 1)
    batch_steps = max(data.evaluation_cost / step_cost, _MIN_VALIDATION_BATCH_STEPS)
    validation_steps = batch_steps * len(data.validation_indices)
    limits = LockstepLimits(budget, 2 * affordable_steps, validation_steps)

    steps_per_epoch = collection.steps_per_epoch or math.inf
    available = budget / MIN_EPOCH_COUNT - validation_steps
    if steps_per_epoch <= available:
        return limits
    # A long validation leaves at least half of the budget to the steps.
    steps = min(max(available, budget / MIN_EPOCH_COUNT / 2), _MAX_SHORT_EPOCH_STEPS)
    period = collection.steps_per_update
    steps = math.ceil(max(steps, _MIN_SHORT_EPOCH_STEPS) / period) * period
    if steps >= steps_per_epoch:
        return limits._replace(max_steps=max(limits.max_steps, MIN_EPOCH_COUNT * steps))
    if not collection.can_be_shortened:
        return limits
    extra = tuple(select_extra_batches(data.train_coverage.list_epoch_items(), steps, period))
    max_steps = max(limits.max_steps, MIN_EPOCH_COUNT * steps) + len(extra)
    return LockstepLimits(0, max_steps, validation_steps, steps, extra)
