"""Search for the faults that explain a loop's observations.

A hypothesis is the rule with faults injected. It explains a loop if it predicts every observation.
"""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from parity.conformance.cases import Case
from parity.conformance.faults import FAULTS, Fault
from parity.core.errors import InputError
from parity.protocol.observation import Observation
from parity.stopping.behaviours import Behaviour
from parity.stopping.rule import Rule, State
from parity.stopping.settings import Settings

_MAX_FAULT_COUNT = 4
_COMMON_FAULTS = {
    "patience-off-by-one", "tie-is-improvement", "counter-never-reset", "min-delta-moves-best",
    "saves-on-any-gain", "weights-by-reference", "no-restore-at-limit", "always-restores",
    "nan-is-improvement", "stops-while-improving",
}  # fmt: skip
_MAX_TYPICAL_PATIENCE = 4
_INFINITE_PATIENCE = 10**6
_ERROR_OBSERVATION = Observation(0, None, None, "an error")


class _FaultyRule(Rule):
    """A `Rule` with injected faults that `Settings` and `Behaviour` cannot express."""

    def __init__(self, settings: Settings, behaviour: Behaviour, faults: Sequence[Fault]) -> None:
        super().__init__(settings, behaviour)
        self._correct_min_delta = self.min_delta
        self._min_delta_hooks = [fault.min_delta for fault in faults if fault.min_delta]
        self._state_hooks = [fault.state for fault in faults if fault.state]

    def is_improvement(self, value: float, reference: float | None) -> bool:
        if self._min_delta_hooks:
            self.min_delta = self._correct_min_delta
            if reference is not None and math.isfinite(reference):
                for hook in self._min_delta_hooks:
                    self.min_delta = hook(self.min_delta, reference)
        return Rule.is_improvement(self, value, reference)

    def step(self, state: State, value: float | None) -> State:
        after = Rule.step(self, state, value)
        for hook in self._state_hooks:
            after = hook(self, state, after, math.nan if value is None else value)
        return after


# A search makes the same few changes thousands of times, and `dataclasses.replace` is slow.
@functools.lru_cache(maxsize=1024)
def _replace_settings(settings: Settings, **changes: Any) -> Settings:
    return replace(settings, **changes)


@functools.lru_cache(maxsize=1024)
def _replace_behaviour(behaviour: Behaviour, **changes: Any) -> Behaviour:
    return replace(behaviour, **changes)


class FaultHypothesis:
    """A candidate explanation of a loop: the rule of `behaviour` with `faults` injected."""

    def __init__(self, behaviour: Behaviour, faults: Sequence[Fault] = ()) -> None:
        traits: dict[str, Any] = {}
        for fault in faults:
            traits.update(fault.traits)
        self.behaviour = _replace_behaviour(behaviour, **traits) if traits else behaviour
        self.faults = faults
        self._overrides_step = any(fault.min_delta or fault.state for fault in faults)

    def predict(self, case: Case, stop_epoch: int | None = None) -> Observation:
        """Return the expected observation for `case`. `stop_epoch` forces a stop at that epoch."""
        behaviour = self.behaviour
        try:
            settings = self._resolve_settings(case)
            if stop_epoch is not None:
                settings = _replace_settings(settings, patience=_INFINITE_PATIENCE)
                if stop_epoch < len(case.values):  # An early stop always restores the weights.
                    behaviour = _replace_behaviour(behaviour, restores_at_limit=True)
            outcome = self._build_rule(settings, behaviour).apply(case.values[:stop_epoch])
        except InputError:
            return _ERROR_OBSERVATION
        if outcome.kept_epoch is None:
            return _ERROR_OBSERVATION
        observation = Observation(outcome.stop_epoch, outcome.kept_epoch, outcome.kept_epoch)
        for fault in self.faults:
            if fault.weights:
                observation = fault.weights(observation)
        return observation

    def _resolve_settings(self, case: Case) -> Settings:
        settings = case.settings
        for fault in self.faults:
            if fault.settings:
                if settings.mode == "auto":
                    direction = Rule(settings, self.behaviour).direction
                    settings = _replace_settings(settings, mode=direction)
                settings = _replace_settings(settings, **fault.settings(settings))
        return settings

    def _build_rule(self, settings: Settings, behaviour: Behaviour) -> Rule:
        if self._overrides_step:
            return _FaultyRule(settings, behaviour, self.faults)
        return Rule(settings, behaviour)

    def agrees(self, case: Case, actual: Observation) -> bool:
        predicted = self.predict(case)
        return predicted == actual or bool(predicted.error and actual.error)

    def matches_stop_epoch(self, case: Case, actual: Observation) -> bool:
        return self.predict(case).epochs == actual.epochs

    def matches_weights(self, case: Case, actual: Observation) -> bool:
        return self.agrees(case, actual) or self.predict(case, actual.epochs) == actual


class _Constraint(NamedTuple):
    """An observation of the loop, and the predicate that compares a hypothesis with it."""

    predicate: Callable[[FaultHypothesis, Case, Observation], bool]
    case: Case
    actual: Observation


