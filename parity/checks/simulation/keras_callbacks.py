"""The monitors and validation schedule of Keras's `fit`, which determine the curves."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from parity.protocol.scripts import KerasFit
from parity.protocol.simulations import Monitor
from parity.protocol.trace import Logs
from parity.stopping.direction import Direction, infer_monitor_direction
from parity.stopping.settings import Settings

_NEAR_TIE = 1e-6
RATE_NAMES = ("lr", "learning_rate")


@dataclass(frozen=True)
class KerasCallbacks:
    fit: KerasFit
    stopper: Settings
    monitors: Sequence[Monitor]
    """The callbacks that monitor a metric, except `stopper`."""
    lockstep_logs: Sequence[Logs]
    metrics: Sequence[str]
    earlier_logs: Sequence[Logs] = ()
    """The real epochs' metrics in the script's earlier trainings."""

    @property
    def epochs(self) -> int:
        return self.fit.options.epochs

    @property
    def stops_early(self) -> bool:
        return self.stopper.patience <= self.epochs

    @property
    def monitored_metrics(self) -> list[str]:
        names = [monitor.settings.monitor for monitor in self.monitors]
        if self.stops_early or self.stopper.restore_best_weights:
            names.insert(0, self.stopper.monitor)
        return list(dict.fromkeys(names))

    def is_validated(self, epoch: int) -> bool:
        frequency = self.fit.options.validation_freq
        if not self.fit.validation:
            return False
        return epoch in frequency if isinstance(frequency, list) else epoch % frequency == 0

    def list_earlier_values(self, metric: str) -> list[float]:
        values = (logs[metric] for logs in self.earlier_logs if metric in logs)
        return list(filter(math.isfinite, values))

    def has_near_tie(self) -> bool:
        """Return whether two logged values differ by about `min_delta`, so rounding decides."""
        for settings in self._list_settings():
            metric = settings.monitor
            values = {logs[metric] for logs in self.lockstep_logs if metric in logs}
            for first, second in itertools.combinations(values, 2):
                if abs(abs(first - second) - settings.min_delta) <= _NEAR_TIE * abs(max(values)):
                    return True
        return False

    def infer_directions(self) -> dict[str, Direction]:
        names = [*(name for logs in self.lockstep_logs for name in logs), *self.metrics]
        directions = {name: _infer_direction(name) for name in names if name not in RATE_NAMES}
        for settings in self._list_settings():
            directions[settings.monitor] = "max" if settings.mode == "max" else "min"
        return directions

    def _list_settings(self) -> list[Settings]:
        return [*(monitor.settings for monitor in self.monitors), self.stopper]


def _infer_direction(metric: str) -> Direction:
    try:
        return infer_monitor_direction(metric, as_in_keras=True)
    except ValueError:
        return "min"
