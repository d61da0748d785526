"""Record Keras's training, in a size that suits version control.

Complete steps are stored until they exceed `WHOLE_STEP_BYTES`, and then only evenly spaced ones.
For every step, a few entries of each weight and of its gradient are stored too.
"""

import numpy as np

from parity.core.arrays import Array, unflatten
from parity.core.digests import compute_digest
from parity.core.distances import norm
from parity.core.errors import InputError
from parity.protocol import probes
from parity.protocol.batches import ArraySource, Batch, list_arrays
from parity.protocol.keras_records import (
    CallbackSideEffect,
    KerasEpoch,
    KerasModel,
    KerasRun,
    KerasStep,
    find_source_layer,
)
from parity.protocol.reference import Reference
from parity.protocol.workload import Workload
from parity.recording import schema
from parity.recording.arrays import convert_record
from parity.recording.sparse_rows import select_tracked_values
from parity.report.progress import Progress

WHOLE_STEP_BYTES = 20_000_000
MIN_WHOLE_STEPS = 8


def compute_data_digest(workload: Workload) -> str:
    sources = workload.train, workload.validation
    return compute_digest(
        list_arrays(tuple(source.data for source in sources if isinstance(source, ArraySource)))
    )


def record(keras: Reference, workload: Workload, progress: Progress) -> schema.Recording:
    keras_probes = keras.get_probes()
    if keras_probes.limits:
        raise InputError(
            "keras_model was loaded with its optimizer's state, which a recording cannot hold. "
            "Compile it with a new optimizer."
        )
    is_augmented = _has_augmentation(keras_probes.model.step)
    training = None
    if workload.epochs and keras_probes.update:
        recorder = _Recorder(keras_probes.model, progress)
        training = recorder.build_training(keras.train(recorder))
    return schema.Recording(
        release=keras.release,
        versions=keras.versions,
        data=compute_data_digest(workload),
        options=convert_record(workload.options, schema.FitOptions),
        probes=convert_record(keras_probes, schema.Probes),
        augmented_inputs=keras.sample_augmented_inputs() if is_augmented else None,
        training=training,
    )


def _has_augmentation(step: KerasStep) -> bool:
    first = next((index for index, call in enumerate(step.calls) if call.weights), -1)
    return any(op.position <= first and find_source_layer(step, op) is None for op in step.draws)


class _Recorder:
    def __init__(self, model: KerasModel, progress: Progress) -> None:
        self._progress = progress
        self._shapes = [weight.shape for weight in model.weights]
        self._indices = probes.select_tracked_indices(self._shapes)
        self._capacity = max(WHOLE_STEP_BYTES // _count_bytes(model.step), 2 * MIN_WHOLE_STEPS)
        self._spacing = 1
        self._whole: dict[int, KerasStep] = {}
        self._last: dict[int, KerasStep] = {}
        self._side_effects: dict[int, list[CallbackSideEffect]] = {}
        self._rows: list[tuple[float, Array, Array, list[float]]] = []
        self._sparse: dict[int, dict[int, schema.TrackedRows]] = {}
        self._epochs: list[KerasEpoch] = []
        self._steps_by_epoch: list[int] = []

    def on_step(self, batch: Batch, keras: KerasStep) -> None:
        assert keras.gradients is not None
        assert keras.after is not None
        step_index = len(self._rows)
        norms = [norm(gradient) for gradient in unflatten(keras.gradients, self._shapes)]
        indices = self._indices
        self._rows.append((keras.rate, keras.gradients[indices], keras.after[indices], norms))
        for index, rows in keras.rows.items():
            tracked = select_tracked_values(rows, self._shapes[index])
            self._sparse.setdefault(step_index, {})[index] = tracked
        if keras.influences:
            self._side_effects[step_index] = keras.influences
        self._last = {step_index: keras}
        if step_index % self._spacing == 0:
            self._whole[step_index] = keras
        if len(self._whole) > self._capacity:
            self._spacing *= 2
            self._whole = {n: step for n, step in self._whole.items() if n % self._spacing == 0}

    def on_epoch_end(self, keras: KerasEpoch) -> None:
        self._epochs.append(keras)
        self._steps_by_epoch.append(len(self._rows) - sum(self._steps_by_epoch))
        self._progress(f"epoch {len(self._epochs)}")

    def build_training(self, run: KerasRun) -> schema.Training:
        rates, gradients, after, norms = map(np.array, zip(*self._rows, strict=True))
        return schema.Training(
            run=convert_record(run, schema.Run),
            epochs=convert_record(self._epochs, list[schema.Epoch]),
            steps_by_epoch=self._steps_by_epoch,
            whole_steps=convert_record(self._whole | self._last, dict[int, schema.Step]),
            influences=convert_record(self._side_effects, dict[int, list[schema.Influence]]),
            rates=rates,
            gradients=gradients,
            after=after,
            gradient_norms=norms.astype(gradients.dtype),
            rows=self._sparse,
        )


def _count_bytes(step: KerasStep) -> int:
    values = [array for call in step.calls for array in (call.input, call.output)]
    values += [random_op.values for random_op in step.draws]
    values += [rows.values for rows in step.rows.values()]
    sizes = {id(array): array.nbytes for array in values if array is not None}
    return sum(sizes.values()) + 3 * step.before.nbytes
