"""The runs of the script's own process, whose thread alternates with the check's thread."""

import queue
import threading
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, NoReturn

from torch import Tensor

from parity.core.heartbeat import heartbeat
from parity.protocol.scripts import UnsupportedScriptError
from parity.protocol.torch_records import SourceLocation
from parity.runner.runner import ScriptRunner
from parity.runner.script import get_current_location
from torch_side._checks.port.calls import ModuleCall
from torch_side._checks.script.forks import Forks
from torch_side._checks.script.run import ScriptRun
from torch_side._checks.script.tape import Tape
from torch_side._checks.script.training import Training


class EpochStart:
    pass


class StepEnd(NamedTuple):
    tape: Tape
    ends_epoch: bool


class LateCall:
    """A model call after the training, which may be the start of another training."""


class LaterTraining(NamedTuple):
    """An update after the training that was to be the last."""

    location: SourceLocation


class ScriptEnd(NamedTuple):
    error: BaseException | None


Pause = (
    EpochStart
    | StepEnd
    | ModuleCall
    | LateCall
    | LaterTraining
    | ScriptEnd
    | UnsupportedScriptError
)
"""The event at which the script is paused. A `ModuleCall` is a pending evaluation."""


class Rendezvous:
    """Runs the script's thread and the thread of `check` in alternation."""

    def __init__(
        self,
        runner: ScriptRunner,
        check: Callable[[], None],
        run_class: Callable[["Rendezvous", Training], ScriptRun],
    ) -> None:
        self.runner = runner
        self._run_class = run_class
        self._pauses: queue.SimpleQueue[Pause] = queue.SimpleQueue()
        self._resumes: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._check = threading.Thread(target=check)
        self.forks = Forks(runner.sandbox)  # Last, because it tracks the threads created after it.

    def create_run(self, previous: Training | None = None) -> ScriptRun:
        """Return the run of the training after `previous`."""
        return self._run_class(self, Training(previous))

    def pause_script(self, pause: Pause) -> None:
        """Block the script's thread until `resume_script`. The first pause starts the check."""
        if self.forks.is_in_fork:
            self.forks.abort_fork()
        self._pauses.put(pause)
        if self._check.ident is None:
            self._check.start()
        self._resumes.get()

    def resume_script(self) -> None:
        self._resumes.put(None)

    def wait_for_pause(self) -> Pause:
        return self._pauses.get()


class MainRun(ScriptRun):
    """A run that reports the end of its training to the check's thread."""

    is_followed: bool | None = None
    """Whether another training is expected. While it is `None`, a `LateCall` pauses the script."""

    def __init__(self, rendezvous: Rendezvous, training: Training) -> None:
        super().__init__(training)
        self.rendezvous = rendezvous

    def run_forward(self, call: ModuleCall) -> Any:
        heartbeat.record_progress()
        return call.run()

    def on_training_end(self) -> None:
        self.rendezvous.forks.prepare_next_training()

    def select_next_run(self) -> ScriptRun:
        is_in_fork = self.rendezvous.forks.is_in_fork  # Its checkpoint is for the next training.
        if self.is_followed is None and not is_in_fork:
            self.rendezvous.pause_script(LateCall())
        return self.rendezvous.create_run(self.training) if self.is_followed or is_in_fork else self

    def on_later_training(self, parameters: Iterable[Tensor]) -> NoReturn:
        self._pause_forever(LaterTraining(get_current_location()))

    def on_script_end(self, error: BaseException | None) -> NoReturn:
        self._pause_forever(ScriptEnd(error))

    def reject_script(self, error: UnsupportedScriptError) -> NoReturn:
        self._pause_forever(error)

    def _pause_forever(self, pause: Pause) -> NoReturn:
        while True:
            self.rendezvous.pause_script(pause)
