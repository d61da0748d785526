"""The `stopping` stage: apply Keras's rule to both histories, as the port's stopper is unknown."""

from collections.abc import Iterator
from dataclasses import replace

from parity.checks import causes
from parity.checks.context import CheckContext
from parity.checks.diagnosis.callbacks import TARGET_DESCRIPTIONS
from parity.checks.lockstep.records import KnownDifferences, Training
from parity.checks.results import StageOutput, Unseen
from parity.checks.stages.stage import Stage
from parity.protocol.keras_records import KerasRun
from parity.protocol.trace import Logs
from parity.stopping.behaviours import get_behaviour
from parity.stopping.outcome import Outcome
from parity.stopping.rule import Rule


def compute_outcome(context: CheckContext, keras: KerasRun, history: list[Logs]) -> Outcome:
    """Return the `Outcome` of the reference release's `EarlyStopping` on `history`."""
    settings = context.keras.callbacks.settings
    rule = Rule(settings, get_behaviour(context.reference.release))
    outcome = rule.apply([logs.get(settings.monitor) for logs in history])
    if keras.outcome.kept_epoch is None:  # It ends with its moving averages.
        return replace(outcome, kept_epoch=None)
    return outcome


def _evaluate_first_step(context: CheckContext, known: KnownDifferences) -> Iterator[StageOutput]:
    update = context.keras.update
    averages = " or ends with its moving averages" if update and update.averages is not None else ""
    yield Unseen("stopping", f"the port's own stopper, and how it restores weights{averages}")


def _evaluate_training(context: CheckContext, training: Training) -> Iterator[StageOutput]:
    for side_effect in training.final_side_effects:
        what = TARGET_DESCRIPTIONS[side_effect.target]
        yield causes.CUSTOM_STOPPER.report(callback=side_effect.callback, what=what)
    if training.validations or training.diverges_at or not training.steps:
        return
    run = training.keras
    keras = compute_outcome(context, run, run.history[: len(training.history)])
    torch = compute_outcome(context, run, training.history)
    if keras.decision != torch.decision and not training.mismatches:
        yield causes.ROUNDING.report({"keras": str(keras), "torch": str(torch)})


STAGE = Stage("stopping", _evaluate_first_step, _evaluate_training, full_coverage=None)
