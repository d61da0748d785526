"""The `stopping` stage of a script: compare its stopper and restore with Keras's callbacks."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import compress

from parity.checks import causes
from parity.checks.findings import SCRIPT_TERMS, Cause, Finding
from parity.checks.simulation import retained_weights
from parity.checks.simulation.keras_callbacks import KerasCallbacks
from parity.checks.simulation.learning_rates import SimulationPair
from parity.conformance.cases import Case
from parity.conformance.faults import FAULTS, Fault
from parity.conformance.hypotheses import FaultHypothesis, find_faults
from parity.protocol.observation import Observation
from parity.protocol.scripts import AfterFit, ScriptLocations
from parity.protocol.simulations import TorchSimulation
from parity.protocol.torch_records import SourceLocation
from parity.report.blocks import Cell
from parity.stopping.behaviours import get_behaviour
from parity.stopping.settings import Settings

_FIXES = {
    "always-restores": "Leave the last weights in the model, as Keras does.",
    "never-stops": "Stop once the metric has not improved for {patience} epochs, as "
    "torch_side.EarlyStopping does.",
    "patience-off-by-one": "Stop as soon as the count of consecutive epochs without improvement, "
    "the current one included, reaches {patience}.",
    "min-delta-as-tolerance": "Count every epoch that fails the test `{improvement}`.",
    "min-delta-sign": "Demand `{improvement}`.",
    "min-delta-relative": "Demand `{improvement}`.",
    "tie-is-improvement": "Compare strictly: `{improvement}`.",
    "weights-by-reference": "Save `copy.deepcopy({step_model}.state_dict())`, and load it into "
    "the same model at the end.",
    "buffers-not-restored": "Save and load `{step_model}.state_dict()`, not only the parameters.",
    "start-ignored": "Ignore the first {start_from_epoch} epochs.",
    "start-off-by-one": "Ignore the first {start_from_epoch} epochs.",
    "baseline-ignored": "Reset the count only when a value beats both {baseline} and the best.",
}
"""The templates that replace the fixes of `FAULTS`, with the values of Keras's settings."""
_ROUND_MIN_DELTAS = [digits / 10**power for power in range(2, 11) for digits in range(10, 100, 5)]
_MIN_DELTA_FACTORS = (0.1, 0.55, 0.8, 1.5, 2, 10)
"""The multiples of Keras's `min_delta` that the curves can distinguish."""


