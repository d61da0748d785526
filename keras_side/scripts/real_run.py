"""Run the Keras script for `--seeds`, and send the monitored curve of each real `fit`."""

import os
import sys
from typing import Any

from keras_side.scripts.backend import select_tensorflow
from keras_side.scripts.seeding import TensorFlowSeeds
from parity.core.heartbeat import heartbeat
from parity.core.import_hooks import call_on_import
from parity.core.patching import intercept_calls, patched
from parity.protocol.channel import Channel
from parity.protocol.scripts import Request
from parity.protocol.seeds import EpochEnd, TrainingCurve
from parity.protocol.trace import Logs
from parity.runner.real_run import RunConnection
from parity.runner.run_seeds import RunSeeds
from parity.runner.runner import ScriptRunner
from parity.runner.script import create_script_error


def run_worker(request: Request, runner: ScriptRunner, supervisor: Channel, peer: Channel) -> None:
    select_tensorflow()
    os.environ["TF_FORCE_GPU_ALLOW_GROWTH"] = "true"  # Concurrent runs share the GPU.
    connection = RunConnection(runner.sandbox, supervisor, peer)
    recorder = _FitRecorder(runner, connection)
    call_on_import("tensorflow", recorder.on_tensorflow_import)
    for package in ("keras", "tf_keras"):
        call_on_import(package, recorder.intercept_keras)
    error = runner.run()
    connection.end_run(create_script_error(runner.script, error) if error else None)


class _FitRecorder:
    def __init__(self, runner: ScriptRunner, connection: RunConnection) -> None:
        self._runner = runner
        self._connection = connection
        self._seeds = RunSeeds()
        self._tensorflow_seeds = TensorFlowSeeds(self._seeds)
        self._awaits_keras = False  # Whether an unfinished import of Keras imported TensorFlow.
        self._fit_count = 0
        self._logs: dict[int, Logs] = {}

    def on_tensorflow_import(self, tensorflow: Any) -> None:
        """Fork when the script's own import returns, before TensorFlow's runtime has threads."""
        self._tensorflow_seeds.install(tensorflow)
        self._awaits_keras = "keras" in sys.modules and not self._tensorflow_seeds.layer_classes
        if not self._awaits_keras:
            self._start_run()

    def intercept_keras(self, keras: Any) -> None:
        self._tensorflow_seeds.layer_classes += keras.layers.Layer, keras.initializers.Initializer
        intercept_calls(keras.Model, "fit", self._run_fit)
        intercept_calls(keras.callbacks.History, "on_epoch_end", self._record_epoch)
        for name in ("on_train_batch_end", "on_test_batch_end"):
            intercept_calls(keras.callbacks.CallbackList, name, _record_progress)
        if self._awaits_keras:
            self._start_run()

    def _start_run(self) -> None:
        self._awaits_keras = False
        self._connection.start_run()
        self._seeds.run_seed = self._connection.request.seed

    def _run_fit(self, original: Any, /, *args: Any, **options: Any) -> Any:
        if self._seeds.is_training:  # A callback fits another model.
            with patched(self, _logs={}):
                return original(*args, **options)
        self._runner.begin_training()
        self._fit_count += 1
        self._logs = {}
        with self._seeds.reseed_generators(), self._tensorflow_seeds.reseed_operations():
            history = original(*args, **options)
        plans = self._connection.request.plans
        for index, plan in enumerate(plans):
            if plan.fit_number == self._fit_count:
                values = (logs.get(plan.monitor) for logs in self._logs.values())
                curve = [None if value is None else float(value) for value in values]
                self._connection.send(TrainingCurve(index, curve))
        if self._fit_count == plans[-1].fit_number:
            self._connection.end_run()
        return history

    def _record_epoch(self, original: Any, history: Any, epoch: int, logs: Any = None) -> None:
        """Record `logs` by epoch, because `History` does not show which epochs validated."""
        original(history, epoch, logs)
        self._logs[epoch] = dict(logs or {})
        self._connection.send(EpochEnd(epoch + 1))


def _record_progress(original: Any, /, *args: Any, **options: Any) -> Any:
    heartbeat.record_progress()
    return original(*args, **options)
