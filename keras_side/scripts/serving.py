"""Respond to the torch process's requests about one call of `fit`."""

import inspect
import math
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from keras_side.library import IS_KERAS_2, get_release, get_versions, keras
from keras_side.probes.adapters import open_stream
from keras_side.probes.callbacks import flatten_callbacks
from keras_side.probes.reference import LiveKeras, open_reference
from keras_side.probes.steps import read_weights, write_weights
from keras_side.scripts.augmentation import SWITCH
from keras_side.scripts.augmentation_probes import measure_augmentations
from keras_side.scripts.batch_hooks import BatchHookSimulator
from keras_side.scripts.earlier_fits import describe_carried_state, find_unreproduced_state
from keras_side.scripts.fit_log import FinishedFit, FitLog, hash_weights
from keras_side.scripts.fit_parameters import find_unsupported_arguments
from keras_side.scripts.image_files import IMAGE_FILES
from keras_side.scripts.replay import replay_callbacks
from keras_side.scripts.samples import SampleReader
from parity.core.arrays import Array
from parity.protocol import messages
from parity.protocol.augmentation import ImageLoading
from parity.protocol.batches import (
    ArraySource,
    Batch,
    ListSource,
    Source,
    Spec,
    infer_specs,
    map_arrays,
    take_rows,
)
from parity.protocol.channel import Channel
from parity.protocol.keras_records import KerasEpoch, KerasProbes, KerasStep, ReferenceLimit
from parity.protocol.randomness import NumpyRandomUsage
from parity.protocol.scripts import KerasFit, KerasSamples, UnsupportedScriptError
from parity.protocol.torch_records import SourceLocation
from parity.protocol.trace import Logs
from parity.protocol.workload import ENDLESS, FitOptions, Workload
from parity.runner.script import is_in_user_loop
from parity.runner.worker import describe_failure


class _TrainingAborted(BaseException):
    """Raised when the torch process sends `Finish` during the training."""


@dataclass(frozen=True)
class _RemoteScript:
    """The torch script, as the `Source` of the batches and as the `TrainingObserver`."""

    peer: Channel
    model: Any
    specs: Batch
    first_batch: Batch
    steps: None = None

    def get_example_batch(self) -> Batch:
        return self.first_batch

    def iterate_epoch(self, epoch: int) -> Iterator[Batch]:
        while not isinstance(response := self._send(messages.BatchRequest()), messages.EndOfEpoch):
            yield messages.check_type(response, messages.NextBatch).batch

    def on_step(self, batch: Batch, keras: KerasStep) -> None:
        self.peer.send(keras)

    def on_epoch_end(self, keras: KerasEpoch) -> None:
        decision = messages.check_type(self._send(keras), messages.StopDecision)
        self.model.stop_training |= decision.should_stop

    def _send(self, request: messages.BatchRequest | KerasEpoch) -> object:
        """Send `request` to the torch process, and return its response."""
        self.peer.send(request)
        if isinstance(response := self.peer.receive(), messages.Finish):
            raise _TrainingAborted
        return response


