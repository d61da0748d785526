"""Detect whether the rounding of logged values could change an outcome."""

import itertools
import math
from collections.abc import Iterator, Sequence
from decimal import Decimal

from parity.replays.logs import Curve
from parity.replays.result import Result
from parity.stopping.rule import State

_FULL_PRECISION = 8
"""The number of significant digits at which a log counts as not rounded."""
_MAX_PERTURBATIONS = 20


class _Precision:
    def __init__(self, curve: Curve) -> None:
        finite = (value for value in curve.values if value and math.isfinite(value))
        decimals = [
            Decimal(repr(value)).normalize().as_tuple() for value in itertools.islice(finite, 500)
        ]
        self._fixed_decimals = curve.run.table.decimals
        self._digits = max((len(decimal.digits) for decimal in decimals), default=_FULL_PRECISION)
        self._exponent = min((int(decimal.exponent) for decimal in decimals), default=0)
        self.is_rounded = self._fixed_decimals is not None or self._digits < _FULL_PRECISION

    def get_unit(self, value: float) -> float:
        """Return the unit in the last printed digit of `value`."""
        magnitude = math.floor(math.log10(abs(value))) if value and math.isfinite(value) else -300
        if self._fixed_decimals is None:
            return 10.0 ** max(min(self._exponent, 0), magnitude - self._digits + 1)
        if magnitude < -3:  # Keras switches to scientific notation below 1e-3.
            return 10.0 ** (magnitude - self._fixed_decimals)
        return 10.0**-self._fixed_decimals


def build_notes(curve: Curve, results: Sequence[Result]) -> list[str]:
    precision = _Precision(curve)
    if not precision.is_rounded:
        return []
    notes = (_build_note(result, curve, precision) for result in results)
    return list(dict.fromkeys(note for note in notes if note))


def _build_note(result: Result, curve: Curve, precision: _Precision) -> str | None:
    """Describe the first epoch at which a rounding error could change `result.outcome`."""
    rule = result.rule
    perturbations = _find_perturbations(result, curve, precision)
    for before, value in itertools.islice(perturbations, _MAX_PERTURBATIONS):
        remaining = itertools.islice(curve.values, before.epoch + 1, None)
        outcome = rule.get_outcome(rule.run_to_end(itertools.chain([value], remaining), before))
        if outcome.decision != result.outcome.decision:
            end = f"stop at epoch {outcome.stop_epoch}" if outcome.stopped_early else "not stop"
            return (
                f"The log is rounded, and epoch {before.epoch + 1} ({curve.values[before.epoch]:g})"
                f" is too close to call. With all digits, {rule.settings or 'the defaults'} might "
                f"{end}, with best epoch {outcome.best_epoch}."
            )
    return None


def _find_perturbations(
    result: Result, curve: Curve, precision: _Precision
) -> Iterator[tuple[State, float]]:
    """Yield each perturbation within rounding error that changes an epoch's `event` or `wait`.

    Each item is the preceding state and the epoch's value, perturbed in opposite directions.
    """
    rule = result.rule
    for before, after in result.get_transitions(curve):
        value = curve.values[before.epoch]
        best = before.best_value
        if value is None or after.event not in ("improved", "missed"):
            continue
        for shift in (0.499 * rule.sign, -0.499 * rule.sign):
            shifted_value = value + shift * precision.get_unit(value)
            shifted_state = before
            if best is not None and before.best_epoch:
                shifted_state = before._replace(best_value=best - shift * precision.get_unit(best))
            other = rule.step(shifted_state, shifted_value)
            if other.event != after.event or other.wait != after.wait:
                yield shifted_state, shifted_value
