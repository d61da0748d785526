"""The epoch loop of `check_port` and `verify_port`, around the user's two functions."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from parity.checks import stages
from parity.checks.context import CheckContext
from parity.checks.epochs import evaluate_uneven_epochs
from parity.checks.findings import FUNCTION_TERMS, StageName
from parity.checks.lockstep.free_running import run_free_training
from parity.checks.lockstep.records import KnownDifferences, Training
from parity.checks.lockstep.training import LockstepRunner
from parity.checks.results import CheckResult, Unseen
from parity.checks.stages.stage import Stage
from parity.protocol.workload import Workload
from parity.recording import version_1
from parity.recording.playback import Playback
from parity.report.progress import Progress


@dataclass(frozen=True)
class FunctionLoop:
    workload: Workload
    progress: Progress
    terms = FUNCTION_TERMS

    @property
    def stages(self) -> Sequence[Stage]:
        return stages.list_function_stages(self.workload)

    def run_lockstep(
        self, context: CheckContext, known: KnownDifferences, stages: Collection[StageName]
    ) -> Iterable[Training | Unseen]:
        if isinstance(context.reference, version_1.Playback):
            runs = context.reference.list_runs()
            return run_free_training(context, known, self.workload, runs, self.progress)
        return [LockstepRunner(context, known, stages, self.progress).run()]

    def evaluate(self, context: CheckContext, result: CheckResult) -> CheckResult:
        """Add uneven-epoch findings to `result`, except for a recording (no epoch layout)."""
        if isinstance(context.reference, Playback):
            return result
        return evaluate_uneven_epochs(result, self.workload.get_epoch_layout())
