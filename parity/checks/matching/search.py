"""Search the ambiguous pairings of a forward pass for a pairing that reproduces Keras's values."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from parity.checks.matching.choices import Choices
from parity.checks.matching.forward import ComparisonSetup, ForwardComparison, ModuleRun
from parity.checks.matching.layouts import align
from parity.checks.matching.pairing import EquivalentForms
from parity.checks.matching.replayer import StepReplayer
from parity.core.errors import InputError
from parity.equivalents.descriptions import LayerCall

_MAX_FAILED_TRIALS = 300
_MAX_FAILED_SWAPS = 3
_COMBINED_CHOICES = 3
"""The number of latest choices also changed in pairs, enough for all orders of 3 layers."""


class _Score(NamedTuple):
    """The rank of a pairing in which all layers match. Fields are in order of priority."""

    loss_agrees: bool
    exact_outputs: int
    same_key_outputs: int


class _Alternative(NamedTuple):
    score: _Score
    setup: ComparisonSetup
    pairs: dict[str, str]


@dataclass(frozen=True)
class SearchResult:
    comparison: ForwardComparison
    is_truncated: bool
    """Whether the search hit a limit, so that an untried pairing might match better."""
    ambiguous_modules: list[str]
    """The modules for which another pairing has an equal score."""
    by_position: bool
    """Whether only the order of the outputs distinguished some layers."""


def find_pairing(replayer: StepReplayer) -> SearchResult:
    best = _Search(replayer, replayer.compare(ComparisonSetup())).run()
    if not best.comparison.locations and not best.comparison.outputs:
        raise InputError(
            "No layer of the torch model ran. Pass the model that your code calls, and call it as "
            "model(x), and not as model.forward(x)."
        )
    for with_uncalled in (False, True):
        if not best.comparison.pairing.is_complete:
            forms = _build_by_shape_forms(replayer, best.comparison, with_uncalled)
            first = replayer.compare(ComparisonSetup(forms=forms))
            if first.pairing.is_complete:
                best = _Search(replayer, first).run()
    is_unexplained = not best.comparison.agrees and not best.is_truncated
    if is_unexplained and any(map(_has_another_input, best.comparison.runs)):
        forms = replace(best.comparison.setup.forms, reorders=True)
        first = replayer.compare(replace(best.comparison.setup, forms=forms))
        attempt = _Search(replayer, first).run()
        if attempt.comparison.match_count > best.comparison.match_count:
            best = attempt
    # After a truncated search, a swap could misreport a wrong pairing as a permutation.
    return best if best.is_truncated else _try_swapping_halves(replayer, best)


def generate_tied_pairings(
    replayer: StepReplayer, comparison: ForwardComparison, index: int
) -> Iterator[ForwardComparison]:
    """Yield the other pairings of the last modules before run `index`, which match equally well."""
    recent = {run.module.name for run in comparison.runs[:index][-_COMBINED_CHOICES:]}
    names = [name for name in _list_ties(comparison) if name in recent]
    for attempt, _ in _Search(replayer, comparison).generate_neighbours(comparison, names):
        if _count_matches(attempt, index) >= _count_matches(comparison, index):
            yield attempt


def _try_swapping_halves(replayer: StepReplayer, best: SearchResult) -> SearchResult:
    """Try swapping halves of layer outputs: a gated unit may use either half as its gates."""
    failures = 0
    for index in range(len(best.comparison.runs) + 1):
        comparison = best.comparison
        layer = _find_layer_to_swap(comparison, index)
        if layer is None:
            continue
        forms = comparison.setup.forms
        forms = replace(forms, reorders=True, swapped_halves=forms.swapped_halves | {layer})
        attempt = replayer.compare(replace(comparison.setup, forms=forms))
        if attempt.match_count > comparison.match_count:
            best = _Search(replayer, attempt).run()
            continue
        failures += 1
        if failures == _MAX_FAILED_SWAPS:
            break
    return best


def _find_layer_to_swap(comparison: ForwardComparison, index: int) -> str | None:
    """Return the last dense or convolution layer before run `index`, if the run's input differs."""
    if index < len(comparison.runs):
        run = comparison.runs[index]
        differs = _has_another_input(run) and not run.matches
    else:
        differs = bool(comparison.output_match.differing)
    if not differs:
        return None
    for run in reversed(comparison.runs[:index]):
        if run.module.kind in ("Linear", "Conv1d"):  # The rule of all convolutions has that name.
            has_halves = run.module.shapes["weight"][0] % 2 == 0
            return run.calls[0].name if run.is_paired and run.matches and has_halves else None
    return None


