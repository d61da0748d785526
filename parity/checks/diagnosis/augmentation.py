"""Compare augmentations by distribution, since the port cannot use Keras's random numbers."""

import math

import numpy as np

from parity.checks.matching.forward import ModuleRun
from parity.checks.protocols import TorchPort
from parity.core.arrays import Array
from parity.equivalents.descriptions import TorchModule
from parity.protocol import probes
from parity.protocol.batches import Batch
from parity.protocol.torch_records import ForwardObserver, Interrupt, SourceLocation

_FALSE_POSITIVE_RATE = 1e-7
_COMPONENT_COUNT = 3


class _InputSampler(ForwardObserver):
    needs_details = True

    def __init__(self, name: str, indices: Array) -> None:
        self._name = name
        self._indices = indices
        self.rows: list[Array] = []

    def on_module_input(
        self, module: TorchModule, input: Array | None, location: SourceLocation
    ) -> None:
        if module.name == self._name and input is not None:
            self.rows.append(input.take(self._indices))
            raise Interrupt


def sample_port(port: TorchPort, batch: Batch, run: ModuleRun) -> Array:
    """Return the inputs of `run.module` in repeated runs on `batch`, at Keras's sample indices."""
    keras_input = run.calls[0].input
    assert keras_input is not None
    assert run.input is not None
    assert run.input_alignment
    in_keras = np.arange(keras_input.size).reshape(keras_input.shape)
    in_port = np.argsort(run.input_alignment.layout.apply(in_keras, run.input.shape), axis=None)
    indices = in_port[probes.select_augmentation_indices(in_port.size)]
    sampler = _InputSampler(run.module.name, indices)
    restore = port.save_state()
    for _ in range(probes.AUGMENTATION_REPEATS):
        port.forward(batch, sampler)
    restore()
    return np.array(sampler.rows)


def compare_distributions(keras: Array, torch: Array) -> float | None:
    """Return the largest Kolmogorov-Smirnov distance of summary statistics, if significant.

    Each row is one run. Half of the rows select the statistics, and the other half test them.
    """
    if len(torch) != len(keras):
        return 1.0
    half = len(keras) // 2
    keras = keras.astype(float)
    torch = torch.astype(float)
    training = np.concatenate([keras[:half], torch[:half]])
    center = training.mean(0)
    components = np.linalg.svd(training - center, full_matrices=False)[2][:_COMPONENT_COUNT]
    directions = np.array([keras[:half].mean(0) - torch[:half].mean(0), *components])
    var_delta = keras[:half].var(0) - torch[:half].var(0)

    spans = [_compute_span(rows[:half] - center) for rows in (keras, torch)]
    mean_norm = np.linalg.norm(training - center, axis=1).mean()

    def summarize(rows: Array) -> Array:
        deviations = rows - center
        powers = [np.abs(deviations) ** power for power in (1, 2, 4)]
        means = [values.mean(1) for values in (deviations, *powers)]
        # Entries that always change together, such as an image's, keep a row within the span.
        outside = [deviations - deviations @ span.T @ span for span in spans]
        distances = [mean_norm + np.linalg.norm(values, axis=1) for values in outside]
        return np.array([*means, *distances, powers[1] @ var_delta, *(directions @ deviations.T)])

    pairs = list(zip(summarize(keras[half:]), summarize(torch[half:]), strict=True))
    distance = max(_compute_ks_distance(*pair) for pair in pairs)
    threshold = math.sqrt(math.log(2 * len(pairs) / _FALSE_POSITIVE_RATE) / half)
    return distance if distance > threshold else None


def _compute_span(rows: Array) -> Array:
    _, singular_values, directions = np.linalg.svd(rows, full_matrices=False)
    return np.asarray(directions[singular_values > 1e-4 * singular_values[0]])


def _compute_ks_distance(a: Array, b: Array) -> float:
    """Return the Kolmogorov-Smirnov distance of `a` and `b`, ignoring rounding differences."""
    tolerance = 1e-4 * max(np.abs(a).max(), np.abs(b).max())
    a = np.sort(a)
    b = np.sort(b)
    ranks = np.arange(1, len(a) + 1)
    a_is_lower = ranks - np.searchsorted(b, a + tolerance, side="right")
    b_is_lower = ranks - np.searchsorted(a, b + tolerance, side="right")
    return float(max(a_is_lower.max(), b_is_lower.max(), 0) / len(a))
