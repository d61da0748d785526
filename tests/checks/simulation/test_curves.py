"""The synthetic curves expose each known stopper fault that can change the outcome."""

import itertools
import math
import operator
import random
from types import SimpleNamespace

import pytest

from parity.checks.simulation.curves import CurveBuilder
from parity.checks.simulation.keras_callbacks import KerasCallbacks
from parity.conformance.cases import Case
from parity.conformance.faults import FAULTS
from parity.conformance.hypotheses import FaultHypothesis
from parity.protocol.workload import FitOptions
from parity.stopping.behaviours import get_behaviour
from parity.stopping.settings import Settings

RANDOM_CURVE_COUNT = 60


def create_builder(settings, epochs, release="keras-3.15", monitors=()):
    fit = SimpleNamespace(options=FitOptions(epochs=epochs), validation=True, release=release)
    fit.carried = SimpleNamespace(callbacks=())
    metrics = ["loss", "val_loss", "val_accuracy"]
    return CurveBuilder(KerasCallbacks(fit, settings, monitors, [], metrics), epochs)


def sample_configuration(rng):
    mode = rng.choice(["min", "max"])
    settings = Settings(
        monitor="val_loss" if mode == "min" else "val_accuracy",
        min_delta=rng.choice([0, 0, 1e-4, 1e-3, 0.02]),
        patience=rng.choice([0, 1, 2, 3, 5, 10]),
        mode=mode,
        baseline=rng.choice([None, None, 0.4, 0.7]),
        restore_best_weights=rng.random() < 0.6,
        start_from_epoch=rng.choice([0, 0, 1, 3]),
    )
    first_stop = settings.start_from_epoch + settings.patience + 1
    epochs = rng.choice([max(first_stop + rng.randint(-2, 4), 2), 20, 30])
    return settings, epochs, rng.choice(["keras-3.15", "keras-3.15", "keras-3.0", "keras-2.15"])


def sample_curve(rng, settings, epochs):
    """Return a positive curve of `epochs` values, with no gain of exactly a nonzero `min_delta`."""
    sign = -1 if settings.mode == "min" else 1
    unit = settings.min_delta or 1e-3
    gains = [0, *(factor * unit for factor in (-3.113, -1.571, -0.419, 0.317, 0.773, 1.291, 3.307))]
    gains = rng.sample(gains, rng.randint(2, 5))
    value = best = (settings.baseline or 0.6) + rng.choice([-40.37, -2.53, -0.47, 2.59]) * unit
    values = []
    for _ in range(epochs):
        values.append(value)
        best = max(best, value, key=lambda number: sign * number)
        value = rng.choice([best, value]) + sign * rng.choice(gains)
    return tuple(values) if min(values) > 0 else sample_curve(rng, settings, epochs)


def list_exposed_faults(faults, curves, settings, epochs, release):
    """Return the `faults` that change the stop epoch or the retained weights on one of `curves`."""
    behaviour = get_behaviour(release)
    cases = [Case("stopping", settings, values[:epochs]) for values in curves]

    def observe_cases(*injected):
        hypothesis = FaultHypothesis(behaviour, injected)
        for case in cases:
            observation = hypothesis.predict(case)
            has_ended = observation.epochs < len(case.values) or len(case.values) == epochs
            yield observation if has_ended else None

    expected = list(observe_cases())
    return [fault for fault in faults if any(map(operator.ne, observe_cases(fault), expected))]


def find_missed_faults(seed):
    rng = random.Random(seed)
    settings, epochs, release = configuration = sample_configuration(rng)
    builder = create_builder(*configuration)
    curves = [builder.build_improving(), *builder.build_plateau_curves()]
    curves += [*builder.generate_missing_curves(curves), *builder.generate_diverging_curves()]
    exposed = list_exposed_faults(FAULTS, [curve.values for curve in curves], *configuration)
    remaining = [fault for fault in FAULTS if fault not in exposed]
    random_curves = [sample_curve(rng, settings, epochs) for _ in range(RANDOM_CURVE_COUNT)]
    # The curves omit a NaN in the first counted epoch, on which Keras releases disagree.
    for values in random_curves[:10]:
        index = settings.start_from_epoch + rng.randint(1, 3)
        if settings.mode == "min" and index < epochs:
            random_curves.append((*values[:index], *[math.nan] * (epochs - index)))
    missed = list_exposed_faults(remaining, random_curves, *configuration)
    return [(fault.name, str(settings), epochs, release) for fault in missed]


@pytest.mark.parametrize("seeds", [range(60), pytest.param(range(60, 300), marks=pytest.mark.slow)])
def test_each_fault_that_can_change_the_outcome_is_exposed(seeds):
    assert list(itertools.chain.from_iterable(map(find_missed_faults, seeds))) == []


@pytest.mark.parametrize(("min_delta", "expected_count"), [(0, 1), (1e-3, 0)])
def test_only_necessary_curves_are_added(min_delta, expected_count):
    builder = create_builder(Settings("val_loss", min_delta, 3, "min", None, True), 20)
    curves = [builder.build_improving(), *builder.build_plateau_curves()]
    assert len(list(builder.generate_missing_curves(curves))) == expected_count
