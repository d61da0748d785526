"""Find the shortest curve on which two rules stop at different epochs or keep different weights.

The search enumerates short prefixes of values around each threshold, and extends each without
improvement until one rule stops. A rule's state is too small for longer prefixes to add coverage.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from parity.stopping.rule import Rule, State, float32

ORDINARY = "ordinary values"

_PREFIX_EPOCHS = 4


def generate_values_by_kind(source: Rule, target: Rule) -> dict[str, list[float]]:
    """Return the candidate metric values for each kind of curve, with the worst value first."""
    # The values are chosen for a minimized metric, and the sign is applied at the end.
    min_delta = abs(source.min_delta)
    baseline = source.settings.baseline
    centre = 1.0 if baseline is None else source.sign * baseline
    # `step` is far above float32 resolution for any `min_delta`.
    step = max(2 * min_delta if min_delta else 0.2, 0.1, abs(centre) / 10)
    ordinary = [centre + 2 * step, centre + step, centre, centre - step]
    if min_delta > 1e-6 * abs(centre):
        ordinary += [centre - 0.6 * min_delta, centre - 1.2 * min_delta]
    ordinary = [float(f"{value:.12g}") for value in ordinary]
    worst = ordinary[0]
    kinds = {
        ORDINARY: ordinary,
        "NaN or infinity": [worst, centre, centre - step, math.nan, math.inf, -math.inf],
        "a tie within rounding": [worst, *_find_near_tie(source, target, centre)],
    }
    return {
        kind: [source.sign * value for value in dict.fromkeys(values)]
        for kind, values in kinds.items()
    }


def _find_near_tie(source: Rule, target: Rule, centre: float) -> tuple[float, float]:
    """Return two values, about `min_delta` apart, that `source` and `target` round differently."""
    for extra_gain, hundredths in itertools.product((0, 1e-9, 1e-7, 1e-16, -1e-16), range(300)):
        best = round(centre - hundredths / 100, 10)
        value = best - source.min_delta - extra_gain * max(abs(best), abs(source.min_delta))
        pair = [source.sign * value, source.sign * best]
        improves_in_source = source.is_improvement(*pair)
        if target.behaviour.float32 == "throughout":
            pair = [float32(operand) for operand in pair]
        if target.is_improvement(*pair) != improves_in_source:
            return best, value
    return centre, centre - 1e-9


class _Prefix(NamedTuple):
    """The first epochs of a curve, and the state of each rule after them."""

    curve: list[float]
    source: State
    target: State


def find_divergence(source: Rule, target: Rule, values: Sequence[float]) -> list[float] | None:
    """Return the shortest curve of `values` (worst first) on which the rules differ, or `None`."""
    max_length = source.settings.start_from_epoch + source.settings.patience + _PREFIX_EPOCHS + 2
    shortest = None
    prefixes = [_Prefix([], source.create_initial_state(), target.create_initial_state())]
    for length in range(1, _PREFIX_EPOCHS + 1):
        prefixes = _extend_prefixes(source, target, prefixes, values)
        for prefix in prefixes:
            if length > max_length:
                return shortest
            if curve := _extend_to_divergence(source, target, prefix, values[0], max_length):
                shortest = curve
                max_length = len(curve) - 1
    return shortest


def _extend_prefixes(
    source: Rule, target: Rule, prefixes: list[_Prefix], values: Sequence[float]
) -> list[_Prefix]:
    # Prefixes that produce the same pair of states are equivalent, so deduplicate them.
    # The key is a `repr`, because a state with a NaN does not equal itself.
    by_state = {}
    for prefix in prefixes:
        if prefix.source.stopped:
            continue
        for value in reversed(values):
            states = source.step(prefix.source, value), target.step(prefix.target, value)
            by_state[repr(states)] = _Prefix([*prefix.curve, value], *states)
    return list(by_state.values())


def _extend_to_divergence(
    source: Rule, target: Rule, prefix: _Prefix, worst: float, max_length: int
) -> list[float] | None:
    curve = list(prefix.curve)
    source_state = prefix.source
    target_state = prefix.target
    while (
        source_state.stopped == target_state.stopped
        and source.get_outcome(source_state).kept_epoch
        == target.get_outcome(target_state).kept_epoch
    ):
        if source_state.stopped or len(curve) >= max_length:
            return None
        curve.append(worst)
        source_state = source.step(source_state, worst)
        target_state = target.step(target_state, worst)
    return curve
