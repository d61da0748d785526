"""Diagnose what the simulations show about the epoch loop, apart from its stop and its rates."""

from collections.abc import Iterator
from dataclasses import dataclass

from parity.checks import causes
from parity.checks.data.script_data import ScriptData
from parity.checks.diagnosis.callbacks import TARGET_DESCRIPTIONS
from parity.checks.findings import Finding
from parity.checks.lockstep.script import ScriptLockstep
from parity.checks.simulation.keras_callbacks import KerasCallbacks
from parity.checks.simulation.learning_rates import SimulationPair
from parity.protocol.scripts import ScriptLocations
from parity.protocol.simulations import TorchSimulation


@dataclass(frozen=True)
class EpochLoop:
    callbacks: KerasCallbacks
    data: ScriptData
    lockstep: ScriptLockstep
    locations: ScriptLocations

    def diagnose_epoch_limit(self, simulation: TorchSimulation) -> Finding | None:
        """Return a finding if `simulation`, on the improving curve, shows another epoch limit."""
        keras = self.callbacks.epochs
        planned = self.data.collection.planned_epochs
        is_at_limit = simulation.end == "ended" and simulation.epochs in (planned, keras + 1)
        if simulation.end != "went on" and not (is_at_limit and simulation.epochs != keras):
            return None
        is_planned = planned and (planned > keras or planned == simulation.epochs)
        actual = planned if is_planned else f"more than {keras}"
        location = self.locations.locations.get("epochs")
        return causes.EPOCH_LIMIT.report({}, location, keras=keras, torch=actual)

    def diagnose_frequency(self, simulation: TorchSimulation) -> Finding | None:
        callbacks = self.callbacks
        metrics = [name for name in callbacks.monitored_metrics if name.startswith("val_")]
        epochs = range(1, min(simulation.epochs, callbacks.epochs) + 1)
        keras = [epoch for epoch in epochs if callbacks.is_validated(epoch)]
        actual = [epoch for epoch in simulation.validated_epochs if epoch in epochs]
        if not metrics or actual == keras or simulation.end == "raised":
            return None
        if not actual:
            return causes.NO_VALIDATION.report(metric=metrics[0])
        sides = {"keras": keras[:5], "torch": actual[:5]}
        evidence = {side: ", ".join(map(str, first)) + ", ..." for side, first in sides.items()}
        validation = self.data.validation
        return causes.FREQUENCY.report(evidence, validation.location if validation else None)

    def diagnose_uncompared_steps(self, pairs: list[SimulationPair]) -> Iterator[Finding]:
        for curve, keras, torch in pairs:
            if not torch.uncompared_step or torch.uncompared_step.epoch > keras.epochs:
                continue
            epoch, location = torch.uncompared_step
            if curve.is_improving and self.lockstep.is_truncated:
                what = f"The port's step changes in epoch {epoch}"
                yield causes.BEYOND_LOCKSTEP.report({}, location, stage="update", what=what)
            else:  # The real training never takes this step, so `--full` does not compare it.
                evidence = curve.to_evidence(epoch - 1)
                yield causes.UNCOMPARED_STEP.report(evidence, location, epoch=epoch)
            return

    def diagnose_late_side_effects(self, pair: SimulationPair) -> Iterator[Finding]:
        if not self.lockstep.is_truncated:
            return
        compared = len(self.lockstep.epochs)
        for epoch, side_effect in pair.keras.side_effects:
            if epoch > compared and side_effect.target in ("weights", "variables"):
                target = TARGET_DESCRIPTIONS[side_effect.target]
                what = f"{side_effect.callback} changes {target} in epoch {epoch}"
                yield causes.BEYOND_LOCKSTEP.report(stage="update", what=what)
                return


def diagnose_reloads(pairs: list[SimulationPair]) -> Iterator[Finding]:
    """Yield a finding if an epoch starts from other weights. `None` stands for modified ones."""
    _, keras_run, torch_run = pairs[0]
    # A constraint modifies the weights in every epoch, which the lockstep compares.
    is_constrained = any(None in run.initial_weight_epochs[:1] for run in (keras_run, torch_run))
    for curve, keras_run, torch_run in pairs:
        starts = zip(keras_run.initial_weight_epochs, torch_run.initial_weight_epochs, strict=False)
        for epoch, (keras, actual) in enumerate(starts, 2):
            if keras == actual or (None in (keras, actual) and is_constrained):
                continue
            side, other = ("The port", "Keras") if keras == epoch - 1 else ("Keras", "the port")
            evidence = {} if curve.is_improving else curve.to_evidence(epoch - 1)
            origins = f"keras {keras or 'none'}, torch {actual or 'none'}"
            evidence[f"epoch {epoch} starts from epoch"] = origins
            yield causes.BETWEEN_EPOCHS.report(evidence, side=side, other=other)
            return
