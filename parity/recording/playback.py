"""Play a recording back through the `Reference` protocol."""

import itertools
import math
from dataclasses import replace

import numpy as np

from parity.core.arrays import Array, unflatten
from parity.equivalents.optimizers import ELEMENTWISE
from parity.protocol import probes
from parity.protocol.keras_records import (
    CallbackSideEffect,
    KerasEpoch,
    KerasProbes,
    KerasRun,
    KerasStep,
    TrainingObserver,
)
from parity.protocol.reference import Reference
from parity.protocol.workload import Workload
from parity.recording import schema
from parity.recording.arrays import convert_record
from parity.recording.sparse_rows import rebuild_rows
from parity.recording.summed_gradients import add_summation_limit


class Playback(Reference):
    def __init__(self, recording: schema.Recording, workload: Workload, version: int) -> None:
        self.release = recording.release
        self.versions = recording.versions
        self.workload = workload
        self._recording = recording
        self._version = version
        self._shapes = [weight.shape for weight in recording.probes.model.weights]
        self._indices = probes.select_tracked_indices(self._shapes)

    def get_probes(self) -> KerasProbes:
        recorded = self._recording.probes
        keras_probes = convert_record(recorded, KerasProbes)
        if self._version == 2:
            return add_summation_limit(keras_probes, recorded.unsummed, self.release)
        return keras_probes

    def sample_augmented_inputs(self) -> Array | None:
        return self._recording.augmented_inputs

    def train(self, observer: TrainingObserver) -> KerasRun:
        training = self._recording.training
        assert training
        run = convert_record(training.run, KerasRun)
        missing_reason = self._explain_missing_entries(training)
        weights = self._recording.probes.model.own_weights
        tracked = None
        step_indices = itertools.count()
        for epoch, steps in enumerate(training.steps_by_epoch, 1):
            for batch in itertools.islice(self.workload.iterate_train_batches(epoch), steps):
                step_index = next(step_indices)
                if step_index in training.whole_steps:
                    step = convert_record(training.whole_steps[step_index], KerasStep)
                elif missing_reason:
                    return replace(run, incomplete_reason=missing_reason)
                else:
                    step = self._rebuild_step(training, step_index, weights)
                    # From now on, the port's optimizer state matches Keras's only at these entries.
                    tracked = self._compute_tracked_mask() if tracked is None else tracked
                observer.on_step(batch, replace(step, tracked=tracked))
                assert step.after is not None
                weights = step.after
            recorded = training.epochs[epoch - 1]
            observer.on_epoch_end(convert_record(recorded, KerasEpoch))
            weights = recorded.weights
        return run

    def _explain_missing_entries(self, training: schema.Training) -> str | None:
        update = self._recording.probes.update
        assert update
        reason = "for most steps it holds only a few entries of each weight, and {} needs them all"
        if update.optimizer not in ELEMENTWISE:
            return reason.format(update.optimizer)
        if update.alters_gradients:
            return reason.format("the model's own train_step")
        if update.averages is not None:
            return reason.format("a moving average")
        accumulates = update.config.get("gradient_accumulation_steps")
        if accumulates and (update.config["clipnorm"] or update.config["global_clipnorm"]):
            return reason.format("the norm of accumulated gradients")
        lists = [*training.influences.values(), *(epoch.influences for epoch in training.epochs)]
        side_effects = itertools.chain.from_iterable(lists)
        if any(effect.target == "weights" for effect in side_effects):
            return reason.format("a callback that moves the weights")
        return None

    def _compute_tracked_mask(self) -> Array:
        """Return the mask of the recorded entries, excluding weights that have a constraint."""
        keras_probes = self._recording.probes
        assert keras_probes.update
        mask = np.zeros(keras_probes.model.own_weights.shape, bool)
        mask[self._indices] = True
        for index, entries in enumerate(unflatten(mask, self._shapes)):
            if index in keras_probes.update.constrained:
                entries[...] = False
        return mask

    def _rebuild_step(self, training: schema.Training, step_index: int, before: Array) -> KerasStep:
        """Rebuild step `step_index`. Unrecorded gradients preserve the norms, for clipping."""
        known = training.gradients[step_index]
        sizes = np.array([math.prod(shape) for shape in self._shapes])
        weight_of_entry = np.searchsorted(sizes.cumsum(), self._indices, side="right")
        known_counts = np.bincount(weight_of_entry, minlength=len(sizes))
        known_squares = np.bincount(weight_of_entry, np.square(known, dtype=float), len(sizes))
        squares = np.square(training.gradient_norms[step_index], dtype=float)
        fill = np.sqrt(np.maximum(squares - known_squares, 0) / np.maximum(sizes - known_counts, 1))
        gradients = np.repeat(fill.astype(before.dtype), sizes)
        gradients[self._indices] = known
        after = before.copy()
        after[self._indices] = training.after[step_index]
        side_effects = training.influences.get(step_index, [])
        sparse = training.rows.get(step_index, {})
        return KerasStep(
            before=before,
            calls=[],
            draws=[],
            outputs=[],
            gradients=gradients,
            rate=float(training.rates[step_index]),
            after=after,
            influences=convert_record(side_effects, list[CallbackSideEffect]),
            rows={index: rebuild_rows(sparse[index], self._shapes[index]) for index in sparse},
        )
