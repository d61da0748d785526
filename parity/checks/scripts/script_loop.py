"""The epoch loop of a script, as the pipeline runs and evaluates it."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from parity.checks import causes
from parity.checks.context import CheckContext
from parity.checks.data.evaluation import DataStage
from parity.checks.data.later_epochs import EpochBatches
from parity.checks.data.script_data import ScriptData
from parity.checks.findings import Finding, StageName, Terms
from parity.checks.lockstep.limits import compute_limits
from parity.checks.lockstep.records import KnownDifferences, Training
from parity.checks.lockstep.script import ScriptLockstep, ScriptLockstepRunner
from parity.checks.results import CheckResult, Note, Skipped
from parity.checks.scripts.locations import ScriptLocator
from parity.checks.scripts.protocols import TracedScript
from parity.checks.scripts.remote_keras import RemoteKeras, UnsupportedKerasScriptError
from parity.checks.scripts.report import Extent
from parity.checks.scripts.terms import build_terms
from parity.checks.simulation.earlier_trainings import EarlierTrainings
from parity.checks.simulation.evaluation import Simulations, SimulationStage
from parity.checks.simulation.learning_rates import SimulationPair
from parity.checks.simulation.script_metrics import ScriptMetrics
from parity.checks.simulation.simulator import Simulator
from parity.checks.stages import MODEL_STAGES
from parity.checks.stages.script_validation import evaluate_modes, explain_metric_difference
from parity.core.errors import InputError
from parity.equivalents.layers.normalization import uses_batch_statistics
from parity.protocol.scripts import Request, ScriptBatch, UnsupportedScriptError
from parity.protocol.simulations import SimulationRequest
from parity.protocol.torch_records import SourceLocation
from parity.report.progress import Progress
from parity.runner.script import ScriptError

_MICROBATCH_CAUSES = causes.BATCH_SIZE, causes.ACCUMULATION
_SCALER_SYMPTOMS = causes.GRADIENT_SCALE, causes.CLIPPING, causes.CLIPPING_EXTRA
_SIMULATED_STAGES: tuple[StageName, ...] = ("update", "validation", "stopping")
"""The stages that require the simulations to be fully compared."""


@dataclass
class ScriptLoop:
    request: Request
    keras: RemoteKeras
    script: TracedScript
    data: ScriptData
    locator: ScriptLocator
    earlier: EarlierTrainings
    progress: Progress
    metrics: ScriptMetrics | None = None
    _lockstep: ScriptLockstep = field(default_factory=ScriptLockstep)
    _simulations: Sequence[SimulationPair] = ()
    stages = MODEL_STAGES

    def __post_init__(self) -> None:
        self._simulator = Simulator(self.keras, self.script, self.data)

    @property
    def terms(self) -> Terms:
        return build_terms(self.locator.records)

    @property
    def next_training(self) -> SourceLocation | None:
        """Where a simulation reached another training of the port, if one did."""
        return self._simulator.next_training

    @property
    def final_request(self) -> SimulationRequest:
        """How the port finishes this training before it starts another."""
        return self._simulator.final_request

    def run_lockstep(
        self, context: CheckContext, known: KnownDifferences, stages: Collection[StageName]
    ) -> Iterable[Training]:
        is_repeat = self.earlier.record_lockstep(self.keras.fit.location, self.script.location)
        limits = compute_limits(self.data, is_repeat)
        runner = ScriptLockstepRunner(
            context, known, stages, self.progress, self.script, self.data, limits
        )
        self._lockstep = runner.lockstep
        self.keras.batch_provider = runner
        try:
            training = runner.run()
        except InputError as error:
            if not self._is_shortened:
                raise
            what = error.summary if isinstance(error, ScriptError) else str(error).rstrip(".")
            reason = f"on shortened epochs, which --full avoids, {what}"
            raise UnsupportedScriptError(reason) from error
        self.script.end_lockstep()
        return [training]

    def evaluate(self, context: CheckContext, result: CheckResult) -> CheckResult:
        data_stage = DataStage(self.data, self.locator)
        result = data_stage.evaluate_first_epoch(context, result)
        result = self._attribute_to_microbatches(context, result)
        result = self._attribute_to_scaler(result)
        result = data_stage.evaluate_epochs(self._lockstep.batches, result)
        result = result.add(*evaluate_modes(context, result.training, self.data, self._lockstep))
        if self._lockstep.epochs:
            result = self._evaluate_simulations(context, data_stage, result)
        else:
            result = _skip_simulations(result)
        result = result.add(*self._diagnose_carried_optimizer(context), *self._finish_keras())
        context.port.used_autocast = self.script.used_autocast
        located = (self.locator.locate_finding(finding, context) for finding in result.findings)
        return result.with_findings(located)

    def raise_late_error(self) -> None:
        """Raise the port's exception after the training, unless the check may have caused it."""
        error = self.script.late_error
        # An error is expected after a shortened training, and an assertion after an altered one.
        if error and not self._is_shortened and not error.is_assertion:
            raise error

    def measure_extent(self, step_count: int) -> Extent:
        lockstep, data = self._lockstep, self.data
        has_ended = bool(lockstep.epochs) and lockstep.ended_by in ("port", "keras")
        is_whole = has_ended and not self._is_shortened
        max_steps = (data.collection.steps_per_epoch or 0) * data.fit.options.epochs
        return Extent(
            steps=step_count,
            total_steps=step_count if is_whole else max_steps if max_steps >= step_count else None,
            epochs=max(len(lockstep.epochs), 1) if lockstep.has_run else 0,
            shortened_to=lockstep.shortened_to,
            validation_batches=data.validation_limit and len(data.validation_indices),
            is_whole=is_whole,
            ended_by=lockstep.ended_by,
            curves=len(self._simulations),
            rehearsed_epochs=max((pair.keras.epochs for pair in self._simulations), default=0),
        )

    @property
    def _is_shortened(self) -> bool:
        return bool(self._lockstep.shortened_to or self.data.validation_limit)

    def _attribute_to_microbatches(self, context: CheckContext, result: CheckResult) -> CheckResult:
        """Replace the findings that accumulated batches cause, whether or not they were merged."""
        if (count := self.script.microbatch_count) > 1:
            return result.with_findings(
                causes.MICROBATCH_LOSS.report(finding.evidence, count=count)
                if finding.cause in (causes.LOSS_UNKNOWN, causes.SUM_FOR_MEAN)
                else finding
                for finding in result.findings
            )
        update = context.keras.update
        if not update or not all(map(result.has_cause, _MICROBATCH_CAUSES)):
            return result
        # Batch normalization makes the update depend on the size of each batch.
        calls = (call for call in context.replayer.step.calls if call.kind == "BatchNormalization")
        has_statistics = any(map(uses_batch_statistics, calls))
        if has_statistics or not self.data.is_accumulation_equivalent(update.accumulation):
            return result
        keras_size, torch_size = self.data.fit.train.batch_size, max(self.data.train.batch_sizes)
        reason = (
            f"each update has Keras's {keras_size * update.accumulation} samples, but in batches "
            f"of {torch_size}. For the check, use batches of {keras_size} and accumulate as Keras "
            "does"
        )
        error = UnsupportedScriptError(reason, self.locator.get_location("backward"))
        kept = (finding for finding in result.findings if finding.cause not in _MICROBATCH_CAUSES)
        return result.with_findings(kept).add(
            report_unsupported_script(self.request, error, "update")
        )

    def _attribute_to_scaler(self, result: CheckResult) -> CheckResult:
        """Replace the findings about the size of the gradients, if a `GradScaler` explains them."""
        location = self.locator.get_location("scaler_misuse")
        return result.with_findings(
            causes.SCALER_MISUSE.report(finding.evidence, location)
            if location and finding.cause in _SCALER_SYMPTOMS
            else finding
            for finding in result.findings
        )

    def _evaluate_simulations(
        self, context: CheckContext, data_stage: DataStage, result: CheckResult
    ) -> CheckResult:
        assert result.training
        metrics = ScriptMetrics(context, self.data, self._lockstep, self.script.locate_site)
        self.metrics = metrics
        training = metrics.add_monitored_curve(result.training)
        result = result.add(training, *metrics.describe_unseen())
        # Matching metrics prove that different targets are only another representation.
        if not metrics.has_validation_metrics():
            result = result.add(*data_stage.diagnose_validation_targets())
        if reason := explain_metric_difference(context, result, self._lockstep):
            result = result.add(Skipped("validation", reason))
        recorded: Iterable[tuple[int, list[ScriptBatch], bool]] = ()
        try:
            stage = SimulationStage(
                metrics, self._simulator, self.locator.records, self.earlier, self.progress
            )
            for output in stage.evaluate(training, metrics_may_differ=bool(reason)):
                is_reload = isinstance(output, Finding) and output.cause is causes.BETWEEN_EPOCHS
                if isinstance(output, Simulations):
                    self._simulations = output.pairs
                    recorded = output.iterate_batches()
                elif not (is_reload and result.has_cause(causes.BETWEEN_EPOCHS)):
                    result = result.add(output)
        except UnsupportedScriptError as error:
            result = result.add(report_unsupported_script(self.request, error, "stopping"))
            result = _skip_stages(result, _SIMULATED_STAGES[:2], "the simulation did not finish")
        if result.has_cause(causes.FREQUENCY, causes.NO_VALIDATION):
            result = _skip_stages(result, ["update"], "its schedule was not simulated")
        if is_unmerged := self.script.microbatch_count > 1:
            recorded = [(epoch, [item], False) for epoch, items, _ in recorded for item in items]
        epochs = (
            EpochBatches(
                epoch, list(map(self.data.match_rows, items)), is_whole, items, is_unmerged
            )
            for epoch, items, is_whole in recorded
        )
        return data_stage.evaluate_epochs(epochs, result)

    def _diagnose_carried_optimizer(self, context: CheckContext) -> Iterable[Finding]:
        if context.setup.carried is None or self.keras.fit.has_earlier_fit:
            return
        keras, torch = (state.optimizer for state in context.setup.carried)
        what = context.keras.update.optimizer if context.keras.update else "optimizer"
        if keras == "new" and torch != "new":
            yield causes.LEAKED_OPTIMIZER.report()
        elif (keras, torch) == ("continued", "new"):
            yield causes.NEW_OPTIMIZER.report(what=what)
        elif keras != "irrelevant" and "other" in (keras, torch):
            yield causes.OPTIMIZER_STATE.report({}, self.keras.fit.location, what=what)

    def _finish_keras(self) -> Iterable[Note]:
        if self.keras.fit.has_earlier_fit:
            yield Note("The earlier calls of fit made one step each.")
        self.earlier.loads_checkpoint = self.keras.finish().loaded == "best"
        if keras_error := self.keras.finish().error:
            yield Note(
                "The Keras script did not run to its end after fit, so we did not see whether it "
                "calls fit again, or which weights it loads and evaluates. "
                f"It ended with: {keras_error}."
            )


def report_unsupported_script(
    request: Request, error: UnsupportedScriptError, stage: StageName
) -> Finding:
    script = request.keras if isinstance(error, UnsupportedKerasScriptError) else request.torch
    return causes.UNSUPPORTED_SCRIPT.report(
        {}, error.location, stage=stage, script=Path(script.path).name, reason=error.reason
    )


def _skip_stages(result: CheckResult, stages: Iterable[StageName], reason: str) -> CheckResult:
    return result.add(*(Skipped(stage, reason, is_fallback=True) for stage in stages))


def _skip_simulations(result: CheckResult) -> CheckResult:
    result = _skip_stages(result, _SIMULATED_STAGES, "no epoch could be followed to its end")
    if any(finding.cause is not causes.ROUNDING for finding in result.findings):
        return result
    what = "The first epoch takes too long to reach its end"
    return result.add(causes.BEYOND_LOCKSTEP.report(stage="validation", what=what))
