"""The measurements of the first step, which are the input of every stage."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from parity.checks import causes
from parity.checks.diagnosis.forward import ForwardResult, diagnose_forward
from parity.checks.lockstep.learning_rates import RateSetter, RateTracker
from parity.checks.lockstep.plan import Plan, build_plan
from parity.checks.lockstep.records import Mismatch
from parity.checks.lockstep.steps import StepComparator, StepResult
from parity.checks.lockstep.updates import initialize_averages
from parity.checks.lockstep.validation import ValidationComparator
from parity.checks.matching.forward import ForwardComparison
from parity.checks.matching.inputs import PreprocessingInData, find_pairing_and_preprocessing
from parity.checks.matching.pairing import Pairing
from parity.checks.matching.replayer import StepReplayer, check_mapping
from parity.checks.matching.search import SearchResult
from parity.checks.protocols import TorchPort
from parity.core.arrays import Array, unflatten
from parity.core.memory import release_free_memory
from parity.equivalents.optimizers import get_clipping_options
from parity.protocol.batches import Batch, take_rows
from parity.protocol.keras_records import KerasProbes
from parity.protocol.reference import Reference
from parity.protocol.scripts import CarriedState
from parity.protocol.torch_records import SourceLocation, Tensors

_EQUIVALENCE_CAUSES = (causes.LAYER_UNKNOWN, causes.FORWARD_UNKNOWN, causes.LOST_MASK)


@dataclass(frozen=True)
class TrainingSetup:
    first_batch: Batch
    epochs: int
    steps_per_epoch: int | None
    validation_batches: Sequence[Batch] = ()
    """The validation batches. Empty if the port loads its validation data, as a script does."""
    mapping: Mapping[str, str] = field(default_factory=dict)
    fit_location: SourceLocation | None = None
    carried: tuple[CarriedState, CarriedState] | None = None
    """What Keras and the port inherit from earlier trainings, if the port has any."""


@dataclass(frozen=True)
class CheckContext:
    keras: KerasProbes
    reference: Reference
    port: TorchPort
    setup: TrainingSetup
    replayer: StepReplayer
    search: SearchResult
    forward: ForwardResult
    plan: Plan
    steps: StepComparator
    validations: ValidationComparator
    first_step: StepResult
    preprocessing_in_data: PreprocessingInData | None

    @property
    def pairing(self) -> Pairing:
        return self.forward.comparison.pairing

    def split_weights(self, flat: Array) -> list[Array]:
        """Return a view of `flat` for each of Keras's weights."""
        return unflatten(flat, [weight.shape for weight in self.keras.model.weights])

    def read_initial_tensors(self) -> Tensors:
        """Reset the port, and return a copy of its initial tensors."""
        self.port.reset()
        return {name: tensor.copy() for name, tensor in self.port.read_tensors().items()}

    def load_weights(self, weights: Array) -> None:
        """Prepare the replayer with `weights`, and initialize the port's moving averages."""
        keeps_averages = self.keras.update is not None and self.keras.update.averages is not None
        initial = self.read_initial_tensors() if keeps_averages else {}
        self.replayer.prepare(self.pairing, weights)
        if keeps_averages:
            start = self.pairing.convert_weights(self.keras.model.own_weights)
            initialize_averages(self.port, initial, start)

    def create_rate_tracker(self) -> RateTracker:
        if not self.port.exposes_schedule:
            return RateSetter(self.keras.callbacks, is_comparable=False)
        is_comparable = all(group.source for group in self.port.list_parameter_groups())
        return RateTracker(self.keras.callbacks, is_comparable)

    def create_replayer(self, mismatch: Mismatch) -> StepReplayer:
        replayer = replace(self.replayer, step=mismatch.result.keras, batch=mismatch.result.batch)
        return replace(replayer, restore=mismatch.restore, training=None)


def measure_first_step(reference: Reference, port: TorchPort, setup: TrainingSetup) -> CheckContext:
    keras = reference.get_probes()
    release_free_memory()
    check_mapping(keras.model, port, setup.mapping)
    replayer = StepReplayer(
        keras=keras.model,
        port=port,
        step=keras.model.step,
        batch=take_rows(setup.first_batch, slice(keras.probe_samples)),
        restore=port.reset,
        mapping=setup.mapping,
        takes_logarithms=keras.loss.takes_logarithms,
    )
    accumulation = keras.update.accumulation if keras.update else 1
    port.defers_hooks = bool(keras.update and get_clipping_options(keras.update.config))
    preprocessings = reference.list_preprocessings()
    search, preprocessing_in_data = find_pairing_and_preprocessing(replayer, preprocessings)
    forward = _diagnose_first_forward(replayer, search.comparison, reference, accumulation)
    pairing = forward.comparison.pairing

    plan = build_plan(forward.comparison)
    steps = StepComparator(replayer, pairing, plan, accumulation)
    first_step = steps.calibrate_scales()
    if forward.comparison.is_reproduced:
        steps.drop_rounding(first_step, lambda: replayer.prepare(pairing))
    if not keras.loss.regularizers:
        first_step.free_equal_gradients()
    validations = ValidationComparator(port, pairing, plan, replayer.loss_floor)
    return CheckContext(
        keras, reference, port, setup, replayer, search, forward, plan, steps,
        validations, first_step, preprocessing_in_data,
    )  # fmt: skip


def _diagnose_first_forward(
    replayer: StepReplayer, comparison: ForwardComparison, reference: Reference, accumulation: int
) -> ForwardResult:
    """Diagnose `comparison`, omitting the findings of a mathematically equivalent model."""
    if not comparison.agrees:
        comparison = _compare_as_equivalent(replayer, comparison, accumulation) or comparison
    forward = diagnose_forward(replayer, comparison, reference.sample_augmented_inputs)
    repaired = forward.comparison
    if repaired.repairs is not repaired.setup.repairs:  # Some were added after the run.
        repaired = replayer.compare(repaired.setup, repaired.pairing)
    # An equivalence may become visible only after the faults are repaired.
    is_candidate = repaired.repairs != comparison.repairs and not repaired.agrees
    if is_candidate and (equivalent := _compare_as_equivalent(replayer, repaired, accumulation)):
        kept = [finding for finding in forward.findings if finding.cause not in _EQUIVALENCE_CAUSES]
        return replace(forward, comparison=equivalent, findings=kept)
    return replace(forward, comparison=repaired)


def _compare_as_equivalent(
    replayer: StepReplayer, comparison: ForwardComparison, accumulation: int
) -> ForwardComparison | None:
    """Return a comparison that accepts differing layers if the loss and all gradients agree."""
    pairing = comparison.pairing
    if not pairing.is_complete or replayer.step.gradients is None:
        return None
    all_modules = frozenset(pairing.pairs)
    unreplaced = replayer.compare(replace(comparison.setup, not_replaced=all_modules), pairing)
    steps = StepComparator(replayer, pairing, build_plan(unreplaced), accumulation)
    result = steps.calibrate_scales()
    has_same_gradients = not result.residuals and steps.trained <= result.torch.gradients.keys()
    # Values at masked time steps may be anything, if they do not affect the outputs.
    has_mask = any(call.mask is not None for call in replayer.step.calls)
    has_same_outputs = unreplaced.output_match.compared and not unreplaced.output_match.differing
    if not has_same_gradients and not (has_mask and has_same_outputs):
        return None
    setup = replace(
        comparison.setup,
        not_replaced=frozenset(run.module.name for run in unreplaced.runs if not run.matches),
        outputs_not_compared=bool(unreplaced.output_match.differing),
    )
    return replayer.compare(setup, pairing)
