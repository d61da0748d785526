"""Run the script's schedule, early stopping and weight restoration on a synthetic curve."""

import math
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from typing import Any, NoReturn

import numpy as np
from torch import Tensor, nn

from parity.core.import_hooks import call_on_import
from parity.core.patching import stub_calls
from parity.protocol.channel import Channel
from parity.protocol.scripts import UnsupportedScriptError
from parity.protocol.simulations import (
    SHORT_EVALUATION_BATCHES,
    SimulationRequest,
    TorchSimulation,
    UncomparedStep,
    has_nan,
)
from parity.protocol.torch_records import SourceLocation
from parity.runner.script import get_current_location, is_deliberate_error
from torch_side._checks.port.calls import ModuleCall
from torch_side._checks.port.containers import iterate_tensors
from torch_side._checks.script.run import extract_batches
from torch_side._checks.script.stamps import WeightStamps, read_tensor_epochs
from torch_side._checks.script.stubbed import StubbedRun
from torch_side._checks.script.tape import Tape, compute_signature, extract_features, hash_tensor
from torch_side._checks.script.training import Phase, Training
from torch_side._checks.script.weight_usage import WeightUsage

_MAX_BATCH_BYTES = 100_000_000


class SimulationRun(StubbedRun):
    def __init__(self, training: Training, channel: Channel, request: SimulationRequest) -> None:
        super().__init__(training, channel)
        self.max_epoch_steps = request.steps
        self.max_pass_batches = SHORT_EVALUATION_BATCHES if request.shortens_validation else None
        # Each worker costs a fork per epoch, and the first one loads the batch that is recorded.
        self.max_loader_workers = 1 if request.records_batches else 0
        self._request = request
        self._result = TorchSimulation(
            conditions=training.conditions, is_shortened=request.steps is not None
        )
        training.forced_branch = request.forced_branch
        self._rates: list[list[float]] = []
        self._decisions: dict[SourceLocation, bool] = {}
        self._schedulers: dict[Any, None] = {}
        self._signatures = set(request.compared_steps.signatures)
        self._step_count = 0
        self._total_step_count = 0
        self._is_nan_epoch = False
        self._skips_updates = False
        self._stamps = WeightStamps(training.trained)
        self._usage = WeightUsage(training, self._stamps, self._result)
        self._byte_count = 0
        self._optimizer_digest: Hashable = None
        self._max_call_count = 0  # The model calls before a backward pass.
        call_on_import("matplotlib.figure", _disable_rendering)

    @property
    def records_step(self) -> bool:
        return self._request.is_detailed or not self._rates  # Up to an epoch's first update.

    def on_training_begin(self) -> None:
        self._set_overrides()

    def on_epoch_begin(self) -> None:
        self._end_epoch()
        if self._result.epochs == len(self._request.history):
            self._finish_simulation("went on")
        if self._optimizer_digest not in (None, digest := self._hash_optimizer_state()):
            self._optimizer_digest = digest
            self._record_uncompared_step(None)
        epochs = self._stamps.read_epochs(self.training.trained.model)
        self._result.initial_weight_epochs.append(epochs[0] if epochs else None)
        self._usage.begin_epoch()
        self._set_overrides()
        if self._is_nan_epoch:  # The weights are NaN even if the script stops before an update.
            self._stamps.write_epoch(self.training.epoch)
            _write_nan(p for p in self.training.trained.parameters if p.requires_grad)

    def on_training_end(self) -> None:
        if self._is_nan_epoch:  # A guard may leave the loops before the backward pass.
            self.training.step.lacks_backward = False
            self.training.step.phase = Phase.BETWEEN_EPOCHS
        self._is_nan_epoch = False
        self._usage.end_training()

    def run_forward(self, call: ModuleCall) -> Any:
        step = self.training.step
        is_in_step = self._is_nan_epoch and step.phase is Phase.FORWARD
        if is_in_step and step.tape and len(step.tape.calls) >= self._max_call_count:
            self.reject_script(UnsupportedScriptError("it skips a step with a NaN loss"))
        output = super().run_forward(call)
        for tensor in iterate_tensors(output) if self._is_nan_epoch else ():
            if tensor.is_floating_point():
                tensor.data.fill_(math.nan)
        return output

    def run_backward(self, original: Callable[[], Any]) -> None:
        if tape := self.training.step.tape:
            self._max_call_count = max(self._max_call_count, len(tape.calls))
        self._check_gradients("backward")
        super().run_backward(original)
        if self._is_nan_epoch:
            _write_nan(self._stub.gradients.values())
        elif not self.training.epoch % 2:  # A condition on the gradients must see them vary.
            for gradient in self._stub.gradients.values():
                gradient.numpy().flat[0] *= 2

    def reject_script(self, error: UnsupportedScriptError) -> NoReturn:
        """Send `error`. In a NaN epoch, where a guard may skip steps, end as "raised" instead."""
        if not self._is_nan_epoch:
            super().reject_script(error)
        self._end_epoch()
        self._result.error = error.reason
        self._finish_simulation("raised")

    def on_update(self) -> None:
        self._check_gradients("update")
        if self._request.is_detailed and self._optimizer_digest is None:
            self._create_optimizer_state()
        if not self._rates:
            self._stamps.write_epoch(self.training.epoch)
        self._rates.append(self.get_rates())
        self._schedulers.clear()

    def on_update_skip(self) -> None:
        self._skips_updates = self._is_nan_epoch  # The epoch's rates then have no effect.

    def on_scheduler_step(self, scheduler: Any) -> None:
        self._schedulers[scheduler] = None

    def on_step_end(self, tape: Tape | None, ends_epoch: bool) -> None:
        self._step_count += 1
        if tape and self._result.uncompared_step is None:
            self._check_signature(tape)
        records_first = self._request.records_batches and self._step_count == 1
        if tape and (records_first or self._request.is_detailed):
            self._record_batch(tape)
        self._total_step_count += 1
        if self._total_step_count > self._request.max_steps:
            self._finish_simulation("over budget")
        if not ends_epoch:
            self._decisions.clear()
            return
        if self.training.loops.batch_loop_ended_epoch:
            self._decisions.clear()
            self._stamps.write_epoch(self.training.epoch)  # A weight constraint may erase them.
        for _ in range(self._request.skipped_updates):
            self._rates.append(self.get_rates())
            for scheduler in self._schedulers:
                scheduler.step()

    def on_comparison(self, location: SourceLocation, outcome: bool) -> None:
        self._decisions.setdefault(location, outcome)

    def on_late_call(self, module: nn.Module) -> None:
        self._usage.record_call(module)

    def on_load(self, module: nn.Module) -> None:
        self._usage.record_load(module)

    def on_state_dict(self, module: nn.Module) -> None:
        self._usage.record_state_dict(module)

    def on_module_copy(self, module: nn.Module) -> None:
        self._usage.record_copy(module)

    def on_save(self, content: Any, file: Any) -> None:
        self._usage.record_save(content, file)

    def on_file_copy(self, source: Any, target: Any) -> None:
        self._usage.record_file_copy(source, target)

    def on_later_training(self, parameters: Iterable[Tensor]) -> NoReturn:
        self._end_epoch()
        self._result.next_training = get_current_location()
        self._result.continued_epochs = read_tensor_epochs(parameters, self._result.epochs)
        self._usage.finish(is_followed=True)
        self._finish_simulation("ended")

    def on_script_end(self, error: BaseException | None) -> NoReturn:
        self._end_epoch()
        self._usage.finish(is_followed=False)
        result = self._result
        if error:
            result.error = f"{type(error).__name__}: {error}"
            result.is_error_late = self.training.is_late_error(error)
            result.is_error_deliberate = is_deliberate_error(error)
        self._finish_simulation("raised" if error else "ended")

    def _finish_simulation(self, end: Any) -> NoReturn:
        self._result.end = end
        self._result.has_trainer = self.training.loops.has_trainer
        if self._request.is_detailed:
            for (module, *key), output in self._stub.outputs.items():
                digests = tuple(map(hash_tensor, iterate_tensors(output)))
                self._result.output_digests.setdefault((type(module).__name__, *key), digests)
        self.send_result(self._result)

    def _set_overrides(self) -> None:
        logs = self._request.history[self._result.epochs]
        self._is_nan_epoch = has_nan(logs)
        self.training.numbers.set_overrides(self._request.overrides, logs)

    def _end_epoch(self) -> None:
        result = self._result
        result.epochs += 1
        result.rates.append(np.array([] if self._skips_updates else self._rates))
        self._skips_updates = False
        result.decisions.append(self._decisions)
        if self.training.evaluations.passes:
            result.validated_epochs.append(result.epochs)
        self.training.numbers.take_numbers()
        for metric, value in self.training.numbers.computed_metrics.items():
            result.computed_metrics[result.epochs, metric] = value
        self._rates = []
        self._decisions = {}
        self._step_count = 0

    def _record_batch(self, tape: Tape) -> None:
        """Record the batch of `tape`. Above `_MAX_BATCH_BYTES`, replace the latest epoch's."""
        batches = self._result.batches
        if self._byte_count > _MAX_BATCH_BYTES:
            batches.popitem()
        batch = extract_batches(tape)[0]
        batches.setdefault(self.training.epoch, []).append(batch)
        self._byte_count += sum(array.nbytes for array in batch.inputs)

    def _check_signature(self, tape: Tape) -> None:
        """Set `uncompared_step` if no lockstep step had the signature of `tape`."""
        features = extract_features(tape, self.training.trained.model)
        signature = compute_signature(features, self._request.compared_steps.batch_keys)
        # The lockstep starts with the steps up to the first update, but without stubs.
        if self.training.epoch == 1 and len(self._rates) == bool(tape.groups):
            self._signatures.add(signature)
        elif signature not in self._signatures:
            nearest = min(self._signatures, key=lambda known: len(known ^ signature))
            changed = {key for key, _ in signature - nearest}
            # An inserted call shifts all later ones, so the first change is the cause.
            locations = (feature.location for key, feature in features.items() if key in changed)
            self._record_uncompared_step(next(locations, None))

    def _check_gradients(self, event: str) -> None:
        """Set `uncompared_step` if the script clears other gradients than in its first epochs."""
        if not self._request.is_detailed or self.training.has_ended:
            return
        gradients = (parameter.grad for parameter in self.training.trained.parameters)
        state = event, sum(bool(g.flatten()[:1].any()) for g in gradients if g is not None)
        if self.training.epoch <= 2:  # No plateau can precede these.
            self._result.gradient_states.add(state)
        elif state not in self._result.gradient_states:
            self._record_uncompared_step(get_current_location())

    def _record_uncompared_step(self, location: SourceLocation | None) -> None:
        step = UncomparedStep(self.training.epoch, location)
        self._result.uncompared_step = self._result.uncompared_step or step

    def _create_optimizer_state(self) -> None:
        """Run one real update, so that a script that resets the optimizer has state to reset."""
        assert self.training.trained.optimizer
        with suppress(RuntimeError):  # `SparseAdam` rejects the dense stub gradients.
            self.training.trained.optimizer.step()
        self._optimizer_digest = self._hash_optimizer_state()

    def _hash_optimizer_state(self) -> Hashable:
        optimizer = self.training.trained.optimizer
        if not optimizer or not self._request.is_detailed:
            return None
        states = iterate_tensors(list(optimizer.state.values()))
        return tuple(hash_tensor(tensor.flatten()[:1]) for tensor in states)


def _write_nan(tensors: Iterable[Tensor]) -> None:
    """Write NaN to the second element of each tensor, because the first holds the epoch stamp."""
    for tensor in tensors:
        tensor.detach().numpy().flat[1:2] = math.nan


def _disable_rendering(figure: Any) -> None:
    for name in ("savefig", "tight_layout"):
        stub_calls(figure.Figure, name)
