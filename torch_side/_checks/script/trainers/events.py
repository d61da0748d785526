"""The events that every library trainer reports to the tracer."""

from collections.abc import Iterable, Iterator, MutableMapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from parity.runner.script import get_current_location
from torch_side._checks.script.tracer import ScriptTracer
from torch_side._checks.script.training import Loop, get_length


class TrainerEvents:
    """Forwards a trainer's events to the current training of `tracer`."""

    def __init__(self, tracer: ScriptTracer) -> None:
        self.tracer = tracer

    @property
    def should_stop(self) -> bool:
        """Whether the trainer must end the training after the current epoch."""
        loops = self.tracer.training.loops
        return loops.has_trainer and loops.should_stop  # A subclass may have its own epoch loop.

    def begin_training(self, model: nn.Module, planned_epochs: int | None) -> None:
        with self.tracer.switch.suspend_hooks():
            self.tracer.begin_trainer(model, planned_epochs)
        recorder = self.tracer.recorder
        location = recorder.locations.setdefault("epochs", get_current_location())
        recorder.locations["batches"] = location

    def record_optimizer(self, optimizer: Optimizer | None, package: str) -> None:
        """Record that `package` steps `optimizer`. If it also created it, locate it at the call."""
        if optimizer:
            recorder = self.tracer.recorder
            recorder.optimizers.setdefault(optimizer, recorder.locations["epochs"])
            recorder.names.record_trainer(optimizer, package)

    def begin_epoch(self, batch_count: int | None) -> Loop:
        """Return the epoch's batch loop, on which the tracer sets the batches to skip."""
        loop = self.tracer.training.loops.batch = Loop(get_current_location(), batch_count)
        return loop

    def end_epoch(self, can_be_shortened: bool = True) -> None:
        with self.tracer.switch.suspend_hooks():
            self.tracer.end_epoch(by_batch_loop=can_be_shortened)

    def end_training(self) -> None:
        with self.tracer.switch.suspend_hooks():
            self.tracer.end_training()

    def iterate_evaluation(self, batches: Iterable[Any]) -> Iterator[Any]:
        """Yield the `batches` of one evaluation pass, except those that the run skips."""
        loop = Loop(get_current_location(), get_length(batches))
        return self.tracer.iterate_loop(loop, iter(batches))

    def trace_metric(self, name: str, value: Any) -> Any:
        """Return the value that the trainer continues with: `value`, or its override."""
        with self.tracer.switch.suspend_hooks():
            return self.tracer.trace_number(name, value)

    def trace_metrics(self, metrics: MutableMapping[str, Any]) -> None:
        """Apply `trace_metric` to each item of `metrics`, in place."""
        for name, value in metrics.items():
            metrics[name] = self.trace_metric(name, value)
