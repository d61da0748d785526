"""Find the scalar that a script monitors, by testing which override changes its behaviour."""

from parity.checks import causes
from parity.checks.simulation.curves import Curve, CurveBuilder
from parity.checks.simulation.keras_callbacks import KerasCallbacks
from parity.checks.simulation.learning_rates import find_rate_mismatch
from parity.checks.simulation.script_metrics import Candidate, ScriptMetrics
from parity.checks.simulation.simulator import MetricOverrides, Simulator
from parity.protocol.simulations import MetricOverride, TorchSimulation
from parity.stopping.rule import Rule


class MonitorSearch:
    def __init__(
        self, callbacks: KerasCallbacks, metrics: ScriptMetrics, simulator: Simulator
    ) -> None:
        self._callbacks = callbacks
        self._metrics = metrics
        self._simulator = simulator
        builder = CurveBuilder(callbacks, callbacks.epochs)
        self._curves = builder.build_plateau_curves()
        self._improving = builder.build_improving()

    def find_replacement(self, metric: str, correct: MetricOverrides) -> Candidate | None:
        """Return what the script monitors instead of `metric`, or `None` if nothing differs."""
        stalling = next(curve for curve in self._curves if curve.metric == metric)
        has_metric = metric in self._metrics.get_correct_metrics()
        if has_metric and self._is_sensitive(stalling, correct):
            return None
        # A script that ports only the first of two stoppers correctly monitors its metric.
        is_stopper_metric = metric == self._callbacks.stopper.monitor
        # Without a stop, another callback's effect would be taken for the stopper's.
        is_decisive = is_stopper_metric and (self._must_stop(stalling) or not has_metric)
        excluded = [] if is_decisive else self._callbacks.monitored_metrics
        for candidate in self._metrics.generate_candidates(metric, excluded):
            overrides = {key: _clamp_scale(value) for key, value in candidate.overrides.items()}
            # An accuracy rises where a loss falls, so another metric is also tried inverted.
            inverted = {key: _invert_direction(override) for key, override in overrides.items()}
            attempts = [overrides] if candidate.is_usable else [overrides, inverted]
            if any(self._is_sensitive(stalling, correct | attempt) for attempt in attempts):
                return self._resolve_scale(candidate, correct)
        if has_metric:
            return None
        length = min(len(stalling.history), self._callbacks.epochs)
        if self._simulator.run_torch(stalling, correct).epochs >= length:
            return None  # It never stops, which the stopper comparison reports.
        return Candidate({}, causes.METRIC_NOT_FOUND.report(metric=metric), is_usable=False)

    def _must_stop(self, stalling: Curve) -> bool:
        stopper = self._callbacks.stopper
        outcome = Rule(stopper).apply(stalling.values[: self._callbacks.epochs - 1])
        return stalling.metric == stopper.monitor and outcome.stopped_early

    def _is_sensitive(self, stalling: Curve, overrides: MetricOverrides) -> bool:
        stopper, must_stop = self._callbacks.stopper, self._must_stop(stalling)
        improving = Curve(stopper.monitor, self._improving.history[: len(stalling.history)])
        first = self._simulator.run_torch(improving, overrides)
        second = self._simulator.run_torch(stalling, overrides)
        if must_stop:
            return (first.epochs, first.end) != (second.epochs, second.end)
        # Overriding a schedule's own scalar changes the rates too, so they count only for a
        # metric on which Keras reduces the rate.
        schedulers = (monitor for monitor in self._callbacks.monitors if monitor.code)
        has_scheduler = any(item.settings.monitor == stalling.metric for item in schedulers)
        expected = _summarize_behaviour(first, has_scheduler)
        return _summarize_behaviour(second, has_scheduler) != expected

    def _resolve_scale(self, candidate: Candidate, correct: MetricOverrides) -> Candidate:
        """Keep a `DIVISOR` finding only if the scale changes a decision, as through `min_delta`."""
        if not candidate.finding or candidate.finding.cause is not causes.DIVISOR:
            return candidate
        self._simulator.start_keras(self._curves, self._callbacks.epochs)
        expected = self._simulator.receive_keras(self._curves)

        def count_mismatches(overrides: MetricOverrides) -> int:
            overrides = correct | overrides
            actual = [self._simulator.run_torch(curve, overrides) for curve in self._curves]
            return sum(
                torch.epochs != keras.epochs or find_rate_mismatch(keras, torch) is not None
                for keras, torch in zip(expected, actual, strict=True)
            )

        unscaled = {key: value._replace(scale=1.0) for key, value in candidate.overrides.items()}
        if count_mismatches(unscaled) < count_mismatches(candidate.overrides):
            return candidate._replace(overrides=unscaled)
        return candidate._replace(finding=None)


def _clamp_scale(override: MetricOverride) -> MetricOverride:
    """Return `override` with a scale in (0, 1) reset to 1, so that gains can exceed `min_delta`."""
    return override._replace(scale=1.0) if 0 < override.scale < 1 else override


def _invert_direction(override: MetricOverride) -> MetricOverride:
    return override._replace(scale=-override.scale, shift=override.shift + override.scale)


def _summarize_behaviour(simulation: TorchSimulation, includes_rates: bool) -> object:
    if includes_rates:
        return simulation.summarize_outcome(), simulation.decisions
    return simulation.epochs, simulation.kept_epochs, simulation.decisions
