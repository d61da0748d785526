"""The pipeline of `check`, `check_port` and `verify_port`.

The phases are: measure and evaluate the first step, run and evaluate the training in lockstep, and
build the report. Each phase returns a new `CheckResult`.
"""

from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Protocol

from parity.checks import causes
from parity.checks.context import CheckContext, TrainingSetup, measure_first_step
from parity.checks.findings import STAGE_NAMES, Finding, StageName, Terms
from parity.checks.lockstep.records import KnownDifferences, Training
from parity.checks.lockstep.steps import STEP_STAGES
from parity.checks.protocols import TorchPort
from parity.checks.reference_limits import (
    diagnose_optimizer_state,
    report_limits,
    withhold_differences,
)
from parity.checks.report import PortReport, TrainingHistory, merge_findings
from parity.checks.results import CheckResult, Note, Skipped, StageOutput, Unseen
from parity.checks.stages.stage import Stage
from parity.checks.stages.stopping import compute_outcome
from parity.conformance.faults import FAULTS
from parity.core.errors import InputError
from parity.equivalents.dropouts import NOISE_LAYERS
from parity.equivalents.optimizers import OPTIMIZERS
from parity.protocol.reference import Reference
from parity.report.findings import ReportedFinding
from parity.report.progress import Progress

_PREVENT_LOCKSTEP = (
    causes.UNSUPPORTED_LAYER,
    causes.RESET_AFTER,
    causes.HARD_SIGMOID,
    causes.RECURRENT_ACTIVATION,
    causes.CUSTOM_CELL_ACTIVATION,
    causes.SEVERAL_PASSES,
)
"""The causes that prevent running the port with Keras's weights and steps."""
_LOCKSTEP_STAGES = STAGE_NAMES[STAGE_NAMES.index("forward") : STAGE_NAMES.index("stopping")]


class TrainingLoop(Protocol):
    """The port's epoch loop: a `FunctionLoop` over the user's functions, or a `ScriptLoop`."""

    @property
    def stages(self) -> Sequence[Stage]: ...

    @property
    def terms(self) -> Terms: ...

    def run_lockstep(
        self, context: CheckContext, known: KnownDifferences, stages: Collection[StageName]
    ) -> Iterable[Training | Unseen]:
        """Train the port in lockstep with Keras, and compare `stages` at each step."""

    def evaluate(self, context: CheckContext, result: CheckResult) -> CheckResult:
        """Return `result` with the epoch loop's findings, which may replace step findings."""


def run_pipeline(
    reference: Reference,
    port: TorchPort,
    setup: TrainingSetup,
    loop: TrainingLoop,
    accept: frozenset[str],
    progress: Progress,
) -> PortReport:
    progress("the first step")
    context = measure_first_step(reference, port, setup)
    stages, result = _evaluate_first_step(context, loop.stages)
    result = _run_lockstep(context, loop, result, progress)
    result = _evaluate_training(context, stages, result)
    result = loop.evaluate(context, result)
    result = result.add(*report_limits(context.keras.limits, setup.fit_location))
    result = diagnose_optimizer_state(context, withhold_differences(result, accept))
    return _build_report(context, result.add(*_generate_notes(context)), loop.terms, accept)


def validate_accept(accept: Iterable[str] | str | None) -> frozenset[str]:
    names = frozenset([accept] if isinstance(accept, str) else accept or ())
    options = {"weight_decay"}  # A finding about an optimizer's option is named after it.
    for rule in OPTIMIZERS:
        options.update(rule.options, rule.builtin_only)
    valid_names = {option.replace("_", "-") for option in options}
    valid_names.update(STAGE_NAMES, (fault.name for fault in FAULTS))
    valid_names.update(cause.name for cause in causes.CAUSES if "{" not in cause.name)
    if unknown := sorted(map(repr, names - valid_names)):
        raise InputError(
            f"accept names {', '.join(unknown)}, which is neither a stage nor a finding. Use a "
            "name from a heading of the report, such as 'initialization' or 'epsilon-placement'."
        )
    return names


def _evaluate_first_step(
    context: CheckContext, stages: Sequence[Stage]
) -> tuple[list[Stage], CheckResult]:
    """Evaluate the `stages` whose prerequisites hold, and return them with the `CheckResult`."""
    unmet = {stage: stage.find_unmet_prerequisite(context) for stage in stages}
    ready = [stage for stage in stages if not unmet[stage]]
    result = CheckResult(skipped={stage.name: reason for stage, reason in unmet.items() if reason})
    for stage in ready:
        result = result.add(*stage.evaluate_first_step(context, result.known))
    if context.search.is_truncated:
        result = result.with_findings(map(_attribute_to_pairing, result.findings))
    return ready, result


def _attribute_to_pairing(finding: Finding) -> Finding:
    """Attribute an unexplained `finding` to the pairings that the search did not try."""
    if finding.is_unexplained and finding.stage in STEP_STAGES:
        return causes.AMBIGUOUS_PAIRING.report(finding.evidence, finding.location)
    return finding


def _run_lockstep(
    context: CheckContext, loop: TrainingLoop, result: CheckResult, progress: Progress
) -> CheckResult:
    if not context.setup.epochs:
        return result.add(Unseen("training", "the training after its first step, as epochs is 0"))
    is_prevented = result.has_cause(*_PREVENT_LOCKSTEP)
    if is_prevented or not context.pairing.is_complete or not context.keras.update:
        reason = "the port could not be run through the training"
        return result.add(*(Skipped(stage, reason, is_fallback=True) for stage in _LOCKSTEP_STAGES))
    progress("the training")
    for stage in STEP_STAGES[1:]:  # A loss or gradient that differs would only do so again.
        if context.first_step.get_residuals(stage):
            reason = "it differs from the first step on"
            result = result.add(Skipped(stage, reason, is_fallback=True))
    compared = set(STEP_STAGES) - (result.skipped.keys() - {"forward"})
    return result.add(*loop.run_lockstep(context, result.known, compared))


