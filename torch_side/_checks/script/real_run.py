"""Run the torch script for `--seeds`, with real updates, and send each training's curve."""

import importlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from parity.core.errors import InputError
from parity.core.heartbeat import heartbeat
from parity.core.patching import stub_calls
from parity.protocol.scripts import UnsupportedScriptError
from parity.protocol.seeds import EpochEnd, TrainingCurve, TrainingPlan
from parity.runner.real_run import RunConnection
from parity.runner.run_seeds import RunSeeds
from parity.runner.runner import ScriptRunner
from parity.runner.script import create_script_error
from torch_side._checks.port.calls import ModuleCall
from torch_side._checks.script.conditions import ConditionRecorder
from torch_side._checks.script.entry import run_traced_script
from torch_side._checks.script.run import ScriptRun
from torch_side._checks.script.seeding import SeedingHooks
from torch_side._checks.script.tracer import ScriptTracer
from torch_side._checks.script.training import Loop, Training

_EPOCH_LIMIT_FACTOR = 10
"""A training without an epoch limit fails after this multiple of Keras's limit."""


def run_script(runner: ScriptRunner, connection: RunConnection) -> NoReturn:
    torch.set_num_threads(1)
    stub_calls(torch, "set_num_threads")
    importlib.import_module("torch._dynamo")  # Each run's first optimizer would import it.
    connection.start_run()
    tracer = _RealTracer(runner, connection)
    run_traced_script(runner, tracer, tracer.hooks, on_autocast=lambda: None)


class _RealTracer(ScriptTracer):
    """A tracer that records only the scalars of the plans, and reseeds each training."""

    def __init__(self, runner: ScriptRunner, connection: RunConnection) -> None:
        super().__init__(_RealRun(self, Training()))
        self.runner = runner
        self.connection = connection
        self.plans = connection.request.plans
        self.training_count = 0
        self._seeds = RunSeeds()
        self._seeds.run_seed = connection.request.seed
        self.hooks = SeedingHooks(self, self._seeds)
        self._seed_scope = ExitStack()
        self._sites = {key.site for plan in self.plans for key in plan.scalars}
        self._epoch_loops = {plan.epoch_loop for plan in self.plans}
        unstarted = Training()  # No condition is recorded before a training starts.
        self.conditions = ConditionRecorder(self.switch, lambda: unstarted)

    def reseed_generators(self) -> None:
        if not self._seeds.is_training:
            self._seed_scope.enter_context(self._seeds.reseed_generators())
            self._seed_scope.enter_context(self.hooks.reseed_generators())

    def restore_generators(self) -> None:
        self._seed_scope.close()

    def begin_trainer(self, model: nn.Module, planned_epochs: int | None) -> None:
        super().begin_trainer(model, planned_epochs)
        self.reseed_generators()

    def iterate_loop(self, loop: Loop, items: Iterator[Any]) -> Iterator[Any]:
        if loop.location in self._epoch_loops:  # The first shuffle precedes the first step.
            self.reseed_generators()
        return super().iterate_loop(loop, items)

    def _trace_value(self, site: int, value: Any) -> Any:
        if site in self._sites or self.training.is_setup:
            return super()._trace_value(site, value)
        return value


class _RealRun(ScriptRun):
    """One training. An exception also ends it, so its curve is sent only if the script goes on."""

    applies_updates = True

    def __init__(self, tracer: _RealTracer, training: Training) -> None:
        super().__init__(training)
        self._tracer = tracer
        self._plan: TrainingPlan | None = None  # `None` unless a curve is still to be sent.
        self._values: list[float | None] = []

    @property
    def records_step(self) -> bool:
        return False

    def on_training_begin(self) -> None:
        tracer = self._tracer
        tracer.runner.begin_training()
        tracer.reseed_generators()
        tracer.training_count += 1
        plan = next(plan for plan in tracer.plans if plan.torch_number >= tracer.training_count)
        self.training.set_fit(plan.fit_shape)
        self._plan = plan if plan.torch_number == tracer.training_count else None

    def run_forward(self, call: ModuleCall) -> Any:
        heartbeat.record_progress()
        return call.run()

    def on_epoch_begin(self) -> None:
        self._record_epoch()
        loops, epoch_count = self.training.loops, len(self._values)
        if not loops.planned_epochs and epoch_count >= _EPOCH_LIMIT_FACTOR * loops.fit.epochs:
            self._tracer.connection.end_run(
                InputError(
                    f"The port did not stop within {epoch_count:,} epochs. Keras's limit is "
                    f"{loops.fit.epochs:,}."
                )
            )

    def on_training_end(self) -> None:
        self._record_epoch()
        self._tracer.restore_generators()

    def on_late_call(self, module: nn.Module) -> None:
        self._send_curve()

    def select_next_run(self) -> ScriptRun:
        self._send_curve()
        return _RealRun(self._tracer, Training(self.training))

    def on_later_training(self, parameters: Iterable[Tensor]) -> NoReturn:
        self._send_curve()
        self._tracer.reject_script("it updates its model outside a step")

    def on_script_end(self, error: BaseException | None) -> NoReturn:
        if error is None or self.training.is_late_error(error):
            self._send_curve()
        script = self._tracer.runner.script
        self._tracer.connection.end_run(create_script_error(script, error) if error else None)

    def reject_script(self, error: UnsupportedScriptError) -> NoReturn:
        self._tracer.connection.end_run(InputError(f"Cannot trace the port: {error.reason}."))

    def _record_epoch(self) -> None:
        numbers = self.training.numbers.take_numbers()
        scalars = self._plan.scalars if self._plan else {}
        # Later scalars can be derived from the metric, such as min(best, value).
        key = next((key for key in numbers if key in scalars), None)
        value = key and (numbers[key][-1] - scalars[key].shift) / scalars[key].scale
        self._values.append(value)
        self._tracer.connection.send(EpochEnd(len(self._values)))

    def _send_curve(self) -> None:
        plan, self._plan = self._plan, None
        if plan and self.training.has_ended:
            connection, plans = self._tracer.connection, self._tracer.plans
            connection.send(TrainingCurve(plans.index(plan), self._values))
            if plan is plans[-1]:
                connection.end_run()
