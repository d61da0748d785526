"""Trace the loops and metrics that a Lightning `Trainer` runs on behalf of the script."""

import importlib
from typing import Any

from parity.core.patching import intercept_calls
from parity.runner.script import get_current_location
from torch_side._checks.script.trainers.events import TrainerEvents


def patch_trainer(events: TrainerEvents, lightning: Any) -> None:
    tracer = events.tracer
    callback_class = type("Epochs", (_EpochCallback, lightning.Callback), {})
    connectors = f"{lightning.__name__}.trainer.connectors.logger_connector.logger_connector"
    connector = importlib.import_module(connectors)._LoggerConnector

    def init_trainer(original: Any, trainer: Any, **options: Any) -> None:
        devices = options.get("devices")
        device_count = len(devices) if isinstance(devices, list) else devices
        if (isinstance(device_count, int) and device_count > 1) or options.get("num_nodes", 1) > 1:
            tracer.reject_script("it is a distributed launch")
        tracer.recorder.locations["epochs"] = get_current_location()
        original(trainer, **options | {"accelerator": "cpu", "devices": 1, "precision": None})
        if trainer.loggers:
            trainer.logger = lightning.loggers.logger.DummyLogger()

    def fit_trainer(original: Any, trainer: Any, /, model: Any, *args: Any, **options: Any) -> Any:
        events.begin_training(model, trainer.max_epochs if trainer.max_steps == -1 else None)
        others = (item for item in trainer.callbacks if not isinstance(item, _EpochCallback))
        trainer.callbacks = [callback_class(events), *others]
        return original(trainer, model, *args, **options)

    def get_callback_metrics(original: Any, instance: Any) -> dict[str, Any]:
        metrics: dict[str, Any] = original(instance)
        events.trace_metrics(metrics)
        return metrics

    intercept_calls(lightning.Trainer, "__init__", init_trainer)
    intercept_calls(lightning.Trainer, "fit", fit_trainer)
    intercept_calls(connector, "callback_metrics", get_callback_metrics)


class _EpochCallback:
    def __init__(self, events: TrainerEvents) -> None:
        self._events = events
        self._tracer = events.tracer

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        if not self._tracer.training.epoch:
            self._sizes = trainer.fit_loop.max_batches, trainer.val_check_batch
        trainer.fit_loop.max_batches, trainer.val_check_batch = self._sizes
        batches = self._sizes[0]
        self._events.begin_epoch(batches if isinstance(batches, int) else None)

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        loop = self._tracer.training.loops.batch
        if loop and loop.should_break:
            fetcher = trainer.fit_loop._data_fetcher
            extra = [index for index in loop.extra_indices if index >= fetcher.fetched]
            while extra and fetcher.fetched < extra[0]:
                next(fetcher)
            trainer.fit_loop.max_batches = trainer.val_check_batch = loop.step_count + len(extra)

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        self._events.end_epoch()
        max_batches = self._tracer.run.max_pass_batches
        if max_batches and self._tracer.training.epoch:
            loop = trainer.fit_loop.epoch_loop.val_loop
            loop._max_batches = [min(count, max_batches) for count in loop._max_batches]
            trainer.limit_val_batches = max_batches

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        self._events.end_epoch()
        if self._events.should_stop:
            trainer.should_stop = True

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self._events.end_training()
