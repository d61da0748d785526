"""The tracer's state for one training: its loops, current step and evaluation passes."""

import itertools
import traceback
from collections.abc import Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from torch import nn

from parity.core.heartbeat import heartbeat
from parity.protocol.conditions import Branch, ConditionTraces
from parity.protocol.scripts import EvaluationPass, FitShape
from parity.protocol.torch_records import SourceLocation
from parity.runner.script import get_call_stack, get_current_location, get_current_locations
from torch_side._checks.script.numbers import NumberRecorder
from torch_side._checks.script.tape import Tape
from torch_side._checks.script.trained_model import TrainedModel


class Phase(Enum):
    BEFORE_TRAINING = auto()
    FORWARD = auto()
    BACKWARD = auto()
    BETWEEN_EPOCHS = auto()


@dataclass(eq=False)
class Loop:
    """A running `for` or `while` loop of the script."""

    location: SourceLocation
    length: int | None
    last_line: int = 0
    iterates_names: bool = False  # A few named items, such as "train" and "val".
    iteration_count: int = 0
    step_count: int = 0
    evaluation_count: int = 0
    creates_optimizer: bool = False
    contains_steps: bool = False  # Also if they ran in a nested loop.
    should_break: bool = False
    extra_indices: Sequence[int] = ()  # The items that are still yielded if `should_break`, sorted.
    is_while: bool = False
    has_fixed_items: bool = False
    """Whether each iteration has the same name in every run, as in a dict of metrics."""

    def select_items(self, items: Iterator[Any]) -> Iterator[Any]:
        """Yield `items` until `should_break` is set, and then only those at `extra_indices`."""
        for item in items:  # `yield from` would close the script's generator with ours.
            self.iteration_count += 1
            if not self.should_break or self.iteration_count - 1 in self.extra_indices:
                yield item
            else:
                heartbeat.record_progress()
            if self.should_break and self.iteration_count > max(self.extra_indices, default=0):
                break


def get_length(items: Iterable[Any]) -> int | None:
    try:
        return len(items) if isinstance(items, Sized) else None
    except TypeError:  # A `DataLoader` over an `IterableDataset`.
        return None


@dataclass
class TrainingLoops:
    outer: Loop | None = None
    """The epoch loop, whose end is the end of the training."""
    batch: Loop | None = None
    has_trainer: bool = False
    """Whether a library's trainer runs the loops, and reports the end of each epoch."""
    planned_epochs: int | None = None
    fit: FitShape = field(default_factory=FitShape)
    """Its sample count delimits the epochs if the script has no batch loop."""
    should_stop: bool = False
    """Whether the training is to end after the current epoch."""
    batch_loop_ended_epoch: bool = False
    running: list[Loop] = field(default_factory=list)
    """The script's running loops, outermost first."""
    training_phases: dict[SourceLocation, int] = field(default_factory=dict)
    """For each loop over phases, such as "train" and "val", the iteration that has the steps."""

    @property
    def is_in_other_phase(self) -> bool:
        return any(
            self.training_phases.get(loop.location, loop.iteration_count) != loop.iteration_count
            for loop in self.running
            if loop.iterates_names
        )

    def select_epoch_loop(self, sample_count: int) -> None:
        """Set `outer` at the first step, which has `sample_count` samples.

        The loops around it repeat the training, as for the folds of a cross-validation.
        """
        if self.has_trainer or not self.running:
            return
        loops = self.running
        has_all_samples = sample_count >= self.fit.epoch_size
        # A port that repeats its training, as Keras does, creates an optimizer for each.
        if self.fit.is_in_loop and loops[0].creates_optimizer and not has_all_samples:
            loops = loops if loops[0].length == self.fit.epochs else loops[1:]
        if not loops:
            self.outer = self.planned_epochs = None
            return
        loops = [loop for loop in loops if not loop.iterates_names] or loops
        is_full_batch = has_all_samples and loops[-1].length != 1
        candidates = loops if is_full_batch else loops[:-1] or loops
        candidates = [loop for loop in candidates if loop.length == self.fit.epochs] or candidates
        self.outer = candidates[-1 if self.fit.is_in_loop else 0]
        self.planned_epochs = self.outer.length
        inner = self.running[self.running.index(self.outer) + 1 :]
        phase_loops = inner if has_all_samples else inner[:-1]
        self.training_phases = {
            loop.location: loop.iteration_count for loop in phase_loops if loop.iterates_names
        }

    def request_stop(self) -> None:
        self.should_stop = True
        if self.outer:
            self.outer.should_break = True


