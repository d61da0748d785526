"""Known faults of custom stoppers, each modelled as a mutation of `Rule`."""

import copy
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from parity.protocol.observation import Observation
from parity.stopping.rule import Rule, State
from parity.stopping.settings import Settings


@dataclass(frozen=True, eq=False)
class Fault:
    name: str
    cause: str
    fix: str
    required_setting: str | None = None
    """The setting that a loop must support for the fault to be observable."""
    traits: Mapping[str, Any] = field(default_factory=dict)
    """Overrides of `Behaviour` fields."""
    settings: Callable[[Settings], Mapping[str, Any]] | None = None
    """Maps the correct settings to overrides of `Settings` fields."""
    min_delta: Callable[[float, float], float] | None = None
    """Maps the correct `min_delta` and the reference value to the effective `min_delta`."""
    state: Callable[[Rule, State, State, float], State] | None = None
    """Maps the rule, the states before and after a correct step, and the value to a new state."""
    weights: Callable[[Observation], Observation] | None = None
    """Maps the correct `Observation` to one with the faulty final weights."""
    requires_nan: bool = False
    """Whether the fault is observable only on a curve with a NaN or an infinity."""
    affects_stop_epoch: bool = True
    """Whether the fault can change the stop epoch, and not only the final weights."""


def _skip_wait_reset(rule: Rule, before: State, after: State, value: float) -> State:
    return after._replace(wait=before.wait) if after.event == "improved" else after


def _increment_wait_on_improvement(rule: Rule, before: State, after: State, value: float) -> State:
    return after._replace(wait=before.wait + 1) if after.event == "improved" else after


def _set_best_to_previous(rule: Rule, before: State, after: State, value: float) -> State:
    return after._replace(best_value=value) if after.event == "missed" else after


def _make_wait_filter(
    is_excluded: Callable[[float, float], bool],
) -> Callable[[Rule, State, State, float], State]:
    """Return a state hook that does not increment `wait` if `is_excluded(gain, min_delta)`."""

    def adjust_state(rule: Rule, before: State, after: State, value: float) -> State:
        if after.event != "missed" or before.best_value is None:
            return after
        gain = rule.sign * (before.best_value - value)
        if is_excluded(gain, rule.settings.min_delta):
            return after._replace(wait=before.wait, stopped=False)
        return after

    return adjust_state


def _skip_non_finite(rule: Rule, before: State, after: State, value: float) -> State:
    return after if math.isfinite(value) else before._replace(epoch=after.epoch)


def _make_warm_up_counter(
    may_stop_in_last_epoch: bool,
) -> Callable[[Rule, State, State, float], State]:
    def adjust_state(rule: Rule, before: State, after: State, value: float) -> State:
        if after.event != "warm-up":
            return after
        without_warm_up = copy.copy(rule)
        without_warm_up.settings = replace(rule.settings, start_from_epoch=0)
        counted = Rule.step(without_warm_up, before, value)
        may_stop = may_stop_in_last_epoch and counted.epoch == rule.settings.start_from_epoch
        return counted._replace(stopped=counted.stopped and may_stop)

    return adjust_state


_RESTORE = "restore_best_weights"

