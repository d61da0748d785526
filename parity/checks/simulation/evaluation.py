"""Evaluate a script's monitored metric, schedule and stopper by simulation."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from parity.checks import causes
from parity.checks.findings import Finding
from parity.checks.lockstep.records import Training
from parity.checks.results import Skipped, StageOutput, Unseen
from parity.checks.simulation.branch_coverage import BranchCoverage
from parity.checks.simulation.curves import Curve, CurveBuilder
from parity.checks.simulation.earlier_trainings import EarlierTrainings, VerifiedLoop
from parity.checks.simulation.epoch_loop import EpochLoop, diagnose_reloads
from parity.checks.simulation.keras_callbacks import KerasCallbacks
from parity.checks.simulation.leaks import diagnose_leak
from parity.checks.simulation.learning_rates import SimulationPair, diagnose_rates
from parity.checks.simulation.monitor_search import MonitorSearch
from parity.checks.simulation.reachability import ObservedRun
from parity.checks.simulation.script_metrics import ScriptMetrics
from parity.checks.simulation.simulator import MetricOverrides, Simulator
from parity.checks.simulation.stopping import StopperComparison
from parity.protocol.scripts import ScriptBatch, ScriptLocations
from parity.protocol.simulations import TorchSimulation
from parity.report.progress import Progress
from parity.stopping.rule import Rule

_MAX_FULL_STEPS = 3000
"""The total step count up to which the simulation of the schedule runs every step."""


class Simulations(NamedTuple):
    """The simulation results of both scripts on all curves, with the improving curve first."""

    pairs: list[SimulationPair]
    detailed_pairs: list[SimulationPair]
    comparable_pairs: list[SimulationPair]
    """`pairs` without those in which a script aborts because the curve diverges."""
    epoch_limit: int
    is_finished: bool = True
    """Whether no simulation exceeded its budget."""

    def iterate_batches(self) -> Iterator[tuple[int, list[ScriptBatch], bool]]:
        """Yield each epoch that has recorded batches, those, and whether they are all."""
        for _, _, torch in (self.pairs[0], *self.detailed_pairs):
            for epoch, batches in torch.batches.items():
                is_whole = torch is not self.pairs[0].torch and not torch.is_shortened
                yield epoch, batches, is_whole and epoch < max(torch.batches)


class SimulationStage:
    def __init__(
        self,
        metrics: ScriptMetrics,
        simulator: Simulator,
        locations: ScriptLocations,
        earlier: EarlierTrainings,
        progress: Progress,
    ) -> None:
        self._metrics = metrics
        self._simulator = simulator
        self._locations = locations
        self._progress = progress
        self._data = metrics.data
        self._lockstep = metrics.lockstep
        self._keras = keras = simulator.keras
        self._probes = probes = metrics.context.keras
        history = [epoch.keras for epoch in self._lockstep.epochs]
        stopper, names = probes.callbacks.settings, list(probes.validation.logs)
        monitors = keras.list_monitors()
        self._callbacks = KerasCallbacks(keras.fit, stopper, monitors, history, names, earlier.logs)
        earlier.logs = [*earlier.logs, *history]
        self._earlier = earlier
        self._epoch_loop = EpochLoop(self._callbacks, self._data, self._lockstep, locations)
        self._loop_key = keras.fit.location, locations.locations.get("epochs"), stopper, *monitors
        self._verified_loop: VerifiedLoop | None = None

    def evaluate(
        self, training: Training, metrics_may_differ: bool
    ) -> Iterator[StageOutput | Simulations]:
        """Yield the findings on the monitored metric, schedule and stopper, and `Simulations`.

        `metrics_may_differ` is whether an earlier finding explains different metrics.
        """
        overrides = self._metrics.get_correct_overrides()
        if leak := self._diagnose_leak(overrides):
            yield leak
            yield Skipped("stopping", "it depends on an earlier training")
            yield Skipped("update", "its schedule was not simulated", is_fallback=True)
            return
        monitored = self._callbacks.monitored_metrics
        is_comparable = (
            all(name.startswith("val_") for name in monitored) and not metrics_may_differ
        )
        if repeated := self._repeat_verified_loop(self._add_training_loss(overrides)):
            yield from self._diagnose_pairs(repeated, self._add_training_loss(overrides), None)
            return
        has_finding = False
        search = MonitorSearch(self._callbacks, self._metrics, self._simulator)
        for metric in monitored:
            self._progress(f"the number that stands for {metric}")
            candidate = search.find_replacement(metric, overrides)
            if candidate is None:
                continue
            has_finding |= bool(candidate.finding)
            is_comparable &= not candidate.finding
            if candidate.finding and not metrics_may_differ:
                yield candidate.finding
            if not candidate.is_usable:
                yield Skipped("stopping", "the port acts on another number")
                yield from self._compare_schedule_only()
                return
            overrides = {key: value for key, value in overrides.items() if value.metric != metric}
            overrides |= candidate.overrides
        overrides = self._add_training_loss(overrides)
        for output in self._compare_simulations(overrides, training if is_comparable else None):
            has_finding |= isinstance(output, Finding)
            yield output
        if self._verified_loop and not has_finding:
            self._earlier.verified_loops[self._loop_key] = self._verified_loop

    def _add_training_loss(self, overrides: MetricOverrides) -> MetricOverrides:
        if "loss" in self._callbacks.monitored_metrics:
            return overrides
        return self._metrics.get_training_loss_overrides() | overrides

    def _diagnose_leak(self, overrides: MetricOverrides) -> Finding | None:
        callbacks = self._callbacks
        if not callbacks.earlier_logs or not callbacks.monitored_metrics:
            return None

        def simulate(curve: Curve) -> SimulationPair:
            with_loss = self._add_training_loss(overrides)
            return self._simulate_curves([curve], with_loss, callbacks.epochs)[0]

        return diagnose_leak(callbacks, simulate, self._earlier.loads_checkpoint, self._locations)

    def _repeat_verified_loop(self, overrides: MetricOverrides) -> Simulations | None:
        """Return a few simulations if they show that the loop is one that has passed before."""
        verified = self._earlier.verified_loops.get(self._loop_key)
        if verified is None:
            return None
        epochs = self._callbacks.epochs
        builder = CurveBuilder(self._callbacks, epochs)
        improving = builder.build_improving()
        first = self._run_to_limit(improving, overrides)
        curves = [improving, *builder.build_setting_curves()]
        pairs = self._simulate_curves(curves, overrides, epochs, [first])
        if not verified.is_repeated_by(pairs, self._simulator.get_lockstep_conditions()):
            return None
        pairs += self._simulate_curves(list(builder.generate_trailing_curve()), overrides, epochs)
        return Simulations(pairs, [], pairs, epochs)

    def _compare_schedule_only(self) -> Iterator[StageOutput]:
        callbacks = self._callbacks
        if any(monitor.code for monitor in callbacks.monitors):
            yield Skipped("update", "its rate goes by another number", is_fallback=True)
            return
        curve = CurveBuilder(callbacks, callbacks.epochs).build_improving()
        self._simulator.start_keras([curve], callbacks.epochs)
        torch = self._simulator.run_torch(curve, {})
        pairs = [SimulationPair(curve, self._simulator.receive_keras([curve])[0], torch)]
        yield from diagnose_rates(pairs, self._simulator, {}, self._locations, callbacks.monitors)

    def _compare_simulations(
        self, overrides: MetricOverrides, training: Training | None
    ) -> Iterator[StageOutput | Simulations]:
        """Simulate both scripts on all curves, and yield `Simulations` and the findings.

        `training` is `None` unless the script's metrics in it are comparable with Keras's.
        """
        self._progress("the schedule")
        callbacks, simulator = self._callbacks, self._simulator
        epochs = callbacks.epochs
        improving = CurveBuilder(callbacks, epochs).build_improving()
        first = self._run_to_limit(improving, overrides)
        if finding := self._epoch_loop.diagnose_epoch_limit(first):
            yield finding
            epochs = min(epochs, first.epochs)
        if finding := self._epoch_loop.diagnose_frequency(first):
            yield finding
            yield Skipped("stopping", "the port validates after other epochs")
            return

        builder = CurveBuilder(callbacks, epochs)
        curves = builder.build_plateau_curves()
        curves += list(builder.generate_missing_curves([improving, *curves]))
        curves += builder.generate_diverging_curves()
        curves += builder.generate_real_scale_curves()
        curves += builder.generate_trailing_curve()
        if first.end == "over budget":
            if self._data.collection.planned_epochs != epochs:
                what = f"Keras's epoch limit is {epochs:,}"
                yield causes.BEYOND_LOCKSTEP.report(stage="stopping", what=what)
            curves = [curve for curve in curves if len(curve.history) <= first.epochs]
            unseen = f"the epoch limit, and the schedule after epoch {first.epochs}"
            yield Unseen("stopping", unseen)
        simulated = self._simulate_curves([improving, *curves], overrides, epochs, [first])
        pairs = [pair for pair in simulated if _is_comparable(pair, first)]
        is_finished = bool(curves) and all(pair.is_finished(epochs) for pair in pairs[1:])
        lockstep = ObservedRun(simulator.get_lockstep_conditions(), not self._lockstep.shortened_to)
        coverage = BranchCoverage(simulator, overrides, self._data, lockstep, epochs)
        if is_finished:
            coverage.add_uncompared(pair.torch for pair in simulated)
            coverage.add_pairs(pairs)
            if targets := coverage.list_targets():
                curves = list(builder.generate_steering_curves(coverage.list_thresholds(targets)))
                steered = self._simulate_curves(curves, overrides, epochs)
                coverage.add_pairs(steered)
                simulated, pairs = simulated + steered, pairs + steered
            yield from coverage.diagnose_branches()
            if first.end != "over budget":
                self._verified_loop = VerifiedLoop(pairs, coverage.settled_branches)
        simulations = Simulations(simulated, coverage.detailed_pairs, pairs, epochs, is_finished)
        yield from self._diagnose_pairs(simulations, overrides, training)

    def _diagnose_pairs(
        self, simulations: Simulations, overrides: MetricOverrides, training: Training | None
    ) -> Iterator[StageOutput | Simulations]:
        """End Keras's training, and yield `simulations` and the differences that they show."""
        callbacks, simulator = self._callbacks, self._simulator
        pairs, epochs = simulations.comparable_pairs, simulations.epoch_limit
        checked = pairs + simulations.detailed_pairs
        yield simulations
        if any(map(_is_trainer_nan_stop, simulations.pairs)):
            yield causes.TRAINER_NAN_STOP.report()
        continuation = CurveBuilder(callbacks, epochs).build_continuation()
        real_count = len(callbacks.lockstep_logs)
        if callbacks.monitored_metrics and not overrides:  # The port cannot be given the values.
            continuation = replace(continuation, history=continuation.history[:real_count])
        after_fit = simulator.finish_training(continuation, overrides, real_count)

        yield from self._epoch_loop.diagnose_uncompared_steps(checked)
        yield from self._epoch_loop.diagnose_late_side_effects(pairs[0])
        yield from diagnose_reloads(pairs)
        monitors = callbacks.monitors
        yield from diagnose_rates(checked, simulator, overrides, self._locations, monitors)
        if not simulations.is_finished:
            yield causes.TOO_SLOW.report()
            return
        comparison = StopperComparison(pairs, callbacks, after_fit, epochs, self._locations)
        # Keras's model can stay random in inference, as in MC dropout.
        allowed = causes.TESTS_IN_TRAINING_MODE if self._probes.validation.draws else None
        findings = comparison.diagnose_stopper()
        findings = [finding for finding in findings if finding.cause is not allowed]
        yield from findings
        recorded = next((pair for pair in pairs if pair.curve.is_recorded), None)
        if not findings and training and recorded:
            yield from self._diagnose_other_stop(recorded, training, epochs)

    def _simulate_curves(
        self,
        curves: Sequence[Curve],
        overrides: MetricOverrides,
        epochs: int,
        finished: Sequence[TorchSimulation] = (),
    ) -> list[SimulationPair]:
        """Simulate both scripts. `finished` has the port's results on the first curves."""
        self._simulator.start_keras(curves, epochs)
        torch = list(finished)
        for curve in curves[len(torch) :]:
            self._progress(f"the stopper, on curve {len(torch) + 1} of {len(curves)}")
            torch.append(self._simulator.run_torch(curve, overrides))
        return list(map(SimulationPair, curves, self._simulator.receive_keras(curves), torch))

    def _diagnose_other_stop(
        self, recorded: SimulationPair, training: Training, limit: int
    ) -> Iterator[Finding]:
        """Yield a finding if `training` ended on a condition that no synthetic curve triggers."""
        epochs, stopper = self._lockstep.epochs, self._callbacks.stopper
        if epochs[-1].script.is_last and len(epochs) < limit and not recorded.keras.stopped:
            values = [logs.get(stopper.monitor) for logs in training.history]
            if not Rule(stopper).apply(values).stopped_early:
                yield causes.OTHER_STOP_CONDITION.report(epoch=len(epochs))

    def _run_to_limit(self, curve: Curve, overrides: MetricOverrides) -> TorchSimulation:
        """Simulate `curve`, running every step if the limit or rate can depend on a step count."""
        collection = self._data.collection
        epochs = self._callbacks.epochs
        is_short = (collection.steps_per_epoch or _MAX_FULL_STEPS) * epochs <= _MAX_FULL_STEPS
        sets_rates = len(set(collection.rates)) > 1 and not collection.steps_scheduler
        every_step = self._data.full or is_short or sets_rates
        simulation = self._simulator.run_torch(curve, overrides, every_step)
        counts_epochs = (collection.planned_epochs or math.inf) <= 10 * epochs
        if simulation.end == "went on" and not every_step and not counts_epochs:
            return self._simulator.run_torch(curve, overrides, every_step=True)
        return simulation


def _is_comparable(pair: SimulationPair, improving: TorchSimulation) -> bool:
    return not _aborts_on_divergence(pair, improving) and not _is_trainer_nan_stop(pair)


def _aborts_on_divergence(pair: SimulationPair, improving: TorchSimulation) -> bool:
    """Return whether either script raises because the curve diverges, and so has no result."""
    curve, keras, torch = pair
    always_raises = torch.is_error_late and improving.end == "raised"
    is_diverged = curve.has_diverged(torch.epochs) and torch.epochs <= keras.epochs
    return bool(keras.error) or (torch.end == "raised" and is_diverged and not always_raises)


def _is_trainer_nan_stop(pair: SimulationPair) -> bool:
    """Return whether a trainer stops before Keras at the first NaN, as in Lightning's default."""
    curve, keras, torch = pair
    is_first_nan = curve.has_nan and torch.epochs == curve.diverges_at
    return torch.has_trainer and is_first_nan and torch.epochs < keras.epochs
