"""Run the scripts on synthetic curves, with the fewest steps that give the same result."""

import math
from collections.abc import Sequence
from dataclasses import replace

from parity.checks.data.script_data import ScriptData
from parity.checks.scripts.protocols import TracedScript
from parity.checks.scripts.remote_keras import RemoteKeras, UnsupportedKerasScriptError
from parity.checks.simulation.curves import Curve
from parity.core.budget import estimate_epoch_cost
from parity.protocol.conditions import Branch, ConditionTraces
from parity.protocol.scripts import AfterFit, ScalarKey
from parity.protocol.simulations import (
    SHORT_EVALUATION_BATCHES,
    KerasSimulation,
    MetricOverride,
    SimulationRequest,
    TorchSimulation,
)
from parity.protocol.torch_records import SourceLocation

_CURVE_BUDGET = 30_000
"""The cost budget per curve. Exceeding it makes the check inconclusive."""
_IMPROVING_BUDGET = 10_000
"""The improving curve's cost budget. The report states the last simulated epoch."""
_REDUCED_BUDGET = 2000
"""The budget of the remaining curves, after one has exceeded `_CURVE_BUDGET`."""
_SCHEDULER_STEP_COST = 0.02

MetricOverrides = dict[ScalarKey, MetricOverride]


class Simulator:
    def __init__(self, keras: RemoteKeras, script: TracedScript, data: ScriptData) -> None:
        self.keras = keras
        self._full = data.full
        self._script = script
        self._collection = collection = data.collection
        self._budget = math.inf if data.full else _CURVE_BUDGET
        self._may_shorten = True
        steps = collection.steps_per_epoch or len(collection.steps)
        estimate = steps // collection.steps_per_update
        self._update_count = max(len(collection.rates) if collection.is_complete else estimate, 1)
        """The number of optimizer updates per epoch."""
        self._results: dict[str, TorchSimulation] = {}
        self.next_training: SourceLocation | None = None
        self.final_request = self._build_request(Curve("", []), {}, every_step=False)

    @property
    def shortens_epochs(self) -> bool:
        return self._collection.can_be_shortened and self._may_shorten and self._update_count > 1

    def get_lockstep_conditions(self) -> ConditionTraces:
        return self._script.get_conditions()

    def start_keras(self, curves: Sequence[Curve], epochs: int) -> None:
        histories = [curve.history[:epochs] for curve in curves]
        self.keras.start_simulations(histories, self._update_count, self._budget)

    def receive_keras(self, curves: Sequence[Curve]) -> list[KerasSimulation]:
        """Return the results of `start_keras`. A callback may raise only after a divergence."""
        simulations = self.keras.receive_simulations()
        for curve, simulation in zip(curves, simulations, strict=True):
            if simulation.error and not curve.has_diverged(simulation.epochs):
                reason = f"on a synthetic curve, a callback raises {simulation.error}"
                raise UnsupportedKerasScriptError(reason)
        return simulations

    def run_torch(
        self, curve: Curve, overrides: MetricOverrides, every_step: bool = False
    ) -> TorchSimulation:
        """Simulate the torch script on `curve`. If shortened epochs raise, retry with full ones."""
        simulation = self._simulate(curve, overrides, every_step)
        is_divergence_error = curve.has_diverged(simulation.epochs)
        if simulation.end == "raised" and self._may_shorten and not is_divergence_error:
            self._may_shorten, first_error = False, simulation.error
            simulation = self._simulate(curve, overrides, every_step)
            self._may_shorten = simulation.error == first_error
        return simulation

    def run_detailed(
        self,
        curve: Curve,
        overrides: MetricOverrides,
        every_step: bool,
        forced_branch: Branch | None = None,
    ) -> TorchSimulation:
        """Simulate `curve` with `SimulationRequest.is_detailed`."""
        return self._simulate(curve, overrides, every_step, True, forced_branch)

    def finish_training(self, curve: Curve, overrides: MetricOverrides, start: int) -> AfterFit:
        """End Keras's training on `curve`, and set `final_request` to end the port's in that way.

        The first `start` epochs have already run. The rest are cut to the budget.
        """
        request = self._build_request(curve, overrides, every_step=False)
        epoch_steps = request.steps or self._collection.steps_per_epoch or math.inf
        affordable = min(request.max_steps / epoch_steps, len(curve.history))
        self.final_request = replace(request, history=curve.history[: start + int(affordable)])
        return self.keras.finish(self.final_request.history)

    def _simulate(
        self,
        curve: Curve,
        overrides: MetricOverrides,
        every_step: bool,
        is_detailed: bool = False,
        forced_branch: Branch | None = None,
    ) -> TorchSimulation:
        request = self._build_request(curve, overrides, every_step, is_detailed, forced_branch)
        if (key := repr(request)) not in self._results:
            self._results[key] = self._script.simulate(request)
        simulation = self._results[key]
        if simulation.end == "over budget" and not curve.is_improving and not is_detailed:
            self._budget = min(self._budget, _REDUCED_BUDGET)
        if not forced_branch:
            self.next_training = self.next_training or simulation.next_training
        return simulation

    def _build_request(
        self,
        curve: Curve,
        overrides: MetricOverrides,
        every_step: bool,
        is_detailed: bool = False,
        forced_branch: Branch | None = None,
    ) -> SimulationRequest:
        collection = self._collection
        budget = self._budget
        if (curve.is_improving or (is_detailed and every_step)) and not self._full:
            budget = _IMPROVING_BUDGET
        steps, skipped = None, 0
        if self.shortens_epochs and not every_step:
            steps = collection.steps_per_update
            skipped = self._update_count - 1 if collection.steps_scheduler else 0
        max_steps = budget / self._estimate_step_cost(steps, skipped)
        return SimulationRequest(
            curve.history,
            overrides,
            max_steps,
            steps,
            skipped,
            self._may_shorten,
            curve.is_improving,
            is_detailed,
            forced_branch,
        )

    def _estimate_step_cost(self, epoch_steps: int | None, skipped_updates: int) -> float:
        """Return the cost of one simulated step, including its share of the cost of its epoch."""
        collection = self._collection
        cost = estimate_epoch_cost(collection.parameter_count)
        cost += _SCHEDULER_STEP_COST * skipped_updates
        batch_limit = SHORT_EVALUATION_BATCHES if self._may_shorten else None
        for evaluation in collection.passes:
            cost += sum(batch.estimate_loading_cost() for batch in evaluation.batches[:batch_limit])
        epoch_steps = epoch_steps or collection.steps_per_epoch or len(collection.steps)
        return collection.steps[0].batch.estimate_loading_cost() + cost / epoch_steps
