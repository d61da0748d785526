"""Trace the `fit_loop` of a skorch `NeuralNet`, and the scores that its callbacks read."""

import importlib
from contextlib import suppress
from typing import Any

from parity.core.patching import intercept_calls
from torch_side._checks.script.trainers.events import TrainerEvents
from torch_side._checks.script.training import get_length


class _StopRequest(BaseException):
    """Ends `fit_loop`, which has no stop flag."""


def patch_net(events: TrainerEvents, skorch: Any) -> None:
    scoring = importlib.import_module("skorch.callbacks.scoring")

    def run_fit_loop(original: Any, net: Any, /, *args: Any, **options: Any) -> Any:
        epochs = options.get("epochs", args[2] if len(args) > 2 else None)
        planned_epochs = net.max_epochs if epochs is None else epochs
        events.begin_training(net.module_, planned_epochs)
        events.record_optimizer(getattr(net, "optimizer_", None), "skorch")
        try:
            with suppress(_StopRequest):
                original(net, *args, **options)
        except KeyboardInterrupt:  # Raised by `EarlyStopping`.
            events.end_training()
            raise
        events.end_training()
        return net

    def run_epoch(
        original: Any, net: Any, /, iterator: Any, training: bool, *args: Any, **options: Any
    ) -> Any:
        if training and iterator is not None:
            loop = events.begin_epoch(get_length(iterator))
            iterator = events.tracer.iterate_loop(loop, iter(iterator))
        elif iterator is not None:
            iterator = events.iterate_evaluation(iterator)
        return original(net, iterator, training, *args, **options)

    def notify_callbacks(original: Any, net: Any, /, method_name: str, **options: Any) -> None:
        original(net, method_name, **options)
        if method_name == "on_epoch_end":
            events.end_epoch(can_be_shortened=False)  # If a subclass has its own batch loop.
            if events.should_stop:
                raise _StopRequest

    def average_scores(original: Any, callback: Any, /, history: Any) -> Any:
        name = getattr(callback, "name_", callback.name)
        return events.trace_metric(name, original(callback, history))

    def record_score(original: Any, callback: Any, /, history: Any, current_score: Any) -> None:
        original(callback, history, events.trace_metric(callback.name_, current_score))

    intercept_calls(skorch.NeuralNet, "fit_loop", run_fit_loop)
    intercept_calls(skorch.NeuralNet, "run_single_epoch", run_epoch)
    intercept_calls(skorch.NeuralNet, "notify", notify_callbacks)
    # These precede the `*_best` flags, which `Checkpoint` reads.
    intercept_calls(scoring.PassthroughScoring, "get_avg_score", average_scores)
    intercept_calls(scoring.BatchScoring, "get_avg_score", average_scores)
    intercept_calls(scoring.EpochScoring, "_record_score", record_score)
