"""The stopping rule, as a pure step function over frozen settings and an immutable state."""

import math
from collections.abc import Iterable, Iterator
from ctypes import c_float
from typing import Literal, NamedTuple

from parity.core.errors import InputError
from parity.stopping.behaviours import DEFAULT, Behaviour
from parity.stopping.direction import Direction, infer_monitor_direction
from parity.stopping.outcome import Outcome
from parity.stopping.settings import Settings

Event = Literal["start", "no value", "warm-up", "skipped", "not finite", "improved", "missed"]
"""The classification of an epoch, stored in saved states. "missed" means no improvement."""


class State(NamedTuple):
    """The complete state of the rule after `epoch`."""

    epoch: int = 0
    wait: int = 0
    """Keras's counter of epochs without improvement."""
    best_epoch: int | None = None
    best_value: float | None = None
    """The value to improve on: the baseline, infinity or `None` while `best_epoch` is `None`."""
    saved_epoch: int | None = None
    """The epoch that a restore would load. Callers take a snapshot when it equals `epoch`."""
    saved_value: float | None = None
    stopped: bool = False
    event: Event = "start"


def float32(value: float) -> float:
    return c_float(value).value


class Rule:
    """The stopping rule for `settings`, as one release or library implements it."""

    def __init__(self, settings: Settings, behaviour: Behaviour = DEFAULT) -> None:
        self.settings = settings
        self.behaviour = behaviour
        self.direction = _resolve_direction(settings, behaviour)
        _validate_support(settings, behaviour, self.direction)
        # Multiplying by the sign is exact, so the rest is written for a falling metric alone.
        self.sign = 1.0 if self.direction == "min" else -1.0
        self.min_delta = _resolve_min_delta(settings, behaviour)

    def create_initial_state(self, earlier: State | None = None) -> State:
        """Return the state before epoch 1. `earlier` is the stopper's previous final state."""
        behaviour = self.behaviour
        if earlier is not None and behaviour.remembers_best:
            return State(best_value=earlier.best_value)
        if behaviour.baseline_is_first_best and self.settings.baseline is not None:
            return State(best_value=self.settings.baseline)
        return State(
            wait=-1 if behaviour.first_epoch_never_counts else 0,
            best_value=self.sign * math.inf if behaviour.first_best == "infinity" else None,
        )

    def is_improvement(self, value: float, reference: float | None) -> bool:
        """Return whether `value` is better than `reference` by more than `min_delta`."""
        behaviour = self.behaviour
        if reference is None:
            return behaviour.first_best == "first value" or not math.isnan(value)
        new = self.sign * value
        best = self.sign * reference
        # These are algebraically equal, but round differently if the gain equals min_delta.
        if behaviour.min_delta_shifts == "value":
            new += float32(self.min_delta) if behaviour.float32 == "throughout" else self.min_delta
        elif behaviour.min_delta_shifts == "best":
            best -= self.min_delta
        else:
            is_visible = behaviour.float32 == "never" or float32(new) != float32(best)
            return is_visible and best - new > self.min_delta
        if new < best:
            return behaviour.float32 == "never" or float32(new) < float32(best)
        return behaviour.nan == "improvement" and not new >= best

    def step(self, state: State, value: float | None) -> State:
        """Return `state` advanced by one epoch. `value` is `None` if the metric was not logged."""
        settings = self.settings
        behaviour = self.behaviour
        epoch, wait, best_epoch, best_value, saved_epoch, saved_value, _, _ = state
        epoch += 1
        if value is None:
            return state._replace(epoch=epoch, event="no value")
        if epoch <= settings.start_from_epoch:
            return state._replace(epoch=epoch, event="warm-up")
        if behaviour.nan == "skipped" and math.isnan(value):
            return state._replace(epoch=epoch, event="skipped")
        if behaviour.float32 == "throughout":
            value = float32(value)

        has_diverged = behaviour.nan == "stops" and not math.isfinite(value)
        improved = not has_diverged and self.is_improvement(value, best_value)
        if improved or (behaviour.small_gain_moves_best and self._is_better(value, best_value)):
            best_epoch = epoch
            best_value = value

        wait += 1
        if improved and (
            settings.baseline is None
            or behaviour.baseline_is_first_best
            or self.is_improvement(value, settings.baseline)
        ):
            wait = 0

        saves = improved if behaviour.saves == "best" else self._is_better(value, saved_value)
        if saves or (saved_epoch is None and behaviour.saves_first_epoch):
            saved_epoch = epoch
            # No value improves on NaN, so most checkpoints treat it as if they had no value yet.
            is_replaceable = math.isnan(value) and not behaviour.first_nan_stays_saved
            saved_value = None if is_replaceable else value

        has_reached_patience = wait == settings.patience or (
            wait > settings.patience and behaviour.stops_past_patience
        )
        stopped = has_diverged or (
            has_reached_patience
            and (not improved or behaviour.stops_when_improving)
            and (epoch > 1 or behaviour.stops_on_first_epoch)
        )
        event: Event = "improved" if improved else "missed"
        if has_diverged:
            event = "not finite"
        # `State(...)` would go through a Python function, and take a quarter of the whole step.
        fields = epoch, wait, best_epoch, best_value, saved_epoch, saved_value, stopped, event
        return tuple.__new__(State, fields)

    def iterate_states(
        self, values: Iterable[float | None], start: State | None = None
    ) -> Iterator[State]:
        """Yield the state after each epoch, until the rule stops or `values` ends."""
        state = start or self.create_initial_state()
        for value in values:
            state = self.step(state, value)
            yield state
            if state.stopped:
                return

    def run_to_end(self, values: Iterable[float | None], start: State | None = None) -> State:
        """Return the state after `values` or at the stop, or the start state for empty `values`."""
        state = start or self.create_initial_state()
        for value in values:
            state = self.step(state, value)
            if state.stopped:
                break
        return state

    def will_restore(self, state: State) -> bool:
        """Return whether a run that ends in `state` restores the saved weights."""
        return (
            self.settings.restore_best_weights
            and (state.stopped or self.behaviour.restores_at_limit)
            and (state.saved_epoch is not None or self.behaviour.restore_needs_a_save)
        )

    def get_outcome(self, state: State) -> Outcome:
        last_epoch = state.epoch or None
        kept_epoch = state.saved_epoch if self.will_restore(state) else last_epoch
        best_value = None if state.best_epoch is None else state.best_value
        return Outcome(state.epoch, state.stopped, state.best_epoch, best_value, kept_epoch)

    def apply(self, values: Iterable[float | None]) -> Outcome:
        return self.get_outcome(self.run_to_end(values))

    def _is_better(self, value: float, reference: float | None) -> bool:
        """Return whether `value` is better than `reference` by any amount."""
        return self.sign * value < (math.inf if reference is None else self.sign * reference)


