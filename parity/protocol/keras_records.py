"""The records of measurements in Keras. Weights and gradients are each one flat array."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from parity.core.arrays import Array, Shape
from parity.equivalents.descriptions import LayerCall
from parity.equivalents.dropouts import NOISE_LAYERS, get_noise_strength
from parity.equivalents.initializers import Initializer
from parity.protocol.batches import Batch, Data
from parity.protocol.trace import Logs
from parity.protocol.workload import EpochLayout
from parity.stopping.outcome import Outcome
from parity.stopping.settings import Settings

Distribution = Literal["uniform", "normal", "other"]


@dataclass(frozen=True)
class KerasWeight:
    name: str
    shape: Shape
    is_trained: bool
    """Whether the optimizer receives a gradient for the weight."""
    is_constant: bool = False
    """Whether the weight belongs to a `Normalization` layer, which a port may store in any form."""
    initializer: Initializer | None = None
    """The weight's initializer, or `None` if it is custom or unknown."""
    is_given: bool = False
    """Whether the weight is known to be loaded, or to be initialized from an array."""


@dataclass(frozen=True, eq=False)
class KerasRandomOp:
    """The random numbers of one operation: standard normal, or uniform from 0 to 1."""

    site: str
    """The name of the layer that ran the op, and the op's number within that layer."""
    distribution: Distribution
    position: int
    """The number of layer calls that completed before the op."""
    in_call: bool
    """Whether the op ran inside the call at `position`, and not between two layers."""
    values: Array | None
    """The sampled values. `None` if the port cannot reuse them, or if the dropout was disabled."""


@dataclass(frozen=True)
class CallbackSideEffect:
    """A change that one of the user's custom callbacks made to `target`."""

    callback: str
    target: Literal["rate", "weights", "variables", "logs", "stop"]


@dataclass(frozen=True, eq=False)
class SparseRows:
    """A sparse gradient before summation, with one row for each occurrence of a token."""

    indices: Array
    values: Array
    """A matrix with the flattened gradient of the weight's row `indices[i]` in row `i`."""


@dataclass(frozen=True)
class SparseWeight:
    """A weight whose gradient reaches Keras's optimizer as `IndexedSlices`."""

    index: int
    squares_rows: bool
    """Whether the update, apart from clipping, changes if the rows of a token are summed first."""
    can_repeat: bool
    """Whether a token can occur twice in a batch. A position that all samples share cannot."""


@dataclass(frozen=True, eq=False)
class KerasStep:
    """The values recorded in one call of the Keras model's `train_step`."""

    before: Array
    calls: list[LayerCall]
    draws: list[KerasRandomOp]
    outputs: list[Array]
    loss: float | None = None
    gradients: Array | None = None
    """The result of the backward pass, with zeros for the untrained weights."""
    rate: float = 0.0
    after: Array | None = None
    influences: list[CallbackSideEffect] = field(default_factory=list)
    """The callback side effects since the previous step."""
    tracked: Array | None = None
    """The mask of the recorded entries, if a recording holds only some of them."""
    rows: dict[int, SparseRows] = field(default_factory=dict)
    """The sparse ones of `gradients` before summation, by the index of their weight."""


def find_source_layer(step: KerasStep, random_op: KerasRandomOp) -> LayerCall | None:
    """Return the call of the built-in dropout or noise layer that ran `random_op`, if any."""
    if random_op.in_call and step.calls[random_op.position].kind in NOISE_LAYERS:
        return step.calls[random_op.position]
    return None


def is_in_use(step: KerasStep, random_op: KerasRandomOp) -> bool:
    """Return whether `random_op` has an effect. Recurrent layers sample masks in inference too."""
    layer = find_source_layer(step, random_op)
    if layer is None or get_noise_strength(layer):
        return True
    return bool(layer.training and layer.config.get("recurrent_dropout"))


@dataclass(frozen=True, eq=False)
class KerasValidation:
    logs: Logs
    draws: list[KerasRandomOp] = field(default_factory=list)
    """The random ops of all validation batches, in order."""


@dataclass(frozen=True, eq=False)
class KerasEpoch:
    weights: Array
    """The weights after the epoch's last step."""
    validation: KerasValidation
    """The validation results. `validation.logs` also holds the epoch's training metrics."""
    averages: Array | None = None
    """The weights as replaced by the optimizer's moving averages, if it keeps any."""
    influences: list[CallbackSideEffect] = field(default_factory=list)
    """The callback side effects since the epoch's last step."""
    validates: bool = True


@dataclass(frozen=True)
class KerasRun:
    history: list[Logs]
    rates: list[float]
    """The learning rate of each epoch's last step."""
    outcome: Outcome
    influences: list[CallbackSideEffect] = field(default_factory=list)
    """The callback side effects from the end of the last epoch on."""
    incomplete_reason: str | None = None
    """Why a recording could not replay all of its steps, or `None`."""


