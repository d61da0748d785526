"""The schema of recording versions 2 and 3. Any change to these classes needs a new version."""

from typing import Any, Literal

from msgspec import Struct

from parity.core.arrays import Array

Logs = dict[str, float]


class Initializer(Struct):
    kind: Literal["constant", "uniform", "normal", "truncated_normal", "orthogonal"]
    mean: float
    std: float
    blocks: tuple[float, ...]


class Weight(Struct):
    name: str
    shape: tuple[int, ...]
    is_trained: bool
    is_constant: bool
    initializer: Initializer | None
    is_given: bool


class Call(Struct):
    name: str
    kind: str
    config: dict[str, Any]
    training: bool
    weights: dict[str, int]
    input: Array | None
    output: Array | None
    mask: Array | None


class Draw(Struct):
    site: str
    distribution: Literal["uniform", "normal", "other"]
    position: int
    in_call: bool
    values: Array | None


class Influence(Struct):
    callback: str
    target: Literal["rate", "weights", "variables", "logs", "stop"]


class SparseRows(Struct):
    indices: Array
    values: Array


class TrackedRows(Struct):
    """The part of a sparse gradient that is stored for every step."""

    counts: list[int]
    """For each tracked entry of the weight, the number of its consecutive `values`."""
    values: Array
    norm: float
    """The norm of all rows before summation."""


class SparseWeight(Struct):
    index: int
    squares_rows: bool
    can_repeat: bool


class Step(Struct):
    before: Array
    calls: list[Call]
    draws: list[Draw]
    outputs: list[Array]
    loss: float | None
    gradients: Array | None
    rate: float
    after: Array | None
    influences: list[Influence]
    rows: dict[int, SparseRows] = {}


class Validation(Struct):
    logs: Logs
    draws: list[Draw]


class Model(Struct):
    weights: list[Weight]
    own_weights: Array
    step: Step
    output_names: list[str]
    was_trained: bool


class Regularizer(Struct):
    text: str
    weight: int | None
    l1: float
    l2: float


class Loss(Struct):
    name: str
    penalty: float
    regularizers: list[Regularizer]
    takes_logarithms: bool
    mistakes: dict[str, float]
    loss_weights: str | None


class Update(Struct):
    optimizer: str
    config: dict[str, Any]
    rates: list[float]
    rate_is_varied: bool
    changes: Array
    constrained: dict[int, Array]
    averages: Array | None
    alters_gradients: bool


class Settings(Struct):
    monitor: str
    min_delta: float
    patience: int
    mode: Literal["auto", "min", "max"]
    baseline: float | None
    restore_best_weights: bool
    start_from_epoch: int


class Callbacks(Struct):
    settings: Settings
    monitors: list[str]
    schedulers: list[str]
    left_out: list[str]
    by_batch: list[str]
    start_rate_is_known: bool
    overridden_rate: float | None


class Probes(Struct):
    model: Model
    loss: Loss
    update: Update | None
    statistics: dict[str, list[Array]]
    validation: Validation
    callbacks: Callbacks
    probe_samples: int | None
    mixed_precision: str | None
    sparse_weights: list[SparseWeight] = []
    unsummed: list[str] = []
    """In version 2 only: the weights whose update the recording changed by summing their rows."""


class Outcome(Struct):
    stop_epoch: int
    stopped_early: bool
    best_epoch: int | None
    best_value: float | None
    kept_epoch: int | None


class Run(Struct):
    history: list[Logs]
    rates: list[float]
    outcome: Outcome
    influences: list[Influence]


class Epoch(Struct):
    weights: Array
    validation: Validation
    averages: Array | None
    influences: list[Influence]
    validates: bool


class Training(Struct):
    """A recorded training. Its arrays have a row per step, and a column per tracked index."""

    run: Run
    epochs: list[Epoch]
    steps_by_epoch: list[int]
    whole_steps: dict[int, Step]
    influences: dict[int, list[Influence]]
    rates: Array
    gradients: Array
    after: Array
    gradient_norms: Array
    """The gradient norms, with a row for each step and a column for each weight."""
    rows: dict[int, dict[int, TrackedRows]] = {}
    """The sparse gradients, by step index and then by weight index."""


class FitOptions(Struct):
    batch_size: int
    epochs: int
    validation_split: float
    steps_per_epoch: int | None
    validation_steps: int | None
    validation_freq: int | list[int]


class Recording(Struct):
    release: str
    versions: dict[str, str]
    data: str
    """The digest of the training and validation arrays."""
    options: FitOptions
    probes: Probes
    augmented_inputs: Array | None
    training: Training | None