def _resolve_min_delta(settings: Settings, behaviour: Behaviour) -> float:
    if settings.min_delta >= 0 or behaviour.negative_min_delta == "signed":
        return settings.min_delta
    return -settings.min_delta if behaviour.negative_min_delta == "absolute" else 0.0


def _resolve_direction(settings: Settings, behaviour: Behaviour) -> Direction:
    if settings.mode != "auto":
        return settings.mode
    if behaviour.auto_mode == "ending":
        return "max" if settings.monitor.endswith(("acc", "accuracy", "auc")) else "min"
    if behaviour.auto_mode == "contains acc":
        return "max" if "acc" in settings.monitor else "min"
    return infer_monitor_direction(settings.monitor, as_in_keras=behaviour.name.startswith("keras"))


def _validate_support(settings: Settings, behaviour: Behaviour, direction: Direction) -> None:
    name = behaviour.name
    for setting in behaviour.lacks:
        if setting in settings.get_changed_names():
            raise InputError(f"{name} has no {setting}. Leave {setting} out.")
    if settings.patience < behaviour.min_patience:
        raise InputError(f"{name} needs a patience of {behaviour.min_patience} or more.")
    if settings.min_delta < 0 and behaviour.negative_min_delta == "refused":
        raise InputError(f"{name} refuses a negative min_delta. Use {-settings.min_delta}.")
    if direction == "max" and not behaviour.can_maximise:
        raise InputError(f"{name} has no mode='max'. Monitor a loss, or negate the metric.")
