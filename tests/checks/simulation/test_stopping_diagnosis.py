"""The stopping diagnosis of `parity check`, on simulation records computed without a framework."""

from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np
import pytest

from parity.checks import causes
from parity.checks.findings import SCRIPT_TERMS
from parity.checks.simulation.curves import CurveBuilder
from parity.checks.simulation.keras_callbacks import KerasCallbacks
from parity.checks.simulation.learning_rates import SimulationPair, diagnose_rates
from parity.checks.simulation.stopping import StopperComparison
from parity.protocol.scripts import AfterFit
from parity.protocol.simulations import KerasSimulation, Monitor, SavedFile, TorchSimulation
from parity.protocol.torch_records import SourceLocation
from parity.protocol.workload import FitOptions
from parity.stopping.behaviours import get_behaviour
from parity.stopping.rule import Rule
from parity.stopping.settings import Settings

EPOCHS = 20
RELEASE = "keras-3.15"
SETTINGS = Settings(patience=3, min_delta=0.01, mode="min", restore_best_weights=True)
PLATEAU = Monitor("ReduceLROnPlateau", Settings(patience=1, mode="min"), "patience=1")
LOCATIONS = SimpleNamespace(locations={}, may_set_rates=False)
AFTER_FIT = AfterFit(None, None, False, frozenset(), {}, {})
COMPARE, SAVE, STOP, LOAD, EVALUATE, FILE = (SourceLocation("port.py", n) for n in range(1, 7))


@dataclass(frozen=True)
class Port:
    """An epoch loop with a stopper. The defaults are a correct port of `SETTINGS`."""

    patience: int = 3
    min_delta: float = 0.01
    resets_wait: bool = True
    moves_best_on_any_gain: bool = False
    saves_on_any_gain: bool = False
    copies_weights: bool = True
    restores_after_stop: bool = True
    restores_at_limit: bool = True
    restores_buffers: bool = True

    def simulate(self, values):
        best = lowest = float("inf")
        wait = 0
        decisions = []
        for epoch, value in enumerate(values[:EPOCHS], 1):
            is_improved = value < best - self.min_delta
            if is_improved or (self.moves_best_on_any_gain and value < best):
                best = value
            if is_improved or (self.saves_on_any_gain and value < lowest):
                lowest, saved_epoch = value, epoch
            if not is_improved:
                wait += 1
            elif self.resets_wait:
                wait = 0
            is_stopped = wait >= self.patience
            decisions.append({COMPARE: is_improved, STOP: is_stopped})
            if is_stopped:
                break
        if not is_stopped and epoch < EPOCHS:
            return TorchSimulation(epoch, "went on", decisions=decisions)
        restores = self.restores_after_stop if is_stopped else self.restores_at_limit
        parameters = saved_epoch if restores and self.copies_weights else epoch
        retained = [(parameters, parameters if self.restores_buffers else epoch)]
        locations = {"save": SAVE, "load": LOAD} if restores else {"save": SAVE}
        return TorchSimulation(
            epoch, "ended", None, retained, decisions=decisions, locations=locations
        )


def create_callbacks(settings=SETTINGS, monitors=(), release=RELEASE):
    fit = SimpleNamespace(options=FitOptions(epochs=EPOCHS), validation=True, release=release)
    fit.carried = SimpleNamespace(callbacks=())
    return KerasCallbacks(fit, settings, monitors, [], ["loss", "val_loss"])


def simulate_pairs(port, callbacks, keras_schedule=lambda values: []):
    builder = CurveBuilder(callbacks, EPOCHS)
    rule = Rule(callbacks.stopper, get_behaviour(callbacks.fit.release))
    pairs = []
    for curve in [builder.build_improving(), *builder.build_plateau_curves()]:
        outcome = rule.apply(curve.values[:EPOCHS])
        epochs = outcome.stop_epoch
        rates = [np.array([rate]) for rate in keras_schedule(curve.values[:epochs])]
        keras = KerasSimulation(
            epochs, outcome.stopped_early, outcome.kept_epoch, None, rates, [], []
        )
        pairs.append(SimulationPair(curve, keras, port.simulate(curve.values)))
    return pairs


def diagnose_stopper(pairs, callbacks, after_fit=AFTER_FIT, locations=LOCATIONS):
    findings = StopperComparison(pairs, callbacks, after_fit, EPOCHS, locations).diagnose_stopper()
    return [(finding.render(SCRIPT_TERMS).name, finding.location) for finding in findings]


