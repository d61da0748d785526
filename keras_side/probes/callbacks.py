"""Select the user's callbacks that run in the check, and record their side effects."""

import io
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from typing import Any, Literal

import numpy as np

from keras_side.library import keras, tf
from keras_side.probes.preserved import PreservedState
from keras_side.probes.steps import list_training_variables, read_rate
from parity.core.errors import InputError
from parity.protocol.keras_records import Callbacks, CallbackSideEffect
from parity.stopping.settings import Settings

_SCHEDULERS = keras.callbacks.ReduceLROnPlateau, keras.callbacks.LearningRateScheduler
_SUPPORTED = ("EarlyStopping", "ReduceLROnPlateau", "LearningRateScheduler", "SwapEMAWeights")
_OUTPUT_ONLY = (
    "BackupAndRestore", "CSVLogger", "History", "ModelCheckpoint", "OrbaxCheckpoint",
    "ProgbarLogger", "RemoteMonitor", "TensorBoard",
)  # fmt: skip
_TRACKERS = (
    "aim", "clearml", "comet_ml", "dvclive", "livelossplot", "mlflow", "neptune",
    "neptune_tensorflow_keras", "tensorboard", "tqdm", "wandb",
)  # fmt: skip
_HOOKS = (
    "on_train_begin", "on_train_end", "on_epoch_begin", "on_epoch_end",
    "on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end",
    "on_test_begin", "on_test_end", "on_test_batch_begin", "on_test_batch_end",
)  # fmt: skip


class UserCallbacks:
    """The user's callbacks, prepared and traced. This mutates them: use `preserve_state`."""

    def __init__(
        self, model: Any, callbacks: Sequence[Any], state: PreservedState, initial_epoch: int
    ) -> None:
        self.initial_epoch = initial_epoch
        self._model = model
        self._state = state
        self.left_out = [callback for callback in callbacks if is_output_only(callback)]
        self.running = [callback for callback in callbacks if not is_output_only(callback)]
        self.stopper: Any = next(self._filter_by_type(keras.callbacks.EarlyStopping), None)
        self.has_user_stopper = True
        self._side_effects: list[CallbackSideEffect] = []
        self.by_batch: list[str] = []
        """The names of the callbacks that have a hook for each training batch."""

    def prepare(self, epochs: int, validates: bool, keeps_state: bool) -> None:
        """Trace the hooks of the custom callbacks, and reset all unless `keeps_state`."""
        if self.stopper is None:
            monitor = "val_loss" if validates else "loss"
            self.stopper = keras.callbacks.EarlyStopping(monitor, patience=epochs + 1, mode="min")
            self.has_user_stopper = False
            self.running.append(self.stopper)
        for callback in self.running:
            if not isinstance(callback, keras.callbacks.Callback):
                name = type(callback).__name__
                raise InputError(f"callbacks must be Keras callbacks, but one is a {name}.")
            callback.set_model(self._model)
            if hasattr(callback, "_set_monitor_op") and not keeps_state:  # Some releases cache it.
                _reset_direction(callback)
            is_stopper = _is_built_in(callback, ["EarlyStopping"])
            is_second_stopper = is_stopper and callback is not self.stopper
            if _is_built_in(callback, _SUPPORTED) and not is_second_stopper:
                callback.verbose = 0
            else:
                self._trace_hooks(callback)

    @property
    def may_change_learning_rate(self) -> bool:
        return any(self._filter_by_type(_SCHEDULERS))

    def start_first_epoch(self) -> None:
        """Run each `LearningRateScheduler` to set the learning rate of the first epoch."""
        for scheduler in self._filter_by_type(keras.callbacks.LearningRateScheduler):
            type(scheduler).on_epoch_begin(scheduler, self.initial_epoch)

    def describe(self, start_rate_is_known: bool, overridden_rate: float | None) -> Callbacks:
        """Return a `Callbacks` record. `mode="auto"` requires the model's metrics to be built."""
        stopper = self.stopper
        settings = Settings(
            monitor=stopper.monitor,
            min_delta=abs(float(stopper.min_delta)),
            patience=int(stopper.patience),
            mode=get_direction(stopper),
            baseline=stopper.baseline,
            restore_best_weights=stopper.restore_best_weights,
            start_from_epoch=max(stopper.start_from_epoch - self.initial_epoch, 0),
        )
        plateaus = self._filter_by_type(keras.callbacks.ReduceLROnPlateau)
        monitoring = [stopper, *plateaus] if self.has_user_stopper else plateaus
        return Callbacks(
            settings=settings,
            monitors=list(dict.fromkeys(callback.monitor for callback in monitoring)),
            schedulers=[type(callback).__name__ for callback in self._filter_by_type(_SCHEDULERS)],
            left_out=[type(callback).__name__ for callback in self.left_out],
            by_batch=self.by_batch,
            start_rate_is_known=start_rate_is_known,
            overridden_rate=overridden_rate,
        )

    def pop_side_effects(self) -> list[CallbackSideEffect]:
        side_effects = list(dict.fromkeys(self._side_effects))
        self._side_effects.clear()
        return side_effects

    def _filter_by_type(self, kind: Any) -> Any:
        return (callback for callback in self.running if isinstance(callback, kind))

    def _trace_hooks(self, callback: Any) -> None:
        for name in _HOOKS:
            inherited = getattr(keras.callbacks.Callback, name)
            if name in vars(callback) or getattr(type(callback), name) is not inherited:
                vars(callback)[name] = self._wrap_hook(callback, getattr(callback, name))
                if "batch" in name and "test" not in name:
                    self.by_batch.append(type(callback).__name__)

    def _wrap_hook(self, callback: Any, hook: Callable[..., Any]) -> Callable[..., None]:
        def traced_hook(*args: Any, **kwargs: Any) -> None:
            logs = next((arg for arg in (*args, *kwargs.values()) if isinstance(arg, dict)), {})
            names = [name for name in logs if name not in ("lr", "learning_rate")]
            before = self._compute_fingerprint([logs[name] for name in names])
            with self._state.files.active(), redirect_stdout(io.StringIO()):
                hook(*args, **kwargs)
            after = self._compute_fingerprint([logs.get(name) for name in names])
            for target, value in before.items():
                if after[target] != value:
                    self._side_effects.append(CallbackSideEffect(type(callback).__name__, target))

        return traced_hook

    def _compute_fingerprint(self, log_values: list[Any]) -> dict[Any, Any]:
        """Return the state through which a callback can affect the training, by target."""
        model = self._model
        known_ids = set(map(id, list_training_variables(model)))
        others = [variable for variable in self._state.variables if id(variable) not in known_ids]
        return {
            "rate": read_rate(model.optimizer),
            "weights": [weight.numpy().tobytes() for weight in model.weights],
            "variables": [np.asarray(variable.numpy()).tobytes() for variable in others],
            "logs": repr(log_values),
            "stop": bool(model.stop_training),
        }


