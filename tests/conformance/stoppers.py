"""Correct stopping loops in several styles, and helpers that inject faults into their source."""

import copy
import inspect
import io
import math

import torch


def stop_inline(model, epochs, settings):
    sign = -1 if settings.mode == "max" else 1
    best, wait, saved = math.inf, 0, None
    for epoch, logs in enumerate(epochs):
        if epoch < settings.start_from_epoch:
            continue
        value = sign * logs[settings.monitor]
        wait += 1
        if value + settings.min_delta < best:
            best, saved = value, copy.deepcopy(model.state_dict())
            if settings.baseline is None or value + settings.min_delta < sign * settings.baseline:
                wait = 0
        elif wait >= settings.patience:
            break
    if settings.restore_best_weights and saved:
        model.load_state_dict(saved)


def stop_with_class(model, epochs, settings):
    class Stopper:
        def __init__(self):
            self.score, self.counter, self.weights = None, 0, None

        def __call__(self, loss):
            score = -loss
            if not math.isnan(score) and (
                self.score is None or score > self.score + settings.min_delta
            ):
                self.score, self.counter = score, 0
                self.weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}
                return False
            self.counter += 1
            return self.counter >= settings.patience

    stopper = Stopper()
    for logs in epochs:
        if stopper(logs["val_loss"]):
            break
    if settings.restore_best_weights:
        model.load_state_dict(stopper.weights)


def stop_by_epoch_index(model, epochs, settings):
    best, best_epoch, file = math.inf, 0, io.BytesIO()
    for epoch, logs in enumerate(epochs, 1):
        if best - logs["val_loss"] > settings["min_delta"]:
            best, best_epoch, file = logs["val_loss"], epoch, io.BytesIO()
            torch.save(model.state_dict(), file)
        elif epoch - best_epoch >= settings["patience"]:
            break
    if settings["restore_best_weights"]:
        model.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))


def stop_by_countdown(model, epochs, settings):
    remaining, best, snapshot = settings.patience, torch.tensor(math.inf), model
    while (logs := next(epochs, None)) is not None:
        loss = torch.tensor(logs["val_loss"])
        if loss < best - settings.min_delta:
            remaining, best, snapshot = settings.patience, loss, copy.deepcopy(model)
        elif (remaining := remaining - 1) <= 0:
            break
    if settings.restore_best_weights:
        model.load_state_dict(snapshot.state_dict())


def stop_by_history(model, epochs, settings):
    history = []
    for logs in epochs:
        history.append(
            (logs["val_loss"], [tensor.clone() for tensor in model.state_dict().values()])
        )
        best, lowest = 0, math.inf
        for index, (loss, _) in enumerate(history):
            if loss + settings.min_delta < lowest:
                best, lowest = index, loss
        if len(history) - 1 - best >= max(settings.patience, 1) - (lowest == math.inf) + (
            len(history) == 1
        ):
            break
    if settings.restore_best_weights:
        for tensor, saved in zip(model.state_dict().values(), history[best][1], strict=True):
            tensor.copy_(saved)


def stop_like_keras(model, epochs, settings):
    """Implement every setting of the newest Keras release, in float64."""
    sign = -1 if settings.mode == "max" else 1
    margin = abs(settings.min_delta)
    best = saved = None
    wait = 0
    for epoch, logs in enumerate(epochs):
        if epoch < settings.start_from_epoch:
            continue
        value = sign * logs[settings.monitor]
        wait = wait + 1
        if best is None or value + margin < best:
            best = value
            saved = {name: tensor.clone() for name, tensor in model.state_dict().items()}
            if settings.baseline is None or value + margin < sign * settings.baseline:
                wait = 0
        elif wait >= settings.patience:
            break
    if settings.restore_best_weights and saved is not None:
        model.load_state_dict(saved)


BASIC_SETTINGS = ["patience", "min_delta", "restore_best_weights"]
ALL_SETTINGS = [*BASIC_SETTINGS, "monitor", "mode", "baseline", "start_from_epoch"]
CORRECT_LOOPS = {
    stop_inline: ALL_SETTINGS,
    stop_with_class: BASIC_SETTINGS,
    stop_by_epoch_index: BASIC_SETTINGS,
    stop_by_countdown: BASIC_SETTINGS,
    stop_by_history: BASIC_SETTINGS,
}


def compile_loop(source, name):
    namespace = globals() | {"LEAKED": {}}
    exec(source, namespace)
    return namespace[name]


def mutate_loop(loop, *edits):
    """Recompile `loop` after replacing substrings. `edits` alternates old and new strings."""
    source = inspect.getsource(loop)
    for old, new in zip(edits[::2], edits[1::2], strict=True):
        assert old in source, old
        source = source.replace(old, new)
    return compile_loop(source, loop.__name__)
