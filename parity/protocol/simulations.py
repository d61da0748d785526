"""The requests and results of running both scripts on synthetic curves."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from parity.core.arrays import Array
from parity.protocol.conditions import Branch, ConditionTraces
from parity.protocol.keras_records import CallbackSideEffect
from parity.protocol.scripts import ScalarKey, ScriptBatch
from parity.protocol.torch_records import SourceLocation
from parity.protocol.trace import Logs
from parity.stopping.settings import Settings


def has_nan(logs: Logs) -> bool:
    return any(map(math.isnan, logs.values()))


class Monitor(NamedTuple):
    """A Keras callback that monitors a metric for improvement."""

    callback: str
    settings: Settings
    code: str = ""
    """The keyword arguments of the equivalent `torch_side.ReduceLROnPlateau`, as code."""
    plateau_epochs: int = 0
    """The plateau length that takes the rate to `min_lr`, and triggers one more reduction."""


@dataclass(frozen=True, eq=False)
class KerasSimulation:
    """The result of the user's callbacks on a synthetic curve."""

    epochs: int
    stopped: bool
    kept_epoch: int | None
    checkpoint_epoch: int | None
    """The epoch of the last file that a `ModelCheckpoint` wrote."""
    rates: list[Array]
    """For each epoch: the learning rate of each update, or one rate for all updates."""
    side_effects: list[tuple[int, CallbackSideEffect]]
    initial_weight_epochs: list[int | None]
    """For each epoch after the first: the epoch of the weights that it starts from."""
    error: str | None = None
    """The exception that a callback raised in the last epoch. The other results are then empty."""


class MetricOverride(NamedTuple):
    """Replace a scalar of the script with the value of `metric` times `scale`, plus `shift`."""

    metric: str
    scale: float = 1.0
    shift: float = 0.0


StepSignature = frozenset[tuple[Hashable, Hashable]]
"""The operations, constants and options of a step, as pairs of a key and a value."""


class ComparedSteps(NamedTuple):
    """The step signatures of the lockstep, excluding the batch-dependent `batch_keys`."""

    signatures: frozenset[StepSignature] = frozenset()
    batch_keys: frozenset[Hashable] = frozenset()


class UncomparedStep(NamedTuple):
    epoch: int
    location: SourceLocation | None


SHORT_EVALUATION_BATCHES = 3
"""The number of batches in each evaluation pass of a shortened simulation."""


@dataclass(frozen=True)
class SimulationRequest:
    """A run of the torch script with the model stubbed, and with the metrics of `history`."""

    history: Sequence[Logs]
    overrides: Mapping[ScalarKey, MetricOverride]
    max_steps: float
    """The total step count after which the simulation ends as "over budget"."""
    steps: int | None = None
    """The number of steps after which each epoch is truncated."""
    skipped_updates: int = 0
    """The number of scheduler steps to run instead of the truncated updates."""
    shortens_validation: bool = True
    records_batches: bool = False
    is_detailed: bool = False
    """Whether to check every step, and the optimizer's state between epochs."""
    forced_branch: Branch | None = None
    compared_steps: ComparedSteps = field(default_factory=ComparedSteps)


class SavedFile(NamedTuple):
    epoch: int | None
    is_after_training: bool


@dataclass(eq=False)
class TorchSimulation:
    """The result of the torch script on a synthetic curve."""

    epochs: int = 0
    end: Literal["ended", "went on", "over budget", "raised"] = "ended"
    error: str | None = None
    """The exception that the script raised, during or after training."""
    kept_epochs: list[tuple[int | None, int | None]] = field(default_factory=list)
    """The epochs of the parameters and buffers used after training, or of all copies if unused."""
    rates: list[Array] = field(default_factory=list)
    """For each epoch: the learning rates, by update (rows) and parameter group (columns)."""
    validated_epochs: list[int] = field(default_factory=list)
    decisions: list[dict[SourceLocation, bool]] = field(default_factory=list)
    """For each epoch: the results of the comparisons that the script made after it."""
    uncompared_step: UncomparedStep | None = None
    """The first step whose signature did not occur in the lockstep."""
    initial_weight_epochs: list[int | None] = field(default_factory=list)
    """For each epoch after the first: the epoch of the weights that it starts from."""
    batches: dict[int, list[ScriptBatch]] = field(default_factory=dict)
    """The first batch of each epoch, or all its batches in a detailed simulation."""
    conditions: ConditionTraces = field(default_factory=dict)
    is_shortened: bool = False
    """Whether the epochs were truncated."""
    computed_metrics: dict[tuple[int, str], float] = field(default_factory=dict)
    """The values that the curve replaced, by epoch and metric."""
    gradient_states: set[tuple[str, int]] = field(default_factory=set)
    """The numbers of nonzero gradients before a backward pass and an update, up to epoch 2."""
    output_digests: dict[Hashable, Hashable] = field(default_factory=dict)
    """The digest of each cached output of the model. Only a detailed simulation has them."""
    evaluated: dict[int | None, SourceLocation] = field(default_factory=dict)
    """The epochs of the weights evaluated after training, latest last, with each location."""
    evaluates_in_eval_mode: bool = False
    """Whether any call in `evaluated` had no dropout or batch normalization in training mode."""
    files: dict[Hashable, SavedFile] = field(default_factory=dict)
    last_state_dict_epoch: int | None = None
    """The epoch of the last `state_dict()` after training, if no recorded file holds it."""
    locations: dict[str, SourceLocation] = field(default_factory=dict)
    """The location of the script's last `save`, `load` and `file` access to the weights."""
    is_error_late: bool = False
    """Whether the script raised `error` after the training."""
    is_error_deliberate: bool = False
    """Whether `error` comes from a `raise` or a failure status in the user's code."""
    has_trainer: bool = False
    """Whether a library's trainer runs the loops."""
    next_training: SourceLocation | None = None
    """The first update of the next training, at which the simulation ended."""

    def summarize_outcome(self) -> object:
        """Return a value that is equal for equal stop epochs, kept weights and learning rates."""
        return self.epochs, self.kept_epochs, [rates.tolist() for rates in self.rates]

    continued_epochs: frozenset[int] = frozenset()
    """The epochs of this training's weights that the next training starts from."""
