"""Compare the layer outputs, loss and gradients of one step of the port with Keras's.

The optimizer then receives Keras's gradients instead of the port's. Its state therefore stays equal
to that of Keras's optimizer, and each update is tested in isolation.
"""

import copy
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from parity.checks import tolerances
from parity.checks.findings import StageName
from parity.checks.lockstep.plan import Perturbation, Plan, PlannedPass, Residual
from parity.checks.lockstep.rounding import BiasRoundingEstimator, filter_rounding
from parity.checks.lockstep.sparse_rows import RowTracker
from parity.checks.matching.pairing import Pairing
from parity.checks.matching.replayer import StepReplayer
from parity.core.distances import compute_relative_error, norm
from parity.equivalents.layers import normalization
from parity.protocol.batches import Batch
from parity.protocol.keras_records import KerasStep
from parity.protocol.torch_records import ForwardObserver, StepOverrides, Tensors, TorchStep

STEP_STAGES: tuple[StageName, ...] = ("forward", "loss", "gradients")

Key = tuple[str, str]
"""The key of a residual: a stage name, and a module or tensor name."""

_PERTURBATION = 2e-6
_VANISHING_BIAS = 1e-2
"""The fraction of the kernel's gradient below which a bias gradient is only rounding error. Before
a batch normalization, the bias gradient is a long sum that cancels to zero."""
# Other sums cancel too, so each gradient is also measured against larger ones.
_MODEL_TOLERANCE = 1e-5
_PEAK_TOLERANCE = 1e-7


@dataclass
class StepResult:
    batch: Batch
    keras: KerasStep
    torch: TorchStep
    expected_gradients: Tensors
    residuals: dict[Key, Residual] = field(default_factory=dict)
    """The residuals that exceed their tolerance."""
    errors: dict[str, float] = field(default_factory=dict)
    """The relative error of the loss and of all gradients combined, keyed by stage."""

    def get_residuals(self, stage: str) -> dict[str, Residual]:
        return {name: value for (kind, name), value in self.residuals.items() if kind == stage}

    def free_equal_gradients(self) -> None:
        """Free the gradient arrays (twice the model's size) if all match. Keep the port's keys."""
        if not self.get_residuals("gradients"):
            self.torch.gradients = dict.fromkeys(self.torch.gradients, np.empty(0))
            self.expected_gradients = {}


