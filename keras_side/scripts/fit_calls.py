"""Run the script, and hold it at each call of `fit` while the torch process checks that call.

The code after a `fit` shows which weights the script uses.
"""

import ast
import copy
import importlib
import inspect
import math
import os
import threading
from collections.abc import Collection
from pathlib import Path
from typing import Any, NoReturn

from keras_side.scripts.after_fit import AfterFitRecorder
from keras_side.scripts.augmentation import SWITCH
from keras_side.scripts.backend import select_tensorflow
from keras_side.scripts.custom_loops import CustomLoopDetector
from keras_side.scripts.fit_log import FinishedFit, FitLog, hash_weights
from keras_side.scripts.image_files import IMAGE_FILES
from parity.core.errors import InputError
from parity.core.heartbeat import heartbeat
from parity.core.import_hooks import call_on_import
from parity.core.patching import intercept_calls
from parity.protocol.channel import Channel
from parity.protocol.messages import DescribeShape, Heartbeat, SkipFit
from parity.protocol.scripts import FitShape, Request, ScriptFailure
from parity.protocol.torch_records import SourceLocation
from parity.runner.randomness import NumpyRandomTracker
from parity.runner.runner import ScriptRunner
from parity.runner.script import (
    ScriptError,
    create_script_error,
    get_current_location,
    is_in_user_loop,
    parse_user_file,
)
from parity.runner.worker import describe_failure

_LOADING_FUNCTIONS = ("load_model", "load_weights")
_SINGLE_STEP = {"epochs": 1, "initial_epoch": 0, "steps_per_epoch": 1, "validation_steps": 1}


def run_worker(request: Request, runner: ScriptRunner, supervisor: Channel, peer: Channel) -> None:
    heartbeat.set_listener(lambda: peer.send(Heartbeat()))
    calls = _FitInterceptor(request, runner, supervisor, peer)
    SWITCH.install()
    IMAGE_FILES.install()
    for package in ("keras", "tf_keras"):
        call_on_import(package, calls.intercept_keras)
        call_on_import(f"{package}.src.saving.saving_api", calls.after_fit.intercept_saving_api)
    if request.is_one_script:
        call_on_import("torch", calls.intercept_torch)
    calls.report_exit(runner.run())


