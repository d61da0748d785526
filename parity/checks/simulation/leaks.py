"""Detect a stopper, scheduler or checkpoint that keeps its best value from an earlier training."""

from collections.abc import Callable

from parity.checks import causes
from parity.checks.findings import Finding
from parity.checks.simulation.curves import Curve, CurveBuilder
from parity.checks.simulation.keras_callbacks import KerasCallbacks
from parity.checks.simulation.learning_rates import SimulationPair, find_rate_mismatch
from parity.protocol.scripts import ScriptLocations


def diagnose_leak(
    callbacks: KerasCallbacks,
    simulate: Callable[[Curve], SimulationPair],
    loads_checkpoint: bool,
    locations: ScriptLocations,
) -> Finding | None:
    """Return a finding if the scripts differ only on values worse than the earlier ones.

    `loads_checkpoint` is whether the Keras script continues with its best checkpoint.
    """
    loads_checkpoint &= "ModelCheckpoint" in callbacks.fit.carried.callbacks
    builder = CurveBuilder(callbacks, callbacks.epochs)
    worse = simulate(builder.build_beyond_earlier(is_better=False))
    if _is_equivalent(worse, loads_checkpoint):
        return None
    better = simulate(builder.build_beyond_earlier(is_better=True))
    has_stop_flag = better.torch.epochs == 1 < better.keras.epochs and better.torch.end == "ended"
    if not _is_equivalent(better, loads_checkpoint) and not has_stop_flag:
        return None
    evidence = worse.curve.to_evidence(max(worse.keras.epochs, worse.torch.epochs))
    evidence["last epoch"] = f"keras {worse.keras.epochs}, torch {worse.torch.epochs}"
    shared = " and ".join(callbacks.fit.carried.callbacks)
    is_independent = worse.torch.summarize_outcome() == better.torch.summarize_outcome()
    if shared and is_independent and not has_stop_flag:
        return causes.KERAS_KEEPS_BEST.report(evidence, callbacks.fit.location, callbacks=shared)
    first, expected = worse.torch.decisions[0], better.torch.decisions[0]
    changed = next((line for line in first if first[line] != expected.get(line)), None)
    return causes.LEAKED_BEST.report(evidence, locations.locations.get("stopper") or changed)


def _is_equivalent(pair: SimulationPair, loads_checkpoint: bool) -> bool:
    _, keras, torch = pair
    if torch.epochs != keras.epochs or find_rate_mismatch(keras, torch):
        return False
    is_keras_stale = loads_checkpoint and keras.checkpoint_epoch is None
    return not torch.kept_epochs or is_keras_stale != any(epoch for epoch, _ in torch.kept_epochs)
