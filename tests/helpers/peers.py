"""Five libraries' early stopping and checkpoint callbacks, as loops for `check_stopper`.

Each loop calls the library's decision code. In-memory copies replace the checkpoint files.
A loop returns `(stopped, best_epoch)`, which `tests/releases` uses.
"""

import copy
import types
from unittest import mock

import early_stopping_pytorch
import ignite.engine
import ignite.handlers
import lightning.pytorch.callbacks
import skorch.callbacks
import skorch.history
import torch
import transformers


def _is_max_mode(settings):
    return settings.mode == "max" or (settings.mode == "auto" and "accuracy" in settings.monitor)


def _restore_weights(model, saved_state, settings):
    if settings.restore_best_weights and saved_state:
        model.load_state_dict(saved_state)


def _copy_state_dict(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def run_lightning_loop(model, epochs, settings):
    mode, saved_state, best_epoch, stopped = (
        "max" if _is_max_mode(settings) else "min",
        {},
        None,
        False,
    )
    stopper = lightning.pytorch.callbacks.EarlyStopping(
        settings.monitor, settings.min_delta, settings.patience, mode=mode
    )
    checkpoint = lightning.pytorch.callbacks.ModelCheckpoint(monitor=settings.monitor, mode=mode)
    checkpoint._save_checkpoint = lambda *_: saved_state.update(_copy_state_dict(model))
    checkpoint._get_metric_interpolated_filepath_name = lambda *_: "best"
    checkpoint._should_remove_checkpoint = lambda *_: False
    trainer = types.SimpleNamespace(strategy=types.SimpleNamespace(reduce_boolean_decision=bool))
    for epoch, logs in enumerate(epochs, 1):
        value = torch.tensor(logs[settings.monitor])  # float32, as `self.log` stores it
        stopped, _ = stopper._evaluate_stopping_criteria(value)
        best_epoch = epoch if stopper.best_score is value else best_epoch
        if checkpoint.check_monitor_top_k(trainer, value):
            checkpoint._update_best_and_save(value, trainer, {})
        if stopped:
            break
    _restore_weights(model, saved_state, settings)
    return stopped, best_epoch


class _MemorySaver(ignite.handlers.checkpoint.BaseSaveHandler):
    saved_state = None

    def __call__(self, checkpoint, filename, metadata=None):
        self.saved_state = copy.deepcopy(checkpoint)

    def remove(self, filename):
        pass


def run_ignite_loop(model, epochs, settings):
    engine, saver, best_epoch = ignite.engine.Engine(lambda *_: None), _MemorySaver(), None
    engine.logger.disabled = True

    def get_score(_):
        return engine.state.output

    stopper = ignite.handlers.EarlyStopping(
        settings.patience, get_score, engine, threshold=settings.min_delta
    )
    stopper.logger.disabled = True
    checkpoint = ignite.handlers.Checkpoint({"model": model}, saver, score_function=get_score)
    for epoch, logs in enumerate(epochs, 1):
        previous_best_score = stopper.best_score
        engine.state.output = logs[settings.monitor] * (1.0 if _is_max_mode(settings) else -1.0)
        stopper(engine)
        checkpoint(engine)
        best_epoch = (
            best_epoch if stopper.counter and stopper.best_score == previous_best_score else epoch
        )
        if engine.should_terminate:
            break
    _restore_weights(model, saver.saved_state, settings)
    return engine.should_terminate, best_epoch


def run_skorch_loop(model, epochs, settings):
    net, stopped = (
        types.SimpleNamespace(history=skorch.history.History(), module_=model, verbose=0),
        False,
    )
    stopper = skorch.callbacks.EarlyStopping(
        settings.monitor,
        settings.patience,
        settings.min_delta,
        "abs",
        not _is_max_mode(settings),
        load_best=settings.restore_best_weights,
    )
    stopper.on_train_begin(net)
    try:
        for epoch, logs in enumerate(epochs, 1):
            net.history.append({"epoch": epoch, "batches": [], **logs})
            stopper.on_epoch_end(net)
    except KeyboardInterrupt:  # skorch stops training by raising it.
        stopped = True
    stopper.on_train_end(net)
    return stopped, stopper.best_epoch_ or None


def run_transformers_loop(model, epochs, settings):
    args = types.SimpleNamespace(
        metric_for_best_model="score",
        greater_is_better=_is_max_mode(settings),
        save_strategy="epoch",
    )
    state, control, saved_state = transformers.TrainerState(), transformers.TrainerControl(), {}
    trainer = types.SimpleNamespace(args=args, state=state)
    stopper = transformers.EarlyStoppingCallback(settings.patience, settings.min_delta)
    for state.global_step, logs in enumerate(epochs, 1):
        metrics = {"eval_score": logs[settings.monitor]}
        stopper.on_evaluate(args, state, control, metrics)
        if transformers.Trainer._determine_best_metric(trainer, metrics, None):
            saved_state = _copy_state_dict(model)
        if control.should_training_stop:
            break
    _restore_weights(model, saved_state, settings)
    return control.should_training_stop, state.best_global_step


def run_early_stopping_pytorch_loop(model, epochs, settings):
    if _is_max_mode(settings):
        raise ValueError("early_stopping_pytorch does not support mode='max'.")
    stopper = early_stopping_pytorch.EarlyStopping(
        settings.patience, delta=settings.min_delta, trace_func=lambda _: None
    )
    saved_state, saved_epochs = {}, [None]

    def save_checkpoint(*_):
        saved_state.update(_copy_state_dict(model))
        saved_epochs.append(epoch)

    with mock.patch("torch.save", save_checkpoint):
        for epoch, logs in enumerate(epochs, 1):  # noqa: B007
            stopper(logs[settings.monitor], model)
            if stopper.early_stop:
                break
    _restore_weights(model, saved_state, settings)
    return stopper.early_stop, saved_epochs[-1]


LOOPS = {
    "lightning": run_lightning_loop,
    "ignite": run_ignite_loop,
    "skorch": run_skorch_loop,
    "transformers": run_transformers_loop,
    "early-stopping-pytorch": run_early_stopping_pytorch_loop,
}
SUPPORTED_SETTINGS = ("monitor", "mode", "patience", "min_delta", "restore_best_weights")
