"""Synthetic curves for comparing a script's stopper and schedule with Keras's callbacks.

A curve is specified as gains over its first value. None has a gain of exactly `min_delta`,
where the result would depend on rounding.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from parity.checks.simulation.keras_callbacks import KerasCallbacks
from parity.conformance.cases import Case
from parity.conformance.faults import FAULTS, Fault
from parity.conformance.hypotheses import FaultHypothesis
from parity.protocol.simulations import has_nan
from parity.protocol.trace import Logs
from parity.report.blocks import Cell, format_curve
from parity.stopping.behaviours import get_behaviour
from parity.stopping.settings import Settings

_GAIN = 2**-6
_TINY_GAIN = 2**-20
_BASE_VALUES = {"min": 0.4453, "max": 0.3047}
_MAX_PLATEAU_EPOCHS = 120
_DEFAULT_PATIENCE = _MAX_PLATEAU_EPOCHS // 3
_SWEEP_EPOCHS = 40
_CROSSING_OFFSETS = -0.4973, 0.1661, 0.4973
_MAX_RISE_FACTOR = 1e6
_MAX_SHOWN_VALUES = 40
_MAX_RECORDED_EPOCHS = 300


@dataclass(frozen=True)
class Curve:
    metric: str
    history: list[Logs]
    """The logs per epoch. The length can exceed Keras's `epochs` by 1."""
    is_improving: bool = False
    is_recorded: bool = False
    """Whether `history` holds Keras's logs of the lockstep epochs."""
    diverges_at: int | None = None
    """The first epoch with a NaN or a large rise."""
    is_sweep: bool = False

    @property
    def has_nan(self) -> bool:
        return any(map(has_nan, self.history))

    @property
    def has_plateau(self) -> bool:
        """Whether the curve is synthetic, and its metric stalls or turns."""
        values = [value for value in self.values if value is not None]
        gains = {np.sign(after - before) for before, after in itertools.pairwise(values)}
        return len(gains) > 1 and not self.is_recorded and not self.is_sweep

    def has_diverged(self, epoch: int) -> bool:
        return self.diverges_at is not None and epoch >= self.diverges_at

    @property
    def values(self) -> tuple[float | None, ...]:
        return tuple(logs.get(self.metric) for logs in self.history)

    def to_evidence(self, epochs: int) -> dict[str, Cell]:
        values = [round(value, 7) for value in self.values[:epochs] if value is not None]
        text = format_curve(values)
        if len(values) > _MAX_SHOWN_VALUES:
            text = f"{format_curve(values[:3])} ... {format_curve(values[-3:])}"
        return {f"{self.metric} by epoch": text}