def diagnose_port(port, **options):
    callbacks = create_callbacks(**options)
    return diagnose_stopper(simulate_pairs(port, callbacks), callbacks)


@pytest.mark.parametrize(("patience", "min_delta"), [(3, 0.01), (1, 0.0), (5, 0.001)])
def test_correct_port_has_no_findings(patience, min_delta):
    settings = replace(SETTINGS, patience=patience, min_delta=min_delta)
    assert diagnose_port(Port(patience, min_delta), settings=settings) == []


@pytest.mark.parametrize(
    ("port", "name", "location"),
    [
        (Port(patience=4), "patience-off-by-one", STOP),
        (Port(patience=2), "patience-off-by-one", STOP),
        (Port(patience=6), "patience", STOP),
        (Port(patience=1000), "never-stops", COMPARE),
        (Port(min_delta=0), "min-delta", COMPARE),
        (Port(min_delta=0.02), "min-delta", COMPARE),
        (Port(resets_wait=False), "counter-never-reset", COMPARE),
        (Port(moves_best_on_any_gain=True), "min-delta-moves-best", COMPARE),
        (Port(saves_on_any_gain=True), "saves-on-any-gain", SAVE),
        (Port(copies_weights=False), "weights-by-reference", SAVE),
        (Port(restores_after_stop=False, restores_at_limit=False), causes.NO_RESTORE.name, SAVE),
        (Port(restores_at_limit=False), "no-restore-at-limit", LOAD),
        (Port(restores_buffers=False), "buffers-not-restored", LOAD),
    ],
)
def test_stopper_fault_is_reported_at_its_line(port, name, location):
    assert diagnose_port(port) == [(name, location)]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"release": "keras-2.15"}, (causes.RESTORES_AT_LIMIT.name, LOAD)),
        ({"settings": replace(SETTINGS, restore_best_weights=False)}, ("always-restores", LOAD)),
        ({"settings": Settings(patience=1000, mode="min")}, (causes.EXTRA_STOPPER.name, STOP)),
    ],
)
def test_diagnosis_depends_on_the_keras_configuration(options, expected):
    assert diagnose_port(Port(), **options) == [expected]


@pytest.mark.parametrize(("keras", "torch"), [(0, 1e-5), (0, 3e-3), (0, 0.05), (1e-4, 0.01)])
def test_min_delta_of_any_magnitude_is_named(keras, torch):
    settings = replace(SETTINGS, min_delta=keras)
    assert diagnose_port(Port(min_delta=torch), settings=settings) == [("min-delta", COMPARE)]


@pytest.mark.parametrize(
    ("port", "expected"),
    [(Port(min_delta=0), "Set it to 0.01,"), (Port(patience=4), "included, reaches 3.")],
)
def test_fix_has_the_value_of_the_keras_setting(port, expected):
    callbacks = create_callbacks()
    pairs = simulate_pairs(port, callbacks)
    [finding] = StopperComparison(pairs, callbacks, AFTER_FIT, EPOCHS, LOCATIONS).diagnose_stopper()
    assert expected in finding.render(SCRIPT_TERMS).fix


def test_stop_epoch_fault_does_not_hide_a_fault_of_the_evaluation():
    callbacks = create_callbacks()
    pairs = simulate_pairs(Port(patience=4), callbacks)
    for _, _, torch in pairs:
        torch.evaluated = {epoch: EVALUATE for epoch, _ in torch.kept_epochs}
        torch.evaluates_in_eval_mode = False
    actual = diagnose_stopper(pairs, callbacks, AFTER_FIT._replace(evaluated={"final"}))
    assert actual == [("patience-off-by-one", STOP), ("test-mode", EVALUATE)]


def test_two_faults_are_reported_separately():
    actual = diagnose_port(Port(patience=4, restores_buffers=False))
    assert actual == [("patience-off-by-one", STOP), ("buffers-not-restored", LOAD)]


def test_counting_fault_points_to_a_library_stopper():
    callbacks = create_callbacks()
    constructor = SourceLocation("port.py", 9)
    locations = SimpleNamespace(locations={"stopper": constructor})
    pairs = simulate_pairs(Port(patience=4), callbacks)
    actual = diagnose_stopper(pairs, callbacks, locations=locations)
    assert actual == [("patience-off-by-one", constructor)]


