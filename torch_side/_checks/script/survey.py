"""Find out whether another training follows the current one."""

from collections.abc import Iterable
from typing import NoReturn

from torch import Tensor

from parity.protocol.simulations import SHORT_EVALUATION_BATCHES
from torch_side._checks.script.stubbed import StubbedRun


class SurveyRequest:
    pass


class SurveyRun(StubbedRun):
    """Ends the training after one short epoch, and sends whether another training starts."""

    max_epoch_steps = 1
    max_pass_batches = SHORT_EVALUATION_BATCHES
    max_loader_workers = 0

    def on_training_begin(self) -> None:
        self.training.loops.request_stop()

    def on_later_training(self, parameters: Iterable[Tensor]) -> NoReturn:
        self.send_result(True)

    def on_script_end(self, error: BaseException | None) -> NoReturn:
        self.send_result(False)
