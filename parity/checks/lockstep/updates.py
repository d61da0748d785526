"""Compare the weights, running statistics and moving averages after a step with Keras's."""

import math
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from parity.checks import tolerances
from parity.checks.matching.pairing import Pairing
from parity.checks.protocols import TorchPort
from parity.core.arrays import Array, flatten, unflatten
from parity.core.distances import norm
from parity.equivalents.layers.normalization import estimate_summation_error
from parity.equivalents.optimizers import clip_gradients
from parity.protocol import probes
from parity.protocol.keras_records import KerasModel, KerasStep, UpdateProbe
from parity.protocol.torch_records import Tensors, TorchStep

_PEAK_TOLERANCE = 1e-5
"""The tolerance relative to a tensor's largest update, since momentum can cancel an update."""
_STATISTICS_TOLERANCE = 5e-6
_ACCUMULATED_BITS = 64
"""The tolerance of a moving average in ULPs, for the rounding errors of hundreds of steps."""


def is_statistic(name: str) -> bool:
    return name.endswith(("running_mean", "running_var"))


def initialize_averages(port: TorchPort, start: Tensors, keras: Tensors) -> None:
    """Overwrite each copy of the port's `start` tensors with the values in `keras`."""
    for copy in port.list_other_tensors():
        for name, values in keras.items():
            if copy.shape == values.shape and np.ptp(start[name]) and (copy == start[name]).all():
                copy[...] = values
                break


def find_missing_averages(
    port: TorchPort, names: Iterable[str], averages: Tensors, weights: Tensors
) -> list[str]:
    """Return the `names` whose `averages` match no port tensor. NaN entries are ignored."""
    others = port.list_other_tensors()
    missing = []
    for name in names:
        known = ~np.isnan(averages[name])
        average = averages[name][known]
        limit = tolerances.UPDATE * norm(average - weights[name][known])
        limit += _ACCUMULATED_BITS * tolerances.LAST_BIT * norm(average)
        candidates = (array for array in others if array.shape == known.shape)
        if not any(norm(array[known] - average) <= limit for array in candidates):
            missing.append(name)
    return missing


class UpdateComparator:
    def __init__(self, keras: KerasModel, pairing: Pairing) -> None:
        self._pairing = pairing
        self._peak_changes: dict[str, float] = defaultdict(float)
        self._sum_error = max(map(estimate_summation_error, keras.step.calls))
        self._tracked: Tensors = {}
        """For each tensor, the indices of the entries that can be compared."""
        self.last_error = 0.0
        """The relative error of all weight updates combined, in the latest step."""

    def compute_errors(
        self, before: Tensors, expected: Tensors, actual: Tensors, tracked: Array | None = None
    ) -> dict[str, float]:
        """Return the error of each mismatched `actual` tensor, relative to `expected - before`."""
        if tracked is not None and not self._tracked:
            masks = self._pairing.to_torch(tracked)
            self._tracked = {name: np.flatnonzero(mask) for name, mask in masks.items()}
        exceeding = {}
        errors = []
        changes = []
        for name, keras in expected.items():
            torch = actual[name]
            start = before[name]
            if tracked is not None and not is_statistic(name):
                entries = self._tracked[name]
                keras, torch, start = (array.flat[entries] for array in (keras, torch, start))
            error = norm(torch - keras)
            change = norm(keras - start)
            if not is_statistic(name):
                errors.append(error)
                changes.append(change)
            self._peak_changes[name] = max(self._peak_changes[name], change)
            limit = tolerances.UPDATE * change + _PEAK_TOLERANCE * self._peak_changes[name]
            if error <= limit:
                continue
            if not error <= limit + self._get_resolution(name, keras, expected):  # Or it is NaN.
                exceeding[name] = error / change if change else math.inf
        self.last_error = math.hypot(*errors) / (math.hypot(*changes) or 1)
        return exceeding

    def _get_resolution(self, name: str, values: Array, expected: Tensors) -> float:
        if not is_statistic(name):
            return 2 * tolerances.LAST_BIT * norm(values)
        # A mean near zero has the rounding of the values around it.
        variance = expected[name.replace("running_mean", "running_var")]
        size = norm(values) + norm(np.sqrt(np.abs(variance)))
        return (_STATISTICS_TOLERANCE + self._sum_error) * size


class UpdatePredictor:
    """Predicts the port's updates when its optimizer options are known to differ from Keras's.

    Updates are compared with the prediction, so that the known difference masks no later fault.
    """

    def __init__(
        self, keras: KerasModel, update: UpdateProbe, pairing: Pairing, port: TorchPort
    ) -> None:
        self._config = update.config
        self._pairing = pairing
        self._shapes = [weight.shape for weight in keras.weights]
        self._indices = probes.select_tracked_indices(self._shapes)
        self._groups = port.list_parameter_groups()
        size = len(self._indices)
        self._optimizers = [port.create_scratch_optimizer(group, size) for group in self._groups]

    def predict(self, keras: KerasStep, step: TorchStep, trained: set[str]) -> tuple[Array, Array]:
        """Return the expected weights after `step`, and the mask of the predicted entries."""
        assert keras.gradients is not None
        indices = self._indices
        gradients = flatten(clip_gradients(unflatten(keras.gradients, self._shapes), self._config))
        after = keras.before.copy()
        tracked = np.zeros(after.shape, bool)
        tracked[indices] = True
        for group, optimizer, rate in zip(self._groups, self._optimizers, step.rates, strict=False):
            change = optimizer.step(keras.before[indices], gradients[indices], rate)
            marks = {name: np.array(1.0) for name in group.parameters if name in trained}
            in_group = self._pairing.to_keras(marks)[indices] == 1
            after[indices[in_group]] += change[in_group]
        return after, tracked
