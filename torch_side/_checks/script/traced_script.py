"""Control one training of a paused script from the check's thread."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, cast

from parity.core.heartbeat import heartbeat
from parity.protocol.augmentation import ImageLoading
from parity.protocol.conditions import ConditionTraces
from parity.protocol.scripts import (
    CarriedState,
    FitShape,
    SampleCollection,
    ScriptEpoch,
    ScriptLocations,
    ScriptStep,
    UnsupportedScriptError,
)
from parity.protocol.simulations import SimulationRequest, TorchSimulation
from parity.protocol.torch_records import ForwardObserver, SourceLocation
from parity.runner.randomness import NumpyRandomTracker
from parity.runner.script import ScriptError, create_script_error
from torch_side._checks.port.calls import ModuleCall
from torch_side._checks.port.state import check_model, reset_optimizer
from torch_side._checks.script import microbatches
from torch_side._checks.script.carried_state import CarriedStateTracker
from torch_side._checks.script.collection import CollectionRequest
from torch_side._checks.script.datasets import DATASET_LOG
from torch_side._checks.script.lockstep import LockstepRun, save_structure
from torch_side._checks.script.main_run import (
    EpochStart,
    LateCall,
    LaterTraining,
    Pause,
    ScriptEnd,
    StepEnd,
)
from torch_side._checks.script.port import ScriptPort
from torch_side._checks.script.run import summarize_step
from torch_side._checks.script.survey import SurveyRequest
from torch_side._checks.script.tape import Tape, get_modes, restore_values, set_modes
from torch_side._checks.script.tracer import ScriptTracer
from torch_side._checks.script.trained_model import list_parameters
from torch_side._checks.script.transitions import FastForwardRun, UncheckedRun
from torch_side.keras_optimizer import STEP_STATE_KEYS

_MAX_STEPS_PER_UPDATE = 64


@dataclass
class ScriptState:
    """The state that all trainings of a script share."""

    numpy_random: NumpyRandomTracker = field(default_factory=NumpyRandomTracker)
    carried: CarriedStateTracker = field(default_factory=CarriedStateTracker)
    training_count: int = 0
    used_autocast: bool = False


class TracedScript:
    """One training of the script, which is paused at its first backward pass."""

    port: ScriptPort

    def __init__(self, tracer: ScriptTracer, state: ScriptState) -> None:
        assert isinstance(tracer.run, LockstepRun)
        self.microbatch_count = 1  # The number of the script's steps in one compared step.
        self.late_error: ScriptError | None = None  # Raised after the training.
        self.carried: CarriedState | None = None  # `None` in the script's first training.
        self.location = tracer.training.trained.first_call.location
        self._run = tracer.run
        self._rendezvous = tracer.run.rendezvous
        self._tracer = tracer
        self._training = tracer.training
        self._state = state
        self._data_random_usage = state.numpy_random.get_usage()
        self._pause: Pause = EpochStart()
        self._pending: deque[StepEnd] = deque()
        self._restore_script_state: Callable[[], None] = lambda: None
        self._restore_port: Callable[[], None] = lambda: None
        self._restore_late_structure: Callable[[], None] = lambda: None
        self._exit_stack = ExitStack()
        state.training_count += 1
        self.number = state.training_count
        state.carried.begin_training(self._training.trained.model)
        check_model(self._training.trained.model)

    @property
    def used_autocast(self) -> bool:
        return self._state.used_autocast

    def describe_image_loading(self) -> ImageLoading:
        return DATASET_LOG.describe_loading()

    def is_followed(self, fit: FitShape) -> bool:
        """Return whether another training follows this one."""
        return bool(self._rendezvous.forks.request_run(fit, SurveyRequest()))

    def collect_samples(
        self, budget: float, fit: FitShape, awaits_validation: bool
    ) -> SampleCollection:
        self._training.set_fit(fit)
        request = CollectionRequest(budget, awaits_validation)
        return cast(SampleCollection, self._rendezvous.forks.request_run(fit, request))

    def simulate(self, request: SimulationRequest) -> TorchSimulation:
        fit = self._training.loops.fit
        is_whole = self._training.has_ended and not self._run.max_epoch_steps
        request = replace(request, compared_steps=self._run.signatures.summarize(is_whole))
        request = replace(request, steps=request.steps and request.steps * self.microbatch_count)
        request = replace(request, max_steps=request.max_steps * self.microbatch_count)
        simulation = cast(TorchSimulation, self._rendezvous.forks.request_run(fit, request))
        # A schedule is compared relative to its first rates, which must be the real step's.
        rates = simulation.rates[0][:1].ravel().tolist() if simulation.rates else []
        if rates and self._first_rates and rates != self._first_rates and not request.forced_branch:
            reason = "its learning rate depends on the model's outputs or gradients"
            raise UnsupportedScriptError(reason, self._first_tape.locate_entry("update"))
        return simulation

    def merge_microbatches(self, collection: SampleCollection, batch_size: int) -> SampleCollection:
        """Merge accumulated steps into steps of `batch_size` samples from now on, if possible."""
        inputs = collection.steps[0].batch.inputs
        count, remainder = divmod(batch_size, len(inputs[0])) if inputs else (0, 0)
        if count < 2 or remainder or collection.steps_per_update == 1:
            return collection
        tapes = self._record_first_update()
        if len(tapes) % count or not microbatches.can_merge_tapes(tapes[:count]):
            return collection
        merged = microbatches.merge_collection(collection, count)
        if merged is None or not microbatches.has_independent_rows(tapes[:count]):
            return collection
        self.microbatch_count = count
        return merged

    def open_port(self, collection: SampleCollection, resets_optimizer: bool) -> ScriptStep:
        """Advance to the first update, and return the first step.

        `resets_optimizer` discards an earlier training's optimizer state, as Keras's side does.
        """
        tapes = self._record_first_update()
        trained = self._training.trained
        if trained.optimizer is None:
            raise UnsupportedScriptError("it has no torch optimizer for its model")
        updated = (p for p in list_parameters(trained.optimizer) if p.grad is not None)
        if not trained.parameters.issuperset(updated):
            reason = "its optimizer trains tensors that belong to no module of the model"
            raise UnsupportedScriptError(reason)
        tapes[0].clears_gradients = collection.clears_gradients
        self._first_tape = tapes[0]
        self._first_rates = [float(group.get("lr") or 0) for group in tapes[-1].groups]
        self.port = ScriptPort(trained.model, trained.optimizer, tapes, self._tracer.recorder)
        if self._state.training_count > 1:
            loaded = self._tracer.recorder.loaded_optimizers
            tensors = self.port.get_tensors()
            self.carried = self._state.carried.describe_state(tensors, trained.optimizer, loaded)
            if resets_optimizer:
                reset_optimizer(trained.optimizer)
                self.port.reset = self.port.save_state()
        self._exit_stack.enter_context(self.port.tracer.install_hook())
        scaled = self.port.name_gradients(self._run.first_gradients or {})
        gradients = {name: gradient / tapes[0].gradient_scale for name, gradient in scaled.items()}
        if not self.port.is_reproducible(tapes[0].loss_value, gradients):
            reason = "its step gives other values when we repeat its torch calls"
            raise UnsupportedScriptError(reason, tapes[0].calls[0].location)
        pending, count = list(self._pending), self.microbatch_count
        steps = [self._merge_steps(pending[i : i + count]) for i in range(0, len(pending), count)]
        self._scaler_misuse = tapes[-1].locate_scaler_misuse()
        self.port.set_tapes([tape for tape, _ in steps])
        self._restore_port = self.port.reset = self.port.save_state()
        return steps[0][1]

    def get_locations(self) -> ScriptLocations:
        recorder = self._tracer.recorder
        trained = self._training.trained
        tape = self._first_tape
        epoch_loop = self._training.loops.outer
        return recorder.build_locations(
            self._tracer.rewriter.sites,
            self._data_random_usage,
            tape.reads_values,
            recorder.names.resolve_names(trained.model, trained.optimizer),
            epochs=epoch_loop.location if epoch_loop else recorder.locations.get("epochs"),
            forward=tape.locate_entry("module"),
            backward=tape.locate_entry("backward"),
            step=tape.locate_entry("update"),
            scaler_misuse=self._scaler_misuse,
            model=recorder.modules.get(trained.model),
            optimizer=recorder.optimizers.get(trained.optimizer),  # type: ignore[arg-type]
        )

    def get_conditions(self) -> ConditionTraces:
        return self._training.conditions

    def locate_site(self, site: int | str) -> SourceLocation | None:
        return self._tracer.rewriter.sites[site].location if isinstance(site, int) else None

    def shorten_epochs(self, steps: int | None, extra_indices: Sequence[int]) -> None:
        count = self.microbatch_count
        self._run.max_epoch_steps = steps and steps * count
        self._run.extra_steps = [
            i * count + offset for i in extra_indices for offset in range(count)
        ]

    def shorten_validation(self, batches: int | None, extra_indices: Sequence[int]) -> None:
        self._run.max_pass_batches = batches
        self._run.extra_pass_batches = extra_indices

    def run_next_step(self) -> ScriptStep:
        """Record and return the next step. An eval-mode step replays in the first step's modes."""
        group: list[StepEnd] = []
        while len(group) < self.microbatch_count and not (group and group[-1].ends_epoch):
            group.append(self._pending.popleft() if self._pending else self._record_step())
        tape, step = self._merge_steps(group)
        if step.is_in_eval_mode:
            for call, first in zip(tape.calls, self._first_tape.calls, strict=False):
                call.modes = first.modes
        self.port.set_tapes([tape])
        return step

    def run_until_validation(self, observer: ForwardObserver) -> bool:
        """Return whether the epoch validates, and report its first model call to `observer`."""
        self._state.carried.record_weights(self._training.trained.model)
        pause = self._resume_script()
        if isinstance(pause, ModuleCall):
            self.port.observe_call(pause, observer)
        return isinstance(pause, ModuleCall)

    def end_epoch(self, observer: ForwardObserver, in_eval_mode: bool) -> ScriptEpoch:
        """Advance to the next epoch's first step, with `observer` attached to the evaluations."""

        @contextmanager
        def observe_evaluation(call: ModuleCall) -> Iterator[None]:
            heartbeat.record_progress()
            modes = get_modes(call.module)
            if in_eval_mode:
                call.module.eval()
            with self.port.tracer.attach_observer(observer):
                yield
            for module, training in modes:
                module.training = training

        if isinstance(self._pause, ModuleCall):
            self._run.around_evaluation = observe_evaluation
            self._resume_script()
            self._run.around_evaluation = None
        numbers, passes = self._training.numbers.take_numbers(), self._training.evaluations.passes
        return ScriptEpoch(numbers, passes, is_last=self._training.has_ended)

    def end_lockstep(self) -> None:
        """Save the state from which the script continues, because the diagnosis modifies it."""
        self._state.carried.record_weights(self._training.trained.model)
        self._restore_port = self.port.save_state()

    def skip_training(self, fit: FitShape, is_cut_short: bool) -> "TracedScript | None":
        """Run this training without checking it, and return the next training, if any."""
        self._training.set_fit(fit)
        record_weights = partial(self._state.carried.record_weights, self._training.trained.model)
        run = UncheckedRun(self._rendezvous, self._training, record_weights)
        if is_cut_short:
            run.limit_to_one_step()
        self._tracer.set_run(run)
        return self._open_next_training()

    def finish_training(self, request: SimulationRequest) -> "TracedScript | None":
        """Run the remaining epochs as `request` says, and return the next training, if any."""
        self._restore_state()
        self._run.is_followed = True
        if not self._training.has_ended:
            request = replace(
                request, steps=request.steps and request.steps * self.microbatch_count
            )
            self._tracer.set_run(FastForwardRun(self._rendezvous, self._training, request))
        return self._open_next_training()

    def finish_script(self) -> SourceLocation | None:
        """Run the code after a training that has ended. Return any later update."""
        if isinstance(self._pause, LateCall):
            self._restore_state()
            self._run.is_followed = False
            self._rendezvous.resume_script()
            self._pause = self._wait_for_pause()
        return self._pause.location if isinstance(self._pause, LaterTraining) else None

    def _restore_state(self) -> None:
        self._exit_stack.close()
        self._restore_port()
        self._restore_script_state()
        self._restore_late_structure()

    def _open_next_training(self) -> "TracedScript | None":
        if not isinstance(self._pause, ScriptEnd):
            self._rendezvous.resume_script()
            self._pause = self._wait_for_pause()
        if isinstance(self._pause, LaterTraining):
            raise UnsupportedScriptError("it updates its model outside a step", *self._pause)
        if self.late_error:
            raise self.late_error
        is_over = isinstance(self._pause, ScriptEnd)
        return None if is_over else TracedScript(self._tracer, self._state)

    def _record_first_update(self) -> list[Tape]:
        """Return the tapes through the first update, and keep them pending."""
        pending = self._pending
        while len(pending) <= _MAX_STEPS_PER_UPDATE:
            if pending and (pending[-1].tape.groups or pending[-1].ends_epoch):
                break
            pending.append(self._record_step())
        return [tape for tape, _ in pending]

    def _merge_steps(self, group: list[StepEnd]) -> tuple[Tape, ScriptStep]:
        """Return the tape and the summary of the compared step that consists of `group`."""
        tapes = [tape for tape, _ in group]
        steps = [summarize_step(*step_end) for step_end in group]
        if self.microbatch_count == 1:
            return tapes[0], steps[0]
        if not microbatches.can_merge_tapes(tapes):
            reason = "it accumulates batches that differ in their shapes or their updates"
            raise UnsupportedScriptError(reason, tapes[0].locate_entry("backward"))
        return microbatches.merge_tapes(tapes), microbatches.merge_steps(steps)

    def _record_step(self) -> StepEnd:
        pause = self._resume_script()
        if not isinstance(pause, StepEnd):
            raise UnsupportedScriptError("it ends in the middle of an epoch")
        for entry in reversed(pause.tape.calls):
            restore_values(entry.initial_weights)
            entry.initial_weights = []
        if optimizer := self._training.trained.optimizer:
            for group, options in zip(optimizer.param_groups, pause.tape.groups, strict=False):
                group.update(_get_options(options))
        return pause

    def _resume_script(self) -> Pause:
        """Run the script to its next pause. Each thread keeps its gradients, modes and rates."""
        gradients = {parameter: parameter.grad for parameter in self._training.trained.parameters}
        self._restore_script_state()
        self._rendezvous.resume_script()
        self._pause = self._wait_for_pause()
        self._restore_script_state = self._save_script_state()
        if restore_structure := self._run.restore_structure:
            self._run.restore_structure = None
            self._restore_late_structure = save_structure(self._training.trained.model)
            restore_structure()
        for parameter, gradient in gradients.items():
            parameter.grad = gradient
        return self._pause

    def _save_script_state(self) -> Callable[[], None]:
        trained = self._training.trained
        gradients = {parameter: parameter.grad for parameter in trained.parameters}
        modes = get_modes(trained.model)
        groups = trained.optimizer.param_groups if trained.optimizer else []
        options = list(map(_get_options, groups))

        def restore() -> None:
            for parameter, gradient in gradients.items():
                parameter.grad = gradient
            set_modes(modes)
            for group, saved in zip(groups, options, strict=False):
                group.update(saved)

        return restore

    def _wait_for_pause(self) -> Pause:
        pause = self._rendezvous.wait_for_pause()
        if isinstance(pause, UnsupportedScriptError):
            raise pause
        if isinstance(pause, ScriptEnd) and pause.error:
            error = create_script_error(self._rendezvous.runner.script, pause.error)
            if not self._training.is_late_error(pause.error):
                raise error
            self.late_error = error
        return pause


def _get_options(group: dict[str, Any]) -> dict[str, Any]:
    return {name: group[name] for name in group if name not in ("params", *STEP_STATE_KEYS)}