FAULTS = (
    # These two come first, because the other `state` hooks must also apply to their output.
    *(
        Fault(
            "start-as-min-epochs",
            "The first `start_from_epoch` epochs count, and only the stop is delayed. Keras "
            "ignores them altogether.",
            "Skip an epoch while its number, counted from 0, is below start_from_epoch.",
            "start_from_epoch",
            state=_make_warm_up_counter(may_stop_in_last_epoch),
        )
        for may_stop_in_last_epoch in (True, False)
    ),
    Fault(
        "patience-off-by-one",
        "It stops one epoch late: it waits for more than `patience` epochs without improvement.",
        "Stop when `wait >= patience`, after adding this epoch to `wait`.",
        settings=lambda settings: {"patience": settings.patience + 1},
    ),
    Fault(
        "patience-off-by-one",
        "It stops one epoch early: its count of epochs without improvement is one too high.",
        "Reset `wait` to 0 on an improvement, and stop when `wait >= patience`.",
        settings=lambda settings: {"patience": max(settings.patience - 1, 0)},
    ),
    Fault(
        "stops-while-improving",
        "It tests patience on improving epochs too, so patience 0 ends the run at once.",
        "Test `wait >= patience` only in an epoch without improvement.",
        traits={"stops_when_improving": True, "stops_on_first_epoch": True},
    ),
    Fault(
        "patience-zero-never-stops",
        "With patience 0 it never stops. Keras then stops at the first epoch without improvement.",
        "Test `wait >= patience`, not `wait == patience` or `if patience and ...`.",
        settings=lambda settings: {"patience": settings.patience or 10**6},
    ),
    Fault(
        "never-stops",
        "It runs every epoch, whatever the metric does.",
        "Break out of the loop when the stopper fires, and take the epochs one at a time.",
        settings=lambda settings: {"patience": 10**6},
    ),
    Fault(
        "counter-never-reset",
        "An improvement does not reset the count of epochs without improvement.",
        "Set `wait = 0` on each improvement.",
        state=_skip_wait_reset,
    ),
    Fault(
        "counter-never-reset",
        "The count goes up in every epoch, and an improvement does not reset it.",
        "Set `wait = 0` on each improvement.",
        state=_increment_wait_on_improvement,
    ),
    Fault(
        "min-delta-as-tolerance",
        "Any gain resets the count, and an epoch counts only if it is worse by more than "
        "min_delta. In Keras, every epoch counts that does not gain more than min_delta.",
        "Use `if value + min_delta < best: ... else: wait += 1`.",
        "min_delta",
        min_delta=lambda min_delta, best: 0.0,
        state=_make_wait_filter(lambda gain, min_delta: not gain < -min_delta),
    ),
    Fault(
        "tie-not-counted",
        "A gain of exactly min_delta, or a tie, neither resets the count nor adds to it.",
        "Add to `wait` under `else`, not under a second comparison.",
        state=_make_wait_filter(lambda gain, min_delta: not gain < min_delta),
    ),
    Fault(
        "tie-not-counted",
        "A value that equals the best neither resets the count nor adds to it.",
        "Add to `wait` under `else`, not under a second comparison.",
        "min_delta",
        state=_make_wait_filter(lambda gain, min_delta: gain == 0),
    ),
    Fault(
        "compares-with-previous",
        "It compares each value with the previous one, not with the best so far.",
        "Update `best` only on an improvement.",
        state=_set_best_to_previous,
    ),
    Fault(
        "wrong-direction",
        "It looks for the highest value where the lowest is best, and the other way round.",
        "Count a fall as an improvement for a loss, and a rise for an accuracy.",
        settings=lambda settings: {"mode": "max" if settings.mode == "min" else "min"},
    ),
    Fault(
        "wrong-direction",
        "It always looks for the lowest value, also of a metric that should rise.",
        "Multiply the value by -1 when the mode is 'max'.",
        settings=lambda settings: {"mode": "min"},
    ),
    Fault(
        "min-delta-sign",
        "min_delta has the wrong sign, so a slightly worse value counts as an improvement.",
        "Demand `value + min_delta < best`, or `value - min_delta > best` for a rising metric.",
        "min_delta",
        min_delta=lambda min_delta, best: -min_delta,
    ),
    Fault(
        "min-delta-sign",
        "For a rising metric, min_delta has the wrong sign.",
        "Demand `value - min_delta > best` when the mode is 'max'.",
        "min_delta",
        traits={"negative_min_delta": "signed"},
        settings=lambda settings: {
            "min_delta": abs(settings.min_delta) * (-1 if settings.mode == "max" else 1)
        },
    ),
    Fault(
        "min-delta-relative",
        "min_delta is taken as a fraction of the best value. In Keras it is absolute.",
        "Demand `value + min_delta < best`.",
        "min_delta",
        min_delta=lambda min_delta, best: min_delta * abs(best),
    ),
    Fault(
        "min-delta-relative",
        "min_delta scales the best value, as in `best * (1 - min_delta)`. In Keras it is absolute.",
        "Demand `value + min_delta < best`.",
        "min_delta",
        min_delta=lambda min_delta, best: min_delta * best,
    ),
    # This follows the other `min_delta` hooks, because it subtracts an epsilon from their result.
    Fault(
        "tie-is-improvement",
        "A tie counts as an improvement: it has `<=` where Keras has `<`.",
        "Compare strictly: `value + min_delta < best`.",
        min_delta=lambda min_delta, best: (
            min_delta - max(abs(best), abs(min_delta), 1e-20) * 2**-18
        ),
    ),
    Fault(
        "min-delta-ignored",
        "Any gain counts as an improvement, whatever min_delta is.",
        "Demand `value + min_delta < best`.",
        "min_delta",
        settings=lambda settings: {"min_delta": 0.0},
    ),
    Fault(
        "min-delta-moves-best",
        "A gain below min_delta still moves `best`, so small gains never add up.",
        "Update `best` only when the gain exceeds min_delta.",
        "min_delta",
        traits={"small_gain_moves_best": True},
    ),
    Fault(
        "min-delta-negative",
        "A negative min_delta is used as it is. Keras takes its absolute value.",
        "Use `abs(min_delta)`.",
        "min_delta",
        traits={"negative_min_delta": "signed"},
    ),
    Fault(
        "saves-on-any-gain",
        "It saves the weights on any gain. Keras saves them only on a gain above min_delta.",
        "Save the weights in the same branch that resets the wait.",
        _RESTORE,
        traits={"saves": "any gain"},
        affects_stop_epoch=False,
    ),
    Fault(
        "weights-by-reference",
        "The last epoch's weights are left: the best ones were kept by reference, so training went "
        "on to change them, or they are never loaded back.",
        "Save `copy.deepcopy(model.state_dict())`, and load it into the same model at the end.",
        _RESTORE,
        settings=lambda settings: {_RESTORE: False},
        affects_stop_epoch=False,
    ),
    Fault(
        "buffers-not-restored",
        "The parameters are restored but not the buffers, such as BatchNorm's running statistics.",
        "Save and load `model.state_dict()`, not `model.parameters()`.",
        _RESTORE,
        weights=lambda observation: observation._replace(buffers=observation.epochs),
        affects_stop_epoch=False,
    ),
    Fault(
        "no-restore-at-limit",
        "The best weights are restored only after an early stop, not when the epochs run out.",
        "Restore after the loop, not next to the `break`.",
        _RESTORE,
        traits={"restores_at_limit": False},
        affects_stop_epoch=False,
    ),
    Fault(
        "always-restores",
        "It restores the best weights although restore_best_weights is False.",
        "Restore only if `settings.restore_best_weights`, and list that setting in `supports`.",
        settings=lambda settings: {_RESTORE: True},
        affects_stop_epoch=False,
    ),
    Fault(
        "baseline-as-first-best",
        "`best` starts at the baseline, as up to Keras 2.4. Later releases keep the two separate.",
        "Track `best` without the baseline, and reset the wait only when a value beats both.",
        "baseline",
        traits={
            "baseline_is_first_best": True,
            "stops_on_first_epoch": True,
            "saves_first_epoch": False,
        },
    ),
    Fault(
        "baseline-as-first-best",
        "`best` starts at the baseline, as up to Keras 2.4. Later releases keep the two separate.",
        "Track `best` without the baseline, and reset the wait only when a value beats both.",
        "baseline",
        traits={"baseline_is_first_best": True},
    ),
    Fault(
        "baseline-ignored",
        "The baseline has no effect.",
        "Reset the wait only when a value beats the baseline as well as the best.",
        "baseline",
        settings=lambda settings: {"baseline": None},
    ),
    Fault(
        "start-off-by-one",
        "It ignores one epoch too few. Keras ignores the first `start_from_epoch` epochs.",
        "Skip an epoch while its number, counted from 0, is below start_from_epoch.",
        "start_from_epoch",
        settings=lambda settings: {"start_from_epoch": max(settings.start_from_epoch - 1, 0)},
    ),
    Fault(
        "start-ignored",
        "start_from_epoch has no effect.",
        "Skip an epoch while its number, counted from 0, is below start_from_epoch.",
        "start_from_epoch",
        settings=lambda settings: {"start_from_epoch": 0},
    ),
    Fault(
        "nan-is-improvement",
        "A NaN counts as an improvement, since `value >= best` is false for it.",
        "Test for the improvement, `value + min_delta < best`, and add to `wait` under `else`.",
        traits={"nan": "improvement", "first_best": "first value", "first_nan_stays_saved": True},
        requires_nan=True,
    ),
    Fault(
        "nan-is-improvement",
        "A NaN in the first epoch becomes the best, and nothing ever beats it.",
        "Never take a NaN as the first best.",
        traits={"first_best": "first value", "first_nan_stays_saved": True},
        requires_nan=True,
    ),
    Fault(
        "nan-stops",
        "A NaN or an infinity stops the run at once. In Keras it is an epoch without improvement.",
        "Count it as an epoch without improvement, or use TerminateOnNaN in Keras too.",
        traits={"nan": "stops"},
        requires_nan=True,
    ),
    Fault(
        "nan-skipped",
        "An epoch with a NaN is skipped, so a diverged run never stops.",
        "Count it as an epoch without improvement, as Keras does.",
        traits={"nan": "skipped"},
        requires_nan=True,
    ),
    Fault(
        "nan-skipped",
        "An epoch with a NaN or an infinity is skipped, so a diverged run never stops.",
        "Count it as an epoch without improvement, as Keras does.",
        state=_skip_non_finite,
        requires_nan=True,
    ),
)
