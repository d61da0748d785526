"""Run a script without the check's instrumentation, to test whether the script still fails."""

import os
import threading

from parity.protocol.channel import Channel
from parity.protocol.messages import ScriptCompleted
from parity.protocol.scripts import Request
from parity.runner.runner import ScriptRunner
from parity.runner.script import create_script_error
from parity.runner.worker import describe_failure


def run_worker(request: Request, runner: ScriptRunner, supervisor: Channel, peer: Channel) -> None:
    """Run the script offline, and send its `Failure` or `ScriptCompleted` to `supervisor`."""
    os.environ.setdefault("KERAS_BACKEND", "tensorflow")
    os.environ["MPLBACKEND"] = "agg"
    runner.begin_training()
    error = runner.run_unmodified()
    failure = describe_failure(create_script_error(runner.script, error)) if error else None
    supervisor.send(failure or ScriptCompleted())
    threading.Event().wait()
