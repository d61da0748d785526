"""A table of both optimizers' updates for the same sequence of synthetic gradients."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from parity.checks import tolerances
from parity.checks.context import CheckContext
from parity.checks.lockstep.learning_rates import RateTracker
from parity.core.arrays import Array, flatten
from parity.equivalents.optimizers import clip_gradients
from parity.protocol import probes
from parity.protocol.keras_records import UpdateProbe
from parity.protocol.torch_records import ForwardObserver, StepOverrides, Tensors, TorchStep


@dataclass(frozen=True)
class UpdateTable:
    """A table of updates, with a row per update and a column per sampled weight entry."""

    start: Array
    input_gradients: Array
    keras_gradients: Array
    port_gradients: Array
    """The port's `input_gradients` after clipping or scaling; `keras_gradients` holds Keras's."""
    keras_changes: Array
    port_changes: Array
    port_rates: Array
    weight: Array
    """The index of each column's weight in Keras."""
    group: Array
    """The index of each column's parameter group in the port, or -1 if there is none."""

    def select_columns(self, columns: Array) -> "UpdateTable":
        return UpdateTable(*(getattr(self, field.name)[..., columns] for field in fields(self)))

    @property
    def changes_agree(self) -> bool:
        return bool(is_close(self.keras_changes, self.port_changes, self.start).all())


def is_close(a: Array, b: Array, weights: Array | float = 0.0) -> Array:
    """Return where `a` and `b` are close, allowing a rounding error of 4 ULPs of `weights`."""
    resolution = 4 * tolerances.LAST_BIT * np.abs(weights) + 1e-30
    larger = np.maximum(np.abs(a), np.abs(b))
    return np.asarray(np.abs(a - b) <= tolerances.UPDATE * larger + resolution)


def measure_updates(context: CheckContext, update: UpdateProbe, rates: RateTracker) -> UpdateTable:
    """Return an `UpdateTable` measured through the user's `train_step`, including its clipping."""
    model = context.keras.model
    port = context.port
    pairing = context.pairing
    start = model.step.before
    shapes = [weight.shape for weight in model.weights]
    sizes = [int(np.prod(shape)) for shape in shapes]
    sample = probes.select_sample_indices(shapes)
    weight = np.searchsorted(np.cumsum(sizes), sample, side="right")
    sampled = pairing.create_sampler(sample)

    context.load_weights(start)
    groups = port.list_parameter_groups()
    group_indices: Tensors = {}
    for index, parameter_group in enumerate(groups):
        group_indices |= dict.fromkeys(parameter_group.parameters, np.array(index))
    group = np.nan_to_num(sampled(group_indices), nan=-1).astype(int)
    rows = []
    synthetic = probes.generate_gradients(start.size)
    for row in range(len(update.changes)):
        if update.rates:
            steps_before = (row + 1) * update.accumulation - 1
            steps_per_epoch = context.setup.steps_per_epoch
            epoch = steps_before // steps_per_epoch + 1 if steps_per_epoch else 1
            rates.expect_rate(update.rates[row], epoch, by_callback=update.rate_is_varied)
        raw, in_keras, gradients = _prepare_gradients(context, next(synthetic), sample)
        step = run_update(context, start, gradients, rates)
        in_port = sampled(_clip_tensors(step.applied_gradients, groups[0].options))
        changes = sampled(port.read_tensors()) - start[sample]
        rate_of_column = np.array([*step.rates, np.nan])[group]  # Group -1 gets the NaN.
        rows.append([raw, in_keras, in_port, changes, rate_of_column])
        del step, gradients  # They are as large as the model.
    raw, keras_gradients, port_gradients, port_changes, port_rates = np.swapaxes(rows, 0, 1)
    return UpdateTable(
        start[sample], raw, keras_gradients, port_gradients, update.changes, port_changes,
        port_rates, weight, group,
    )  # fmt: skip


def _clip_tensors(gradients: Tensors, options: Mapping[str, Any]) -> Tensors:
    return dict(zip(gradients, clip_gradients(list(gradients.values()), options), strict=True))


def _prepare_gradients(
    context: CheckContext, flat: Array, sample: Array
) -> tuple[Array, Array, Tensors]:
    """Return `flat[sample]` before and after Keras's clipping, and all of `flat` as tensors."""
    assert context.keras.update
    weights = context.keras.model.weights
    arrays = context.split_weights(flat)
    for weight, array in zip(weights, arrays, strict=True):
        if not weight.is_trained:
            array[...] = 0
    in_keras = flatten(clip_gradients(arrays, context.keras.update.config))[sample]
    return flat[sample], in_keras, context.pairing.to_torch(flat)


def run_update(
    context: CheckContext, weights: Array, gradients: Tensors, rates: RateTracker | None = None
) -> TorchStep:
    """Run the steps of one update, each from `weights` and with `gradients`."""
    assert context.keras.update
    scaled = context.steps.scale_gradients(gradients)

    def replace_gradients(computed: Tensors) -> Tensors:
        computed.update((name, scaled[name]) for name in computed.keys() & scaled)  # To free them.
        return scaled

    overrides = StepOverrides(replace_gradients, rates, records_applied=True)
    context.port.zero_gradients()
    for _ in range(context.keras.update.accumulation):
        context.replayer.write_weights(context.pairing, weights)
        step = context.port.step(context.replayer.batch, ForwardObserver(), overrides)
    return step


def format_weight_names(context: CheckContext, indices: Sequence[int] | Array) -> str:
    weights = context.keras.model.weights
    return ", ".join(weights[index].name for index in np.unique(indices))
