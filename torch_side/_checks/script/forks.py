"""Start each sample collection and simulation in a fork of the script's process."""

import os
from typing import Any, NoReturn

import torch

from parity.core.heartbeat import heartbeat
from parity.isolation.sandbox import Sandbox
from parity.protocol.messages import Heartbeat
from parity.protocol.scripts import Failure, FitShape, UnsupportedScriptError
from parity.protocol.simulations import SimulationRequest
from parity.runner.checkpoints import Checkpoints
from torch_side._checks.script.collection import CollectionRequest, CollectionRun
from torch_side._checks.script.datasets import DATASET_LOG
from torch_side._checks.script.run import ScriptRun
from torch_side._checks.script.simulation import SimulationRun
from torch_side._checks.script.survey import SurveyRequest, SurveyRun
from torch_side._checks.script.training import Training

Plan = SimulationRequest | CollectionRequest | SurveyRequest


class Forks:
    def __init__(self, sandbox: Sandbox) -> None:
        # The threads of OpenMP do not survive a fork.
        self._checkpoints = Checkpoints(sandbox, on_branch=lambda: torch.set_num_threads(1))

    @property
    def is_in_fork(self) -> bool:
        return self._checkpoints.request is not None

    def select_run(self, training: Training) -> ScriptRun | None:
        """Finalize the process checkpoints. Return the requested run in a fork, else `None`."""
        self._checkpoints.finalize()
        if not self.is_in_fork:
            return None
        fit, plan = self._checkpoints.request
        training.set_fit(fit)
        channel = self._checkpoints.channel
        if isinstance(plan, SimulationRequest):
            return SimulationRun(training, channel, plan)
        if isinstance(plan, SurveyRequest):
            return SurveyRun(training, channel)
        return CollectionRun(training, channel, plan)

    def prepare_next_training(self) -> None:
        DATASET_LOG.clear()
        self._checkpoints.resume()

    def abort_fork(self) -> NoReturn:
        """Send an `UnsupportedScriptError` and exit a fork whose script ended before training."""
        error = UnsupportedScriptError("a copy of its process ends before training")
        self._checkpoints.channel.send(error)
        os._exit(0)

    def request_run(self, fit: FitShape, plan: Plan) -> Any:
        """Return the result of a fork that runs `plan`."""
        self._checkpoints.channel.send((fit, plan))
        while isinstance(response := self._checkpoints.channel.receive(), Heartbeat):
            heartbeat.record_progress()
        if isinstance(response, UnsupportedScriptError):
            raise response
        if isinstance(response, Failure):
            raise UnsupportedScriptError(f"its process cannot be copied ({response.message})")
        return response
