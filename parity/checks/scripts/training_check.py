"""Check one training of the torch script against one call of `fit`."""

from collections.abc import Iterator
from dataclasses import replace

from parity.checks import causes
from parity.checks.context import CheckContext, TrainingSetup
from parity.checks.data.script_data import ScriptData
from parity.checks.epochs import diagnose_resumed_pass, evaluate_uneven_epochs
from parity.checks.findings import Finding, StageName
from parity.checks.pipeline import run_pipeline
from parity.checks.reference_limits import report_limits
from parity.checks.results import CheckResult
from parity.checks.scripts.locations import ScriptLocator
from parity.checks.scripts.protocols import TracedScript
from parity.checks.scripts.remote_keras import RemoteKeras, UnsupportedKerasScriptError
from parity.checks.scripts.report import ScriptReport, create_script_report
from parity.checks.scripts.script_loop import ScriptLoop
from parity.checks.seeds.plan import create_plan
from parity.checks.simulation.earlier_trainings import EarlierTrainings
from parity.protocol.scripts import Request, SampleCollection
from parity.report.progress import Progress

_MAX_LISTED_ITEMS = 5


def check_training(
    request: Request,
    keras: RemoteKeras,
    script: TracedScript,
    collection: SampleCollection,
    earlier: EarlierTrainings,
    progress: Progress,
) -> tuple[ScriptReport, ScriptLoop]:
    """Return the report, and the loop that holds how both scripts continue."""
    port = collection.augmentations
    includes_model = bool(port.train.transforms) and not port.augments_in_step
    fit = replace(keras.fit, augmentations=keras.measure_augmentations(includes_model))
    collection = script.merge_microbatches(collection, fit.train.batch_size)
    data = ScriptData(fit, collection, request.full)
    # The collection can start from an earlier checkpoint, and then has another first batch.
    first_step = script.open_port(collection, resets_optimizer=not fit.has_earlier_fit)
    first_batch = data.build_keras_batch(first_step.batch)
    keras.start_probes(first_batch, data.build_validation_batches())
    locator = ScriptLocator(script.get_locations())
    loop = _FitLoop(request, keras, script, data, locator, earlier, progress)
    update = keras.get_probes().update
    if update and update.averages is not None:
        raise UnsupportedKerasScriptError("its optimizer keeps a moving average", fit.location)
    setup = TrainingSetup(
        first_batch,
        fit.options.epochs,
        collection.steps_per_epoch or 1,
        fit_location=fit.location,
        carried=(fit.carried, script.carried) if script.carried and earlier.has_trained else None,
    )
    report = run_pipeline(keras, script.port, setup, loop, request.accept, progress)
    script_report = create_script_report(report, loop.measure_extent(report.steps))
    return replace(script_report, plan=create_plan(loop)), loop


class _FitLoop(ScriptLoop):
    """A `ScriptLoop` that also evaluates behaviour of the user's `fit` that lockstep omits."""

    def evaluate(self, context: CheckContext, result: CheckResult) -> CheckResult:
        result = super().evaluate(context, result)
        keras = self.keras
        layout = context.keras.epoch_layout
        result = evaluate_uneven_epochs(result, layout, keras.epoch_steps, keras.fit.location)
        if "data" not in {*result.unseen, *(finding.stage for finding in result.findings)}:
            location = self.locator.get_location("batches")
            result = result.add(*diagnose_resumed_pass(self.data, layout, location))
        result = result.add(*self._diagnose_coverage(result))
        return result.add(*report_limits(keras.simulation_limits, keras.fit.location))

    def _diagnose_coverage(self, result: CheckResult) -> Iterator[Finding]:
        """Yield a finding for each part of the data whose compared batches lack required items."""
        lockstep = self._lockstep
        if not lockstep.epochs or not result.training or result.training.diverges_at:
            return
        missing: dict[StageName, list[str]] = {}
        if lockstep.is_truncated or lockstep.shortened_to:
            missing["loss"] = self.data.train_coverage.describe_missing(lockstep.covered_items)
        missing["validation"] = self.data.describe_uncovered_validation()
        for stage, items in missing.items():
            if items:
                listed = ", ".join(items[:_MAX_LISTED_ITEMS])
                if len(items) > _MAX_LISTED_ITEMS:
                    listed += f" and {len(items) - _MAX_LISTED_ITEMS:,} more"
                samples = self.data.validation if stage == "validation" else None
                location = samples.location if samples else self.locator.get_location("batches")
                evidence = {"not compared": listed}
                yield causes.UNCOMPARED_BATCHES.report(evidence, location, stage=stage)
