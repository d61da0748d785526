"""Run the user's callbacks on the logs of a whole training, for the state that they keep."""

from collections.abc import Sequence
from typing import Any

from keras_side.library import keras
from keras_side.loop import ignore_missing_metric_warnings
from keras_side.probes.callbacks import is_output_only
from parity.core.heartbeat import heartbeat
from parity.core.patching import patched
from parity.protocol.trace import Logs

_BATCH_HOOKS = ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")


def replay_callbacks(
    model: Any, callbacks: Sequence[Any], history: Sequence[Logs], epochs: range
) -> tuple[int, list[Any]]:
    """Run the epoch hooks of `callbacks` on `history`, whose epochs are numbered as `epochs`.

    Return the number of epochs until a callback stopped, and the callbacks that did not fully run.
    """
    if not history:
        return 0, []
    checkpoint = keras.callbacks.ModelCheckpoint
    active = [
        item for item in callbacks if isinstance(item, checkpoint) or not is_output_only(item)
    ]
    hooks = keras.callbacks.CallbackList(active, model=model, epochs=epochs.stop, verbose=0)
    no_files = patched(model, save=_ignore_call, save_weights=_ignore_call, stop_training=False)
    try:
        with no_files, ignore_missing_metric_warnings():
            hooks.on_train_begin()
            for epoch, logs in enumerate(history, epochs.start):
                heartbeat.record_progress()
                hooks.on_epoch_begin(epoch)
                hooks.on_epoch_end(epoch, dict(logs))
                if model.stop_training:
                    break
            hooks.on_train_end(dict(logs))
    except Exception:
        return 0, active
    return epoch + 1 - epochs.start, [item for item in active if _has_custom_batch_hook(item)]


def _has_custom_batch_hook(callback: Any) -> bool:
    hooks = (getattr(callback, name) for name in _BATCH_HOOKS)
    return any(
        str(hook.__module__).partition(".")[0] not in ("keras", "tf_keras") for hook in hooks
    )


def _ignore_call(*_: Any, **__: Any) -> None:
    pass
