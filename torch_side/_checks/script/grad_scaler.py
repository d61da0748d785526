"""Run a script's `GradScaler`, and record its effect on the loss and the gradients in the tape."""

from collections.abc import Callable
from typing import Any

from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from parity.core.patching import patched
from torch_side._checks.script.tape import LossScale
from torch_side._checks.script.tracer import ScriptTracer

_UNGUARDED_UPDATE = (
    "it calls optimizer.step() after GradScaler.unscale_, so a float16 overflow on a GPU would "
    "reach the weights. Call scaler.step(optimizer) instead"
)


class ScalerHooks:
    """Hooks for the methods of `GradScaler`. They are called with the other hooks suspended."""

    def __init__(self, tracer: ScriptTracer) -> None:
        self._tracer = tracer
        self._has_unscaled = False  # Since the last update.
        self._is_update_pending = False  # Within `GradScaler.step`, until the optimizer's step.

    def scale_outputs(self, original: Any, scaler: GradScaler, outputs: Any) -> Any:
        if not scaler.is_enabled():
            return outputs
        replay = LossScale(scaler.get_scale()).scale
        return self._record_call(replay, outputs, lambda: original(scaler, outputs))

    def unscale_gradients(self, original: Any, scaler: GradScaler, optimizer: Optimizer) -> None:
        if scaler.is_enabled():
            replay = LossScale(scaler.get_scale()).unscale_
            self._record_call(replay, optimizer, lambda: original(scaler, optimizer))
            self._has_unscaled = True

    def step_optimizer(
        self, original: Any, scaler: GradScaler, optimizer: Optimizer, *args: Any, **kwargs: Any
    ) -> Any:
        """Run `scaler.step`, and report an update that it skips because of a NaN or an infinity."""
        self._is_update_pending = True
        # A fused optimizer would unscale in its own step, which does not run in the script.
        unfused = patched(optimizer, _step_supports_amp_scaling=False)
        with unfused, self._tracer.switch.enable_hooks():
            result = original(scaler, optimizer, *args, **kwargs)
        if self._is_update_pending:
            self.on_update()
            self._tracer.trace_update(optimizer)
            self._tracer.run.on_update_skip()
            if tape := self._tracer.training.step.tape:
                tape.skips_update = True
        return result

    def on_update(self) -> None:
        """Reject an update of unscaled gradients that bypasses the overflow check of the scaler."""
        if self._has_unscaled and not self._is_update_pending:
            self._tracer.reject_script(_UNGUARDED_UPDATE)
        self._has_unscaled = self._is_update_pending = False

    def _record_call(self, replay: Any, argument: Any, run: Callable[[], Any]) -> Any:
        """Return `run()`, and record it as the call `replay(argument)`."""
        tape = self._tracer.training.step.tape
        if tape is None:
            return run()
        entry = tape.begin_entry("function", replay, (argument,), {})
        result = run()
        tape.end_entry(entry, result)
        return result