class StepComparator:
    def __init__(
        self, replayer: StepReplayer, pairing: Pairing, plan: Plan, accumulation: int
    ) -> None:
        self.gradient_scale = 1.0
        """The port's gradients as a multiple of Keras's. The port's optimizer may compensate."""
        self.loss_scale = 1.0
        """The loss that the port returns, as a multiple of Keras's."""
        self.stages = frozenset(STEP_STAGES)
        self.rows = RowTracker(replayer.keras, pairing)
        self._zeroed: Collection[str] = ()
        self._replayer = replayer
        self._port = replayer.port
        self._pairing = pairing
        self._plan = plan
        self._accumulation = accumulation
        weights = replayer.keras.weights
        self.trained = {
            name
            for name, indices in pairing.get_weight_indices().items()
            if any(weights[index].is_trained for index in indices)
        }
        self._sum_error = max(map(normalization.estimate_summation_error, replayer.step.calls))
        self._peak_gradient = 0.0

    def restrict(self, stages: Iterable[StageName], zeroed: Collection[str]) -> "StepComparator":
        """Return a copy that compares only `stages`, and zeroes the `zeroed` tensors' gradients."""
        restricted = copy.copy(self)
        restricted.stages = frozenset(stages)
        restricted._zeroed = zeroed
        return restricted

    def calibrate_scales(self) -> StepResult:
        """Measure `loss_scale` and `gradient_scale` on the first step, and compare that step."""
        replayer = self._replayer
        keras = replayer.step
        replayer.prepare(self._pairing)
        result = self.compare_step(replayer.batch, keras, {})
        step = result.torch
        if keras.loss is None or keras.gradients is None:
            return result
        fraction = 1 / self._accumulation
        unscaled_error = compute_relative_error(step.loss, keras.loss)
        if compute_relative_error(step.loss, keras.loss * fraction) < unscaled_error / 10:
            self.loss_scale = fraction
        factor = find_common_factor(step.gradients, result.expected_gradients)
        loss = step.loss / self.loss_scale
        loss_error = compute_relative_error(loss, keras.loss, replayer.loss_floor)
        if factor is None or loss_error > tolerances.LOSS:
            factor = self.loss_scale
            if step.backward_value and step.loss and math.isfinite(step.backward_value / step.loss):
                factor *= step.backward_value / step.loss
        for typical in (1.0, fraction):
            if math.isclose(factor, typical, rel_tol=tolerances.GRADIENT + self._sum_error):
                factor = typical
        self.gradient_scale = factor
        result.residuals = {
            ("forward", name): value for name, value in result.get_residuals("forward").items()
        }
        result.residuals |= self._find_residuals(result, frozenset())
        return result

    def compare_step(
        self,
        batch: Batch,
        keras: KerasStep,
        weights: Tensors,
        rates: Callable[[list[float]], list[float]] | None = None,
        required: frozenset[Key] = frozenset(),
        perturbation: Perturbation | None = None,
    ) -> StepResult:
        """Run `batch` from `weights` (empty if already loaded), and compare with step `keras`."""
        if perturbation:
            weights = {name: perturbation(value) for name, value in weights.items()}
        self._port.write_tensors(weights)
        expected = {} if keras.gradients is None else self._pairing.to_torch(keras.gradients)
        rows = functools.partial(self.rows.replace_rows, keras, self.gradient_scale)
        overrides = StepOverrides(lambda _: self.scale_gradients(expected), rates, rows=rows)
        if not keras.calls:  # A recording has this step's update, and nothing else.
            step = self._port.step(batch, ForwardObserver(), overrides)
            self.rows.record_step(keras, step)
            return StepResult(batch, keras, step, expected)
        modules = frozenset(name for stage, name in required if stage == "forward")
        observer = PlannedPass(self._plan, keras, modules, perturbation)
        result = StepResult(batch, keras, self._port.step(batch, observer, overrides), expected)
        self.rows.record_step(keras, result.torch)
        if "forward" in self.stages:
            result.residuals = {
                ("forward", name): value for name, value in observer.residuals.items()
            }
        result.residuals |= self._find_residuals(result, required)
        return result

    def scale_gradients(self, gradients: Tensors) -> Tensors:
        scale = self.gradient_scale
        scaled = {}
        for name, gradient in gradients.items():
            if name in self._zeroed:
                scaled[name] = np.zeros_like(gradient)
            elif name in self.trained:
                scaled[name] = gradient if scale == 1 else gradient * scale
        return scaled

    def drop_rounding(self, result: StepResult, restore: Callable[[], None]) -> None:
        """Remove from `result` the residuals that last-bit changes to the port's values explain.

        Such a change can cross a non-differentiable point, or alter a probability close to 1.
        """
        if result.residuals:
            result.residuals = _filter_cancellation(result)
        if not result.residuals:
            return
        keras = result.keras
        batch = result.batch
        weights = self._pairing.convert_weights(keras.before)
        required = frozenset(result.residuals)

        def rerun(perturbation: Perturbation | None) -> dict[Key, Residual]:
            restore()
            return self.compare_step(batch, keras, weights, None, required, perturbation).residuals

        result.residuals = filter_rounding(result.residuals, rerun, _PERTURBATION)
        if any(name.endswith("bias") for name in result.get_residuals("gradients")):
            restore()
            self._port.write_tensors(weights)
            estimator = BiasRoundingEstimator(self._plan, keras)
            self._port.step(batch, estimator)
            for name, residual in result.get_residuals("gradients").items():
                limit = residual.limit + estimator.bounds[name] / self.gradient_scale
                if norm(residual.difference) <= limit:
                    del result.residuals["gradients", name]
        restore()

    def _find_residuals(self, result: StepResult, required: frozenset[Key]) -> dict[Key, Residual]:
        keras = result.keras
        step = result.torch
        expected = result.expected_gradients
        of_loss: dict[Key, Residual] = {}
        if keras.loss is None:
            return of_loss
        if "loss" in self.stages:
            scale = max(abs(keras.loss), self._replayer.loss_floor)
            difference = np.array([step.loss / self.loss_scale - keras.loss])
            of_loss["loss", "loss"] = Residual(difference, tolerances.LOSS * scale, scale)
        residuals: Iterable[tuple[Key, Residual]] = of_loss.items()
        if "gradients" in self.stages and expected:
            of_gradients = self._compare_gradients(keras.loss, step.gradients, expected)
            residuals = itertools.chain(residuals, of_gradients)
        exceeding = {}
        norms: dict[str, list[tuple[float, float]]] = defaultdict(list)
        for key, residual in residuals:
            size = norm(residual.difference)
            norms[key[0]].append((size, residual.scale))
            if key in required or not size <= residual.limit:
                exceeding[key] = residual
        for stage, pairs in norms.items():
            sizes, scales = zip(*pairs, strict=True)
            result.errors[stage] = math.hypot(*sizes) / (math.hypot(*scales) or 1)
        return exceeding

    def _compare_gradients(
        self, loss: float, computed: Tensors, expected: Tensors
    ) -> Iterator[tuple[Key, Residual]]:
        norms = {name: norm(expected[name]) for name in self.trained}
        module_norms: dict[str, float] = defaultdict(float)
        for name, size in norms.items():
            module = name.rpartition(".")[0]
            module_norms[module] = max(module_norms[module], size)
        model_norm = max(norms.values(), default=0.0)
        self._peak_gradient = max(self._peak_gradient, model_norm)
        floor = _MODEL_TOLERANCE * model_norm + _PEAK_TOLERANCE * self._peak_gradient
        tolerance = tolerances.GRADIENT + self._sum_error
        if self._replayer.takes_logarithms:  # Its gradient is a probability less 1, which cancels.
            tolerance += 4 * tolerances.LAST_BIT / max(abs(loss), tolerances.LAST_BIT)

        # A tensor that gets no gradient at all does not move, which the update stage reports.
        for name in computed:
            if name not in self.trained:
                continue
            gradient = computed[name]
            if self.gradient_scale != 1:
                gradient = gradient / self.gradient_scale
            limit = tolerance * norms[name] + floor
            if name.endswith("bias") and self._sum_error:
                vanishing = _VANISHING_BIAS * module_norms[name.rpartition(".")[0]]
                if norms[name] < vanishing:
                    limit += vanishing
            yield ("gradients", name), Residual(gradient - expected[name], limit, norms[name])


