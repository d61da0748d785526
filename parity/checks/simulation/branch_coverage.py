"""Require that each branch that can affect the training was taken beside Keras.

A branch is covered by the lockstep, or by a detailed simulation, which checks every step. Any
other branch needs no coverage if its condition cannot change, or if forcing it changes nothing.
A branch on a computed value between epochs may act only on the stopper or the scheduler, so it
must be taken on a curve that exercises them.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from parity.checks import causes
from parity.checks.data.row_index import UNKNOWN
from parity.checks.data.script_data import ScriptData
from parity.checks.findings import Finding
from parity.checks.simulation.learning_rates import SimulationPair
from parity.checks.simulation.reachability import ObservedRun, Reachability
from parity.checks.simulation.simulator import MetricOverrides, Simulator
from parity.protocol.conditions import Branch, Condition, ConditionTraces
from parity.protocol.scripts import UnsupportedScriptError
from parity.protocol.simulations import TorchSimulation

_STALLING_INDEX = 1


class BranchCoverage:
    def __init__(
        self,
        simulator: Simulator,
        overrides: MetricOverrides,
        data: ScriptData,
        lockstep: ObservedRun,
        epoch_limit: int,
    ) -> None:
        self._simulator = simulator
        self._overrides = overrides
        self._data = data
        self._epoch_limit = epoch_limit
        self._runs = [lockstep, ObservedRun(data.collection.conditions, has_whole_epochs=False)]
        self._covered = set(iterate_branches(lockstep.traces))
        self._pairs: list[SimulationPair] = []
        self._detailed: dict[tuple[int, bool], SimulationPair] = {}
        """The detailed simulations, by index in `_pairs` and by whether they run every step."""
        self._simulated: dict[Branch, tuple[int, bool]] = {}
        """The branches that only a detailed simulation covers, each with its key."""
        self._has_effect: dict[Branch, bool] = {}

    @property
    def detailed_pairs(self) -> list[SimulationPair]:
        return list(self._detailed.values())

    @property
    def settled_branches(self) -> set[Branch]:
        """The branches that were covered, or that have no effect."""
        return self._covered | {item for item, effect in self._has_effect.items() if not effect}

    def add_uncompared(self, simulations: Iterable[TorchSimulation]) -> None:
        """Add `simulations` that cover nothing, but show how conditions can change."""
        self._runs += (ObservedRun(item.conditions, not item.is_shortened) for item in simulations)

    def add_pairs(self, pairs: Sequence[SimulationPair]) -> None:
        """Add `pairs`, of which the first two overall are the improving and the stalling curve."""
        indices = range(len(self._pairs), len(self._pairs) + len(pairs))
        self._pairs += pairs
        self.add_uncompared(pair.torch for pair in pairs)
        for index in sorted(indices, key=lambda index: self._pairs[index].torch.epochs):
            simulation = self._pairs[index].torch
            if branches := set(iterate_branches(simulation.conditions)) - self._covered:
                traces = (simulation.conditions[branch.condition] for branch in branches)
                is_in_step = any(trace.is_in_step for trace in traces)
                self._run_detailed(index, every_step=is_in_step and not simulation.is_shortened)

    def list_targets(self) -> list[Branch]:
        """Return the branches that further curves should steer toward."""
        # A condition that only a few curves evaluate shows neither its range nor its effect.
        common = self._runs[0].traces | self._pairs[_STALLING_INDEX].torch.conditions
        rare = [branch for branch in self._list_untaken() if branch.condition not in common]
        is_numeric = self._reachability.is_numeric
        return [*self._list_missing(), *(item for item in rare if is_numeric(item.condition))]

    def list_thresholds(self, branches: Iterable[Branch]) -> list[float]:
        """Return the constant operands of the floating-point comparisons in `branches`."""
        thresholds = []
        for condition, _ in branches:
            traces = self._reachability.list_traces(condition)
            sides = zip(*(trace.operands for trace in traces if trace.kind == "float"), strict=True)
            thresholds += [values[0] for values in sides if len(set(values)) == 1]
        return list(dict.fromkeys(thresholds))

    def diagnose_branches(self) -> Iterator[Finding]:
        # The curves take the learning rate as low as it can go.
        follows_rate = self._reachability.follows_learning_rate
        missing = [branch for branch in self._list_missing() if not follows_rate(branch.condition)]
        # Later branches only lead to the first one that changes a metric.
        missing += itertools.islice(filter(self._affects_metrics, self._simulated), 1)
        for condition, outcome in missing:
            what = "true" if outcome else "false"
            if condition.is_selection:
                what = f"equal to its {'second' if outcome else 'first'} argument"
            if Branch(condition, outcome) in self._find_unexercised():
                what += " on a plateau"
            yield causes.UNCOVERED_BRANCH.report(
                {}, condition.location, condition=condition.text, outcome=what
            )

    @property
    def _reachability(self) -> Reachability:
        reaches_limit = self._pairs[0].torch.epochs >= self._epoch_limit
        return Reachability(self._runs, self._epoch_limit, reaches_limit)

    def _list_missing(self) -> list[Branch]:
        """Return `_list_required`, after running every step for the conditions in a step."""
        for condition, _ in self._list_required():
            if any(trace.is_in_step for trace in self._reachability.list_traces(condition)):
                self._run_detailed(self._select_pair(condition, default=0), every_step=True)
        return self._list_required()

    def _list_required(self) -> list[Branch]:
        """Return the untaken branches that need coverage."""
        can_change = self._reachability.can_change
        reachable = [branch for branch in self._list_untaken() if can_change(branch.condition)]
        return list(filter(self._affects_training, reachable))

    def _list_untaken(self) -> list[Branch]:
        untaken = {branch.opposite for branch in self._covered} - self._covered
        return sorted(untaken | self._find_unexercised())

    def _find_unexercised(self) -> set[Branch]:
        """Return the branches on computed values that no plateau and no stop has accompanied."""
        pairs = (*self._pairs, *self._detailed.values())
        runs = (torch for curve, keras, torch in pairs if curve.has_plateau or keras.stopped)
        exercised = {branch for torch in runs for branch in iterate_branches(torch.conditions)}

        def is_between_epochs(condition: Condition) -> bool:
            traces = self._reachability.list_traces(condition)
            is_computed = any(trace.kind in ("float", "array") for trace in traces)
            return is_computed and not any(trace.is_in_step for trace in traces)

        both_ways = (item for item in self._covered - exercised if item.opposite in self._covered)
        return {branch for branch in both_ways if is_between_epochs(branch.condition)}

    def _affects_training(self, branch: Branch) -> bool:
        """Return whether forcing `branch` changes a simulation, other than by a `raise`."""
        if branch not in self._has_effect:
            index = self._select_pair(branch.condition, default=_STALLING_INDEX)
            every_step = branch.condition not in self._run_detailed(index, False).conditions
            expected = self._run_detailed(index, every_step)
            forced = self._force_branch(branch, index, every_step)
            only_raises = forced.is_error_deliberate and forced.error != expected.error
            is_harmless = only_raises or self._has_same_training(forced, expected)
            self._has_effect[branch] = not (branch.condition in forced.conditions and is_harmless)
        return self._has_effect[branch]

    def _affects_metrics(self, branch: Branch) -> bool:
        """Return whether `branch` changes a metric, which a synthetic curve's value would hide."""
        key = self._simulated[branch]
        simulation = self._detailed[key].torch
        metrics = _select_metrics(simulation).items()
        values = {(name, value) for (_, name), value in metrics if not math.isnan(value)}
        # With the model stubbed, a metric normally has the same value in each epoch.
        if len(values) == len(dict(values)) or branch.opposite not in self._covered:
            return False
        return not _has_same_metrics(self._force_branch(branch.opposite, *key), simulation)

    def _has_same_training(self, forced: TorchSimulation, expected: TorchSimulation) -> bool:
        """Return whether `forced` equals `expected`, except for extra copies of the weights."""
        return (
            self._summarize_training(forced) == self._summarize_training(expected)
            and set(forced.kept_epochs) >= set(expected.kept_epochs)
            and forced.files.items() >= expected.files.items()
            and forced.output_digests.items() >= expected.output_digests.items()
            and _has_same_metrics(forced, expected)
        )

    def _summarize_training(self, simulation: TorchSimulation) -> object:
        batches = (batch for epoch in simulation.batches.values() for batch in epoch)
        matches = list(map(self._data.match_rows, batches))
        return (
            simulation.end,
            [rates.tolist() for rates in simulation.rates],
            simulation.initial_weight_epochs,
            simulation.uncompared_step,
            simulation.gradient_states,
            sum(match.size for match in matches),
            any(UNKNOWN in match.rows or match.mislabelled_count for match in matches),
        )

    def _select_pair(self, condition: Condition, default: int) -> int:
        """Return the index of a pair that evaluates `condition`, preferably `default`."""
        indices = default, *range(len(self._pairs))
        return next((i for i in indices if condition in self._pairs[i].torch.conditions), default)

    def _run_detailed(self, index: int, every_step: bool) -> TorchSimulation:
        key = index, every_step and self._simulator.shortens_epochs
        if key not in self._detailed:
            pair = self._pairs[index]
            simulation = self._simulator.run_detailed(pair.curve, self._overrides, key[1])
            self._detailed[key] = pair._replace(torch=simulation)
            self.add_uncompared([simulation])
            for branch in iterate_branches(simulation.conditions):
                if branch not in self._covered:
                    self._covered.add(branch)
                    self._simulated[branch] = key
        return self._detailed[key].torch

    def _force_branch(self, branch: Branch, index: int, every_step: bool) -> TorchSimulation:
        curve = self._pairs[index].curve
        try:
            return self._simulator.run_detailed(curve, self._overrides, every_step, branch)
        except UnsupportedScriptError:  # The branch changes the structure of the training.
            return TorchSimulation(end="raised")


def iterate_branches(traces: ConditionTraces) -> Iterator[Branch]:
    """Yield the branches that a run took, in the order of their conditions' first evaluation."""
    return (Branch(key, outcome) for key, trace in traces.items() for outcome in trace.outcomes)


def _select_metrics(simulation: TorchSimulation) -> dict[tuple[int, str], float]:
    """Return the computed validation metrics, or the training metrics if there are none."""
    metrics = simulation.computed_metrics
    return {key: value for key, value in metrics.items() if key[1].startswith("val_")} or metrics


def _has_same_metrics(first: TorchSimulation, second: TorchSimulation) -> bool:
    keys = _select_metrics(first).keys() & _select_metrics(second).keys()
    actual, expected = ([run.computed_metrics[key] for key in keys] for run in (first, second))
    return bool(np.allclose(actual, expected, equal_nan=True))