class FitServer:
    """Responds to each `KerasRequest` about `call`, a call of `fit`."""

    _live: LiveKeras
    _simulator: BatchHookSimulator

    def __init__(
        self,
        call: inspect.BoundArguments,
        location: SourceLocation,
        random_usage: NumpyRandomUsage,
        peer: Channel,
        other_backend: str | None,
        log: FitLog,
    ) -> None:
        self._arguments = call.arguments
        self._model = call.arguments["self"]
        self.callbacks = flatten_callbacks(call.arguments["callbacks"])
        self._limits = [
            ReferenceLimit("fit-argument", name) for name in find_unsupported_arguments(call)
        ]
        self._location = location
        self._random_usage = random_usage
        self._peer = peer
        self._other_backend = None if IS_KERAS_2 else other_backend
        self._exit_stack = ExitStack()
        self._history: list[Logs] = []
        self._log_names = ["loss"]
        self._log = log
        self._trained_weights: Array | None = None

    def serve(self, request: messages.KerasRequest, loaded_weights: Sequence[Any]) -> Any:
        """Handle requests, from `request` until `Finish`. Return a `History` for the script."""
        self._loaded_ids = set(map(id, loaded_weights))
        finish = self._handle_requests(request)
        self._exit_stack.close()
        self._apply_training(self._history if finish.history is None else finish.history)
        return self._create_history()

    def _handle_requests(self, request: messages.KerasRequest | messages.Finish) -> messages.Finish:
        while not isinstance(request, messages.Finish):
            try:
                response = self._handle_request(request)
            except _TrainingAborted:
                return messages.Finish()
            except UnsupportedScriptError as unsupported:
                response = unsupported
            except Exception as error:
                response = describe_failure(error)
            self._peer.send(response)
            request = self._peer.receive()
        return request

    def _apply_training(self, history: Sequence[Logs]) -> None:
        """Leave the weights, the rate and the callbacks as a training with `history` does."""
        model, weights = self._model, self._trained_weights
        initial = hash_weights(model)
        if weights is not None and np.isfinite(weights).all():
            write_weights(model, weights)
        epochs = range(self._arguments["initial_epoch"], self._arguments["epochs"])
        epoch_count, skipped = replay_callbacks(model, self.callbacks, history, epochs)
        # Scripts plot the history, and take the next `initial_epoch` from its length.
        last = self._history[-1] if self._history else {}
        rates = {name: last[name] for name in ("lr", "learning_rate") if name in last}
        self._history += [logs | rates for logs in history[len(self._history) : epoch_count]]
        optimizer = getattr(model, "optimizer", None)
        self._log.add_fit(FinishedFit(optimizer, self.callbacks, skipped, True), initial, model)

    def _create_history(self) -> Any:
        history = keras.callbacks.History()
        stoppers = [item for item in self.callbacks if type(item) is keras.callbacks.EarlyStopping]
        for callback in (history, *stoppers):  # Scripts print `best_epoch`.
            callback.set_model(self._model)
            callback.on_train_begin()
        first_epoch = self._arguments["initial_epoch"]
        placeholder = dict.fromkeys(self._log_names, math.nan)
        for epoch, logs in enumerate(self._history or [placeholder], first_epoch):
            history.on_epoch_end(epoch, logs)
        return history

    def _handle_request(self, request: messages.KerasRequest) -> object:
        match request:
            case messages.DescribeFit(budget):
                return self._describe_fit(budget)
            case messages.MeasureAugmentations(includes_model):
                datasets = self._arguments["x"], self._arguments["validation_data"]
                return measure_augmentations(
                    self._model, self._workload, datasets, includes_model, self._exit_stack
                )
            case messages.RunProbes(first_batch, validation_batches):
                return self._run_probes(first_batch, validation_batches)
            case messages.SampleAugmentation():
                return messages.AugmentedInputs(self._live.sample_augmented_inputs())
            case messages.Train():
                run = self._live.train(self._script)
                self._history = run.history
                self._trained_weights = read_weights(self._model)
                return run
            case messages.ListMonitors():
                return messages.Monitors(list(self._simulator.iterate_monitors()))
            case messages.Simulate():
                return self._simulator.simulate_all(request)

    def _describe_fit(self, budget: float) -> KerasFit:
        arguments = self._arguments
        if IMAGE_FILES.is_used:
            self._peer.send(messages.ImageLoadingRequest())
            if isinstance(loading := self._peer.receive(), messages.Finish):
                raise _TrainingAborted
            IMAGE_FILES.set_port_loading(messages.check_type(loading, ImageLoading))
        self._exit_stack.enter_context(SWITCH.disable_transforms())
        options = FitOptions(**{name: arguments[name] for name in vars(FitOptions())})
        if initial_epoch := arguments["initial_epoch"]:
            if options.validation_freq != 1 or initial_epoch >= options.epochs:
                reason = "fit has initial_epoch with validation_freq, or with no epoch left"
                raise UnsupportedScriptError(reason, self._location)
            options = replace(options, epochs=options.epochs - initial_epoch)
        train = arguments["x"] if arguments["y"] is None else (arguments["x"], arguments["y"])
        if arguments["y"] is None and isinstance(train, tuple | list):
            train = (train,)
        weights = arguments["sample_weight"], arguments["class_weight"]
        workload = Workload(train, arguments["validation_data"], options, open_stream, *weights)
        workload.follows_keras_2 = IS_KERAS_2
        self._workload = workload
        self._limits += _find_overrun_steps(self._model, options)
        reader = SampleReader(self._model, workload.get_probe_batch(), budget)
        validation = workload.validation
        if isinstance(validation, ArraySource):
            if steps := options.validation_steps:  # `fit` never reads the later samples.
                rows = slice(steps * validation.batch_size)
                validation = replace(validation, data=take_rows(validation.data, rows))
        elif validation:
            batches = workload.validation_batches
            validation = ListSource(batches, infer_specs(batches))

        def read_samples(source: Source, steps: int | None, shuffle: Any = False) -> KerasSamples:
            if isinstance(source, ArraySource):
                return reader.read_arrays(source, steps, shuffle)
            samples = reader.read_stream(source, steps)
            # `fit` takes a finite PyDataset's batches in a new order in each epoch.
            if shuffle and isinstance(train, keras.utils.Sequence) and source.steps != ENDLESS:
                return replace(samples, reshuffles=True)
            return samples

        self._validation = validation
        self._specs = map_arrays(_unset_batch_size, workload.train.specs)
        return KerasFit(
            location=self._location,
            options=options,
            train=read_samples(workload.train, options.steps_per_epoch, arguments["shuffle"]),
            validation=read_samples(validation, options.validation_steps) if validation else None,
            specs=self._specs,
            numpy_random_usage=self._random_usage,
            release=get_release(),
            versions=get_versions(),
            has_earlier_fit=not all(fit.is_compared for fit in self._log.fits),
            may_change_data=isinstance(train, Generator | keras.utils.Sequence),
            is_in_loop=is_in_user_loop(),
            carried=describe_carried_state(self._model, self.callbacks, self._log),
            loading=IMAGE_FILES.difference,
        )

    def _run_probes(self, first_batch: Batch, validation: Sequence[Batch] | None) -> KerasProbes:
        if ".legacy." in type(self._model.optimizer).__module__:
            reason = "its optimizer is from keras.optimizers.legacy. Use the one without `legacy`"
            raise UnsupportedScriptError(reason)
        class_weight = self._workload.class_weight
        self._script = _RemoteScript(self._peer, self._model, self._specs, first_batch)
        options = replace(self._workload.options, validation_split=0.0, steps_per_epoch=None)
        source = self._validation
        if validation:
            options = replace(options, validation_steps=None)
            source = ListSource(validation, infer_specs(validation))
        workload = Workload(self._script, source, options, lambda _, data: data, None, class_weight)
        workload.streams = []
        workload.initial_epoch = self._arguments["initial_epoch"]
        if all(fit.is_compared for fit in self._log.fits):
            self._model.history = None  # `KerasFit.carried` describes the earlier trainings.
        self._live = self._exit_stack.enter_context(
            open_reference(self._model, workload, self.callbacks, is_driven_by_port=True)
        )
        probes = self._live.get_probes()
        names = list(probes.validation.logs)
        self._log_names += [name.removeprefix("val_") for name in names] + names
        self._simulator = BatchHookSimulator(self._model, self._live.callbacks, self._live.reset)
        # The simulations do run `ModelCheckpoint`.
        left_out = [name for name in probes.callbacks.left_out if name != "ModelCheckpoint"]
        # A script's first rate is the one in effect, whatever it was built with.
        described = replace(probes.callbacks, overridden_rate=None, left_out=left_out)
        is_loaded = [id(weight) in self._loaded_ids for weight in self._model.weights]
        weights = [
            replace(weight, is_given=weight.is_given or loaded)
            for weight, loaded in zip(probes.model.weights, is_loaded, strict=True)
        ]
        carried = find_unreproduced_state(self._model, self.callbacks, self._log, any(is_loaded))
        return replace(
            probes,
            model=replace(probes.model, weights=weights),
            callbacks=described,
            limits=[*self._limits, *probes.limits, *carried],
            epoch_layout=self._workload.get_epoch_layout(),
            other_backend=self._other_backend,
        )


def _find_overrun_steps(model: Any, options: FitOptions) -> Iterator[ReferenceLimit]:
    """Yield a limit for each step count that Keras 3 rounds up to fit `steps_per_execution`."""
    for name in ("steps_per_epoch", "validation_steps"):
        if not IS_KERAS_2 and (getattr(options, name) or 0) % model.steps_per_execution:
            yield ReferenceLimit("fit-argument", name)


def _unset_batch_size(spec: Spec) -> Spec:
    return Spec((None, *spec.shape[1:]), spec.dtype)
