"""Run the user's callbacks on synthetic curves, without training.

The smallest weight holds the epoch number, so its final value identifies the retained epoch.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from keras_side.library import keras, tf
from keras_side.loop import ignore_missing_metric_warnings
from keras_side.probes.callbacks import UserCallbacks, get_direction
from keras_side.probes.preserved import save_callbacks
from keras_side.probes.steps import read_rate, unwrap_optimizer
from parity.core.arrays import Array
from parity.core.budget import Budget, estimate_epoch_cost
from parity.core.heartbeat import heartbeat
from parity.core.patching import patched
from parity.protocol.simulations import KerasSimulation, Monitor, has_nan
from parity.protocol.trace import Logs
from parity.stopping.settings import Settings

_PLATEAU_OPTIONS = ("monitor", "factor", "patience", "min_delta", "cooldown", "min_lr")
_BATCH_HOOK_COST = 0.5
_MIN_RATE_RATIO = 2**-22
"""The fraction of the initial learning rate below which all rates compare equal."""


class _SyntheticLogs(dict[str, Any]):
    """Logs whose synthetic values a callback cannot overwrite, except the learning rate."""

    def __setitem__(self, name: str, value: Any) -> None:
        if name not in self or name in ("lr", "learning_rate"):
            super().__setitem__(name, value)


class KerasSimulator:
    def __init__(self, model: Any, callbacks: UserCallbacks, reset: Callable[[], None]) -> None:
        self._model = model
        self._callbacks = callbacks
        self._reset_model = reset
        self._checkpoints = [
            callback
            for callback in callbacks.left_out
            if isinstance(callback, keras.callbacks.ModelCheckpoint)
            and callback.save_best_only
            and callback.save_freq == "epoch"
        ]
        self._active_callbacks = [*callbacks.running, *self._checkpoints]
        self._reset_callbacks = save_callbacks(self._active_callbacks, (UserCallbacks,))
        self._epoch_marker = min(model.trainable_weights, key=lambda weight: np.prod(weight.shape))
        self._checkpointed: int | None = None
        self._runs_batch_hooks = bool(callbacks.by_batch)
        self._scheduled = np.empty(0)

    def iterate_monitors(self) -> Iterator[Monitor]:
        """Yield a `Monitor` for each callback with a `monitor_op`, except the first stopper."""
        for callback in self._active_callbacks:
            if callback is self._callbacks.stopper or not hasattr(callback, "monitor_op"):
                continue
            min_delta = getattr(callback, "min_delta", 0.0)
            callback.set_model(self._model)
            mode = get_direction(callback)
            patience = getattr(callback, "patience", 0)
            settings = Settings(callback.monitor, abs(min_delta), patience, mode)
            code, plateau_epochs = "", 0
            if isinstance(callback, keras.callbacks.ReduceLROnPlateau):
                attributes = vars(callback) | {"min_delta": settings.min_delta}  # Keras signs it.
                options = ", ".join(f"{name}={attributes[name]!r}" for name in _PLATEAU_OPTIONS)
                code = f"{options}, mode={mode!r}"
                plateau_epochs = self._count_plateau_epochs(callback)
            yield Monitor(type(callback).__name__, settings, code, plateau_epochs)

    def _count_plateau_epochs(self, callback: Any) -> int:
        """Return `Monitor.plateau_epochs` for the `ReduceLROnPlateau` `callback`."""
        self._reset_model()
        ratio = max(callback.min_lr / (read_rate(self._model.optimizer) or 1), _MIN_RATE_RATIO)
        reductions = math.log(min(ratio, 1), max(callback.factor, _MIN_RATE_RATIO))
        return int((math.ceil(reductions) + 1) * max(callback.patience + callback.cooldown, 1))

    def simulate(self, history: list[Logs], update_count: int, max_cost: float) -> KerasSimulation:
        """Run the callbacks on `history`, with `update_count` updates in each epoch."""
        model = self._model
        budget = Budget(max_cost)
        epoch_cost = estimate_epoch_cost(sum(math.prod(weight.shape) for weight in model.weights))
        self._reset_model()
        self._reset_callbacks()
        self._callbacks.pop_side_effects()
        self._checkpointed = None
        model.stop_training = False
        offset = self._callbacks.initial_epoch
        parameters = {"epochs": offset + len(history), "steps": update_count, "verbose": 0}
        callbacks = keras.callbacks.CallbackList(self._active_callbacks, model=model, **parameters)
        rates = []
        side_effects = []
        starts_from = []
        saving = patched(model, save=self._record_checkpoint, save_weights=self._record_checkpoint)
        with saving, ignore_missing_metric_warnings():
            callbacks.on_train_begin()
            for epoch, logs in enumerate(history, 1):
                try:
                    callbacks.on_epoch_begin(offset + epoch - 1)
                    starts_from.append(self._read_epoch_marker())
                    rates.append(self._run_batch_hooks(callbacks, epoch, update_count, logs))
                    self._epoch_marker.assign(np.full(self._epoch_marker.shape, epoch))
                    callbacks.on_epoch_end(offset + epoch - 1, _SyntheticLogs(logs))
                except Exception as error:
                    summary = f"{type(error).__name__}: {error}"
                    return KerasSimulation(epoch, True, None, None, [], [], [], summary)
                side_effects += [(epoch, effect) for effect in self._callbacks.pop_side_effects()]
                heartbeat.record_progress()
                budget.spend(epoch_cost + _BATCH_HOOK_COST * len(rates[-1]))
                if model.stop_training or budget.is_exhausted:
                    break
            callbacks.on_train_end(_SyntheticLogs(logs))
        scheduled = self._compute_scheduled_rates(len(rates) * update_count)
        if scheduled is not None:
            rates = list(scheduled.reshape(-1, update_count))
        stopped = bool(model.stop_training)
        kept = self._read_epoch_marker()
        return KerasSimulation(
            len(rates), stopped, kept, self._checkpointed, rates, side_effects, starts_from[1:]
        )

    def _run_batch_hooks(self, callbacks: Any, epoch: int, update_count: int, logs: Logs) -> Array:
        optimizer = self._model.optimizer
        training_logs = {name: value for name, value in logs.items() if not name.startswith("val_")}
        if not self._runs_batch_hooks:
            rate = read_rate(optimizer)
            if has_nan(training_logs):  # `TerminateOnNaN` has only a batch hook.
                callbacks.on_train_batch_begin(0)
                callbacks.on_train_batch_end(0, training_logs)
            return np.array([rate])
        iterations = unwrap_optimizer(optimizer)[0]._iterations
        rates = []
        for step in range(update_count):
            heartbeat.record_progress()
            callbacks.on_train_batch_begin(step)
            rates.append(read_rate(optimizer))
            iterations.assign((epoch - 1) * update_count + step + 1)
            callbacks.on_train_batch_end(step, dict(training_logs))
        # Batch hooks are slow, so they are skipped if the rate was constant in the first epoch.
        self._runs_batch_hooks = len({*rates, read_rate(optimizer)}) > 1 or epoch > 1
        return np.array(rates)

    def _compute_scheduled_rates(self, update_count: int) -> Array | None:
        schedule = unwrap_optimizer(self._model.optimizer)[0]._learning_rate
        if not isinstance(schedule, keras.optimizers.schedules.LearningRateSchedule):
            return None

        def compute_rate(step: Any) -> Any:
            return tf.cast(schedule(step), tf.float64)

        def compute_all_rates() -> Any:
            steps = tf.range(update_count, dtype=tf.int64)
            return tf.map_fn(compute_rate, steps, fn_output_signature=tf.float64)

        if len(self._scheduled) < update_count:
            run = compute_all_rates if self._model.run_eagerly else tf.function(compute_all_rates)
            self._scheduled = np.asarray(run())
        return self._scheduled[:update_count]

    def _record_checkpoint(self, *_: Any, **__: Any) -> None:
        self._checkpointed = self._read_epoch_marker()

    def _read_epoch_marker(self) -> int | None:
        values = np.unique(self._epoch_marker.numpy())
        return int(values[0]) if len(values) == 1 and float(values[0]).is_integer() else None