def find_faults(
    behaviour: Behaviour,
    observed: Mapping[Case, Observation],
    supports: Collection[str],
    faults: Sequence[Fault] = FAULTS,
) -> Sequence[Fault] | None:
    """Return the smallest subset of `faults` that explains `observed`, or `None` if none does."""
    reference = FaultHypothesis(behaviour)
    constraints = [
        _Constraint(FaultHypothesis.agrees, case, actual) for case, actual in observed.items()
    ]
    constraints.sort(
        key=lambda item: (reference.agrees(item.case, item.actual), item.case.get_size())
    )
    for subset in _generate_subsets(_filter_observable(faults, supports, constraints)):
        if _satisfies_constraints(FaultHypothesis(behaviour, subset), constraints):
            return subset
    return None


def find_partial_faults(
    behaviour: Behaviour,
    observed: Mapping[Case, Observation],
    supports: Collection[str],
    faults: Sequence[Fault],
) -> Sequence[Fault]:
    """Return the `faults` that explain whole groups of cases, for a loop with an unknown fault."""
    groups = list(_group_constraints(observed))
    detected: list[Fault] = []
    satisfied: list[_Constraint] = []
    for group in groups:
        if _satisfies_constraints(FaultHypothesis(behaviour, detected), group):
            satisfied += group
            continue
        # Additional faults must satisfy this group and all previously satisfied constraints.
        constraints = [*group, *satisfied]
        detected_names = {fault.name for fault in detected}
        observable = _filter_observable(faults, supports, constraints)
        remaining = [fault for fault in observable if fault.name not in detected_names]
        for additional in _generate_subsets(remaining, max_size=2):
            candidate = sorted([*detected, *additional], key=faults.index)
            if _satisfies_constraints(FaultHypothesis(behaviour, candidate), constraints):
                detected = candidate
                satisfied = constraints
                break
    return [fault for fault in detected if _improves_fit(fault, detected, behaviour, groups)]


def _filter_observable(
    faults: Sequence[Fault], supports: Collection[str], constraints: Sequence[_Constraint]
) -> list[Fault]:
    """Return the `faults` that can affect `constraints`, to reduce the search space."""
    observable = [fault for fault in faults if fault.required_setting in (None, *supports)]
    if all(constraint.case.is_finite() for constraint in constraints):
        observable = [fault for fault in observable if not fault.requires_nan]
    if all(
        constraint.predicate is FaultHypothesis.matches_stop_epoch for constraint in constraints
    ):
        observable = [fault for fault in observable if fault.affects_stop_epoch]
    return observable


def _group_constraints(observed: Mapping[Case, Observation]) -> Iterator[list[_Constraint]]:
    """Yield one group per check, then one per check for the cases with a large `patience`.

    Stop-epoch constraints precede weight constraints, because the weights depend on the stop epoch.
    """
    for predicate in (FaultHypothesis.matches_stop_epoch, FaultHypothesis.matches_weights):
        typical: dict[str, list[_Constraint]] = {}
        long: dict[str, list[_Constraint]] = {}
        for case, observation in observed.items():
            by_check = long if case.settings.patience > _MAX_TYPICAL_PATIENCE else typical
            by_check.setdefault(case.check, []).append(_Constraint(predicate, case, observation))
        yield from typical.values()
        yield from long.values()


def _satisfies_constraints(hypothesis: FaultHypothesis, constraints: list[_Constraint]) -> bool:
    """Return whether `hypothesis` meets `constraints`. Move a violated one first, to fail fast."""
    for index, (predicate, case, observation) in enumerate(constraints):
        if not predicate(hypothesis, case, observation):
            constraints.insert(0, constraints.pop(index))
            return False
    return True


def _improves_fit(
    fault: Fault, detected: list[Fault], behaviour: Behaviour, groups: list[list[_Constraint]]
) -> bool:
    """Return whether `fault` fixes over 4 times as many predictions in `groups` as it breaks."""
    with_fault = FaultHypothesis(behaviour, detected)
    without_fault = FaultHypothesis(behaviour, [other for other in detected if other is not fault])
    fixed_count = 0
    broken_count = 0
    for predicate, case, observation in itertools.chain(*groups):
        matches_with_fault = predicate(with_fault, case, observation)
        if matches_with_fault == predicate(without_fault, case, observation):
            continue
        if matches_with_fault:
            fixed_count += 1
        else:
            broken_count += 1
    return fixed_count > 4 * broken_count


def generate_rounding_variants(behaviour: Behaviour) -> Iterator[Behaviour]:
    """Yield `behaviour` with each combination of `float32` and `min_delta_shifts`."""
    for float32 in ("never", "comparison", "throughout"):
        for shifted in ("value", "best", "neither"):
            yield replace(behaviour, float32=float32, min_delta_shifts=shifted)


def _count_rare_faults(subset: Sequence[Fault]) -> int:
    return sum(fault.name not in _COMMON_FAULTS for fault in subset)


def _generate_subsets(
    faults: Sequence[Fault], max_size: int = _MAX_FAULT_COUNT
) -> Iterable[Sequence[Fault]]:
    """Yield the subsets of `faults`, smallest first, with at most one variant of each fault."""
    common = [fault for fault in faults if fault.name in _COMMON_FAULTS]
    for size in range(max_size + 1):
        # Subsets of 4 use only common faults. Otherwise an exhaustive search takes seconds.
        pool = faults if size < _MAX_FAULT_COUNT else common
        # Among subsets of equal size, prefer the one with fewer rare faults.
        for subset in sorted(itertools.combinations(pool, size), key=_count_rare_faults):
            if len({fault.name for fault in subset}) == size:
                yield subset