class StopperComparison:
    def __init__(
        self,
        pairs: Sequence[SimulationPair],
        callbacks: KerasCallbacks,
        after_fit: AfterFit,
        epochs: int,
        script_locations: ScriptLocations,
    ) -> None:
        """`pairs` starts with the improving and plateau curves. `epochs` is the epoch limit."""
        self._stalling = pairs[1]
        self._improving = pairs[0].torch
        self._library_stopper = script_locations.locations.get("stopper")
        self._keras_can_stop = callbacks.stops_early or any(
            pair.keras.stopped for pair in pairs if not pair.curve.has_nan
        )
        self._after_fit = after_fit
        self._epochs = epochs
        self._pairs = [pair for pair in pairs if pair.is_finished(epochs)]
        self._behaviour = get_behaviour(callbacks.fit.release)
        self._settings = self._keras_stopper = callbacks.stopper
        if after_fit.loaded == "best" and any(pair.keras.checkpoint_epoch for pair in pairs):
            self._settings = replace(callbacks.stopper, restore_best_weights=True)
            self._behaviour = replace(self._behaviour, saves="any gain", restores_at_limit=True)

    def diagnose_stopper(self) -> list[Finding]:
        failing = [pair for pair in self._pairs if not self._is_equivalent(pair)]
        ended = list(filter(self._has_same_end, filter(self._is_equivalent, self._pairs)))
        findings = self._diagnose_failing(failing) if failing else []
        if ended or not failing:
            findings += retained_weights.diagnose_retained_weights(ended, self._after_fit)
        return findings

    def _diagnose_failing(self, failing: list[SimulationPair]) -> list[Finding]:
        if finite := [pair for pair in failing if not pair.curve.has_nan]:
            # `Rule` does not model `TerminateOnNaN`, so the finite curves are diagnosed alone.
            failing, self._pairs = finite, [pair for pair in self._pairs if not pair.curve.has_nan]
        for pair in failing:
            if pair.torch.end == "raised":
                what = f"raises {pair.torch.error}"
                return [causes.SIMULATION_FAILED.report(self._build_evidence(pair), what=what)]
        too_early = [pair for pair in failing if pair.torch.epochs < pair.keras.epochs]
        if too_early and not self._keras_can_stop:
            evidence = self._build_evidence(too_early[0])
            line = self._locate_stop(too_early[0].torch)
            return [causes.EXTRA_STOPPER.report(evidence, line, epochs=self._epochs)]
        if findings := self._diagnose_known_faults(failing):
            return findings
        shortest = _select_shortest(too_early or failing)
        location = self._locate_fault(None)
        if too_early:
            location = next(reversed(shortest.torch.decisions[-1]), location)
        finding = causes.STOPPING_UNKNOWN.report(self._build_evidence(shortest), location)
        return [self._add_stopper(finding, affects_stop_epoch=not self._has_same_end(shortest))]

    def _add_stopper(self, finding: Finding, affects_stop_epoch: bool) -> Finding:
        """Add the parameter `stopper`, if a stopper with Keras's settings removes `finding`."""
        is_sufficient = affects_stop_epoch or self._keras_stopper.restore_best_weights
        if not is_sufficient or self._keras_stopper.patience > self._epochs:
            return finding
        return replace(finding, parameters={**finding.parameters, "stopper": self._keras_stopper})

    def _is_equivalent(self, pair: SimulationPair) -> bool:
        _, keras, torch = pair
        continues = torch.end == "went on"
        if not self._has_keras_ended(pair):
            return torch.epochs > keras.epochs or (torch.epochs == keras.epochs and continues)
        if not keras.stopped and (continues or torch.epochs > keras.epochs):
            return True  # The epoch limit has a separate check.
        has_retained = any(
            (epoch, epoch) in torch.kept_epochs for epoch in self._list_keras_epochs(pair)
        )
        return torch.epochs == keras.epochs and not continues and has_retained

    def _has_keras_ended(self, pair: SimulationPair) -> bool:
        return pair.keras.stopped or pair.keras.epochs == self._epochs

    def _has_same_end(self, pair: SimulationPair) -> bool:
        is_same_epoch = pair.torch.epochs == pair.keras.epochs
        return self._has_keras_ended(pair) and pair.torch.end == "ended" and is_same_epoch

    def _list_keras_epochs(self, pair: SimulationPair) -> list[int | None]:
        return retained_weights.list_retained_epochs(pair.keras, self._after_fit)

    def _build_case(self, pair: SimulationPair) -> Case:
        values = tuple(logs.get(self._settings.monitor) for logs in pair.curve.history)
        return Case("stopping", self._settings, values[: self._epochs])

    def _build_observation(self, pair: SimulationPair) -> Observation:
        """Return the script's `Observation`, preferring the weights that Keras also retains."""
        for parameters, buffers in pair.torch.kept_epochs:
            if parameters == buffers and parameters in self._list_keras_epochs(pair):
                return Observation(pair.torch.epochs, parameters, buffers)
        return Observation(pair.torch.epochs, *pair.torch.kept_epochs[0])

    def _diagnose_known_faults(self, failing: list[SimulationPair]) -> list[Finding]:
        """Report the faults of `check_stopper`'s table that explain all simulations."""
        if not self._is_keras_predictable():
            return []
        stopping = [pair for pair in self._pairs if pair.keras.stopped]
        if stopping and all(pair.torch.end == "went on" for pair in stopping):
            never = next(fault for fault in FAULTS if fault.name == "never-stops")
            return [self._add_stopper(self._report_fault(never, stopping[0]), True)]
        finished = [pair for pair in self._pairs if pair.torch.kept_epochs]
        finished = [pair for pair in finished if pair.torch.epochs <= self._epochs]
        observed = [(self._build_case(pair), self._build_observation(pair)) for pair in finished]
        faults = self._find_faults(dict(observed))
        findings = []
        for fault in faults:
            rest = FaultHypothesis(self._behaviour, [other for other in faults if other != fault])
            exposing = list(compress(finished, (not rest.agrees(*item) for item in observed)))
            finding = self._report_fault(fault, _select_shortest(exposing or failing))
            findings.append(self._add_stopper(finding, fault.affects_stop_epoch))
        return findings

    def _is_keras_predictable(self) -> bool:
        """Return whether `Rule` predicts Keras. Another callback can stop the training too."""
        for pair in filter(self._has_keras_ended, self._pairs):
            epochs, retained, *_ = FaultHypothesis(self._behaviour).predict(self._build_case(pair))
            if epochs != pair.keras.epochs or retained not in self._list_keras_epochs(pair):
                return False
        return True

    def _find_faults(self, observed: dict[Case, Observation]) -> Sequence[Fault]:
        supports = [*self._settings.get_changed_names(), "restore_best_weights"]
        table = list(self._generate_candidate_faults(observed))
        faults = find_faults(self._behaviour, observed, supports, table)
        if faults is not None:
            return faults
        # The restore may have an unknown fault, so match only the stop epochs.
        stops = {}
        settings = replace(self._settings, restore_best_weights=False)
        for case, (last, *_) in observed.items():
            stops[replace(case, settings=settings)] = Observation(last, last, last)
        return find_faults(self._behaviour, stops, supports, table) or ()

    def _generate_candidate_faults(self, observed: dict[Case, Observation]) -> Iterator[Fault]:
        """Yield `FAULTS`, and a fault for each setting that the script may hard-code wrongly."""
        yield from FAULTS
        settings = self._settings
        later_by = self._stalling.torch.epochs - self._stalling.keras.epochs
        patience = settings.patience + later_by
        if abs(later_by) > 1 and patience >= 0:
            finding = causes.PATIENCE.report(keras=settings.patience, torch=patience)
            yield _create_setting_fault(finding, patience=patience)
        min_deltas = [settings.min_delta * factor for factor in _MIN_DELTA_FACTORS]
        fitted = self._fit_min_delta(observed)
        for min_delta in [*(min_deltas if settings.min_delta else [1e-4]), fitted]:
            size = "larger" if min_delta > settings.min_delta else "smaller"
            finding = causes.MIN_DELTA.report(size=size, keras=f"{settings.min_delta:g}")
            yield _create_setting_fault(finding, min_delta=min_delta)
        if not self._behaviour.restores_at_limit:
            row = causes.RESTORES_AT_LIMIT
            fault = Fault(row.name, row.message, row.fix, traits={"restores_at_limit": True})
            yield replace(fault, affects_stop_epoch=False)

    def _fit_min_delta(self, observed: dict[Case, Observation]) -> float:
        """Return the round `min_delta` that predicts most of the script's stop epochs."""
        hypothesis = FaultHypothesis(self._behaviour)

        def count_matches(min_delta: float) -> int:
            settings = replace(self._settings, min_delta=min_delta)
            cases = ((replace(case, settings=settings), item) for case, item in observed.items())
            return sum(hypothesis.matches_stop_epoch(*pair) for pair in cases)

        others = (value for value in _ROUND_MIN_DELTAS if value != self._settings.min_delta)
        return float(max(others, key=count_matches))

    def _report_fault(self, fault: Fault, pair: SimulationPair) -> Finding:
        evidence, location = self._build_evidence(pair), self._locate_fault(fault)
        if fault.traits.get("nan") == "stops":
            location = next(reversed(pair.torch.decisions[-1]), location)
        if _is_without_restore(fault):  # Two other faults give the same weights.
            loads = pair.torch.locations.get("load")
            in_files = {file.epoch for file in pair.torch.files.values()}
            if not loads:
                return causes.NO_RESTORE.report(evidence, location)
            if not in_files.isdisjoint(self._list_keras_epochs(pair)):
                return causes.LOADS_OTHER_WEIGHTS.report(evidence, loads)
        settings = self._settings
        if fault.name == "min-delta-ignored":  # The script may have a `min_delta` of 0.
            keras = f"{settings.min_delta:g}"
            finding = causes.MIN_DELTA.report(evidence, location, size="smaller", keras=keras)
            return replace(finding, former_name=fault.name)
        cause = Cause("stopping", fault.name, "{message}", _FIXES.get(fault.name, "{fix}"))
        fields = {"improvement": _format_improvement_test(settings), **settings.as_dict()}
        return cause.report(evidence, location, message=fault.cause, fix=fault.fix, **fields)

    def _build_evidence(self, pair: SimulationPair) -> dict[str, Cell]:
        _, keras, torch = pair
        length = keras.epochs if torch.end == "went on" else max(keras.epochs, torch.epochs)
        evidence = pair.curve.to_evidence(length)
        if self._has_keras_ended(pair):
            kept = self._list_keras_epochs(pair)[0]
            evidence["keras"] = str(Observation(keras.epochs, kept, kept))
        else:
            evidence["keras"] = f"goes on after epoch {keras.epochs}"
        if torch.kept_epochs:
            evidence["torch"] = str(self._build_observation(pair))
        else:
            evidence["torch"] = f"goes on after epoch {torch.epochs}"
        return evidence

    def _locate_fault(self, fault: Fault | None) -> SourceLocation | None:
        stalling = self._stalling.torch
        saves = stalling.locations.get("save")
        stops = self._locate_stop(stalling)
        if fault and not fault.affects_stop_epoch:
            if "saves" in fault.traits or _is_without_restore(fault):
                return saves or stops or self._library_stopper
            return stalling.locations.get("load") or saves or self._library_stopper
        if fault and fault.name == "never-stops":  # Its only comparisons may be for printing.
            return self._library_stopper or self._locate_improvement_test(is_strict=True)
        if fault and fault.settings and "patience" in fault.settings(Settings()):
            return self._library_stopper or stops or self._locate_improvement_test()
        return self._library_stopper or self._locate_improvement_test() or stops

    def _locate_stop(self, simulation: TorchSimulation) -> SourceLocation | None:
        """Return the location of the first comparison whose outcome changes in the last epoch."""
        epochs = len(simulation.decisions)
        if epochs < 2 or simulation.end == "went on":
            return None
        before, last = simulation.decisions[-2:]
        # What changes in this epoch on any curve, such as `epoch % 5 == 0`, is not the stop.
        baseline = self._improving.decisions[epochs - 1] if epochs <= self._improving.epochs else {}
        for location, outcome in last.items():
            if before.get(location, outcome) != outcome and baseline.get(location) != outcome:
                return location
        return None

    def _locate_improvement_test(self, is_strict: bool = False) -> SourceLocation | None:
        """Locate the first comparison that differs between the improving and the plateau curve."""
        decisions = self._stalling.torch.decisions
        for improving, stalling in zip(self._improving.decisions, decisions, strict=False):
            for location, outcome in stalling.items():
                if improving.get(location, outcome) != outcome:
                    return location
        first = next((location for outcomes in decisions for location in outcomes), None)
        return None if is_strict else first


def _format_improvement_test(settings: Settings) -> str:
    comparison, sign = (">", "+") if settings.mode == "max" else ("<", "-")
    margin = f" {sign} {abs(settings.min_delta):g}" if settings.min_delta else ""
    return f"value {comparison} best{margin}"


def _is_without_restore(fault: Fault) -> bool:
    return bool(fault.settings and fault.settings(Settings()) == {"restore_best_weights": False})


def _select_shortest(pairs: Sequence[SimulationPair]) -> SimulationPair:
    return min(pairs, key=lambda pair: pair.keras.epochs)


def _create_setting_fault(finding: Finding, **settings: float) -> Fault:
    rendered = finding.render(SCRIPT_TERMS)
    return Fault(rendered.name, rendered.cause, rendered.fix, settings=lambda _: settings)
