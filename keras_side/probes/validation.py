"""Run the model's `test_step`, and record its random ops."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from keras_side.library import tf
from keras_side.probes.adapters import pack_batch
from keras_side.probes.layers import Leaf
from keras_side.probes.tracing import Trace
from parity.core.arrays import Array
from parity.core.patching import patched
from parity.protocol.keras_records import KerasRandomOp
from parity.protocol.trace import Logs


def select_scalar_logs(logs: Mapping[str, Any], prefix: str = "") -> Logs:
    """Return the numeric scalars of `logs`, with `prefix` before each name."""
    arrays = {name: np.asarray(value) for name, value in logs.items()}
    return {
        prefix + name: float(array)
        for name, array in arrays.items()
        if array.ndim == 0 and array.dtype.kind in "fiu"
    }


class ValidationRandomOps:
    """Records the random ops of validation, in which a layer's `call` may also sample."""

    def __init__(self, model: Any, leaves: Sequence[Leaf]) -> None:
        self._model = model
        self._leaves = leaves
        self._random_ops: list[KerasRandomOp] = []

    def install_hooks(self) -> AbstractContextManager[None]:
        original_step = self._model.test_step

        def test_step(data: Any) -> Any:
            trace = Trace(self._model, self._leaves)
            with trace.install_hooks():
                logs = original_step(pack_batch(data))
            random_tensors = trace.random_tensors

            def record_values(*values: Array) -> None:
                arrays = dict(zip(random_tensors, map(np.array, values), strict=True))
                self._random_ops += trace.resolve_random_ops(arrays)

            if random_tensors:
                tf.numpy_function(record_values, list(random_tensors.values()), [])
            return logs

        return patched(self._model, test_step=test_step)

    def pop_all(self) -> list[KerasRandomOp]:
        random_ops = self._random_ops
        self._random_ops = []
        return random_ops