def _build_by_shape_forms(
    replayer: StepReplayer, comparison: ForwardComparison, with_uncalled: bool
) -> EquivalentForms:
    """Return the forms that pair by shape all modules and layers that no rule could pair.

    A module that never ran is tried both ways: the port may use its weights, or not need it.
    """
    pairing = comparison.pairing
    pairs = pairing.pairs.values()
    # If a module implements several layers, another module may be paired with one of them.
    unpaired_parents = {_get_parent_name(call) for call in pairing.unpaired} - {""}
    uncertain = [
        run.pair
        for run in comparison.runs
        if _has_another_input(run) and _get_parent_name(run.calls[0]) in unpaired_parents
    ]
    mismatches = [pair for pair in pairs if not pair.fits] + uncertain
    layers = [*pairing.unpaired, *(call for pair in mismatches for call in pair.layers)]
    never_called: frozenset[str] = frozenset()
    if with_uncalled:
        names = frozenset(module.name for module in replayer.port.list_modules())
        never_called = names.difference(pairing.pairs)
    return EquivalentForms(
        modules_by_shape=never_called.union(pair.module.name for pair in mismatches),
        layers_by_shape=frozenset(call.name for call in layers),
        never_called=never_called,
    )


def _get_parent_name(call: LayerCall) -> str:
    return call.name.rpartition("/")[0]


def _has_another_input(run: ModuleRun) -> bool:
    return run.input_alignment is not None and not run.input_alignment.matches


