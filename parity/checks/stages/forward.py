"""The `forward` stage: compare each layer's output for the same input."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from parity.checks import causes
from parity.checks.context import CheckContext
from parity.checks.diagnosis.forward import diagnose_augmentation, diagnose_forward
from parity.checks.findings import Finding
from parity.checks.lockstep.records import KnownDifferences, Mismatch, Training
from parity.checks.lockstep.steps import STEP_STAGES
from parity.checks.results import Note, Skipped, StageOutput, Unseen
from parity.checks.stages.stage import NOT_ALL_WEIGHTS_COPIED, Stage
from parity.protocol.torch_records import ForwardObserver, TorchRandomOp


def _evaluate_first_step(context: CheckContext, known: KnownDifferences) -> Iterator[StageOutput]:
    findings = [_attribute_to_layout(context, finding) for finding in context.forward.findings]
    if preprocessing_in_data := context.preprocessing_in_data:
        layers = ", ".join(preprocessing_in_data.layers)
        yield Unseen("preprocessing", f"what the port's data pipeline does in place of {layers}")
        if not preprocessing_in_data.is_certain:
            yield causes.PREPROCESSING.report(layers=layers)
    if findings and context.first_step.torch.backward_calls > 1 and _is_batch_split(context):
        yield causes.SEVERAL_PASSES.report()
    elif not _has_equal_weights(context):
        # Where weights could not be made equal, only a fault that was repaired is certain.
        certain = [finding for finding in findings if not _is_uncertain(finding)]
        if len(certain) < len(findings) or not findings:
            yield Skipped("forward", NOT_ALL_WEIGHTS_COPIED)
        yield from certain
    else:
        yield from findings
    if undecided := context.search.ambiguous_modules:
        yield Note(
            f"The modules {', '.join(undecided)} can be paired with Keras's layers in several "
            "ways, which all give the same results. Pass mapping= to choose one."
        )


def _is_uncertain(finding: Finding) -> bool:
    return finding.is_unexplained or finding.cause is causes.PAIRED_BY_SHAPE


def _is_batch_split(context: CheckContext) -> bool:
    """Return whether the size of the first module's input differs from Keras's."""
    runs = context.forward.comparison.runs
    return bool(runs) and runs[0].input_alignment is None


def _attribute_to_layout(context: CheckContext, finding: Finding) -> Finding:
    """Attribute an unexplained `finding` to a guessed weight layout, if there is one."""
    guessed = [str(pair.module) for pair in context.pairing.fitting_pairs if pair.is_ambiguous]
    if not finding.is_unexplained or not guessed:
        return finding
    evidence = {**finding.evidence, "paired by shape": ", ".join(guessed)}
    return causes.PAIRED_BY_SHAPE.report(evidence, finding.location)


def _has_equal_weights(context: CheckContext) -> bool:
    pairing = context.pairing
    lacks_weights = any(
        pair.missing_roles or pair.unsupported_options for pair in pairing.fitting_pairs
    )
    return pairing.is_complete and not lacks_weights


def _evaluate_training(context: CheckContext, training: Training) -> Iterator[StageOutput]:
    yield from _diagnose_late_augmentation(context)
    yield from _diagnose_seeds(context, training.keras_repeats)
    # A fault after the last layer with weights first shows in the loss.
    for stage in reversed(STEP_STAGES[:2]):
        if not (mismatch := training.get_port_mismatch(stage)):
            continue
        findings = _diagnose_mismatch(context, mismatch)
        if findings and stage == "loss":
            mismatches = dict(training.mismatches)
            mismatches.setdefault("forward", mismatches.pop("loss"))
            yield replace(training, mismatches=mismatches)
        if not findings and stage == "forward" and mismatch.result.get_residuals("forward"):
            module, error = next(iter(mismatch.errors.items()))
            findings = [causes.FORWARD_UNKNOWN.report({"shows at": module, "relative gap": error})]
        for finding in findings:
            yield replace(finding, evidence={**mismatch.when, **finding.evidence})
        if findings:
            return


def _diagnose_mismatch(context: CheckContext, mismatch: Mismatch) -> list[Finding]:
    replayer = context.create_replayer(mismatch)
    comparison = replayer.compare(context.forward.comparison.setup, context.pairing)
    findings = diagnose_forward(replayer, comparison, lambda: None).findings
    known = {finding.key for finding in context.forward.findings}
    return [finding for finding in findings if finding.key not in known]


def _diagnose_late_augmentation(context: CheckContext) -> Iterator[Finding]:
    """Yield findings from resampling the port's augmentation, which the lockstep run bypassed."""
    comparison = context.forward.comparison
    runs = [run for run in comparison.runs if run.module.name == comparison.setup.augmented]
    augmentation_causes = causes.AUGMENTATION, causes.AUGMENTATION_UNSEEN
    was_reported = any(finding.cause in augmentation_causes for finding in context.forward.findings)
    if runs and not was_reported:
        keras = context.reference.sample_augmented_inputs()
        for finding in diagnose_augmentation(context.replayer, runs[0], keras):
            yield replace(finding, evidence={"first at": "the end of training", **finding.evidence})


class _RandomOpRecorder(ForwardObserver):
    needs_details = True
    needs_random_ops = True

    def __init__(self) -> None:
        self.random_ops: list[TorchRandomOp] = []

    def on_random_op(self, op: TorchRandomOp) -> None:
        self.random_ops.append(op._replace(input=None))


def _diagnose_seeds(context: CheckContext, keras_repeats: Mapping[str, bool]) -> Iterator[Finding]:
    pairs = context.plan.random_ops
    if not any(pair.site in keras_repeats for pair in pairs):
        return
    batches = context.setup.validation_batches
    steps = _RandomOpRecorder(), _RandomOpRecorder()
    for observer in steps:
        if batches:
            context.port.validate(batches, ForwardObserver())
        context.port.step(context.replayer.batch, observer)
    for pair, first, second in zip(pairs, steps[0].random_ops, steps[1].random_ops, strict=False):
        repeats = first.generator_state == second.generator_state
        repeats_in_keras = keras_repeats.get(pair.site or "")
        if repeats_in_keras is None or repeats_in_keras == repeats:
            continue
        evidence = {"keras": pair.site, "torch": first.location.module or first.function}
        repeating, other = ("The port", "Keras") if repeats else ("Keras", "the port")
        yield causes.FIXED_SEED.report(evidence, first.location, repeating=repeating, other=other)
        return


STAGE = Stage("forward", _evaluate_first_step, _evaluate_training)