@dataclass
class Evaluations:
    """The evaluation passes of one epoch."""

    passes: dict[tuple[int, ...], EvaluationPass] = field(default_factory=dict)
    tapes: dict[tuple[int, ...], Tape] = field(default_factory=dict)
    key: tuple[int, ...] = ()
    """The key of the latest pass: a serial number and then the call stack."""
    first_module: nn.Module | None = None
    """The module whose call began the latest pass."""
    _origin: tuple[Loop | None, int] = None, 0

    @property
    def current_pass(self) -> EvaluationPass:
        return self.passes[self.key]

    def is_continued_in(self, loop: Loop | None, iteration: int) -> bool:
        return bool(self.key) and (loop, iteration) == self._origin

    def select_pass(self, loop: Loop | None, iteration: int) -> bool:
        """Begin a pass and return `True` if the call stack, `loop` or `iteration` has changed."""
        stack = get_call_stack()
        if stack == self.key[1:] and self.is_continued_in(loop, iteration):
            return False
        keys = ((number, *stack) for number in itertools.count())
        self.key = next(key for key in keys if key not in self.passes)
        self._origin = loop, iteration
        callers = get_current_locations() or [get_current_location()]
        self.passes[self.key] = EvaluationPass(self.key, callers)
        return True


@dataclass
class Step:
    phase: Phase = Phase.BEFORE_TRAINING
    tape: Tape | None = None
    """The tape that is being recorded: of the step or, between epochs, of an evaluation pass."""
    lacks_backward: bool = False
    """Whether an epoch ended after a forward pass and before its backward pass."""
    forced_count: int = 0
    """The number of times that `Training.forced_branch` was forced in this step."""
    sampler: str = ""
    """The sampler of the latest batch, until a step or an evaluation takes that batch."""


@dataclass(frozen=True)
class _EpochStart:
    """The context of an epoch's first model call."""

    iterations: dict[Loop, int]
    stack: tuple[int, ...]
    is_in_training_mode: bool


class Training:
    trained: TrainedModel  # Set at the first backward pass.

    def __init__(self, previous: "Training | None" = None) -> None:
        self.epoch = 0
        self.sample_count = 0  # In the current epoch.
        self.has_ended = False  # The script may still be running.
        self.step: Step = Step(sampler=previous.step.sampler if previous else "")
        running: list[Loop] = previous.loops.running if previous else []
        self.loops: TrainingLoops = TrainingLoops(running=running)
        self.evaluations = Evaluations()
        self.numbers = NumberRecorder()
        self.conditions: ConditionTraces = {}
        self.forced_branch: Branch | None = None
        self.evaluates_within_epochs = False
        self.copy_evaluation_location: SourceLocation | None = None
        self._epoch_start = _EpochStart({}, (), is_in_training_mode=True)

    def record_epoch_start(self, stack: tuple[int, ...], is_in_training_mode: bool) -> None:
        iterations = {loop: loop.iteration_count for loop in self.loops.running}
        self._epoch_start = _EpochStart(iterations, stack, is_in_training_mode)

    def is_step_start(self, module: nn.Module) -> bool:
        """Return whether a call of `module` starts a step. A validation may share its line."""
        if not self.trained.is_step_start(module) or self.loops.is_in_other_phase:
            return False
        outer, start = self.loops.outer, self._epoch_start
        is_last_step = self.has_all_samples and not self.loops.batch
        if not is_last_step and self.step.phase is not Phase.BETWEEN_EPOCHS:
            return True
        if outer is None or start.iterations.get(outer) != outer.iteration_count:
            return True
        # The steps of this iteration of the epoch loop have ended.
        has_left_training_mode = start.is_in_training_mode and not module.training
        return get_call_stack() == start.stack and not has_left_training_mode

    @property
    def has_all_samples(self) -> bool:
        return self.sample_count >= self.loops.fit.epoch_size

    @property
    def is_setup(self) -> bool:
        """Whether the script is outside this training, and so may be preparing one."""
        return not self.epoch or self.has_ended

    def set_fit(self, fit: FitShape) -> None:
        """Identify the loops by `fit`. The script must be paused at its first backward pass."""
        self.loops.fit = fit
        self.loops.select_epoch_loop(self.sample_count)

    @property
    def is_in_step(self) -> bool:
        """Whether a step is running, including the code before an epoch's first model call."""
        if self.step.phase is not Phase.BETWEEN_EPOCHS:
            return True
        batch = self.loops.batch
        return bool(batch and any(loop.location == batch.location for loop in self.loops.running))

    def is_late_error(self, error: BaseException) -> bool:
        """Return whether the script raised `error` after the training."""
        loop = self.loops.outer
        if loop is None:
            return self.has_ended
        # An exception also ends the loops that it propagates through, and so sets `has_ended`.
        file, first_line, _ = loop.location
        lines = range(first_line or 0, loop.last_line + 1)
        frames = traceback.extract_tb(error.__traceback__)
        return not any(frame.filename == file and frame.lineno in lines for frame in frames)
