"""Data classes for the inputs and results of lockstep training."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from parity.checks.findings import StageName
from parity.checks.lockstep.learning_rates import RateTracker
from parity.checks.lockstep.steps import StepResult
from parity.checks.lockstep.validation import Validation
from parity.protocol.keras_records import CallbackSideEffect, KerasRun
from parity.protocol.trace import Logs


@dataclass(frozen=True)
class Mismatch:
    """The first step of the training in which a stage differs."""

    epoch: int
    number: int
    """The 1-based step number, counted from the start of the training."""
    result: StepResult
    errors: dict[str, float]
    """The relative errors, keyed by module or tensor name."""
    restore: Callable[[], None]
    """A function that restores the port's state to the end of this step."""
    follows_update: bool
    side_effect: CallbackSideEffect | None
    """An earlier side effect of a custom callback, which may explain the mismatch."""

    @property
    def when(self) -> dict[str, str]:
        return {"first at": f"epoch {self.epoch}, step {self.number} of the training"}


class EpochMismatch(NamedTuple):
    """The tensors that differed from Keras's at the end of an epoch."""

    epoch: int
    tensors: list[str]
    side_effect: CallbackSideEffect | None = None

    @property
    def when(self) -> dict[str, str]:
        return {"first at": f"the end of epoch {self.epoch}"}


@dataclass
class LockstepLog:
    """The measurements that `LockstepRunner` accumulates step by step."""

    rates: RateTracker
    steps: int = 0
    update_only_steps: int = 0
    """The number of `steps` for which a recording holds only a few entries of the update."""
    mismatches: dict[StageName, Mismatch] = field(default_factory=dict)
    validations: list[Validation] = field(default_factory=list)
    """The first and the latest validation whose metrics differ from Keras's."""
    changed_between_epochs: EpochMismatch | None = None
    missing_average: EpochMismatch | None = None
    rate_side_effect: CallbackSideEffect | None = None
    final_side_effects: list[CallbackSideEffect] = field(default_factory=list)
    """The side effects of custom callbacks that stop the training or change its final weights."""
    keras_repeats: dict[str, bool] = field(default_factory=dict)
    """Whether each Keras random op returns the same numbers in each step, keyed by call site."""
    errors: dict[str, list[float]] = field(default_factory=dict)
    """The relative error at each compared step, by stage."""


@dataclass(frozen=True)
class KnownDifferences:
    """The differences found in the first step. Lockstep training compensates for each."""

    tensors: frozenset[str] = frozenset()
    """The names of the tensors whose updates are known to differ from Keras's."""
    port_only_tensors: frozenset[str] = frozenset()
    """The names of the tensors that only the port trains. Their gradients are set to zero."""
    optimizer_options: bool = False
    updates: bool = False
    """Whether the updates differ in a way that `UpdatePredictor` cannot reproduce."""
    has_stale_gradients: bool = False
    stays_in_eval_mode: bool = False
    is_average_missing: bool = False
    has_penalty_in_update: bool = False

    def __or__(self, other: "KnownDifferences") -> "KnownDifferences":
        return KnownDifferences(*map(operator.or_, vars(self).values(), vars(other).values()))


@dataclass(kw_only=True)
class Training(LockstepLog):
    """The result of lockstep training. `history` holds the port's logs for each epoch."""

    keras: KerasRun
    history: list[Logs]
    known: KnownDifferences
    diverges_at: int | None = None

    def get_port_mismatch(self, stage: StageName) -> Mismatch | None:
        """Return the mismatch of `stage`, unless a callback's side effect may explain it."""
        mismatch = self.mismatches.get(stage)
        return mismatch if mismatch and not mismatch.side_effect else None
