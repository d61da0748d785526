"""Compare the port's learning rate with Keras's at each update.

A port that changes its rate in `train_step` or `validate` must match Keras's rate. Any other port
may change its rate in the epoch loop, which the check does not run, so the check supplies the rate.
"""

import math
from typing import NamedTuple

from parity.checks import tolerances
from parity.protocol.keras_records import Callbacks


class RateMismatch(NamedTuple):
    update: int
    epoch: int
    keras: float
    torch: float


class RateTracker:
    """Records rate mismatches when the optimizer calls it. Call `expect_rate` before each step."""

    def __init__(self, callbacks: Callbacks, is_comparable: bool) -> None:
        """Create a tracker. `is_comparable` is false if `lr` may not be the effective rate."""
        self.first_supplied: RateMismatch | None = None
        """The first update for which the check supplied Keras's rate."""
        self.mismatch: RateMismatch | None = None
        self.start_mismatch: RateMismatch | None = None
        self.is_changed_by_port = False
        self.is_changed_by_keras = False
        self.ratios: list[float] = []
        """The learning rate of each parameter group, as a multiple of Keras's rate."""
        self._callbacks = callbacks
        self._is_comparable = is_comparable
        self._keras_rate: float | None = None
        self._max_rate = 0.0
        self._varies_within_epochs = False
        self._start: list[float] = []
        self._epoch = 0
        self._update_count = 0

    def expect_rate(self, rate: float, epoch: int, by_callback: bool = False) -> None:
        if self._keras_rate is not None and rate != self._keras_rate:
            self.is_changed_by_keras = True
            if epoch == self._epoch and not by_callback:
                self._varies_within_epochs = True
        self._keras_rate = rate
        self._max_rate = max(self._max_rate, rate)
        self._epoch = epoch

    def __call__(self, actual: list[float]) -> list[float]:
        """Return the rates to apply in this update, given each parameter group's `actual` rate."""
        self._update_count += 1
        keras = self._keras_rate
        if keras is None:
            return actual
        if not self._start:
            self._start = actual
            self.ratios = self._compute_ratios(actual, keras)
        expected = [ratio * keras for ratio in self.ratios]
        if actual != self._start and not self.is_changed_by_port:
            self.is_changed_by_port = True
            self.mismatch = self.mismatch or self.first_supplied  # Its own change came too late.
        pairs = zip(expected, actual, strict=True)
        differing = next((pair for pair in pairs if not self._is_close(*pair)), None)
        if differing is None:
            return actual
        mismatch = RateMismatch(self._update_count, self._epoch, *differing)
        if not self.is_changed_by_port and not self._varies_within_epochs:
            self.first_supplied = self.first_supplied or mismatch
            return expected
        if not self._is_comparable:
            return actual
        self.mismatch = self.mismatch or mismatch
        return expected

    def _compute_ratios(self, actual: list[float], keras: float) -> list[float]:
        overridden = self._callbacks.overridden_rate
        base = keras
        if not self._is_close(keras, actual[0]):
            if overridden is not None and self._is_close(overridden, actual[0]):
                base = overridden
            elif overridden is not None or not self._callbacks.start_rate_is_known:
                self.start_mismatch = RateMismatch(1, 1, keras, actual[0])
                base = actual[0]
        ratios = (rate / base if base else 1.0 for rate in actual)
        return [1.0 if math.isclose(x, 1, rel_tol=tolerances.RATE) else x for x in ratios]

    def _is_close(self, a: float, b: float) -> bool:
        """Return whether rates `a` and `b` are equal within Keras's float32 rounding error."""
        floor = 4 * tolerances.LAST_BIT * self._max_rate
        return math.isclose(a, b, rel_tol=tolerances.RATE, abs_tol=floor)


class RateSetter(RateTracker):
    """A tracker that always sets Keras's rate. Separate simulations compare a script's schedule."""

    def __call__(self, actual: list[float]) -> list[float]:
        self.is_changed_by_port = True
        keras = self._keras_rate
        if keras is None:
            return actual
        self.ratios = self.ratios or self._compute_ratios(actual, keras)
        return [ratio * keras for ratio in self.ratios]
