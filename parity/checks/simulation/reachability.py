"""Decide whether a condition that had one outcome in all runs can have the other in a real run.

A real run differs from the observed ones in its weights, random numbers, clock and metric curve.
Its epochs, step counts and configuration are the same.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from parity.protocol.conditions import Approach, Condition, ConditionTrace, ConditionTraces


class ObservedRun(NamedTuple):
    traces: ConditionTraces
    has_whole_epochs: bool


@dataclass(frozen=True)
class Reachability:
    runs: Sequence[ObservedRun]
    """All runs of the script, starting with the lockstep and the sample collection."""
    epoch_limit: int
    reaches_limit: bool
    """Whether one of `runs` reached `epoch_limit`."""

    def list_traces(self, condition: Condition) -> list[ConditionTrace]:
        return [run.traces[condition] for run in self.runs if condition in run.traces]

    def can_change(self, condition: Condition) -> bool:
        traces = self.list_traces(condition)
        kinds = {trace.kind for trace in traces}
        if self._has_both_outcomes(condition) or "array" in kinds:
            return True
        if any(trace.is_in_step for trace in traces) and not self._was_in_whole_epoch(condition):
            return True
        if len({distance for trace in traces for distance in _list_distances(trace)}) <= 1:
            return any(map(self._has_both_outcomes, condition.sources))
        if "float" in kinds:
            return not (self._is_constant_per_run(condition) or self._is_schedule(traces))
        return self._can_count_to_threshold(condition)

    def is_numeric(self, condition: Condition) -> bool:
        return any(trace.approaches for trace in self.list_traces(condition))

    def follows_learning_rate(self, condition: Condition) -> bool:
        """Return whether the operands are a function of a learning rate that lasts for epochs."""
        traces = self.list_traces(condition)
        if self._has_both_outcomes(condition) or any(trace.kind != "float" for trace in traces):
            return False
        points = {(epoch, rate) for t in traces for epoch, (_, rate) in t.approaches.items()}
        has_lasting_rate = len({rate for _, rate in points}) < len(points)
        return has_lasting_rate and _is_function(traces, lambda _, point: point.learning_rate)

    def _has_both_outcomes(self, condition: Condition) -> bool:
        return len({value for trace in self.list_traces(condition) for value in trace.outcomes}) > 1

    def _was_in_whole_epoch(self, condition: Condition) -> bool:
        whole = (run for run in self.runs if run.has_whole_epochs)
        return any(condition in run.traces for run in (*self.runs[:2], *whole))

    def _is_constant_per_run(self, condition: Condition) -> bool:
        """Return whether the operands vary only with the number of batches, as a count does."""
        lockstep = self.runs[0].traces.get(condition)
        if lockstep is None or len(lockstep.approaches) < 2:
            return False
        return all(_is_constant(_list_distances(trace)) for trace in self.list_traces(condition))

    def _is_schedule(self, traces: Sequence[ConditionTrace]) -> bool:
        """Return whether the operands are a monotonic function of the epoch, seen to the limit."""
        if not self.reaches_limit or not _is_function(traces, lambda epoch, _: epoch):
            return False
        distances = max(map(_list_distances, traces), key=len)
        return len(distances) > 1 and sorted(distances) in (distances, distances[::-1])

    def _can_count_to_threshold(self, condition: Condition) -> bool:
        """Return whether the fastest observed approach can close the distance by the limit."""
        traces = self.list_traces(condition)
        if any(trace.is_in_step for trace in traces):
            # A step counter advances more slowly in shortened epochs.
            whole = (run.traces.get(condition) for run in self.runs if run.has_whole_epochs)
            epoch_count = max((len(trace.approaches) for trace in whole if trace), default=0)
            if epoch_count < min(2, self.epoch_limit):
                return True
        pairs = (pair for trace in traces for pair in itertools.pairwise(_list_distances(trace)))
        speed = max((before - after for before, after in pairs), default=0)
        return speed > 0 and any(
            approach.distance <= speed * (self.epoch_limit - epoch)
            for trace in traces
            for epoch, approach in trace.approaches.items()
        )


def _list_distances(trace: ConditionTrace) -> list[float]:
    return [approach.distance for approach in trace.approaches.values()]


def _is_constant(values: Sequence[float]) -> bool:
    return all(math.isclose(value, values[0]) for value in values)


def _is_function(
    traces: Sequence[ConditionTrace], get_argument: Callable[[int, Approach], Hashable]
) -> bool:
    """Return whether `get_argument(epoch, approach)` determines the distance in all `traces`."""
    distances = defaultdict(list)
    for trace in traces:
        for epoch, approach in trace.approaches.items():
            distances[get_argument(epoch, approach)].append(approach.distance)
    return all(map(_is_constant, distances.values()))