class CurveBuilder:
    def __init__(self, callbacks: KerasCallbacks, epochs: int) -> None:
        self._callbacks = callbacks
        self._epochs = epochs
        self._stopper = stopper = callbacks.stopper
        self._patience = max(stopper.patience, 1) if callbacks.stops_early else _DEFAULT_PATIENCE
        self._directions = callbacks.infer_directions()
        self._validated = [callbacks.is_validated(epoch) for epoch in range(1, epochs + 2)]
        self._monitors = [stopper]
        self._plateau_epochs = {row.settings: row.plateau_epochs for row in callbacks.monitors}
        # The stopper's curves already cover a checkpoint that monitors the same metric.
        for _, settings, code, _ in callbacks.monitors:
            if settings.patience or code or settings.monitor != stopper.monitor:
                self._monitors.append(settings)

    def build_improving(self) -> Curve:
        gains = self._compute_steady_gains(self._stopper.monitor)
        return replace(self._build_curve(self._stopper, gains), is_improving=True)

    def build_plateau_curves(self) -> list[Curve]:
        """Return the curves with plateaus. Each metric's first one improves for three epochs."""
        stopper = self._stopper
        curves = [curve for settings in self._monitors for curve in self._generate_curves(settings)]
        curves.append(self._build_all_stalling(curves[0]))
        if stopper.baseline is not None:  # It improves, but never reaches the baseline.
            step = _compute_step(stopper)
            gains = [step * n for n in range(stopper.start_from_epoch + 2 * self._patience + 3)]
            start = stopper.baseline + (1 if stopper.mode == "min" else -1) * (gains[-1] + step)
            curves.append(self._build_curve(stopper, gains, start))
        is_validation = stopper.monitor.startswith("val_")
        value_count = sum(self._validated[: self._epochs]) if is_validation else self._epochs
        if self._callbacks.stops_early and self._patience > 1 and value_count > 2:
            gains = self._compute_steady_gains(stopper.monitor)[:value_count]
            gains[-1] = gains[-3]  # It gets worse only at the epoch limit.
            curves.append(self._build_curve(stopper, [*gains, gains[-1]]))
        return curves

    def build_setting_curves(self) -> list[Curve]:
        """Return the plateau curves that show `patience` and bracket `min_delta`."""
        brackets = itertools.chain(*map(self._generate_brackets, self._monitors))
        return [next(self._generate_curves(self._stopper)), *brackets]

    def build_beyond_earlier(self, is_better: bool) -> Curve:
        """Return a curve that improves and then stalls, beyond all values of earlier trainings."""
        patience = min(max(settings.patience for settings in self._monitors), _DEFAULT_PATIENCE)
        length = min(self._stopper.start_from_epoch + patience + 2, max(self._epochs - 1, 1))
        gains = [*range(length), *[length - 1.5] * (patience + 2)]
        history = self.build_improving().history[: len(gains)]
        for settings in self._monitors:
            metric, step = settings.monitor, _compute_step(settings)
            earlier = self._callbacks.list_earlier_values(metric)
            if self._directions[metric] == "min" and earlier:
                start = min(earlier) - step if is_better else max(earlier) + (length + 1) * step
                step = -step
            elif earlier:  # A script may initialize its best value to 0.
                start = max(earlier) + step if is_better else step / 2
            for logs, gain in zip(
                (logs for logs in history if metric in logs), gains, strict=False
            ):
                logs[metric] = start + gain * step if earlier else logs[metric]
        return Curve(self._stopper.monitor, history)

    def generate_trailing_curve(self) -> Iterator[Curve]:
        """Yield the curve that is worse than the earlier trainings, if there are any."""
        if self._callbacks.earlier_logs and self._callbacks.monitored_metrics:
            yield self.build_beyond_earlier(is_better=False)

    def build_continuation(self) -> Curve:
        """Return the logs of the lockstep, followed by worse ones up to the epoch limit."""
        history = self._select_lockstep_logs()
        latest = {name: value for logs in history for name, value in logs.items()}
        remaining = self.build_improving().history[len(history) : self._epochs]
        for number, logs in enumerate(remaining[:_MAX_RECORDED_EPOCHS], 1):
            values = {name: latest.get(name, value) for name, value in logs.items()}
            history.append(self._worsen_logs(values, 1 + number * _GAIN, is_nan=False))
        return Curve(self._stopper.monitor, history)

    def _select_lockstep_logs(self) -> list[Logs]:
        return [
            {name: logs[name] for name in self._directions if name in logs}
            for logs in self._callbacks.lockstep_logs
        ]

    def generate_missing_curves(self, curves: Sequence[Curve]) -> Iterator[Curve]:
        """Yield a greedy cover of the known stopper faults that `curves` do not expose."""
        supported = None, *self._stopper.get_changed_names()
        faults = {fault for fault in FAULTS if fault.required_setting in supported}
        faults -= {fault for fault in faults if fault.requires_nan}
        for curve in curves:
            faults -= self._find_exposed_faults(curve, faults)
        candidates = {curve.values: curve for curve in self._generate_candidates()}.values()
        covers = [(curve, self._find_exposed_faults(curve, faults)) for curve in candidates]
        while True:
            curve, exposed = max(covers, key=lambda cover: len(cover[1] & faults))
            if faults.isdisjoint(exposed):
                return
            faults -= exposed
            yield curve

    def generate_diverging_curves(self) -> Iterator[Curve]:
        """Yield a curve on which all metrics diverge, and a curve on which the losses are NaN.

        The first value that the stopper counts is finite, because Keras releases disagree
        on a NaN there. A rising metric, such as an accuracy, stays finite on NaN outputs.
        """
        stopper, history = self._stopper, self.build_improving().history
        logged = [n for n, logs in enumerate(history[: self._epochs]) if stopper.monitor in logs]
        counted = [index for index in logged if index >= stopper.start_from_epoch]
        if len(counted) < 2:
            return
        start = counted[1]
        latest = {name: value for logs in history[:start] for name, value in logs.items()}
        # The rise is complete one value before the stop or the limit, so that a guard is visible.
        rise_epochs = counted[1:-1][: self._patience - 1][-1:] or [start]
        growth = _MAX_RISE_FACTOR ** (1 / (rise_epochs[0] - start + 1))
        length = _SWEEP_EPOCHS
        if self._callbacks.stops_early:
            length = max(_MAX_RECORDED_EPOCHS, 3 * self._patience)
        for is_nan in (False, True):
            diverged = []
            for number, logs in enumerate(history[start : start + length], 1):
                factor = growth ** min(number, rise_epochs[0] - start + 1) + number
                values = {name: latest.get(name, value) for name, value in logs.items()}
                diverged.append(self._worsen_logs(values, factor, is_nan))
            yield Curve(stopper.monitor, [*history[:start], *diverged], diverges_at=start + 1)

    def generate_steering_curves(self, thresholds: Iterable[float]) -> Iterator[Curve]:
        """Yield curves that maximize a script's counters, and one that crosses each threshold."""
        step = _compute_step(self._stopper)
        length = min(self._epochs + 1, _MAX_RECORDED_EPOCHS)
        plateau = self._patience - 1 if self._callbacks.stops_early else length
        for stall in sorted({min(plateau, 1), plateau, length}):
            gains = [0.0]
            while len(gains) < length:
                best = max(gains)
                gains += [*(best - step * (1 + n / stall) for n in range(stall)), best + step]
            yield self._build_curve(self._stopper, gains[:length])
        for threshold in thresholds:
            if 0 < threshold < math.inf:
                yield self._build_crossing(threshold)

    def _build_crossing(self, threshold: float) -> Curve:
        """Return a curve on which each metric that can reach `threshold` passes it, and stalls."""
        plateau = [_CROSSING_OFFSETS[-1] / 2] * (max(item.patience for item in self._monitors) + 2)
        offsets = [*_CROSSING_OFFSETS, *plateau][:_MAX_RECORDED_EPOCHS]
        history = self.build_improving().history[: 1 + len(offsets)]
        # The first epoch stays ordinary, because a script may start its best value at 1e9.
        for logs, offset in zip(history[1:], offsets, strict=False):
            for name in logs:
                if self._directions[name] == "min":
                    logs[name] = threshold * (1 - offset)
                elif threshold < 1:
                    logs[name] = threshold + offset * min(threshold, 1 - threshold)
        return Curve(self._stopper.monitor, history)

    def _worsen_logs(self, logs: Logs, factor: float, is_nan: bool) -> Logs:
        worsened = {}
        for name, value in logs.items():
            is_falling = self._directions[name] == "min"
            scaled = value * factor if is_falling == (value > 0) else value / factor
            worsened[name] = math.nan if is_nan and is_falling else scaled
        return worsened

    def generate_real_scale_curves(self) -> Iterator[Curve]:
        history = self._select_lockstep_logs()
        first = {name: value for logs in reversed(history) for name, value in logs.items()}
        yield self._build_sweep(first)
        if len(history) <= _MAX_RECORDED_EPOCHS and not self._callbacks.has_near_tie():
            yield Curve(self._stopper.monitor, history, is_recorded=True)

    def _find_exposed_faults(self, curve: Curve, faults: set[Fault]) -> set[Fault]:
        behaviour = get_behaviour(self._callbacks.fit.release)
        values = tuple(logs.get(self._stopper.monitor) for logs in curve.history[: self._epochs])
        case = Case("stopping", self._stopper, values)
        expected = FaultHypothesis(behaviour).predict(case)
        # The retained weights are not observable if the curve ends before the training does.
        has_ended = expected.epochs < len(values) or len(values) == self._epochs
        matches = FaultHypothesis.agrees if has_ended else FaultHypothesis.matches_stop_epoch
        hypotheses = {fault: FaultHypothesis(behaviour, [fault]) for fault in faults}
        return {fault for fault in faults if not matches(hypotheses[fault], case, expected)}

    def _generate_candidates(self) -> Iterator[Curve]:
        """Yield candidate curves whose pattern starts in epoch 2, to fit any epoch limit."""
        stopper, patience = self._stopper, min(self._patience, self._epochs)
        step, margin = _compute_step(stopper), stopper.min_delta
        sign = 1 if stopper.mode == "min" else -1
        jumps = dict.fromkeys([-step, step, *(margin * n for n in (0, 0.9, -0.5, 1.1))])
        slopes = dict.fromkeys([0, step / (2 * patience + 1.3), 0.61 * margin, step, -step / 64])
        lines = itertools.product(jumps, slopes)
        shapes = [[0, *(jump + slope * n for n in range(patience + 1))] for jump, slope in lines]
        for gains in (*shapes, [0, -step, step]):
            starts: list[float | None] = [None]
            if (baseline := stopper.baseline) is not None:
                offsets = max(gains) + 2 * step, 0.53 * step, 0.27 * margin, -0.27 * margin
                values = [baseline + sign * offset for offset in offsets if offset]
                # A script may initialize its best value to 0 if the metric is positive.
                starts += [value for value in values if value > 0 or baseline <= 0]
            if not self._callbacks.stops_early:  # Only the epoch limit ends the training.
                gains += [-step] * self._epochs
            yield from (self._build_worsening(stopper, gains, start) for start in starts)

    def _generate_curves(self, settings: Settings) -> Iterator[Curve]:
        step, margin, patience = _compute_step(settings), settings.min_delta, self._patience
        build = partial(self._build_worsening, settings)
        is_stopper = settings is self._stopper
        if is_stopper or settings.monitor != self._stopper.monitor:  # Otherwise they are equal.
            yield build([0, step, 2 * step])  # Stalling.
            if is_stopper and not self._callbacks.stops_early:
                return
            recovering = [0.0, step]
            for _ in range(3):
                best = recovering[-1]
                recovering += [best - step * (2 - n / patience) for n in range(patience - 1)]
                recovering.append(best + step)
            yield build(recovering)
        yield build([0, *[step] * (patience + 1)])  # Ties.
        yield from self._generate_brackets(settings)
        if margin:
            slight_gains = [0, step, *[step + 0.2 * margin] * patience]
            yield build(slight_gains)
            # Values near zero distinguish a relative `min_delta` from a smaller one.
            yield build(slight_gains, 3.07 * step if self._stopper.baseline is None else None)
            yield build([0, *(step + 0.6 * margin * n for n in range(2 * patience + 3))])
            yield build([0, step, *[step - 0.5 * margin] * patience])  # Slightly worse.
        if gains := self._compute_repeated_plateaus(settings):
            yield build(gains)

    def _generate_brackets(self, settings: Settings) -> Iterator[Curve]:
        """Yield a curve with gains just above `min_delta`, and one with gains just below it."""
        step, margin = _compute_step(settings), settings.min_delta
        min_gain = 1.1 * margin or _TINY_GAIN
        yield self._build_worsening(settings, [0, *(step + min_gain * n for n in range(4))])
        if margin:
            below = [step + 0.9 * margin] * self._patience
            yield self._build_worsening(settings, [0, step, *below])

    def _compute_repeated_plateaus(self, settings: Settings) -> list[float]:
        """Return gains that reduce the rate down to `min_lr`, and never trigger the stopper."""
        stopper, step = self._stopper, _compute_step(settings)
        plateau_epochs = self._plateau_epochs.get(settings, 0)
        length, gain = self._patience - 1, step
        small_gain = 1.1037 * stopper.min_delta or _TINY_GAIN
        if plateau_epochs and not (
            self._callbacks.stops_early and settings.monitor == stopper.monitor
        ):
            length = max(length, plateau_epochs)
        elif plateau_epochs and small_gain < settings.min_delta:
            gain = small_gain  # It resets only the stopper's counter.
        elif settings.patience >= self._patience:
            return []
        gains = [0.0]
        # An improvement discards an incomplete wait, which is less than half of a plateau.
        while len(gains) < max(_MAX_PLATEAU_EPOCHS, 2 * plateau_epochs):
            gains += [*[gains[-1] - step] * length, gains[-1] + gain]
        return gains

    def _build_sweep(self, first: Logs) -> Curve:
        """Return a curve from the values in `first` to each optimum, crossing any threshold."""
        length = min(self._epochs + 1, _SWEEP_EPOCHS)
        history: list[Logs] = [{} for _ in range(length)]
        for name, direction in self._directions.items():
            shrinking = np.geomspace(1, 1e-4, length) * 0.9973
            start = first.get(name, 0.5)
            is_fraction = direction == "max" and start < 1
            if is_fraction:
                shrinking[-3:] = 0  # A script may stop at a perfect score.
            values = 1 - (1 - start) * shrinking if is_fraction else start * shrinking
            for logs, value, is_validated in zip(history, values, self._validated, strict=False):
                if is_validated or not name.startswith("val_"):
                    logs[name] = float(value)
        return Curve(self._stopper.monitor, history, is_sweep=True)

    def _compute_steady_gains(self, metric: str) -> list[float]:
        margins = (settings.min_delta for settings in self._monitors if settings.monitor == metric)
        gain = max(2 * max(margins, default=0.0), min(_GAIN, 0.5 / self._epochs))
        return [gain * epoch for epoch in range(self._epochs + 1)]

    def _build_worsening(
        self, settings: Settings, gains: list[float], start: float | None = None
    ) -> Curve:
        step = _compute_step(settings)
        # The stopper ignores its first epochs, so they are better than any that follow.
        ignored = [max(gains) + step] * self._stopper.start_from_epoch
        tail = 2 * self._patience + 12
        worse = [max(gains) - step * (1 + n / tail) for n in range(tail)]
        return self._build_curve(settings, [*ignored, *gains, *worse], start)

    def _build_all_stalling(self, stalling: Curve) -> Curve:
        """Return a copy of `stalling` in which no metric improves, to detect a second stopper."""
        history = [dict(logs) for logs in stalling.history]
        for metric, direction in self._directions.items():
            sign = 1 if direction == "min" else -1
            series = [logs for logs in history if metric in logs and metric != stalling.metric]
            for number, logs in enumerate(series):
                logs[metric] = _BASE_VALUES[direction] * (1 + sign * number / 256)
        return Curve(stalling.metric, history)

    def _build_curve(
        self, settings: Settings, gains: list[float], start: float | None = None
    ) -> Curve:
        """Return a curve with `gains` in `settings.monitor`. Other metrics improve steadily."""
        columns = {}
        for metric, direction in self._directions.items():
            is_monitored = metric == settings.monitor
            series = gains if is_monitored else self._compute_steady_gains(metric)
            first = start if is_monitored and start is not None else self._get_start(metric, series)
            sign = -1 if direction == "min" else 1
            columns[metric] = iter([first + sign * gain for gain in series])
        history = []
        for is_validated in self._validated:
            logged = (metric for metric in columns if is_validated or not metric.startswith("val_"))
            logs = {metric: next(columns[metric], None) for metric in logged}
            if None in logs.values():
                break
            history.append({metric: value for metric, value in logs.items() if value is not None})
        return Curve(settings.monitor, history)

    def _get_start(self, metric: str, gains: list[float]) -> float:
        """Return an initial value of `metric` that beats the baseline and keeps a loss above 0."""
        direction = self._directions[metric]
        start = _BASE_VALUES[direction] + (max(gains) if direction == "min" else 0)
        stopper = self._stopper
        bounds = [stopper.baseline] if metric == stopper.monitor else []
        if self._callbacks.fit.carried.callbacks:  # They still hold an earlier best value.
            bounds += self._callbacks.list_earlier_values(metric)
        margin = 4 * _compute_step(stopper) * (-1 if direction == "min" else 1)
        values = [start, *(bound + margin for bound in bounds if bound is not None)]
        return min(values) if direction == "min" else max(values)


def _compute_step(settings: Settings) -> float:
    return max(_GAIN, 2.0 ** math.ceil(math.log2(4 * settings.min_delta or _GAIN)))
