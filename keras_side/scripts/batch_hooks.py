"""Run the callbacks' batch hooks in every simulated step, or report that they were skipped."""

import math
from typing import Any

from keras_side.scripts.simulation import KerasSimulator
from parity.core.arrays import Array
from parity.protocol import messages
from parity.protocol.keras_records import ReferenceLimit

_MAX_STEPS = 10_000
"""The number of simulated steps, in all curves, up to which hooks run without `--full`."""


class BatchHookSimulator(KerasSimulator):
    """Runs batch hooks in all epochs, since a hook with no effect in epoch 1 may have one later."""

    _forces_hooks = False
    _has_skipped_hooks = False

    def simulate_all(self, request: messages.Simulate) -> messages.Simulations:
        histories = request.histories
        update_count = request.updates_per_epoch
        # The effect of `TerminateOnNaN` does not depend on the step.
        names = [
            name for name in dict.fromkeys(self._callbacks.by_batch) if name != "TerminateOnNaN"
        ]
        is_short = update_count * sum(map(len, histories)) <= _MAX_STEPS
        self._forces_hooks = bool(names) and (is_short or math.isinf(request.budget))
        runs = [self.simulate(history, update_count, request.budget) for history in histories]
        pairs = zip(runs, histories, strict=True)
        is_truncated = any(run.epochs < len(history) and not run.stopped for run, history in pairs)
        if names and (self._has_skipped_hooks or is_truncated):
            return messages.Simulations(runs, [ReferenceLimit("batch-hooks", ", ".join(names))])
        return messages.Simulations(runs)

    def _run_batch_hooks(self, *args: Any, **options: Any) -> Array:
        self._runs_batch_hooks |= self._forces_hooks
        self._has_skipped_hooks |= not self._runs_batch_hooks
        return super()._run_batch_hooks(*args, **options)
