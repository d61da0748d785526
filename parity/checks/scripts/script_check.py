"""The entry point of the worker process, which runs the torch script and the pipeline."""

from collections.abc import Callable
from dataclasses import replace

from parity import sides
from parity.checks.scripts.protocols import TorchScripts, TracedScript
from parity.checks.scripts.remote_keras import RemoteError
from parity.checks.scripts.sequence import TrainingSequence
from parity.core.heartbeat import heartbeat
from parity.protocol.channel import Channel
from parity.protocol.messages import ProgressUpdate
from parity.protocol.notebooks import register_notebooks
from parity.protocol.scripts import Request
from parity.runner.runner import ScriptRunner
from parity.runner.short_fit import shorten_fits
from parity.runner.worker import describe_failure


def run_worker(request: Request, runner: ScriptRunner, supervisor: Channel, peer: Channel) -> None:
    torch: TorchScripts = sides.load_module("torch", "_checks.script")
    register_notebooks(request.keras.notebooks)
    if request.is_one_script:  # The other process has the reference.
        shorten_fits()

    def send_progress(text: str) -> None:
        heartbeat.set_listener(lambda: supervisor.send(ProgressUpdate(text)))
        supervisor.send(ProgressUpdate(text))

    def check_script(open_first_training: Callable[[], TracedScript]) -> None:
        try:
            report = sequence.check_trainings(open_first_training)
            supervisor.send(replace(report, versions={**report.versions, **torch.get_versions()}))
        except RemoteError as error:
            supervisor.send(error.failure)
        except BaseException as error:
            supervisor.send(describe_failure(error))

    sequence = TrainingSequence(request, peer, send_progress)
    torch.run_script(runner, check_script)