def diagnose_weights(evaluated=("best",), files=None, is_eval_mode=True, **after_fit):
    """Keras evaluates its best weights. The port evaluates `evaluated`, and writes `files`."""
    callbacks = create_callbacks()
    pairs = simulate_pairs(Port(), callbacks)
    for curve, _, torch in pairs:
        best = Rule(SETTINGS).apply(curve.values[:EPOCHS]).kept_epoch
        epochs = {"best": best, "last": torch.epochs, "modified": None}
        torch.evaluated = {epochs[weights]: EVALUATE for weights in evaluated}
        torch.evaluates_in_eval_mode = is_eval_mode
        torch.files = {name: SavedFile(epochs[files[name]], True) for name in files or ()}
        torch.locations["file"] = FILE
    return diagnose_stopper(pairs, callbacks, AFTER_FIT._replace(evaluated={"final"}, **after_fit))


BEST_AND_LAST = {"saved": {"a": "final"}, "checkpoints": {"b": "last"}}


def test_matching_evaluated_and_saved_weights_have_no_findings():
    files = {"a.pt": "best", "b.pt": "last"}
    assert diagnose_weights(("last", "best"), files, **BEST_AND_LAST) == []


@pytest.mark.parametrize(
    ("options", "cause", "location"),
    [
        ({"evaluated": ["last"]}, causes.EVALUATED_WEIGHTS, EVALUATE),
        ({"evaluated": ["best", "last"]}, causes.OTHER_WEIGHTS_TOO, EVALUATE),
        ({"evaluated": ["modified"]}, causes.CHANGED_AFTERWARDS, EVALUATE),
        ({"is_eval_mode": False}, causes.TESTS_IN_TRAINING_MODE, EVALUATE),
        ({"files": {"a.pt": "last"}, "saved": {"a": "final"}}, causes.SAVED_WEIGHTS, FILE),
        ({"files": {"c.pt": "last"}, "saved": {"a": "final"}}, causes.SAVED_WEIGHTS, FILE),
        ({"files": {"a.pt": "last", "b.pt": "best"}, **BEST_AND_LAST}, causes.SWAPPED_FILES, FILE),
        ({"loaded": "unknown"}, causes.KERAS_WEIGHTS, None),
    ],
)
def test_retained_weights_fault_is_reported_at_its_line(options, cause, location):
    assert diagnose_weights(**options) == [(cause.name, location)]


def compute_constant_rates(values):
    return [0.1] * len(values)


def compute_step_rates(values, period=5):
    return [0.1 / 2 ** (epoch // period) for epoch in range(len(values))]


def compute_plateau_rates(values):
    """Halve the rate after each epoch that does not improve."""
    rates = [0.1]
    for epoch, value in enumerate(values[:-1]):
        is_improved = value < min(values[:epoch], default=float("inf"))
        rates.append(rates[-1] if is_improved else rates[-1] / 2)
    return rates


def diagnose_schedule(keras_schedule, torch_schedule, group_ratios=(1,)):
    monitors = [PLATEAU] if keras_schedule is compute_plateau_rates else []
    pairs = simulate_pairs(Port(), create_callbacks(monitors=monitors), keras_schedule)
    for curve, _, torch in pairs:
        rates = torch_schedule(curve.values[: torch.epochs])
        torch.rates = [rate * np.array([group_ratios]) for rate in rates]
    simulator = SimpleNamespace(shortens_epochs=False)
    return list(diagnose_rates(pairs, simulator, {}, LOCATIONS, monitors))


@pytest.mark.parametrize("schedule", [compute_step_rates, compute_plateau_rates])
def test_equal_schedule_passes_with_a_scaled_parameter_group(schedule):
    assert diagnose_schedule(schedule, schedule, group_ratios=(1, 0.1)) == []


@pytest.mark.parametrize(
    ("keras", "torch", "cause", "epoch"),
    [
        (compute_step_rates, compute_constant_rates, causes.SCRIPT_SCHEDULE, 6),
        (
            compute_step_rates,
            lambda values: compute_step_rates(values, 4),
            causes.SCRIPT_SCHEDULE,
            5,
        ),
        (compute_plateau_rates, compute_constant_rates, causes.PLATEAU, 5),
        (compute_constant_rates, compute_plateau_rates, causes.OTHER_PLATEAU, 5),
    ],
)
def test_rate_mismatch_is_reported_at_its_first_epoch(keras, torch, cause, epoch):
    [finding] = diagnose_schedule(keras, torch)
    assert finding.cause is cause
    assert finding.evidence["first at"] == f"epoch {epoch}, update 1 of it"
