"""Compare the port's `validate` with Keras's validation, from the same weights."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from parity.checks import tolerances
from parity.checks.lockstep.plan import Perturbation, Plan, Residual
from parity.checks.lockstep.rounding import filter_rounding
from parity.checks.matching.pairing import Pairing
from parity.checks.protocols import TorchPort
from parity.core.arrays import Array, flatten
from parity.core.distances import compute_relative_error
from parity.protocol.batches import Batch
from parity.protocol.keras_records import CallbackSideEffect, KerasRandomOp, KerasValidation
from parity.protocol.torch_records import ForwardObserver, SharedRandomSample, TorchRandomOp
from parity.protocol.trace import Logs

_PERTURBATION = 1e-5
"""The relative perturbation size. It exceeds a step's, as rounding accumulates over all layers."""


def list_shared_metrics(keras: Logs, torch: Logs) -> list[str]:
    return [name for name in keras if name in torch and name.startswith("val_")]


class ValidationPass(ForwardObserver):
    """Injects Keras's random numbers row by row, independently of the port's batch sizes."""

    def __init__(self, plan: Plan, random_ops: Sequence[KerasRandomOp]) -> None:
        self.repairs = plan.validation_repairs
        self.unshared: list[TorchRandomOp] = []
        by_site: dict[str, list[Array]] = defaultdict(list)
        for op in random_ops:
            if op.values is not None:
                by_site[op.site].append(op.values)
        self._remaining = {site: flatten(arrays) for site, arrays in by_site.items()}
        self._row_shapes = {site: arrays[0].shape[1:] for site, arrays in by_site.items()}
        by_location = defaultdict(list)
        for pair in plan.validation_random_ops:
            if pair.site in by_site:
                by_location[pair.torch.location].append(pair)
        self._pairs = {location: itertools.cycle(pairs) for location, pairs in by_location.items()}
        self.needs_random_ops = bool(self._pairs)

    def on_random_op(self, op: TorchRandomOp) -> SharedRandomSample | None:
        shared = self._take_sample(op) if op.location in self._pairs else None
        if shared is None:
            self.unshared.append(op)
        return shared

    def _take_sample(self, op: TorchRandomOp) -> SharedRandomSample | None:
        pair = next(self._pairs[op.location])
        assert pair.site
        size = math.prod(op.shape)
        remaining = self._remaining[pair.site]
        row_shape = self._row_shapes[pair.site]
        if size > len(remaining) or size % math.prod(row_shape):
            return None
        self._remaining[pair.site] = remaining[size:]
        return pair.to_shared_sample(remaining[:size].reshape(-1, *row_shape), op)


@dataclass(frozen=True)
class Validation:
    """One Keras validation, with the weights, batches and port state needed to replay it."""

    keras: KerasValidation
    weights: Array
    batches: Sequence[Batch]
    restore: Callable[[], None]
    epoch: int | None = None
    side_effect: CallbackSideEffect | None = None

    @property
    def when(self) -> dict[str, str]:
        return {"first at": f"epoch {self.epoch}"} if self.epoch else {}


@dataclass(frozen=True)
class ValidationComparator:
    _port: TorchPort
    _pairing: Pairing
    _plan: Plan
    _loss_floor: float

    def create_observer(self, keras: KerasValidation) -> ValidationPass:
        return ValidationPass(self._plan, keras.draws)

    def replay(
        self,
        validation: Validation,
        batches: Sequence[Batch],
        observer: ForwardObserver,
        training: bool | None = None,
        perturbation: Perturbation | None = None,
    ) -> Logs:
        validation.restore()
        weights = perturbation(validation.weights) if perturbation else validation.weights
        self._port.write_tensors(self._pairing.convert_weights(weights))
        if training is not None:
            self._port.set_training(training)
        observer.last_bit = perturbation.sign if perturbation else 0
        return self._port.validate(batches, observer)

    def is_close(self, name: str, keras: float, torch: float) -> bool:
        return compute_relative_error(keras, torch, self._get_floor(name)) <= tolerances.VALIDATION

    def list_differing(self, keras: Logs, torch: Logs) -> list[str]:
        shared = list_shared_metrics(keras, torch)
        return [name for name in shared if not self.is_close(name, keras[name], torch[name])]

    def list_significant(
        self, validation: Validation, actual: Logs, training: bool | None = None
    ) -> list[str]:
        """Return the metrics in `actual` that differ beyond rounding, which can flip an argmax."""
        keras = validation.keras.logs
        names = self.list_differing(keras, actual)

        def compute_residuals(logs: Logs) -> Iterator[tuple[str, Residual]]:
            for name in names:
                if name in logs:
                    scale = max(abs(keras[name]), self._get_floor(name))
                    difference = np.array([logs[name] - keras[name]])
                    yield name, Residual(difference, tolerances.VALIDATION * scale, scale)

        def rerun(perturbation: Perturbation | None) -> dict[str, Residual]:
            observer = self.create_observer(validation.keras)
            logs = self.replay(validation, validation.batches, observer, training, perturbation)
            return dict(compute_residuals(logs))

        return list(filter_rounding(dict(compute_residuals(actual)), rerun, _PERTURBATION))

    def _get_floor(self, name: str) -> float:
        return self._loss_floor if name.endswith("loss") else 0.0
