"""The first step's pairing as lookup tables, so that later steps need no search."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from parity.checks.matching.forward import ForwardComparison
from parity.checks.matching.layouts import Layout
from parity.checks.matching.random_ops import RandomOpPair, find_recurrent_sites
from parity.core.arrays import Array
from parity.core.distances import norm
from parity.equivalents.descriptions import TorchModule
from parity.protocol import torch_records
from parity.protocol.keras_records import KerasStep
from parity.protocol.torch_records import ForwardObserver, Repairs, SharedRandomSample

_MIN_SCALE = 0.1
"""The minimum error scale, as a fraction of an output's initial RMS. In a smaller output, the
rounding error of the inputs dominates."""


class Target(NamedTuple):
    """The index and layout of the Keras call that corresponds to one call of a torch module."""

    call_index: int
    layout: Layout
    tolerance: float = math.inf
    min_rms: float = 0.0


@dataclass(frozen=True)
class Plan:
    """The Keras values that are injected into the port in each step."""

    outputs: Mapping[tuple[str, int], Target]
    """The output targets, keyed by module name and the module's 0-based call index in the step."""
    inputs: Mapping[str, Target]
    """The input target of the module that receives Keras's augmented batch, by module name."""
    random_ops: list[RandomOpPair]
    validation_random_ops: list[RandomOpPair]
    repairs: Repairs

    @property
    def validation_repairs(self) -> Repairs:
        """`repairs` without the `training` attribute, whose repair does not apply to validation."""
        attributes = {}
        for module, repaired in self.repairs.attributes.items():
            attributes[module] = {key: repaired[key] for key in repaired if key != "training"}
        return replace(self.repairs, attributes=attributes)


def build_plan(comparison: ForwardComparison) -> Plan:
    """Build a `Plan` from `comparison`. Mismatched modules get Keras's values without a check."""
    step = comparison.step
    indices = {call: index for index, call in enumerate(step.calls)}
    outputs = {}
    inputs = {}
    for run in comparison.runs:
        if run.is_replaced and run.alignment and run.output is not None:
            tolerance = run.alignment.tolerance if run.matches else math.inf
            rms = _MIN_SCALE * norm(run.output) / math.sqrt(run.output.size or 1)
            target = Target(indices[run.calls[-1]], run.alignment.layout, tolerance, rms)
            outputs[run.module.name, run.use] = target
        if run.module.name == comparison.setup.augmented and run.input_alignment and not run.use:
            inputs[run.module.name] = Target(indices[run.calls[0]], run.input_alignment.layout)
    unused = find_recurrent_sites(step)
    random_ops = comparison.random_ops.pairs
    shared = [pair for pair in random_ops if pair.site and pair.site not in unused]
    return Plan(outputs, inputs, random_ops, shared, comparison.setup.repairs)


class Residual(NamedTuple):
    """The port's value minus Keras's value, with its tolerance `limit` and reference `scale`."""

    difference: Array
    limit: float
    """The largest norm of `difference` that counts as rounding without further measurement."""
    scale: float

    @property
    def relative_error(self) -> float:
        return norm(self.difference) / self.scale if self.scale else math.inf


class Perturbation:
    """Perturbs the last few bits of an array. Negating `sign` negates each perturbation."""

    def __init__(self, seed: int, sign: int, size: float) -> None:
        self.sign = sign
        self._size = size
        self._random = np.random.default_rng(seed)

    def __call__(self, array: Array) -> Array:
        noise = self.sign * self._random.uniform(-1, 1, array.shape)
        # The tiny term moves an exact zero to one side of a kink, such as ReLU's.
        return np.asarray(array * (1 + self._size * noise) + 1e-20 * noise, array.dtype)


class PlannedPass(ForwardObserver):
    """Injects Keras's random numbers and layer outputs, and records the port's residuals."""

    def __init__(
        self,
        plan: Plan,
        step: KerasStep,
        required: frozenset[str] = frozenset(),
        perturbation: Perturbation | None = None,
    ) -> None:
        """Create a pass that records residuals above tolerance, and those of `required` modules."""
        self.repairs = plan.repairs
        self.needs_random_ops = bool(plan.random_ops)
        self.needs_details = bool(plan.inputs)
        self.last_bit = perturbation.sign if perturbation else 0
        self.residuals: dict[str, Residual] = {}
        self._plan = plan
        self._step = step
        self._required = required
        self._perturbation = perturbation
        self._uses: Counter[str] = Counter()
        self._random_ops = iter(plan.random_ops)
        self._values = {op.site: op.values for op in step.draws}

    def on_module_input(
        self, module: TorchModule, input: Array | None, location: torch_records.SourceLocation
    ) -> Array | None:
        target = self._plan.inputs.get(module.name)
        if target is None or input is None or self._uses[module.name]:
            return None
        keras = self._step.calls[target.call_index].input
        if keras is None or keras.size != input.size:
            return None
        return target.layout.apply(keras, input.shape)

    def on_module_output(self, module: TorchModule, outputs: list[Array]) -> Array | None:
        use = self._uses[module.name]
        self._uses[module.name] += 1
        target = self._plan.outputs.get((module.name, use))
        if target is None or target.call_index >= len(self._step.calls):
            return None
        torch = outputs[0]
        keras = self._step.calls[target.call_index].output
        if keras is None or keras.size != torch.size:
            return None
        keras = np.ascontiguousarray(target.layout.apply(keras, torch.shape))
        if target.tolerance < math.inf:
            scale = max(norm(keras), target.min_rms * math.sqrt(torch.size))
            residual = Residual(torch - keras, target.tolerance * scale, scale)
            name = f"{module.name}, use {use + 1}" if use else module.name
            if name in self._required or not norm(residual.difference) <= residual.limit:
                self.residuals[name] = residual
        return self._perturbation(keras) if self._perturbation else keras

    def on_random_op(self, op: torch_records.TorchRandomOp) -> SharedRandomSample | None:
        pair = next(self._random_ops, None)
        if pair is None or pair.torch.function != op.function:
            return None
        return pair.to_shared_sample(self._values.get(pair.site or ""), op)
