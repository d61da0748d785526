"""Track the state that a script's earlier calls of `fit` leave for its later ones."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal

from keras_side.library import keras
from keras_side.probes.callbacks import flatten_callbacks, is_passive
from keras_side.probes.preserved import is_stateless
from keras_side.probes.steps import unwrap_optimizer
from keras_side.scripts.fit_log import FitLog
from parity.protocol.keras_records import ReferenceLimit
from parity.protocol.scripts import CarriedState


def describe_carried_state(model: Any, callbacks: Sequence[Any], log: FitLog) -> CarriedState:
    earlier = {id(item) for fit in log.fits for item in flatten_callbacks(fit.callbacks)}
    shared = [item for item in callbacks if id(item) in earlier and _keeps_state(item)]
    names = [type(callback).__name__ for callback in shared]
    return CarriedState(log.find_trained_weights(model), _classify_optimizer(model, log), names)


def _classify_optimizer(
    model: Any, log: FitLog
) -> Literal["new", "continued", "other", "irrelevant"]:
    optimizer = getattr(model, "optimizer", None)
    fits = [fit for fit in log.fits if fit.optimizer is optimizer]
    if not all(fit.is_compared for fit in fits) or is_stateless(optimizer):
        return "irrelevant"  # After a `fit` that was cut short, the reference reports the limit.
    if not fits:
        return "new"
    # The check restarts the step count, on which a schedule depends.
    has_schedule = any(callable(item._learning_rate) for item in unwrap_optimizer(optimizer))
    return "other" if has_schedule or any(fit.is_reloaded for fit in fits) else "continued"


def find_unreproduced_state(
    model: Any, callbacks: Sequence[Any], log: FitLog, is_loaded: bool
) -> Iterator[ReferenceLimit]:
    """Yield a limit if state carries over from callbacks that did not run in an earlier `fit`."""
    is_any_skipped = not all(fit.is_compared for fit in log.fits)
    carriers = ["the loaded weights"] if is_any_skipped and is_loaded else []
    for fit in log.fits:
        for callback in flatten_callbacks(fit.skipped_callbacks):
            if fit.optimizer is model.optimizer and not is_passive(callback):
                carriers.append("the learning rate")
            if any(callback is other for other in callbacks) and _keeps_state(callback):
                carriers.append(f"the state of {type(callback).__name__}")
    if carriers:
        yield ReferenceLimit("earlier-fit", " and ".join(dict.fromkeys(carriers)))


def _keeps_state(callback: Any) -> bool:
    if type(callback) is keras.callbacks.EarlyStopping:  # Only some releases reset `best`.
        stopper = keras.callbacks.EarlyStopping()
        stopper.best = 0.5
        stopper.on_train_begin()
        return bool(stopper.best == 0.5)
    return not is_passive(callback) or bool(getattr(callback, "save_best_only", False))
