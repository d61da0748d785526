"""The entry point of a worker process that runs the torch script for real."""

from parity import sides
from parity.protocol.channel import Channel
from parity.protocol.scripts import Request
from parity.runner.real_run import RunConnection
from parity.runner.runner import ScriptRunner


def run_worker(request: Request, runner: ScriptRunner, supervisor: Channel, peer: Channel) -> None:
    connection = RunConnection(runner.sandbox, supervisor, peer)
    sides.load_module("torch", "_checks.script.real_run").run_script(runner, connection)
