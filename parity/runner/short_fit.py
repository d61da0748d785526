"""Make a call of Keras's `fit` take one step, and look like a whole training to the script."""

import inspect
from typing import Any

from parity.core.import_hooks import call_on_import
from parity.core.patching import intercept_calls

_ONE_STEP = {"steps_per_epoch": 1, "validation_steps": 1, "validation_freq": 1, "verbose": 0}
_MAX_HISTORY_LENGTH = 10_000


def fit_one_step(original: Any, call: inspect.BoundArguments) -> Any:
    """Run `call` for one step, and return a `History` that repeats its logs for all epochs."""
    first, epochs = call.arguments.get("initial_epoch", 0), call.arguments.get("epochs", 1)
    call.arguments.update(_ONE_STEP, epochs=first + 1)
    history = original(*call.args, **call.kwargs)
    history.epoch = list(range(first, min(epochs, first + _MAX_HISTORY_LENGTH)))
    for values in history.history.values():
        values *= len(history.epoch)
    return history


def shorten_fits() -> None:
    """Apply `fit_one_step` to each `fit` of this process."""

    def fit(original: Any, /, *args: Any, **options: Any) -> Any:
        return fit_one_step(original, inspect.signature(original).bind(*args, **options))

    for package in ("keras", "tf_keras"):
        call_on_import(package, lambda keras: intercept_calls(keras.Model, "fit", fit))