class _FitInterceptor:
    def __init__(
        self, request: Request, runner: ScriptRunner, supervisor: Channel, peer: Channel
    ) -> None:
        self._other_backend = select_tensorflow()
        self._runner = runner
        self.after_fit = AfterFitRecorder(self.report_exit)
        self._request = request
        self._supervisor = supervisor
        self._peer = peer
        self._numpy_random = NumpyRandomTracker()
        self._locations: list[SourceLocation] = []
        self._log = FitLog()
        self._custom_loop = CustomLoopDetector(self._report_custom_loop)
        self._is_checking = False
        self._owes_after_fit = False

    def intercept_keras(self, keras: Any) -> None:
        def fit(original: Any, /, *args: Any, **options: Any) -> Any:
            if self._is_checking:
                return original(*args, **options)
            call = inspect.signature(original).bind(*args, **options)
            call.apply_defaults()
            return self._handle_fit(keras, original, call)

        intercept_calls(keras.Model, "fit", fit)

    def intercept_torch(self, torch: Any) -> None:
        """End the script at the port's training, unless a `fit` may follow."""

        def run_backward(original: Any, /, *args: Any, **options: Any) -> Any:
            if self._owes_after_fit and not _may_fit_again(self._locations[-1]):
                self.report_exit(None)
            return original(*args, **options)

        intercept_calls(torch.Tensor, "backward", run_backward)

    def report_exit(self, error: BaseException | None) -> NoReturn:
        script = self._request.keras
        name = Path(script.path).name
        if error and not self._owes_after_fit:
            self._send_error(create_script_error(script, error))
        if not self._locations and self._custom_loop.api:
            self._report_custom_loop()
        if not self._locations:
            cause = f"{name} ended without calling fit on a Keras model."
            remedy = "Pass the Keras training script first, and its arguments with --keras-args."
            self._send_error(InputError(f"{cause} {remedy}"))
        if not self._owes_after_fit:
            lines = (location.label or name for location in self._locations)
            listed = ", ".join(f"{number} at {line}" for number, line in enumerate(lines, 1))
            message = f"{name} has only these calls of fit: {listed}. Choose one with --fit N."
            self._send_error(InputError(message))
        # An error after `fit` is not reported as a failure: the substituted training may cause it.
        files = {script.path, self._locations[-1].file}
        may_load_more = bool(error) and any(_find_calls(file, _LOADING_FUNCTIONS) for file in files)
        summary = create_script_error(script, error).summary if error else None
        next_fit = _find_later_fit(self._locations[-1]) if error else None
        result = self.after_fit.finish(summary, may_load_more)
        self._peer.send(result._replace(next_fit=next_fit))
        self._wait_until_killed()

    def _report_custom_loop(self) -> NoReturn:
        loop = self._custom_loop
        failure = ScriptFailure(self._request.keras, "", "", loop.location, "", "custom-loop")
        self._send_error(ScriptError(failure._replace(feature=loop.api or "")))

    def _handle_fit(self, keras: Any, original: Any, call: inspect.BoundArguments) -> Any:
        model = call.arguments["self"]
        self._runner.begin_training()
        self._custom_loop.is_enabled = False
        self._locations.append(get_current_location())
        if self._owes_after_fit:
            self._send_after_fit(model)
        while isinstance(request := self._peer.receive(), DescribeShape):
            self._peer.send(_describe_shape(call.arguments))
        if isinstance(request, SkipFit):
            return self._cut_short(original, call)
        model.history = self._serve_fit(keras, call, request)
        return model.history

    def _send_after_fit(self, next_model: Any) -> None:
        result = self.after_fit.finish(None, may_load_more=False)
        self._log.fits[-1].is_reloaded = bool(result.loaded)
        continued = None
        if self._log.find_trained_weights(next_model):
            continued = self.after_fit.find_model_weights(next_model) or result.loaded or "final"
        self._peer.send(result._replace(next_fit=self._locations[-1], continued=continued))
        self._owes_after_fit = False

    def _cut_short(self, original: Any, call: inspect.BoundArguments) -> Any:
        model = call.arguments["self"]
        callbacks = _copy_containers(call.arguments["callbacks"])
        fit = FinishedFit(getattr(model, "optimizer", None), callbacks, callbacks, False)
        initial = hash_weights(model)
        call.arguments.update(_SINGLE_STEP, callbacks=[], validation_freq=1)
        history = original(*call.args, **call.kwargs)
        self._log.add_fit(fit, initial, model)
        return history

    def _serve_fit(self, keras: Any, call: inspect.BoundArguments, request: Any) -> Any:
        if keras.__name__ == "tf_keras":
            os.environ["TF_USE_LEGACY_KERAS"] = "1"
        self._is_checking = True
        try:
            serving = importlib.import_module("keras_side.scripts.serving")
            usage = self._numpy_random.get_usage()
            server = serving.FitServer(
                call, self._locations[-1], usage, self._peer, self._other_backend, self._log
            )
            history = server.serve(request, self.after_fit.weights_from_files)
        except Exception as error:
            self._send_error(error)
        self._is_checking = False
        self._owes_after_fit = True
        self._runner.ignore_dependencies()  # `AfterFit` reports a script that ends early.
        last_logs = {name: values[-1] for name, values in history.history.items()}
        self.after_fit.start(keras, call.arguments["self"], server.callbacks, last_logs)
        return history

    def _send_error(self, error: BaseException) -> NoReturn:
        self._supervisor.send(describe_failure(error))
        self._wait_until_killed()

    def _wait_until_killed(self) -> NoReturn:
        while True:
            threading.Event().wait()


def _describe_shape(arguments: dict[str, Any]) -> FitShape:
    row_count = len(arguments["x"]) if hasattr(arguments["x"], "shape") else math.inf
    epoch_size = row_count * (1 - arguments["validation_split"])
    return FitShape(epoch_size, arguments["epochs"], is_in_user_loop())


def _copy_containers(callbacks: Any) -> Any:
    """Copy a list or dict of callbacks, which the script may modify for its next `fit`."""
    return copy.copy(callbacks) if isinstance(callbacks, list | dict) else callbacks


def _may_fit_again(location: SourceLocation) -> bool:
    """Return whether the `fit` at `location` is in a loop or a function, or another follows it."""
    statements = parse_user_file(location.file or "").body
    containing = [item for item in statements if item.lineno <= (location.line or 0)][-1:]
    is_plain = any(isinstance(item, ast.Assign | ast.Expr) for item in containing)
    later = (
        call for call in _find_calls(location.file, ["fit"]) if call.lineno > (location.line or 0)
    )
    return not is_plain or any(later)


def _find_later_fit(location: SourceLocation) -> SourceLocation | None:
    """Find the first `fit` call after `location` in the source, for a script that ended early."""
    calls = _find_calls(location.file, ["fit"])
    lines = (call.lineno for call in calls if any(item.arg == "epochs" for item in call.keywords))
    later = [line for line in lines if line > (location.line or 0)]
    return SourceLocation(location.file, min(later)) if later else None


def _find_calls(file: str | None, names: Collection[str]) -> list[ast.Call]:
    """Return the calls in the source of `file` to a function or method in `names`."""
    if file is None:
        return []
    nodes = ast.walk(parse_user_file(file))
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    return [call for call in calls if ast.unparse(call.func).rpartition(".")[2] in names]
