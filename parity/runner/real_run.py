"""The worker's end of `--seeds`: receive each `RunRequest`, and send the run's results."""

import os
from typing import NoReturn

from parity.core.heartbeat import heartbeat
from parity.isolation.sandbox import Sandbox
from parity.protocol.channel import Channel
from parity.protocol.messages import Heartbeat, ScriptCompleted
from parity.protocol.scripts import Failure, UnsupportedScriptError
from parity.protocol.seeds import RunRequest
from parity.runner.checkpoints import Checkpoints
from parity.runner.worker import describe_failure

_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "TF_NUM_INTRAOP_THREADS",
    "TF_NUM_INTEROP_THREADS",
)


class RunConnection:
    """Connects a run to the supervisor. It must be created before the framework is imported."""

    def __init__(self, sandbox: Sandbox, supervisor: Channel, peer: Channel) -> None:
        os.environ.update(dict.fromkeys(_THREAD_VARIABLES, "1"))
        self.request: RunRequest = peer.receive()
        self._results = supervisor
        self._requests = peer
        self._checkpoints = (
            Checkpoints(sandbox, on_branch=lambda: None) if self.request.reuses_process else None
        )
        heartbeat.set_listener(lambda: self.send(Heartbeat()))

    def start_run(self) -> None:
        """Return in the process of each run, with its `request`. Call after the slow imports."""
        if (checkpoints := self._checkpoints) is None:
            return
        checkpoints.finalize()
        while checkpoints.request is None:
            self._relay_run(checkpoints.channel)
            self.request = self._requests.receive()
        self.request, self._results = checkpoints.request, checkpoints.channel

    def send(self, message: object) -> None:
        self._results.send(message)

    def end_run(self, error: BaseException | None = None) -> NoReturn:
        self.send(describe_failure(error) if error else ScriptCompleted())
        os._exit(0)

    def _relay_run(self, fork: Channel) -> None:
        fork.send(self.request)
        message = None
        while not isinstance(message, ScriptCompleted | Failure):
            if isinstance(message := fork.receive(), UnsupportedScriptError):
                message = Failure(message.reason)
            self.send(message)
