"""Run a torch script under the tracer, and start the check at its first training step."""

from collections.abc import Callable
from typing import NoReturn

import torch

from parity.protocol.scripts import UnsupportedScriptError
from parity.runner.randomness import SEED
from parity.runner.runner import ScriptRunner
from parity.runner.script import create_script_error
from torch_side._checks.port import onednn, precision
from torch_side._checks.script.hooks import Hooks
from torch_side._checks.script.lockstep import LockstepRun
from torch_side._checks.script.main_run import Rendezvous, ScriptEnd
from torch_side._checks.script.traced_script import ScriptState, TracedScript
from torch_side._checks.script.tracer import ScriptTracer
from torch_side._checks.script.trainers import trace_trainers


def run_script(
    runner: ScriptRunner, check: Callable[[Callable[[], TracedScript]], None]
) -> NoReturn:
    """Run the script. `check` starts in a thread at the first step, or at the script's end.

    Its argument returns the first training, or raises the reason that there is none.
    """

    def open_first_training() -> TracedScript:
        match rendezvous.wait_for_pause():
            case UnsupportedScriptError() as error:
                raise error
            case ScriptEnd(BaseException() as error):
                raise create_script_error(runner.script, error)
            case ScriptEnd():
                raise UnsupportedScriptError("it ends without a backward pass through an nn.Module")
        return TracedScript(tracer, state)

    def record_autocast() -> None:
        state.used_autocast = True

    rendezvous = Rendezvous(runner, lambda: check(open_first_training), LockstepRun)
    tracer = ScriptTracer(rendezvous.create_run())
    state = ScriptState()
    run_traced_script(runner, tracer, Hooks(tracer), record_autocast)


def run_traced_script(
    runner: ScriptRunner, tracer: ScriptTracer, hooks: Hooks, on_autocast: Callable[[], None]
) -> NoReturn:
    torch.manual_seed(SEED)
    trace_trainers(tracer)
    hooks.install()
    with precision.disable_autocast(on_autocast), onednn.guard_convolution_backward():
        script_error = runner.run(tracer.conditions.transform, tracer.rewriter.transform)
        with tracer.switch.suspend_hooks():
            tracer.end_script(script_error)