class _Search:
    def __init__(self, replayer: StepReplayer, first: ForwardComparison) -> None:
        self._replayer = replayer
        self._best = first
        self._failures = 0
        self._ambiguous: list[str] = []
        self._by_position = False

    def run(self) -> SearchResult:
        for index in range(len(self._best.runs) + 1):
            if _get_error(self._best, index):
                self._minimize_error(index)
        best = self._best
        ties = _list_ties(best)
        has_one_output = best.output_match.compared and len(self._replayer.step.outputs) == 1
        if best.agrees and ties and not has_one_output:
            self._disambiguate_outputs()
        largest_tie = max((len(best.choices.alternatives[name]) for name in ties), default=0)
        is_truncated = self._failures >= _MAX_FAILED_TRIALS or largest_tie > _COMBINED_CHOICES
        return SearchResult(self._best, is_truncated, self._ambiguous, self._by_position)

    def _minimize_error(self, index: int) -> None:
        """Greedily minimize the error at run `index`; keep the result if the error is halved."""
        start = self._best
        lowest = start
        while _get_error(lowest, index):
            lower = self._find_improvement(lowest, index)
            if lower is None:
                break
            lowest = lower
        if _get_error(lowest, index) < _get_error(start, index) / 2:
            self._best = lowest

    def _find_improvement(self, start: ForwardComparison, index: int) -> ForwardComparison | None:
        names = list(start.choices.alternatives)
        if index < len(start.runs):
            names = names[: start.runs[index].choice_count]
        lowest = start
        for attempt, is_single_change in self.generate_neighbours(start, names):
            if lowest is not start and not is_single_change:
                break
            self._failures += 1
            keeps_matches = _count_matches(attempt, index) >= _count_matches(start, index)
            if keeps_matches and _get_error(attempt, index) < 0.95 * _get_error(lowest, index):
                lowest = attempt
            if not _get_error(lowest, index):
                break
        if not _get_error(lowest, index):
            self._failures = 0
        return None if lowest is start else lowest

    def _disambiguate_outputs(self) -> None:
        """Select the pairing with the best `_Score`, as identical heads match in any pairing."""
        score = self._get_score(self._best)
        while True:
            pairs = self._best.pairing.get_names()
            others = [
                _Alternative(self._get_score(attempt), attempt.setup, attempt.pairing.get_names())
                for attempt, _ in self.generate_neighbours(self._best, _list_ties(self._best))
                if attempt.agrees
            ]
            best = max(others, key=lambda other: other.score, default=None)
            if best is None or best.score <= score:
                break
            score = best.score
            self._best = self._replayer.compare(best.setup)
        for other in others:
            if other.score == score:
                swapped = [name for layer, name in pairs.items() if other.pairs.get(layer) != name]
                self._ambiguous += [name for name in swapped if name not in self._ambiguous]
            elif other.score._replace(same_key_outputs=score.same_key_outputs) == score:
                self._by_position = True

    def _get_score(self, comparison: ForwardComparison) -> _Score:
        outputs = comparison.output_match
        loss_agrees = self._replayer.has_matching_loss(comparison)
        return _Score(loss_agrees, outputs.exact_count, outputs.same_key_count)

    def generate_neighbours(
        self, start: ForwardComparison, names: list[str]
    ) -> Iterator[tuple[ForwardComparison, bool]]:
        """Yield `(comparison, is_single_change)` for one, then two changed `names`, last first."""
        selected = start.choices.selected
        seen = {frozenset(selected.items())}
        latest = names[::-1][:_COMBINED_CHOICES]
        single_changes = []
        for attempt in self._generate_changes(start.setup, start.choices, names[::-1], seen):
            if any(attempt.choices.selected.get(name) != selected[name] for name in latest):
                single_changes.append((attempt.setup, attempt.choices))
            yield attempt, True
        for setup, choices in single_changes:
            for attempt in self._generate_changes(setup, choices, latest, seen):
                yield attempt, False

    def _generate_changes(
        self,
        setup: ComparisonSetup,
        choices: Choices,
        names: list[str],
        seen: set[frozenset[tuple[str, str]]],
    ) -> Iterator[ForwardComparison]:
        for name in names:
            for key in choices.alternatives.get(name, ()):
                if key == choices.selected[name] or self._failures >= _MAX_FAILED_TRIALS:
                    continue
                requested = {**choices.selected, name: key}
                attempt = self._replayer.compare(replace(setup, choices=requested))
                picked = frozenset(attempt.choices.selected.items())
                if picked not in seen:
                    seen.add(picked)
                    yield attempt


def _list_ties(comparison: ForwardComparison) -> list[str]:
    """Return the modules that had several candidate layers."""
    return [name for name in comparison.choices.alternatives if name in comparison.pairing.pairs]


def _count_matches(comparison: ForwardComparison, end: int) -> int:
    return sum(run.matches for run in comparison.runs[:end])


def _get_error(comparison: ForwardComparison, index: int) -> float:
    """Return the error of run `index`, or of the model outputs past the last run; 0 on a match."""
    if index < len(comparison.runs):
        run = comparison.runs[index]
        if run.alignment is None:
            return math.inf
        if run.matches:
            return 0.0
        # Each correctly paired branch lowers the input error. The output mixes the branches.
        if run.input_alignment and not run.input_alignment.matches:
            return run.input_alignment.relative_error
        return run.alignment.relative_error
    error = 0.0
    for differing in comparison.output_match.differing:
        keras = comparison.step.outputs[differing]
        alignments = filter(None, (align(keras, torch) for torch in comparison.outputs.values()))
        error += min((alignment.relative_error for alignment in alignments), default=math.inf)
    return error
