"""Trace the loops and metrics of a transformers `Trainer`."""

from collections.abc import Iterator
from typing import Any

from parity.core.patching import intercept_calls, patched, wrap_function
from torch_side._checks.script.trainers.events import TrainerEvents
from torch_side._checks.script.training import get_length

_LOCAL_ARGUMENTS = {
    "use_cpu": True,
    "fp16": False,
    "bf16": False,
    "tf32": None,
    "report_to": "none",
    "push_to_hub": False,
}
_STEP_EVALUATION = (
    "it validates within its epochs. For the check, pass eval_strategy='epoch' and "
    "save_strategy='epoch'"
)


def patch_arguments(events: TrainerEvents, module: Any) -> None:
    """Make each `TrainingArguments` select the CPU, float32 and no remote service."""

    def init_arguments(original: Any, arguments: Any) -> None:
        vars(arguments).update(_LOCAL_ARGUMENTS)
        original(arguments)

    intercept_calls(module.TrainingArguments, "__post_init__", init_arguments)


def patch_trainer(events: TrainerEvents, module: Any) -> None:
    callback_class = type("Epochs", (_TrainingHooks, module.TrainerCallback), {})

    def run_training(original: Any, trainer: Any, /, *args: Any, **options: Any) -> Any:
        hooks = callback_class(events, trainer)
        interceptors = {
            "get_batch_samples": hooks.fetch_batches,
            "training_step": hooks.run_step,
            "evaluation_loop": hooks.run_evaluation,
            "log": hooks.log_metrics,
        }
        # They are set on the instance, because subclasses override these methods.
        methods = {
            name: wrap_function(getattr(trainer, name), interceptor)
            for name, interceptor in interceptors.items()
            if hasattr(trainer, name)
        }
        trainer.callback_handler.callbacks.insert(0, hooks)
        try:
            with patched(trainer, **methods):
                return original(trainer, *args, **options)
        finally:
            trainer.remove_callback(hooks)

    intercept_calls(module.Trainer, "train", run_training)


class _TrainingHooks:
    """A `TrainerCallback` and the method interceptors for one call of `Trainer.train`."""

    def __init__(self, events: TrainerEvents, trainer: Any) -> None:
        self._events = events
        self._trainer = trainer
        self._batches: Iterator[Any] | None = None
        self._is_within_epoch = False
        args = trainer.args
        self._has_whole_epochs = args.max_steps <= 0 and not args.num_train_epochs % 1

    def on_train_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        planned_epochs = int(args.num_train_epochs) if self._has_whole_epochs else None
        optimizer = getattr(objects["optimizer"], "optimizer", None)  # In accelerate's wrapper.
        self._events.begin_training(objects["model"], planned_epochs)
        self._events.record_optimizer(optimizer, "transformers")

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        self._loop = self._events.begin_epoch(get_length(objects["train_dataloader"]))
        self._batches = None

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._is_within_epoch = bool(state.epoch % 1)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._is_within_epoch = False
        # A shortened epoch changes `state.global_step`, and with it the limits that count steps.
        counts_steps = args.eval_strategy == "steps" or not self._has_whole_epochs
        self._events.end_epoch(can_be_shortened=self._batches is not None and not counts_steps)
        control.should_training_stop |= self._events.should_stop

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._events.end_training()

    def fetch_batches(self, original: Any, epoch_iterator: Any, *args: Any, **options: Any) -> Any:
        """Return the batches of the next update, and end the epoch if the run skips the rest."""
        self._batches = self._batches or self._loop.select_items(epoch_iterator)
        batches, item_count = original(self._batches, *args, **options)
        self._trainer.control.should_epoch_stop |= not batches
        return batches, item_count

    def run_step(self, original: Any, *args: Any, **options: Any) -> Any:
        """Return a copy of the loss, so that the tape omits the running total for the logs."""
        loss = original(*args, **options)
        with self._events.tracer.switch.suspend_hooks():
            return loss.detach().clone()

    def run_evaluation(self, original: Any, dataloader: Any, *args: Any, **options: Any) -> Any:
        if self._is_within_epoch and not self._loop.should_break:
            self._events.tracer.reject_script(_STEP_EVALUATION)
        output = original(_EvaluationLoader(self._events, dataloader), *args, **options)
        self._events.trace_metrics(output.metrics)
        return output

    def log_metrics(self, original: Any, logs: dict[str, Any], *args: Any, **options: Any) -> None:
        if "loss" in logs:
            logs["loss"] = self._events.trace_metric("loss", logs["loss"])
        original(logs, *args, **options)


class _EvaluationLoader:
    """A proxy for `loader` whose iteration is an evaluation pass."""

    def __init__(self, events: TrainerEvents, loader: Any) -> None:
        self._events = events
        self._loader = loader

    def __iter__(self) -> Iterator[Any]:
        return self._events.iterate_evaluation(self._loader)

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)
