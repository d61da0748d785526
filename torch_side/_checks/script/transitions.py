"""The runs that take the script to the end of a training without comparing it."""

from collections.abc import Callable
from typing import Any

from parity.protocol.simulations import SHORT_EVALUATION_BATCHES, SimulationRequest
from torch_side._checks.port.calls import ModuleCall
from torch_side._checks.script.main_run import MainRun, Rendezvous
from torch_side._checks.script.stubbed import ModelStub
from torch_side._checks.script.training import Training


class _Transition(MainRun):
    is_followed = True

    @property
    def records_step(self) -> bool:
        return False


class UncheckedRun(_Transition):
    """Really runs a training that has no Keras counterpart, and then calls `on_end`."""

    applies_updates = True

    def __init__(
        self, rendezvous: Rendezvous, training: Training, on_end: Callable[[], None]
    ) -> None:
        super().__init__(rendezvous, training)
        self._on_end = on_end

    def limit_to_one_step(self) -> None:
        self.max_epoch_steps = 1
        self.max_pass_batches = SHORT_EVALUATION_BATCHES
        self.training.loops.request_stop()

    def on_step_end(self, tape: Any, ends_epoch: bool) -> None:
        if ends_epoch:
            self._on_end()


class FastForwardRun(_Transition):
    """Finishes a training after its lockstep, with the model stubbed and the metrics of `request`.

    The script's stopper and scheduler then have the state of a training that ended by itself.
    """

    def __init__(
        self, rendezvous: Rendezvous, training: Training, request: SimulationRequest
    ) -> None:
        super().__init__(rendezvous, training)
        self.max_epoch_steps = request.steps
        self.max_pass_batches = SHORT_EVALUATION_BATCHES if request.shortens_validation else None
        self.max_loader_workers = 0
        self._request = request
        self._stub = ModelStub(self)
        self.on_epoch_begin()

    def on_epoch_begin(self) -> None:
        training, history = self.training, self._request.history
        training.numbers.take_numbers()
        if logs := history[training.epoch - 1 : training.epoch]:
            training.numbers.set_overrides(self._request.overrides, logs[0])
        reaches_limit = len(history) == training.loops.fit.epochs
        if training.epoch >= len(history) + reaches_limit:
            training.loops.request_stop()

    def on_training_end(self) -> None:
        super().on_training_end()
        self.max_loader_workers = None  # The next training's loader starts before its run.

    def run_forward(self, call: ModuleCall) -> Any:
        if self.training.has_ended:
            return super().run_forward(call)
        return self._stub.run_forward(call)

    def run_backward(self, original: Callable[[], Any]) -> None:
        if self.training.has_ended:
            original()
        else:
            self._stub.run_backward()
