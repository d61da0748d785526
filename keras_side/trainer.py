"""The Keras side of `parity run`. `torch_side/_checks/trainer.py` is its counterpart."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from keras_side import loop
from keras_side.library import get_release, get_versions, keras, temporary_settings
from keras_side.model import build_model, read_weights
from keras_side.stopper_group import StopperGroup, get_outcome
from keras_side.variables import save_variables
from parity.core.arrays import Array
from parity.core.errors import InputError
from parity.protocol.problem import Dtype, Problem
from parity.protocol.trace import DirectFit, Logs, Trace, Weights
from parity.stopping.settings import Settings

__all__ = ["get_release", "get_versions", "open_trainer"]

# Each optimizer's variable attributes, keyed by the torch side's names for them.
_ADAM_VARIABLES = {
    "mean": "_momentums",
    "square": "_velocities",
    "largest_square": "_velocity_hats",
}
_OPTIMIZER_VARIABLES = {
    "SGD": {"velocity": "momentums"},
    "Adam": _ADAM_VARIABLES,
    "AdamW": _ADAM_VARIABLES,
    "RMSprop": {"square": "_velocities", "velocity": "_momentums", "mean": "_average_gradients"},
    "Nadam": {"mean": "_momentums", "square": "_velocities"},
    "Adamax": {"mean": "_m", "largest": "_u"},
    "Adagrad": {"square_sum": "_accumulators"},
    "Adadelta": {"grad_square": "_accumulated_grads", "change_square": "_accumulated_delta_vars"},
}


@contextmanager
def open_trainer(problem: Problem, dtype: Dtype, like: str) -> Iterator["Trainer"]:
    """Yield a `Trainer` for `problem`. `like` is ignored, because this side runs Keras itself."""
    try:
        with temporary_settings(dtype):
            yield Trainer(problem, dtype)
    except ValueError as error:
        cause = f"{error} Correct the problem's definition."
        if "out of range" in str(error):
            cause = "a metric overflows float32 in Keras's callbacks. Pass dtype='float32'."
        raise InputError(f"Keras cannot run {problem.name!r}: {cause}") from error


class Trainer:
    def __init__(self, problem: Problem, dtype: Dtype) -> None:
        self._problem = problem
        self._data = loop.make_datasets(problem, dtype)
        # Returning to Python after each step takes as long as a small step does.
        self._build_model(steps_per_execution=problem.steps_per_epoch)

    def make_stoppers(self, settings: Sequence[Settings]) -> StopperGroup:
        return StopperGroup(self._model, settings)

    def train(self, should_stop: Callable[[Logs], bool]) -> Trace:
        def update_stop_flag(epoch: int, logs: Logs) -> None:
            self._model.stop_training = should_stop(trace.history[-1])

        trace = Trace()
        self._fit(trace, keras.callbacks.LambdaCallback(on_epoch_end=update_stop_flag))
        return trace

    def train_directly(self, settings: Settings) -> DirectFit:
        stopper = keras.callbacks.EarlyStopping(**settings.as_dict())
        trace = Trace()
        self._fit(trace, stopper)
        evaluation = loop.validate(self._model, self._data)
        return DirectFit(
            trace, get_outcome(stopper, trace.history, None), read_weights(self._model), evaluation
        )

    def retrain(
        self,
        epochs: int,
        states: Sequence[dict[str, Weights]] = (),
        perturb: Callable[[Array], Array] | None = None,
    ) -> tuple[list[Logs], list[dict[str, Weights]]]:
        def perturb_weights(batch: int, logs: Logs | None) -> None:
            if perturb:
                for variable in self._model.trainable_variables:
                    variable.assign(perturb(variable.numpy()))

        def stop_at_last_epoch(epoch: int, logs: Logs) -> None:
            self._model.stop_training = epoch + 1 == epochs

        def exchange_state(*_: object) -> None:
            if not trace.history:
                return
            epoch_end_states.append(self._read_state())
            if states:
                self._write_state(states[len(trace.history) - 1])

        if perturb and self._steps_per_execution > 1:
            self._build_model(steps_per_execution=1)  # Callbacks run only between executions.
        trace = Trace()
        epoch_end_states: list[dict[str, Weights]] = []
        # ReduceLROnPlateau's `on_epoch_end` runs last, so the state is read in the next hook.
        callback = keras.callbacks.LambdaCallback(
            on_train_batch_begin=perturb_weights,
            on_epoch_begin=exchange_state,
            on_epoch_end=stop_at_last_epoch,
            on_train_end=exchange_state,
        )
        self._fit(trace, callback)
        return trace.history, epoch_end_states

    def _build_model(self, steps_per_execution: int) -> None:
        """Build the model that all fits reuse, because tracing takes longer than training."""
        self._steps_per_execution = steps_per_execution
        self._model = build_model(self._problem, steps_per_execution)
        optimizer = self._model.optimizer
        variables = [*self._model.weights, *optimizer.variables, optimizer.learning_rate]
        self._reset_variables = save_variables(variables)

    def _read_state(self) -> dict[str, Weights]:
        variables = self._get_state_variables()
        return {name: [np.array(var.numpy()) for var in variables[name]] for name in variables}

    def _write_state(self, state: dict[str, Weights]) -> None:
        for name, variables in self._get_state_variables().items():
            for variable, array in zip(variables, state[name], strict=True):
                variable.assign(array)

    def _get_state_variables(self) -> dict[str, list[Any]]:
        optimizer = self._model.optimizer
        variables = {"weights": self._model.weights, "learning_rate": [optimizer.learning_rate]}
        for name, attribute in _OPTIMIZER_VARIABLES[self._problem.optimizer].items():
            # Variables that the options do not require are missing, empty or `None`.
            slots = getattr(optimizer, attribute, None)
            if slots and slots[0] is not None:
                variables[name] = list(slots)
        return variables

    def _fit(self, trace: Trace, stopper: Any) -> None:
        def record_epoch(epoch: int, logs: Logs) -> None:
            logs.update(self._problem.get_scripted_logs(epoch + 1))
            trace.history.append(
                {name: logs[name] for name in self._problem.monitors if name in logs}
            )
            trace.weights.append(read_weights(self._model))

        self._reset_variables()
        callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=record_epoch), stopper]
        loop.fit(self._model, self._problem, self._data, callbacks)
