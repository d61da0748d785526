"""Save the state of the user's model, optimizer and callbacks, and restore it after the check."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from keras_side import library
from keras_side.library import IS_KERAS_2, keras, tf
from keras_side.probes.adapters import to_tensors
from keras_side.probes.layers import has_call
from keras_side.probes.steps import unwrap_optimizer
from keras_side.variables import save_variables
from parity.core.errors import InputError
from parity.equivalents.optimizers import get_optimizer_rule
from parity.isolation.reachable_state import ReachableState
from parity.isolation.scratch_files import ScratchFiles, isolate_files
from parity.protocol.batches import Data

_HALF = ("float16", "bfloat16")
_VARIABLES = tf.Variable, getattr(keras, "Variable", tf.Variable)


@dataclass(frozen=True)
class PreservedState:
    variables: list[Any]
    """All variables referenced, directly or indirectly, by the model and the callbacks."""
    files: ScratchFiles
    mixed_precision: str | None


class _Variables:
    def is_supported(self, value: object) -> bool:
        return isinstance(value, _VARIABLES)

    def save_value(self, value: Any) -> Callable[[], None]:
        return save_variables([value])


@contextmanager
def preserve_state(model: Any, x: Data, roots: Sequence[Any] = ()) -> Iterator[PreservedState]:
    """Restore `model` and `roots` on exit. An unbuilt model is built on `x`, and stays built."""
    _check_model(model)
    with ExitStack() as stack:
        stack.enter_context(library.silence_logger())
        stack.enter_context(library.disable_debugging_limits())
        stack.enter_context(library.disable_tf32())
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        _build_model(model, x)
        state = ReachableState([model, *roots], [_Variables()], skip=_is_skipped)
        stack.callback(state.restore)
        reached = set(map(id, state.values))
        variables = (item for owner in (*model.metrics, model) for item in owner.variables)
        stack.callback(save_variables([item for item in variables if id(item) not in reached]))
        policy = _compute_in_float32(model)
        files = stack.enter_context(isolate_files(state.open_files))
        yield PreservedState(state.values, files, policy)


def save_callbacks(callbacks: Sequence[Any], skipped_types: tuple[type, ...]) -> Callable[[], None]:
    """Return a function that restores `callbacks`, except for models and `skipped_types`."""

    def is_skipped(value: object) -> bool:
        return issubclass(type(value), (keras.Model, *skipped_types)) or _is_skipped(value)

    return ReachableState(callbacks, [_Variables()], is_skipped).restore


def _compute_in_float32(model: Any) -> str | None:
    """Switch `model` to float32. Return the mixed-precision policy that it had, if any."""
    policy = None
    for layer in model._flatten_layers():
        if layer.compute_dtype in _HALF:
            policy = layer.dtype_policy.name
            if IS_KERAS_2:
                layer._set_dtype_policy("float32")
            else:
                layer.dtype_policy = "float32"
    if IS_KERAS_2 and hasattr(getattr(model, "optimizer", None), "inner_optimizer"):
        vars(model)["optimizer"] = model.optimizer.inner_optimizer
    return policy


def reset_optimizer(model: Any) -> None:
    """Build the optimizer of `model` or, if it has trained, reset it to its initial state."""
    optimizer = getattr(model, "optimizer", None)
    if optimizer is None:
        raise InputError("The Keras model is not compiled. Call model.compile(...) first.")
    if not isinstance(optimizer, keras.optimizers.Optimizer):
        raise InputError(
            f"model.optimizer is an unsupported {type(optimizer).__name__}. Use one from "
            "keras.optimizers, and not from keras.optimizers.legacy."
        )
    if not getattr(optimizer, "built", getattr(optimizer, "_built", False)):
        optimizer.build(model.trainable_variables)
    elif has_stepped(optimizer):
        new_optimizer = type(optimizer).from_config(optimizer.get_config())
        new_optimizer.build(getattr(optimizer, "_trainable_variables", model.trainable_variables))
        for variable, initial in zip(optimizer.variables, new_optimizer.variables, strict=True):
            variable.assign(initial)


def has_stepped(optimizer: Any) -> bool:
    # A legacy optimizer has no counter before its first step.
    counter = None if optimizer is None else unwrap_optimizer(optimizer)[0]._iterations
    return counter is not None and int(np.asarray(counter)) > 0


def has_moments(optimizer: Any) -> bool:
    """Return whether the built-in `optimizer` has a slot that an update has changed."""
    name = type(optimizer).__name__
    if type(optimizer) is not getattr(keras.optimizers, name, None) or not get_optimizer_rule(name):
        return False
    # These two options add slots that a port keeps outside its optimizer.
    if optimizer.use_ema or getattr(optimizer, "gradient_accumulation_steps", None):
        return False
    slots = (np.asarray(variable.numpy()) for variable in optimizer.variables)
    return any(slot.size and np.ptp(slot) > 0 for slot in slots)  # A new slot is constant.


def is_stateless(optimizer: Any) -> bool:
    """Return whether each update of `optimizer` is known to be independent of earlier updates."""
    if type(optimizer) is not keras.optimizers.SGD:
        return False
    accumulates = getattr(optimizer, "gradient_accumulation_steps", None)
    has_schedule = callable(optimizer._learning_rate)
    return not (optimizer.momentum or optimizer.use_ema or accumulates or has_schedule)


def _check_model(model: Any) -> None:
    if not isinstance(model, keras.Model):
        cls = type(model)
        remedy = ""
        if cls.__module__.startswith("tf_keras"):
            remedy = " For tf-keras, set TF_USE_LEGACY_KERAS=1 before TensorFlow is imported."
        raise InputError(f"The first argument must be a Keras model, not a {cls.__name__}.{remedy}")
    if any(layer.variable_dtype in _HALF for layer in model._flatten_layers()):
        raise InputError(
            "The model's weights are in half precision, too coarse to compare. Use float32, or "
            "a mixed-precision policy."
        )


def _build_model(model: Any, x: Data) -> None:
    if has_call(model) and not all(layer.built for layer in model._flatten_layers()):
        model(to_tensors(x))


def _is_skipped(value: object) -> bool:
    """Return whether `value` is a foreign object, or a metric or loss, which builds only once."""
    is_foreign = type(value).__module__.partition(".")[0] in ("tensorflow", "torch")
    is_tracked = isinstance(value, (*_VARIABLES, list, dict))
    if is_foreign and not is_tracked:
        return True
    return isinstance(value, keras.metrics.Metric | keras.losses.Loss)
