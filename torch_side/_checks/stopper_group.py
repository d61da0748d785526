"""Run many `EarlyStopping` objects on one training, like the Keras side's stopper group.

Each stopper snapshots and restores a `ModelStub`, whose only weight is the epoch number.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import nn

from parity.protocol.trace import Logs
from parity.stopping.outcome import Outcome
from parity.stopping.settings import Settings
from torch_side.stopper import EarlyStopping


class ModelStub(nn.Module):
    epoch: torch.Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("epoch", torch.tensor(0))


class StopperGroup:
    def __init__(
        self,
        make_stopper: Callable[[nn.Module, Settings], EarlyStopping],
        settings: Sequence[Settings],
    ) -> None:
        self._model = ModelStub()
        self._stoppers = [make_stopper(self._model, case) for case in settings]
        self._running = self._stoppers
        self._stop_epochs: dict[EarlyStopping, int] = {}
        for stopper in self._stoppers:
            stopper.begin()

    def step(self, logs: Logs) -> bool:
        """Pass `logs` to the stoppers that are still running. Return whether all have stopped."""
        epoch = int(self._model.epoch.add_(1))
        self._stop_epochs.update(dict.fromkeys(self._running, epoch))
        self._running = [stopper for stopper in self._running if not stopper.step(logs)]
        return not self._running

    def finish(self) -> list[Outcome]:
        outcomes = []
        for stopper in self._stoppers:
            self._model.epoch.fill_(self._stop_epochs[stopper])
            stopper.finish()
            outcomes.append(replace(stopper.outcome, kept_epoch=int(self._model.epoch)))
        return outcomes