def _filter_cancellation(result: StepResult) -> dict[Key, Residual]:
    """Return `result.residuals` except those explained by Keras's batch norm cancellation error."""
    error = sum(map(normalization.estimate_cancellation_error, result.keras.calls))
    if error < tolerances.LAYER_OUTPUT:
        return result.residuals
    model_norm = max(map(norm, result.expected_gradients.values()), default=0.0)
    remaining = {}
    for key, residual in result.residuals.items():
        sizes = {"forward": math.sqrt(residual.difference.size), "gradients": model_norm}
        size = max(sizes.get(key[0], 0.0), residual.scale)
        if not norm(residual.difference) <= residual.limit + 2 * error * size:
            remaining[key] = residual
    return remaining


def find_common_factor(actual: Tensors, expected: Tensors) -> float | None:
    """Return the positive factor that scales every tensor in `expected` to `actual`, or `None`."""
    names = [name for name in actual if name in expected and expected[name].any()]
    size = sum(norm(expected[name]) ** 2 for name in names)
    if not size or not math.isfinite(size):
        return None
    factor = sum(float(np.sum(actual[name] * expected[name], dtype=float)) for name in names) / size
    if not 0 < factor < math.inf:
        return None
    residual = sum(norm(actual[name] / factor - expected[name]) ** 2 for name in names)
    return factor if math.sqrt(residual / size) <= 10 * tolerances.GRADIENT else None
