"""Read recording format version 1, which has one step with dropout disabled, and nine curves."""

from dataclasses import replace
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct
from msgspec.structs import asdict

from parity.core.arrays import Array, flatten
from parity.equivalents.descriptions import LayerCall
from parity.equivalents.dropouts import NOISE_LAYERS
from parity.protocol import keras_records as records
from parity.protocol import probes
from parity.protocol.reference import Reference
from parity.protocol.trace import Logs
from parity.protocol.workload import Workload
from parity.recording import arrays, schema
from parity.recording.summed_gradients import add_summation_limit
from parity.stopping.settings import Settings


class Call(Struct):
    name: str
    kind: str
    config: dict[str, Any]
    weights: dict[str, int]
    input: Array | None
    output: Array | None


class Forward(Struct):
    weights: list[Array]
    weight_names: list[str]
    constants: list[int]
    calls: list[Call]
    output: Array | None


class Loss(Struct):
    name: str
    data: float
    penalty: float
    regularizers: list[str]
    variants: dict[str, float]


class Update(Struct):
    optimizer: str
    config: dict[str, Any]
    rate_changes: bool
    changes: Array
    constrained: dict[int, Array]


class Lockstep(Struct):
    forward: Forward
    loss: Loss
    gradients: list[Array | None]
    update: Update
    statistics: dict[str, list[Array]]
    validation: Logs
    unsummed: list[str]


class Callbacks(Struct):
    settings: schema.Settings
    plateau: dict[str, Any] | None
    scheduled: bool
    left_out: list[str]


class Run(Struct):
    history: list[Logs]
    outcome: schema.Outcome
    rates: list[float]


class Recording(Struct):
    release: str
    versions: dict[str, str]
    data: str
    batch_size: int
    epochs: int
    lockstep: Lockstep
    callbacks: Callbacks
    runs: list[Run]
    """The training run, then the runs with last-bit perturbations of its initial weights."""


def decode(body: bytes) -> Recording:
    return msgspec.msgpack.decode(body, type=Recording, dec_hook=arrays.from_fields)


class Playback(Reference):
    def __init__(self, recording: Recording, workload: Workload) -> None:
        self.release = recording.release
        self.versions = recording.versions
        self.workload = workload
        self._recording = recording

    def get_probes(self) -> records.KerasProbes:
        lockstep = self._recording.lockstep
        loss = lockstep.loss
        # This format lacks `takes_logarithms`, so it is inferred from the loss's name.
        name = loss.name.lower().replace("_", "")
        takes_logarithms = "crossentropy" in name or name == "bce"
        regularizers = [records.Regularizer(text) for text in loss.regularizers]
        keras_probes = records.KerasProbes(
            model=_convert_model(lockstep),
            loss=records.LossProbe(
                loss.name, loss.penalty, regularizers, takes_logarithms, loss.variants
            ),
            update=_convert_update(lockstep.update),
            statistics=lockstep.statistics,
            validation=records.KerasValidation(lockstep.validation),
            callbacks=_convert_callbacks(self._recording.callbacks),
        )
        return add_summation_limit(keras_probes, lockstep.unsummed, self.release)

    def train(self, observer: records.TrainingObserver) -> records.KerasRun:
        """Return the recorded run. This format has no steps to pass to `observer`."""
        return arrays.convert_record(self._recording.runs[0], records.KerasRun)

    def list_runs(self) -> list[records.KerasRun]:
        """Return Keras's run, then the runs with last-bit perturbations of the initial weights."""
        return arrays.convert_record(self._recording.runs, list[records.KerasRun])


def _convert_model(lockstep: Lockstep) -> records.KerasModel:
    forward = lockstep.forward
    weights = []
    for index, name in enumerate(forward.weight_names):
        is_trained = lockstep.gradients[index] is not None
        shape = forward.weights[index].shape
        weights.append(records.KerasWeight(name, shape, is_trained, index in forward.constants))
    dtype = np.result_type(
        np.float32, *(array for array in forward.weights if array.dtype.kind == "f")
    )
    gradients = (
        np.zeros_like(array) if gradient is None else gradient
        for array, gradient in zip(forward.weights, lockstep.gradients, strict=True)
    )
    calls = [
        LayerCall(**asdict(call), training=bool(call.config.get("training")))
        for call in forward.calls
    ]
    random_ops = [
        records.KerasRandomOp(f"call {position}", "uniform", position, True, None)
        for position, call in enumerate(calls)
        if call.kind in NOISE_LAYERS
    ]
    step = records.KerasStep(
        before=flatten(probes.jitter_weights(forward.weights)).astype(dtype),
        calls=calls,
        draws=random_ops,
        outputs=[] if forward.output is None else [forward.output],
        loss=lockstep.loss.data + lockstep.loss.penalty,
        gradients=flatten(gradients).astype(dtype),
    )
    step = replace(step, draws=[op for op in random_ops if records.is_in_use(step, op)])
    original = flatten(forward.weights).astype(dtype)
    return records.KerasModel(weights, original, step, output_names=[], was_trained=None)


def _convert_update(update: Update) -> records.UpdateProbe:
    rate = update.config["learning_rate"]
    rates = None
    if isinstance(rate, float):
        rates = [rate * factor for factor in probes.get_rate_factors(update.rate_changes)]
    return records.UpdateProbe(
        update.optimizer, update.config, rates, update.rate_changes, update.changes,
        update.constrained,
    )  # fmt: skip


def _convert_callbacks(callbacks: Callbacks) -> records.Callbacks:
    settings = arrays.convert_record(callbacks.settings, Settings)
    monitors = [settings.monitor]
    schedulers = ["LearningRateScheduler"] if callbacks.scheduled else []
    if callbacks.plateau:
        monitors.append(callbacks.plateau["monitor"])
        schedulers.append("ReduceLROnPlateau")
    return records.Callbacks(settings, monitors, schedulers, callbacks.left_out)
