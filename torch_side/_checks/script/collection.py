"""Collect a script's samples: its first epoch, its evaluations, and the start of its second."""

import copy
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple, NoReturn

from torch import Tensor

from parity.core.budget import Budget, ForwardSize, estimate_loading_cost
from parity.protocol.channel import Channel
from parity.protocol.scripts import SampleCollection
from torch_side._checks.port.calls import ModuleCall
from torch_side._checks.port.containers import iterate_tensors
from torch_side._checks.script.datasets import DatasetRoles
from torch_side._checks.script.forward_size import ForwardSizeCounter
from torch_side._checks.script.run import extract_batches, summarize_step
from torch_side._checks.script.stubbed import StubbedRun, get_call_key
from torch_side._checks.script.tape import Tape
from torch_side._checks.script.training import Training

_MAX_BYTES = 2_000_000_000
_SECOND_EPOCH_STEPS = 8
_MAX_EPOCHS_WITHOUT_VALIDATION = 100


class CollectionRequest(NamedTuple):
    budget: float
    """The cost budget of the first epoch, and separately of the rest of the collection."""
    awaits_validation: bool


class CollectionRun(StubbedRun):
    def __init__(self, training: Training, channel: Channel, request: CollectionRequest) -> None:
        super().__init__(training, channel)
        parameter_count = sum(parameter.numel() for parameter in training.trained.parameters)
        self._result = SampleCollection(
            parameter_count=parameter_count, conditions=training.conditions
        )
        self._request = request
        self._budget = Budget(request.budget)
        self._call_sizes: dict[Hashable, ForwardSize] = {}
        self._pending_size = ForwardSize()
        """The size of the model calls in the current step or evaluation batch."""
        self._byte_count = 0
        self._truncation_step = 0
        self._is_after_update = False
        self._scheduler_step_count = 0
        self._datasets = DatasetRoles()

    @property
    def records_step(self) -> bool:
        return self.training.epoch <= 2

    @property
    def records_evaluations(self) -> bool:  # type: ignore[override]
        return not self._result.passes

    def send_result(self, message: object) -> NoReturn:
        if message is self._result:
            step_count = len(self._result.steps) + len(self._result.second_epoch)
            self._result.augmentations = self._datasets.measure_augmentations(step_count)
        super().send_result(message)

    def run_forward(self, call: ModuleCall) -> Any:
        self._datasets.record_forward()
        inputs = [tensor for tensor in call.iterate_tensors() if tensor.ndim]
        byte_count = sum(tensor.numel() * tensor.element_size() for tensor in inputs)
        self._budget.spend(estimate_loading_cost(max(map(len, inputs), default=1), byte_count))
        key = get_call_key(call)
        if key in self._call_sizes:
            output = super().run_forward(call)
        else:
            with ForwardSizeCounter() as counter:
                output = super().run_forward(call)
            self._call_sizes[key] = counter.size
            lengths = (length for tensor in iterate_tensors(output) for length in tensor.shape[1:])
            self._result.output_width = max([self._result.output_width, *lengths])
        self._pending_size = self._pending_size.add(self._call_sizes[key])
        return output

    def on_update(self) -> None:
        if self.training.epoch == 1:
            self._result.rates.append(self.get_rates()[0])

    def on_scheduler_step(self, scheduler: Any) -> None:
        self._scheduler_step_count += 1

    def on_step_end(self, tape: Tape | None, ends_epoch: bool) -> None:
        result = self._result
        result.step_size = max(result.step_size, self._take_pending_size())
        if tape is None:
            return
        if self._is_after_update and tape.locate_entry("backward"):
            result.clears_gradients &= tape.clears_gradients
        self._is_after_update = bool(tape.groups)
        step = summarize_step(tape, ends_epoch)
        if self.training.epoch == 1:
            result.steps.append(step)
            self._byte_count += sum(array.nbytes for array in step.batch.inputs)
            self._update_loop_state(ends_epoch)
            return
        result.second_epoch.append(step.batch)
        if ends_epoch or len(result.second_epoch) >= _SECOND_EPOCH_STEPS:
            if result.passes or not self._request.awaits_validation:
                self.send_result(result)
            self.max_epoch_steps = 1 if result.can_be_shortened else None

    def run_evaluation(self, call: ModuleCall) -> Any:
        self._datasets.record_evaluation(self.training.evaluations.current_pass.key)
        if self._budget.is_exhausted and self._result.is_validation_complete:
            self._result.is_validation_complete = False
            self.max_pass_batches = 2 * _SECOND_EPOCH_STEPS
        output = self.run_forward(call)
        self._result.evaluation_size = max(self._result.evaluation_size, self._take_pending_size())
        return output

    def on_epoch_begin(self) -> None:
        self._end_epoch()
        is_enough = self._result.passes or self.training.epoch > _MAX_EPOCHS_WITHOUT_VALIDATION
        if self.training.epoch > 2 and (is_enough or self._budget.is_exhausted):
            self.send_result(self._result)

    def on_later_training(self, parameters: Iterable[Tensor]) -> NoReturn:
        self._result.is_followed = True
        self.on_script_end(None)

    def on_script_end(self, error: BaseException | None) -> NoReturn:
        self._end_epoch()
        self.send_result(self._result)

    def _take_pending_size(self) -> ForwardSize:
        size, self._pending_size = self._pending_size, ForwardSize()
        return size

    def _update_loop_state(self, ends_epoch: bool) -> None:
        result = self._result
        loop = self.training.loops.batch
        steps = len(result.steps)
        if steps == 1:
            is_full_batch = self.training.has_all_samples and self.training.loops.outer
            result.has_epoch_loop = bool(loop or is_full_batch)
        if ends_epoch:
            self._budget = Budget(self._request.budget)
            result.steps_per_epoch = steps if result.is_complete or not loop else loop.length
            result.can_be_shortened = steps > 1 and self.training.loops.batch_loop_ended_epoch
            result.steps_scheduler = self._scheduler_step_count >= len(result.rates) > 1
        elif not result.is_complete and steps > _SECOND_EPOCH_STEPS + self._truncation_step:
            self.send_result(result)
        elif result.is_complete and (self._budget.is_exhausted or self._byte_count > _MAX_BYTES):
            result.is_complete = False
            self.max_epoch_steps = self._truncation_step = steps

    def _end_epoch(self) -> None:
        result = self._result
        training = self.training
        numbers = training.numbers.take_numbers()
        result.numbers = result.numbers or numbers
        result.evaluates_within_epochs = training.evaluates_within_epochs
        result.planned_epochs = training.loops.planned_epochs
        result.copy_evaluation_location = training.copy_evaluation_location
        for key, tape in training.evaluations.tapes.items():
            result.validation_numbers = numbers
            evaluation = copy.copy(training.evaluations.passes[key])
            evaluation.batches = extract_batches(tape)
            if evaluation.lacks_batch_axis:
                for batch in evaluation.batches:
                    batch.inputs[:] = [array[None] for array in batch.inputs]
            result.passes.append(evaluation)
