"""Detect a script's steps, epochs and evaluations from its intercepted calls.

A step starts with a model call that precedes a backward pass, and lasts until the next
model call. An epoch ends with the batch loop, or with an evaluation. A training ends with its
epoch loop.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, MappingView, ValuesView
from typing import Any, NoReturn, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from parity.protocol.scripts import ScalarKey, UnsupportedScriptError
from parity.runner.rewriting import Rewriter
from parity.runner.script import get_call_stack, get_current_location, get_current_locations
from torch_side._checks.port.calls import ModuleCall
from torch_side._checks.port.containers import iterate_tensors
from torch_side._checks.port.random_ops import RANDOM_FUNCTIONS
from torch_side._checks.script.conditions import ConditionRecorder
from torch_side._checks.script.locations import LocationRecorder
from torch_side._checks.script.numbers import as_number
from torch_side._checks.script.run import ScriptRun
from torch_side._checks.script.switch import HookSwitch
from torch_side._checks.script.tape import Tape, clone_weights, get_modes
from torch_side._checks.script.trained_model import (
    NO_MODULE_CALL,
    find_trained_model,
    list_parameters,
)
from torch_side._checks.script.training import Evaluations, Loop, Phase, get_length

_NO_BACKWARD = "it calls the model as in a step, and no backward pass follows"
_MAX_PHASE_COUNT = 4
_MAX_METRIC_COUNT = 64
_UNRECORDED_FUNCTIONS = ("__deepcopy__", "__reduce_ex__", "__repr__", "__format__")


class ScriptTracer:
    """Turns intercepted calls into events for `run`. Per-training state is in `run.training`."""

    def __init__(self, run: ScriptRun) -> None:
        self.set_run(run)
        self.switch = HookSwitch()
        self.recorder = LocationRecorder()
        self.rewriter = Rewriter(self._trace_value, self._trace_loop)
        self.conditions = ConditionRecorder(self.switch, lambda: self.training)
        self._loss_modules: list[nn.Module] = []
        self._last_late_module = nn.Module()

    def set_run(self, run: ScriptRun) -> None:
        self.run = run
        self.training = run.training
        self._running_loops = run.training.loops.running

    def reject_script(self, reason: str) -> NoReturn:
        self.run.reject_script(UnsupportedScriptError(reason, get_current_location()))

    def trace_module(self, call: ModuleCall) -> Any:
        if not _has_parameters(call.module):  # A loss or a metric.
            self._loss_modules.append(call.module)
            try:
                with self.switch.enable_hooks():
                    return call.run()
            finally:
                self._loss_modules.pop()
        if self.training.step.lacks_backward:
            self.reject_script(_NO_BACKWARD)
        if self._leaves_loopless_training(call):
            self.end_training()
        if self.training.has_ended and self._may_start_training(call):
            self.set_run(self.run.select_next_run())
        if self.training.has_ended:
            self._last_late_module = call.module
            self.run.on_late_call(call.module)
            return self.run.run_forward(call)
        step = self.training.step
        if step.phase is Phase.BEFORE_TRAINING:
            step.tape = step.tape or Tape()
        elif step.phase is not Phase.FORWARD:
            if self.training.is_step_start(call.module):
                self._begin_step(call)
            elif not self._is_part_of_step(call):
                return self._trace_evaluation(call)
            elif not _updates_statistics(call.module):
                return self.run.run_forward(call)
        return self._record_call(call, self.run.run_forward)

    def trace_function(self, function: Any, args: Any, kwargs: Any) -> Any:
        name = getattr(function, "__name__", "")
        tape = self.training.step.tape
        is_setup = self.training.is_setup
        if is_setup:
            self.recorder.record_write(function, args, kwargs)
        is_random = name.rstrip("_") in RANDOM_FUNCTIONS
        if tape is None or name in _UNRECORDED_FUNCTIONS:
            result = function(*args, **kwargs)
            if is_random and is_setup and not self._running_loops and not name.endswith("_"):
                self.recorder.record_random_op(result)
            return result
        is_forced = is_random and self.training.step.phase is Phase.FORWARD
        if not is_forced and not any(map(tape.is_computed, iterate_tensors((args, kwargs)))):
            return function(*args, **kwargs)
        entry = tape.begin_entry("function", function, args, kwargs)
        entry.location = self.recorder.locate_modules(self._loss_modules) or entry.location
        entry.callers = get_current_locations() if is_setup else []
        result = function(*args, **kwargs)
        tape.end_entry(entry, result)
        return result

    def trace_backward(self, function: Any, args: Any, kwargs: Any) -> None:
        step = self.training.step
        if step.phase is Phase.BACKWARD:
            self.reject_script("a step has several backward passes")
        # Between epochs it is not a step unless an update follows. It may be for a saliency map.
        if step.phase is not Phase.BETWEEN_EPOCHS:
            self._end_forward_pass(next(iterate_tensors(args), None))
            if tape := step.tape:
                tape.clears_gradients = self.training.trained.has_no_gradients()
                tape.end_entry(tape.begin_entry("backward", function, args, kwargs))
        self.run.run_backward(functools.partial(function, *args, **kwargs))

    def trace_update(self, optimizer: Optimizer) -> None:
        step = self.training.step
        if self.training.has_ended:
            called = self._last_late_module.parameters()
            self.run.on_later_training([*list_parameters(optimizer), *called])
        if step.phase in (Phase.BEFORE_TRAINING, Phase.FORWARD):
            self._end_forward_pass(None)
        trained = self.training.trained
        if step.phase is Phase.BETWEEN_EPOCHS or not trained.register_optimizer(optimizer):
            is_second = optimizer is not trained.optimizer
            self.reject_script("it has two optimizers" if is_second else "it has two kinds of step")
        if tape := step.tape:
            tape.groups = [dict(group) for group in optimizer.param_groups]
            tape.end_entry(tape.begin_entry("update", optimizer, (), {}))
        self.run.on_update()

    def on_load_begin(self) -> None:
        """End the current epoch if `load_state_dict` is called after a backward pass."""
        if self.training.step.phase is Phase.BACKWARD:
            self.end_epoch()

    def end_epoch(self, by_batch_loop: bool = False) -> None:
        step = self.training.step
        # This is reported later, because an exception that is propagating takes precedence.
        step.lacks_backward |= step.phase is Phase.FORWARD
        if step.phase is Phase.BACKWARD:
            self.training.loops.batch_loop_ended_epoch = by_batch_loop
            self._end_step(ends_epoch=True)

    def begin_trainer(self, model: nn.Module, planned_epochs: int | None) -> None:
        """Start a training of `model` whose loops a library runs, ending any earlier training."""
        self.end_training()
        if self.training.has_ended:
            self.set_run(self.run.select_next_run())
        if self.training.has_ended:
            self.run.on_later_training(model.parameters())
        self.training.loops.has_trainer = True
        self.training.loops.planned_epochs = planned_epochs

    def end_training(self) -> None:
        if not self.training.is_setup:
            self.end_epoch()
            self.training.has_ended = True
            self.run.on_training_end()
            self.training.step.tape = None

    def end_script(self, error: BaseException | None) -> NoReturn:
        if not error:
            self.end_training()
            if self.training.step.lacks_backward:
                self.reject_script(_NO_BACKWARD)
        self.run.on_script_end(error)

    def trace_number(self, site: int | str, value: Any) -> Any:
        """Return the value that the script continues with: `value`, or its override."""
        number = as_number(value)
        training = self.training
        if number is None or training.has_ended or not (training.epoch or training.step.tape):
            return value
        if isinstance(site, str):
            return training.numbers.record_value(ScalarKey(site), number, value)
        if isinstance(number, bool):
            self.run.on_comparison(self.rewriter.sites[site].location, number)
        elif isinstance(number, float) or training.evaluations.key:
            # A loop over named metrics computes a different scalar in each iteration.
            loops = (loop for loop in self._running_loops[-1:] if loop.has_fixed_items)
            stack = (*get_call_stack(), *(loop.iteration_count for loop in loops))
            key = ScalarKey(site, stack, training.evaluations.key)
            return training.numbers.record_value(key, number, value)
        return value

    def _trace_value(self, site: int, value: Any) -> Any:
        if not self.switch.is_active():
            return value
        if self.training.is_setup:
            self.recorder.record_value(site, self.rewriter.sites[site], value)
            for loop in self._running_loops if issubclass(type(value), Optimizer) else ():
                loop.creates_optimizer = True
        with self.switch.suspend_hooks():
            return self.trace_number(site, value)

    def _trace_loop(self, site_index: int, items: Iterable[Any]) -> Iterator[Any]:
        if not self.switch.is_active():
            return iter(items)
        length = get_length(items)
        site = self.rewriter.sites[site_index]
        loop = Loop(
            site.location,
            length,
            site.last_line,
            site.is_sequence_literal or _has_names(items, _MAX_PHASE_COUNT),
        )
        loop.is_while = isinstance(items, itertools.repeat)
        loop.has_fixed_items = _has_names(items, _MAX_METRIC_COUNT) or _is_metric_view(items)
        return self.iterate_loop(loop, iter(items))

    def iterate_loop(self, loop: Loop, items: Iterator[Any]) -> Iterator[Any]:
        """Yield the `items` that `loop` selects, and report the end of `loop`."""
        self._running_loops.append(loop)
        try:
            yield from loop.select_items(items)
        finally:
            self._running_loops.remove(loop)
            if self.switch.is_active():
                with self.switch.suspend_hooks():
                    self._on_loop_end(loop)

    def _on_loop_end(self, loop: Loop) -> None:
        if loop is self.training.loops.batch:
            self.end_epoch(by_batch_loop=True)
        if loop is self.training.loops.outer:
            self.end_training()
        step = self.training.step
        calls = step.tape.calls if step.tape and step.phase is Phase.BEFORE_TRAINING else None
        if calls is not None and not any(entry.has_gradients for entry in calls):
            step.tape = None  # The loop was an evaluation before the training.

    def _record_call(self, call: ModuleCall, execute: Callable[[ModuleCall], Any]) -> Any:
        tape = self.training.step.tape
        if tape is None:
            return execute(call)
        entry = tape.begin_entry("module", call.module, call.args, call.kwargs)
        if self.training.step.phase is not Phase.BETWEEN_EPOCHS:
            entry.modes = get_modes(call.module)
            entry.stack = get_call_stack()
            if self.run.records_weights:
                entry.generator_state = torch.get_rng_state()
                entry.initial_weights = clone_weights(call.module)
        result = execute(call)
        tape.end_entry(entry, result)
        return result

    def _begin_step(self, call: ModuleCall) -> None:
        training = self.training
        if training.step.phase is Phase.BACKWARD:
            has_batch_loop = training.loops.batch or training.loops.has_trainer
            self._end_step(ends_epoch=training.has_all_samples and not has_batch_loop)
        if training.step.phase is Phase.BETWEEN_EPOCHS:
            training.epoch += 1
            self.run.on_epoch_begin()  # It reads the evaluations of the previous epoch.
            training.sample_count = 0
            training.evaluations = Evaluations()
            training.record_epoch_start(get_call_stack(), call.module.training)
        training.step.phase = Phase.FORWARD
        training.sample_count += _count_rows(next(call.iterate_tensors(), None))
        training.step.tape = Tape() if self.run.records_step else None

    def _end_forward_pass(self, loss: Tensor | None) -> None:
        step, loops = self.training.step, self.training.loops
        if step.tape:
            step.tape.end_forward_pass(loss, loops.has_trainer)
            step.tape.sampler = step.sampler
        step.sampler = ""
        is_first = step.phase is Phase.BEFORE_TRAINING
        step.phase = Phase.BACKWARD
        for running_loop in self._running_loops:
            running_loop.contains_steps = True
        if is_first:
            self._begin_training()
        if not loops.has_trainer:
            is_nested = len(self._running_loops) > 1 and self._running_loops[-1] is not loops.outer
            loops.batch = self._running_loops[-1] if is_nested else None
        if loop := loops.batch:
            loop.step_count += 1
            loop.extra_indices = self.run.extra_steps
            loop.should_break = loop.step_count >= (self.run.max_epoch_steps or math.inf)

    def _begin_training(self) -> None:
        training = self.training
        tape = training.step.tape
        if tape is None or tape.loss is None:
            self.reject_script(NO_MODULE_CALL)
        tape.drop_earlier_passes()
        try:
            training.trained = find_trained_model(tape, self.recorder)
        except UnsupportedScriptError as error:
            self.reject_script(error.reason)
        training.epoch = 1
        first_call = training.trained.first_call
        training.record_epoch_start(first_call.stack, first_call.function.training)
        self.recorder.record_first_step(tape)
        inputs = tape.constants.get(next(iter(tape.calls[0].inputs), -1))
        training.sample_count = _count_rows(inputs)
        training.trained.input_rank = 0 if inputs is None else inputs.ndim
        if self._running_loops and not training.loops.has_trainer:
            training.loops.select_epoch_loop(training.sample_count)
            self.recorder.locations["batches"] = self._running_loops[-1].location
        self.set_run(self.run.select_run())
        self.run.on_training_begin()

    def _end_step(self, ends_epoch: bool) -> None:
        step = self.training.step
        tape, step.tape = step.tape, None
        step.forced_count = 0
        if tape:
            tape.close()
        if ends_epoch:
            step.phase = Phase.BETWEEN_EPOCHS
        self.run.on_step_end(tape, ends_epoch)

    def _may_start_training(self, call: ModuleCall) -> bool:
        return torch.is_grad_enabled() or not self.training.trained.is_trained(call.module)

    def _leaves_loopless_training(self, call: ModuleCall) -> bool:
        """Return whether `call` starts another training after steps that no known loop runs."""
        training, loops = self.training, self.training.loops
        if loops.outer or loops.has_trainer or training.is_setup:
            return False
        is_step = torch.is_grad_enabled() and call.module.training
        if not is_step or training.step.phase is Phase.FORWARD:
            return False
        is_elsewhere = get_call_stack() != training.trained.first_call.stack
        has_new_loop = not all(loop.contains_steps for loop in loops.running)
        return is_elsewhere and (has_new_loop or not training.trained.has_stepped)

    def _is_part_of_step(self, call: ModuleCall) -> bool:
        """Return whether `call` is part of the current step, e.g. to compute the accuracy."""
        training = self.training
        if training.step.phase is not Phase.BACKWARD or training.loops.has_trainer:
            return False
        if not training.loops.batch or training.has_all_samples:
            return False
        training.evaluates_within_epochs |= not call.module.training
        return True

    def _trace_evaluation(self, call: ModuleCall) -> Any:
        self.end_epoch()
        training = self.training
        training.step.sampler = ""
        if not training.trained.is_trained(call.module):
            training.copy_evaluation_location = get_current_location()
            return self.run.run_forward(call)
        innermost = self._running_loops[-1] if self._running_loops else None
        loop = innermost if innermost and not innermost.contains_steps else None
        iteration = loop.iteration_count if loop and loop.iterates_names else 0
        evaluations = training.evaluations
        first, *later_parts = training.trained.parts
        is_later_part = call.module in later_parts and evaluations.first_module is first
        if is_later_part and evaluations.is_continued_in(loop, iteration):
            return self._record_call(call, self.run.run_evaluation)
        if evaluations.select_pass(loop, iteration):
            evaluations.first_module = call.module
            training.step.tape = Tape() if self.run.records_evaluations else None
            if training.step.tape:
                evaluations.tapes[evaluations.key] = training.step.tape
        inputs = next(call.iterate_tensors(), None)
        is_one_sample = inputs is not None and inputs.ndim == training.trained.input_rank - 1
        evaluations.current_pass.lacks_batch_axis = is_one_sample
        evaluations.current_pass.sizes.append(1 if is_one_sample else _count_rows(inputs))
        if loop and not iteration:
            loop.evaluation_count += 1
            loop.extra_indices = self.run.extra_pass_batches
            evaluations.current_pass.can_skip_batches = not loop.is_while
            loop.should_break = loop.evaluation_count >= (self.run.max_pass_batches or math.inf)
        return self._record_call(call, self.run.run_evaluation)


@functools.lru_cache(maxsize=4096)
def _has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _count_rows(tensor: Tensor | None) -> int:
    return len(tensor) if tensor is not None and tensor.ndim else 1


def _is_metric_view(items: Any) -> bool:
    """Return whether `items` is the `values()` of a dict whose keys are names."""
    mapping = getattr(items, "mapping", None) if isinstance(items, ValuesView) else None
    return mapping is not None and _has_names(mapping.keys(), _MAX_METRIC_COUNT)


def _has_names(items: Any, max_count: int) -> bool:
    if not isinstance(items, list | tuple | dict | MappingView) or len(items) > max_count:
        return False
    keys = (item[0] if type(item) is tuple and item else item for item in cast(Any, items))
    return all(type(key) is str for key in keys)


def _updates_statistics(module: nn.Module) -> bool:
    return module.training and next(module.buffers(), None) is not None
