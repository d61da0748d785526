"""The `Stage` type, and the prerequisites common to several stages."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from parity.checks.context import CheckContext
from parity.checks.findings import StageName
from parity.checks.lockstep.records import KnownDifferences, Training
from parity.checks.results import Skipped, StageOutput

NOT_ALL_WEIGHTS_COPIED = "some of Keras's weights could not be copied to the port"


class Prerequisite(NamedTuple):
    is_met: Callable[[CheckContext], bool]
    skip_reason: str
    """The reason that the report gives for skipping the stage."""


ALL_WEIGHTS_PAIRED = Prerequisite(
    lambda context: context.pairing.is_complete, NOT_ALL_WEIGHTS_COPIED
)


class Stage(NamedTuple):
    name: StageName
    compare_first_step: Callable[[CheckContext, KnownDifferences], Iterable[StageOutput]]
    """The function that compares the first step, given the differences found by earlier stages."""
    evaluate_training: Callable[[CheckContext, Training], Iterable[StageOutput]] = lambda *_: ()
    prerequisites: tuple[Prerequisite, ...] = ()
    full_coverage: Prerequisite | None = ALL_WEIGHTS_PAIRED
    """The prerequisite for passing. If unmet, the stage still reports faults in the paired part."""

    def evaluate_first_step(
        self, context: CheckContext, known: KnownDifferences
    ) -> Iterator[StageOutput]:
        yield from self.compare_first_step(context, known)
        if self.full_coverage and not self.full_coverage.is_met(context):
            yield Skipped(self.name, self.full_coverage.skip_reason, is_fallback=True)

    def find_unmet_prerequisite(self, context: CheckContext) -> str | None:
        unmet = (item.skip_reason for item in self.prerequisites if not item.is_met(context))
        return next(unmet, None)


def _has_same_outputs(context: CheckContext) -> bool:
    comparison = context.forward.comparison
    if context.keras.loss.penalty and not context.pairing.is_complete:
        return False
    if comparison.output_match.compared:
        return not comparison.output_match.differing
    return comparison.is_reproduced and context.pairing.is_complete


def _has_same_values(context: CheckContext) -> bool:
    return context.forward.comparison.is_reproduced and context.pairing.is_complete


ONE_KERAS_UPDATE = Prerequisite(
    lambda context: context.keras.update is not None,
    "Keras's train_step does not make exactly one update",
)
SAME_OUTPUTS = Prerequisite(_has_same_outputs, "the outputs or the weights differ")
SAME_FORWARD_PASS = Prerequisite(_has_same_values, "the forward pass differs")
SAME_LOSS = Prerequisite(
    lambda context: not context.first_step.get_residuals("loss"), "the loss differs"
)