@dataclass(frozen=True)
class Regularizer:
    text: str
    weight: int | None = None
    """The index of the regularized weight, if this is an L1 or L2 term on one weight."""
    l1: float = 0.0
    l2: float = 0.0


@dataclass(frozen=True)
class LossProbe:
    name: str
    penalty: float
    """The regularizers' part of the loss."""
    regularizers: list[Regularizer]
    takes_logarithms: bool
    """Whether the loss takes logarithms, and so has the rounding error of values near 1."""
    mistakes: dict[str, float]
    """The loss without `penalty` under each known fault, by the fault's name."""
    loss_weights: str | None = None


@dataclass(frozen=True, eq=False)
class UpdateProbe:
    """The updates of Keras's optimizer on the synthetic gradients of `generate_gradients`."""

    optimizer: str
    config: dict[str, Any]
    rates: list[float] | None
    """The learning rate of each update, if it is known."""
    rate_is_varied: bool
    """Whether the probe halved the learning rate, to test the changes that callbacks make."""
    changes: Array
    """For each update: the change of the weights at `select_sample_indices`."""
    constrained: dict[int, Array]
    """By weight index: the result of the weight's constraint on `inflate_weight(weight)`."""
    averages: Array | None = None
    """The final moving averages at `select_sample_indices`, if the optimizer keeps any."""
    alters_gradients: bool = False
    """Whether a custom `train_step` modifies the gradients before the update."""

    @property
    def accumulation(self) -> int:
        return int(self.config.get("gradient_accumulation_steps") or 1)


@dataclass(frozen=True)
class Callbacks:
    settings: Settings
    """The settings of the user's `EarlyStopping`, or default settings that never stop."""
    monitors: list[str]
    schedulers: list[str]
    """The built-in callbacks that change the learning rate."""
    left_out: list[str]
    by_batch: list[str] = field(default_factory=list)
    """The names of the custom callbacks that have a training batch hook."""
    start_rate_is_known: bool = True
    """Whether the initial learning rate is known. An earlier `fit` may have lowered it."""
    overridden_rate: float | None = None
    """The compiled learning rate, if a scheduler overrides it in the first epoch."""


@dataclass(frozen=True, eq=False)
class KerasModel:
    """The model, and its step on the probe batch from the weights of `jitter_weights`."""

    weights: list[KerasWeight]
    own_weights: Array
    step: KerasStep
    output_names: list[str]
    was_trained: bool | None = False
    """Whether the weights were trained before the check, or `None` if unknown."""


class ReferenceLimit(NamedTuple):
    """A part of the user's Keras training that the reference does not reproduce."""

    name: Literal["fit-argument", "optimizer-state", "earlier-fit", "batch-hooks", "old-recording"]
    what: str
    """The name of the argument, state or callback that the reference does not reproduce."""


@dataclass(frozen=True, eq=False)
class KerasProbes:
    """The measurements that precede the training."""

    model: KerasModel
    loss: LossProbe
    update: UpdateProbe | None
    """The optimizer's probe, or `None` unless `train_step` updates with it exactly once."""
    statistics: dict[str, list[Array]]
    """For each batch normalization: its mean and variance after a synthetic batch, from zeros."""
    validation: KerasValidation
    callbacks: Callbacks
    probe_samples: int | None = None
    """The size of the probe batch, if a full batch would take too much memory."""
    mixed_precision: str | None = None
    """The name of the model's dtype policy, if the check replaced it with float32."""
    auc_code: dict[str, str] = field(default_factory=dict)
    """The equivalent `torch_side` code for each `AUC` metric, by its name in the logs."""
    sparse_weights: list[SparseWeight] = field(default_factory=list)
    limits: list[ReferenceLimit] = field(default_factory=list)
    has_moments: bool = False
    """Whether the user's training starts from optimizer moments that earlier updates left."""
    epoch_layout: EpochLayout = field(default_factory=EpochLayout)
    """The epoch layout of the Keras script, which trains on the port's epochs. Scripts only."""
    other_backend: str | None = None
    """The user's configured backend and the source of that setting, unless it is TensorFlow."""


@dataclass(frozen=True)
class Preprocessing:
    """The leading layers of the Keras model, and the function that applies them to `x`."""

    layers: list[str]
    apply: Callable[[Data], Data]


class TrainingObserver(Protocol):
    """Receives each step and epoch of Keras's training as it runs."""

    def on_step(self, batch: Batch, keras: KerasStep) -> None: ...
    def on_epoch_end(self, keras: KerasEpoch) -> None: ...