def _evaluate_training(
    context: CheckContext, stages: Sequence[Stage], result: CheckResult
) -> CheckResult:
    if result.training is None:
        return result
    reported = set(map(_get_identity, result.findings))
    for stage in stages:
        assert result.training
        for output in list(stage.evaluate_training(context, result.training)):
            if not isinstance(output, Finding) or _get_identity(output) not in reported:
                result = result.add(output)
    assert result.training
    return result.add(*_describe_uncompared_steps(result.training))


def _get_identity(finding: Finding) -> Hashable:
    """Return a key that is equal for a first-step `finding` and its recurrence in training."""
    if finding.is_unexplained and finding.stage != "validation":
        return finding.key, *map(str, finding.evidence.values())
    return finding.key


def _describe_uncompared_steps(training: Training) -> Iterator[StageOutput]:
    for stage, mismatch in training.mismatches.items():
        reason = f"the {stage} stage differs from step {mismatch.number} on"
        hidden = STEP_STAGES[STEP_STAGES.index(stage) :] if stage in STEP_STAGES else [stage]
        yield from (Skipped(name, reason, is_fallback=True) for name in hidden)
    if training.update_only_steps:
        yield Unseen(
            "training",
            f"the losses and gradients in {training.update_only_steps:,} of the "
            f"{training.steps:,} steps, for which the recording holds only the update",
        )
    if step := training.diverges_at:
        description = f"the training from step {step} on, where Keras's own values diverge"
        yield Unseen("training", description)


def _build_report(
    context: CheckContext, result: CheckResult, terms: Terms, accept: frozenset[str]
) -> PortReport:
    def render(finding: Finding) -> ReportedFinding:
        rendered = finding.render(terms)
        names = rendered.stage, rendered.name, finding.former_name
        replacement = _find_replacement(finding, result.findings)
        fixed_by = replacement.render(terms).name if replacement else None
        return replace(rendered, accepted=not accept.isdisjoint(names), fixed_by=fixed_by)

    findings = [render(_add_default_location(finding, context)) for finding in result.findings]
    if all(finding.accepted or finding.verdict == "rounding" for finding in findings):
        # An accepted finding must hide no other, so a stage that it made us skip does not pass.
        for stage, reason in result.skipped.items():
            findings.append(render(causes.NOT_COMPARED.report(stage=stage, reason=reason)))
    training = result.training
    runs = {}
    if training and training.history:
        keras = training.keras
        outcome = compute_outcome(context, keras, training.history)
        runs["keras"] = TrainingHistory(keras.history, keras.outcome, keras.rates)
        runs["torch"] = TrainingHistory(training.history, outcome, keras.rates)
    return PortReport(
        findings=merge_findings(findings),
        judged=STAGE_NAMES,
        pairs=context.pairing.get_names(),
        unjudged={str(stage): reason for stage, reason in result.skipped.items()},
        unseen=result.unseen,
        notes=list(result.notes),
        versions=context.reference.versions,
        settings=context.keras.callbacks.settings,
        runs=runs,
        steps=training.steps if training else 0,
        gaps=training.errors if training else {},
    )


def _find_replacement(finding: Finding, findings: Sequence[Finding]) -> Finding | None:
    """Return the last other default in `findings` whose fix replaces `finding.component`."""
    if not finding.is_default or not finding.component:
        return None
    related = (item for item in reversed(findings) if item.component == finding.component)
    last = next((item for item in related if item.is_default and item.replaces_component), None)
    return last if last and last.cause is not finding.cause else None


def _add_default_location(finding: Finding, context: CheckContext) -> Finding:
    """Give an unlocated `finding` the location of `backward()`, `step()` or the user's function."""
    if finding.location or finding.stage == "stopping":
        return finding
    is_in_validate = finding.stage == "validation" and finding.cause is not causes.MISSING_TRAIN
    location = context.port.locate_function("validate" if is_in_validate else "train_step")
    call = {"loss": "backward", "gradients": "backward", "update": "step"}.get(finding.stage, "")
    return replace(finding, location=context.first_step.torch.locations.get(call, location))


def _generate_notes(context: CheckContext) -> Iterator[Note]:
    keras = context.keras
    calls = keras.model.step.calls
    noise = (call for call in calls if call.kind in NOISE_LAYERS and "rate" in call.config)
    if idle := [call.name for call in noise if call.config["rate"] and not call.training]:
        yield Note(
            f"Keras trains with {', '.join(idle)} switched off. That happens after a layer is "
            "called with training=False, and in a call() that has no `training` argument."
        )
    if keras.mixed_precision or context.port.used_autocast:
        yield Note(
            "Mixed precision was switched off, so the models were compared in float32. Outside "
            "the check, both round more coarsely, and not in the same way."
        )
    if keras.other_backend:
        yield Note(
            f"Your Keras backend is set to {keras.other_backend}, but the check ran Keras on "
            "TensorFlow. The result holds for Keras on TensorFlow."
        )
    if keras.probe_samples:
        yield Note(
            "To save memory, the trial step that comes before the training used only "
            f"{keras.probe_samples} samples."
        )
    if left_out := ", ".join(keras.callbacks.left_out):
        yield Note(f"These callbacks were not run, as they only log or save: {left_out}.")
