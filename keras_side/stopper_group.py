"""Apply many Keras `EarlyStopping` callbacks to one fit. The torch side has a counterpart.

Stopping does not alter earlier epochs, so one fit serves every setting. Each callback stops and
restores a model stub, whose only weight is the epoch number.
"""

import functools
from collections.abc import Sequence
from typing import Any

from keras_side.library import keras
from keras_side.loop import ignore_missing_metric_warnings
from parity.protocol.trace import Logs
from parity.stopping.outcome import Outcome
from parity.stopping.settings import Settings


class ModelStub:
    def __init__(self, metrics: list[Any]) -> None:
        self.metrics = metrics  # `mode="auto"` reads their direction.
        self.stop_training = False
        self.epoch = 0
        self.epochs_run = 0

    def get_weights(self) -> list[int]:
        return [self.epoch]

    def set_weights(self, weights: list[int]) -> None:
        (self.epoch,) = weights


class StopperGroup:
    def __init__(self, model: Any, settings: Sequence[Settings]) -> None:
        self._model = model
        self._stoppers = [keras.callbacks.EarlyStopping(**case.as_dict()) for case in settings]
        self._running = self._stoppers
        self._history: list[Logs] = []

    def step(self, logs: Logs) -> bool:
        """Pass `logs` to the callbacks that are still running. Return whether all have stopped."""
        if not self._history:
            self._begin_training()
        self._history.append(logs)
        epoch = len(self._history)
        with ignore_missing_metric_warnings():
            for stopper in self._running:
                stopper.model.epoch = epoch
                stopper.model.epochs_run = epoch
                stopper.on_epoch_end(epoch - 1, logs)
                stopper.monitor_op = _memoize_comparison(stopper.monitor_op)
        self._running = [stopper for stopper in self._running if not stopper.model.stop_training]
        return not self._running

    def finish(self) -> list[Outcome]:
        outcomes = []
        for stopper in self._stoppers:
            stopper.on_train_end()
            history = self._history[: stopper.model.epochs_run]
            outcomes.append(get_outcome(stopper, history, kept_epoch=stopper.model.epoch))
        return outcomes

    def _begin_training(self) -> None:
        metrics = self._model.metrics  # Complete only once the model has trained.
        for stopper in self._stoppers:
            stopper.set_model(ModelStub(metrics))
            stopper.on_train_begin()


def get_outcome(stopper: Any, history: Sequence[Logs], kept_epoch: int | None) -> Outcome:
    """Return the outcome of `stopper` after `history`, converting Keras's 0-based epochs."""
    # Before any improvement, `best` is None or an infinite sentinel, depending on the release.
    has_best = False
    if stopper.best is not None:
        has_best = stopper.best is history[stopper.best_epoch].get(stopper.monitor)
    return Outcome(
        stop_epoch=len(history),
        stopped_early=stopper.stopped_epoch > 0,
        best_epoch=stopper.best_epoch + 1 if has_best else None,
        best_value=float(stopper.best) if has_best else None,
        kept_epoch=kept_epoch,
    )


@functools.cache
def _memoize_comparison(comparison: Any) -> Any:
    """Cache `comparison` for each pair of values, because it is a slow eager TensorFlow op."""
    if hasattr(comparison, "cache_info"):
        return comparison
    return functools.lru_cache(4096, typed=True)(lambda a, b: bool(comparison(a, b)))
