"""Run a script on tf-keras up to its first training step, to test whether it needs Keras 2."""

import importlib.util
import os
import threading
from typing import Any, NoReturn

from parity.core.import_hooks import call_on_import
from parity.core.patching import intercept_calls
from parity.protocol.channel import Channel
from parity.protocol.scripts import LegacyRun, Request
from parity.runner.legacy_keras import LEGACY_VARIABLE
from parity.runner.runner import ScriptRunner
from parity.runner.script import create_script_error


def run_worker(request: Request, runner: ScriptRunner, supervisor: Channel, peer: Channel) -> None:
    """Send a `LegacyRun` to `supervisor`."""
    ignored_arguments: set[str] = set()

    def send_result(result: LegacyRun) -> NoReturn:
        supervisor.send(result)
        while True:
            threading.Event().wait()

    def fit_offline(original: Any, /, *args: Any, **options: Any) -> Any:
        runner.begin_training()
        return original(*args, **options)

    def stop_after_step(*_: Any, **__: Any) -> NoReturn:
        send_result(LegacyRun(ignores_lr=bool(ignored_arguments)))

    def record_arguments(original: Any, /, *args: Any, **options: Any) -> Any:
        ignored_arguments.update(options.keys() & {"lr"})
        return original(*args, **options)

    def intercept_keras(keras: Any) -> None:
        intercept_calls(keras.Model, "fit", fit_offline)
        intercept_calls(keras.callbacks.CallbackList, "on_train_batch_end", stop_after_step)
        intercept_calls(keras.optimizers.Optimizer, "__init__", record_arguments)

    if not importlib.util.find_spec("tf_keras"):
        send_result(LegacyRun(missing_requirement=_get_requirement()))
    os.environ.update({LEGACY_VARIABLE: "1", "KERAS_BACKEND": "tensorflow"})
    call_on_import("tf_keras", intercept_keras)
    error = runner.run()
    send_result(LegacyRun(create_script_error(runner.script, error).failure if error else None))


def _get_requirement() -> str:
    """Return the requirement for the tf-keras release that matches the installed TensorFlow."""
    major, minor, *_ = importlib.import_module("tensorflow").__version__.split(".")
    return f"tf-keras~={major}.{minor}.0"