def flatten_callbacks(callbacks: Any) -> list[Any]:
    """Flatten the `callbacks` argument of `fit`: a callback, a `CallbackList` or any nesting."""
    flat = []
    for item in tf.nest.flatten(callbacks or []):
        is_list = type(item) is keras.callbacks.CallbackList
        flat += flatten_callbacks(item.callbacks) if is_list else [item]
    return flat


def is_passive(callback: Any) -> bool:
    """Return whether `callback` is known neither to read nor to change the optimizer."""
    return is_output_only(callback) or _is_built_in(callback, ["EarlyStopping", "TerminateOnNaN"])


def get_direction(callback: Any) -> Literal["min", "max"]:
    return "min" if _get_comparison(callback)(0.0, 1e30) else "max"


def _get_comparison(stopper: Any) -> Any:
    """Return the `monitor_op` of `stopper`, letting Keras resolve `mode="auto"`."""
    if stopper.monitor_op is not None:
        return stopper.monitor_op
    try:
        stopper._set_monitor_op()
    except ValueError as error:
        raise InputError(str(error)) from error
    comparison = stopper.monitor_op
    _reset_direction(stopper)
    return comparison


def _reset_direction(callback: Any) -> None:
    """Undo `_set_monitor_op`, which also sets `best` and gives `min_delta` a sign."""
    callback.best = None
    callback.monitor_op = None
    callback.min_delta = abs(callback.min_delta)


def _is_built_in(callback: Any, names: Sequence[str]) -> bool:
    """Return whether the exact type of `callback` is in `names`. A subclass may do anything."""
    return any(type(callback) is getattr(keras.callbacks, name, None) for name in names)


def is_output_only(callback: Any) -> bool:
    library = type(callback).__module__.partition(".")[0]
    return library in _TRACKERS or _is_built_in(callback, _OUTPUT_ONLY)
