"""Compare the script's learning rate at each update with Keras's schedule and callbacks."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from parity.checks import causes, tolerances
from parity.checks.findings import Finding, Terms
from parity.checks.lockstep.learning_rates import RateMismatch
from parity.checks.simulation.curves import Curve
from parity.checks.simulation.simulator import MetricOverrides, Simulator
from parity.protocol.scripts import ScriptLocations
from parity.protocol.simulations import KerasSimulation, Monitor, TorchSimulation
from parity.report.blocks import Cell


class SimulationPair(NamedTuple):
    curve: Curve
    keras: KerasSimulation
    torch: TorchSimulation

    def is_finished(self, epoch_limit: int) -> bool:
        """Return whether neither simulation exceeded its budget."""
        epochs = min(len(self.curve.history), epoch_limit)
        is_keras_done = self.keras.stopped or self.keras.epochs >= epochs
        return is_keras_done and self.torch.end != "over budget"


def diagnose_rates(
    pairs: Sequence[SimulationPair],
    simulator: Simulator,
    overrides: MetricOverrides,
    locations: ScriptLocations,
    monitors: Sequence[Monitor],
) -> Iterator[Finding]:
    for pair in pairs:
        mismatch = find_rate_mismatch(pair.keras, pair.torch)
        if mismatch is None:
            continue
        # A manually set rate can depend on the step count, which shortened epochs change.
        if simulator.shortens_epochs and locations.may_set_rates:
            prefix = replace(pair.curve, history=pair.curve.history[: mismatch.epoch + 1])
            full_run = simulator.run_torch(prefix, overrides, every_step=True)
            confirmed = find_rate_mismatch(pair.keras, full_run)
            if confirmed is None and full_run.end != "over budget":
                continue
            first_rates = {float(rates[0, 0]) for rates in pair.torch.rates if rates.size}
            if confirmed is None and len(first_rates) <= 1:
                what = f"Keras's learning rate changes in epoch {mismatch.epoch}"
                yield causes.BEYOND_LOCKSTEP.report(stage="update", what=what)
                return
            mismatch = confirmed or mismatch
        yield _report_mismatch(pair, mismatch, monitors)
        return


def _report_mismatch(
    pair: SimulationPair, mismatch: RateMismatch, monitors: Sequence[Monitor]
) -> Finding:
    evidence: dict[str, Cell] = {
        "first at": f"epoch {mismatch.epoch}, update {mismatch.update} of it",
        "learning rate": f"keras {mismatch.keras:.6g}, torch {mismatch.torch:.6g}",
    }
    plateau = next((monitor for monitor in monitors if monitor.code), None)
    if pair.curve.is_improving and not (plateau and mismatch.torch < mismatch.keras):
        return causes.SCRIPT_SCHEDULE.report(evidence)
    evidence = pair.curve.to_evidence(mismatch.epoch - 1) | evidence
    if not plateau:
        return causes.OTHER_PLATEAU.report(evidence)
    snippet = partial(_format_scheduler, plateau)
    return causes.PLATEAU.report(evidence, snippet=snippet, metric=plateau.settings.monitor)


def _format_scheduler(plateau: Monitor, terms: Terms) -> str:
    call = f"torch_side.ReduceLROnPlateau({terms['optimizer']}, {plateau.code})"
    return f"{terms['scheduler']} = {call}"


def find_rate_mismatch(keras: KerasSimulation, torch: TorchSimulation) -> RateMismatch | None:
    """Return the first mismatch, with `update` counted from the start of its epoch.

    A parameter group may use a constant multiple of Keras's rate, which is checked separately.
    """
    ratios = None
    largest = max(rates.max() for rates in keras.rates)
    for epoch, (expected, actual) in enumerate(zip(keras.rates, torch.rates, strict=False), 1):
        if not actual.size:
            continue
        length = max(len(expected), len(actual))
        expected = np.pad(expected, (0, length - len(expected)), "edge")
        actual = np.pad(actual, ((0, length - len(actual)), (0, 0)), "edge")
        if ratios is None:
            ratios = actual[0] / expected[0] if expected[0] else np.ones(actual.shape[1])
            ratios[np.isclose(ratios, 1, tolerances.RATE, 0)] = 1
        scaled = expected[:, None] * ratios
        actual = actual[:, : len(ratios)]
        differs = ~np.isclose(actual, scaled, tolerances.RATE, 4 * tolerances.LAST_BIT * largest)
        if differs.any():
            index = tuple(np.argwhere(differs)[0])
            return RateMismatch(int(index[0]) + 1, epoch, scaled[index], actual[index])
    return None
