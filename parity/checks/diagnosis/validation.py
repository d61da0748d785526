"""Diagnose the model's mode and the batch averaging in validation, for functions and scripts."""

from collections.abc import Mapping, Sequence

import numpy as np

from parity.checks import causes, tolerances
from parity.checks.context import CheckContext
from parity.checks.findings import Cause, Finding
from parity.checks.lockstep.plan import Plan
from parity.checks.lockstep.validation import ValidationPass
from parity.checks.matching.random_ops import find_recurrent_sites
from parity.core.arrays import Array
from parity.core.distances import compute_relative_error, norm
from parity.equivalents.descriptions import TorchModule
from parity.protocol.keras_records import KerasRandomOp, KerasValidation
from parity.protocol.torch_records import SharedRandomSample, SourceLocation, TorchRandomOp


class TrainingModeRecorder(ValidationPass):
    """An observer of training-mode behaviour: random ops that Keras lacks, and batch statistics."""

    needs_details = True

    def __init__(self, plan: Plan, random_ops: Sequence[KerasRandomOp] = ()) -> None:
        super().__init__(plan, random_ops)
        self.needs_random_ops = True
        self.active: dict[str, SourceLocation] = {}

    def on_module_input(
        self, module: TorchModule, input: Array | None, location: SourceLocation
    ) -> None:
        if "running_mean" in module.shapes and module.options["training"]:
            self.active[module.name or "model"] = location

    def on_random_op(self, op: TorchRandomOp) -> SharedRandomSample | None:
        shared = super().on_random_op(op)
        if shared is None:
            name = op.location.module or f"{op.function} at {op.location.label}"
            self.active[name] = op.location
        return shared

    def describe_active(self) -> str:
        return "; ".join(list(self.active)[:3])

    def report_missing_eval(
        self, when: Mapping[str, str], location: SourceLocation | None = None
    ) -> Finding:
        evidence = {**when, "still training": self.describe_active()}
        return causes.MISSING_EVAL.report(evidence, location)

    def report_active_in_eval_mode(self, when: Mapping[str, str], keras_is_random: bool) -> Finding:
        cause = causes.RANDOMNESS if self.unshared and keras_is_random else causes.ALWAYS_TRAINING
        evidence = {**when, "still training": self.describe_active()}
        return cause.report(evidence, next(iter(self.active.values())))


def compute_faulty_averages(batch_means: Sequence[float] | Array) -> dict[Cause, float]:
    """Return the result of each known faulty way to average `batch_means`."""
    return {
        causes.MEAN_OF_BATCH_MEANS: float(np.mean(batch_means)),
        causes.LAST_BATCH_ONLY: float(batch_means[-1]),
    }


def is_same_average(first: float, second: float) -> bool:
    return compute_relative_error(first, second) <= tolerances.PORT_AVERAGE


def compute_penalty(context: CheckContext, flat: Array) -> float:
    """Return the sum of Keras's L1 and L2 terms at the weights `flat`."""
    weights = context.split_weights(flat)
    penalty = 0.0
    for regularizer in context.keras.loss.regularizers:
        if regularizer.weight is not None:
            values = weights[regularizer.weight]
            penalty += regularizer.l1 * float(np.abs(values).sum())
            penalty += regularizer.l2 * norm(values) ** 2
    return penalty


def is_keras_random(context: CheckContext, keras: KerasValidation) -> bool:
    """Return whether Keras's validation uses random numbers."""
    unused = find_recurrent_sites(context.replayer.step)
    return any(op.site not in unused for op in keras.draws)
