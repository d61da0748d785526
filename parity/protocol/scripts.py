"""The arguments of `parity check`, and the records that describe each script's behaviour."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from parity.core.arrays import Array, Shape
from parity.core.budget import ForwardSize, estimate_loading_cost
from parity.core.files import FilePath
from parity.protocol.augmentation import KerasAugmentations, LoadingDifference, PortAugmentations
from parity.protocol.batches import Batch
from parity.protocol.conditions import ConditionTraces
from parity.protocol.names import ScriptNames
from parity.protocol.notebooks import Notebook
from parity.protocol.randomness import NumpyRandomUsage
from parity.protocol.torch_records import SourceLocation
from parity.protocol.workload import FitOptions


@dataclass(frozen=True)
class Script:
    side: Literal["keras", "torch"]
    path: str
    arguments: list[str]
    module: str | None = None
    """The name of the module in `path`, if it runs as with `python -m`."""
    notebooks: Sequence[Notebook] = ()
    """If `path` is a notebook, its source and that of the notebooks that it runs."""


@dataclass(frozen=True)
class Request:
    keras: Script
    torch: Script
    fit: int | None
    accept: frozenset[str]
    full: bool
    torch_training: int | None = None
    seeds: int | None = None

    @property
    def is_one_script(self) -> bool:
        """Whether one run of one script has both the Keras training and the port."""
        return (self.keras.path, self.keras.arguments) == (self.torch.path, self.torch.arguments)


class Assignment(NamedTuple):
    """The first message to the process of `script`."""

    request: Request
    script: Script
    scratch_directory: str
    use_mounts: bool


class ScriptFailure(NamedTuple):
    """An exception that ended `script`."""

    script: Script
    type_name: str
    summary: str
    location: SourceLocation | None
    remedy: str
    """The suggested fix. Empty unless the exception type shows that the check did not cause it."""
    category: Literal["custom-loop", "notebook-feature", "keras-api", "keras-fit"] | None = None
    """`keras-fit` is an error within `fit`, and `keras-api` another that Keras 3 may cause."""
    feature: str = ""
    """The unsupported API of a `custom-loop` or a `notebook-feature`."""


class LegacyRun(NamedTuple):
    """The result of running the Keras script on tf-keras, up to its first training step."""

    failure: ScriptFailure | None = None
    missing_requirement: str | None = None
    """The pip requirement for tf-keras, if the script could not run without it."""
    ignores_lr: bool = False
    """Whether the script passed `lr` to an optimizer that ignores that argument."""


class Failure(NamedTuple):
    """An exception in another process. Only an internal error has a `traceback`."""

    message: str
    traceback: str | None = None
    script_failure: ScriptFailure | None = None


KerasWeights = Literal["final", "best", "last", "unknown"]
"""The source of weights: `final` for the model after `fit`, otherwise a checkpoint file."""


class AfterFit(NamedTuple):
    """The weights that the Keras script loads, evaluates and saves after `fit` returns."""

    error: str | None
    """The error that ended the script early, if any."""
    loaded: KerasWeights | None
    may_load_more: bool
    """Whether the script ended before a line that may load a checkpoint."""
    evaluated: frozenset[KerasWeights]
    checkpoints: dict[str, KerasWeights]
    saved: dict[str, KerasWeights]
    """The weights in each file that the script saves, keyed by `get_stem`, like `checkpoints`."""
    next_fit: SourceLocation | None = None
    """The next call of `fit`. The script waits in it, unless `error` ended the script before it."""
    continued: KerasWeights | None = None
    """The weights of this training that the next one starts from, if any."""


def get_stem(path: FilePath) -> str:
    """Return the file name up to its first dot: `best` for `out/best.weights.h5`."""
    return Path(str(path)).name.partition(".")[0]


class UnsupportedScriptError(Exception):
    """Raised when a script trains in a way that the check does not support."""

    def __init__(self, reason: str, location: SourceLocation | None = None) -> None:
        super().__init__(reason, location)
        self.reason = reason
        self.location = location


@dataclass(frozen=True, eq=False)
class KerasSamples:
    """The training or validation data of `fit`."""

    data: Batch
    inputs: list[Array]
    """The arrays of `x`, after the model's lookup layers."""
    batch_size: int
    epoch_size: int | None
    """The number of samples in an epoch, if it is known."""
    is_complete: bool = True
    drops_last: bool = False
    """Whether each pass may drop different samples, because its last batch is incomplete."""
    reshuffles: bool = False
    has_fixed_batches: bool = False
    is_in_order: bool = False
    """Whether `data` has the order of one epoch."""
    is_augmented: bool = False
    is_ragged: bool = False
    """Whether the batches differ in shape. `data` is then only the first batch."""


class CarriedState(NamedTuple):
    """The state that a training inherits from the earlier trainings of its script."""

    weights: frozenset[int | str] = frozenset()
    """The indices of Keras's weights, or the names of the port's tensors, that were trained."""
    optimizer: Literal["new", "continued", "other", "irrelevant"] = "new"
    """`other` is a state that the check cannot reproduce, such as one that was loaded."""
    callbacks: Sequence[str] = ()
    """The names of the Keras callbacks that keep state from an earlier `fit`."""


class FitShape(NamedTuple):
    """The facts about Keras's `fit` that identify the port's epoch loop and its epochs."""

    epoch_size: float = math.inf
    epochs: int = 0
    is_in_loop: bool = False


@dataclass(frozen=True, eq=False)
class KerasFit:
    location: SourceLocation
    options: FitOptions
    train: KerasSamples
    validation: KerasSamples | None
    specs: Batch
    numpy_random_usage: NumpyRandomUsage
    release: str
    versions: dict[str, str]
    has_earlier_fit: bool
    may_change_data: bool
    """Whether the user's code generates the batches again in each epoch."""
    is_in_loop: bool = False
    carried: CarriedState = field(default_factory=CarriedState)
    loading: LoadingDifference = field(default_factory=LoadingDifference)
    augmentations: KerasAugmentations = field(default_factory=KerasAugmentations)
    """The response to `MeasureAugmentations`, which depends on the port."""

    @property
    def shape(self) -> FitShape:
        return FitShape(self.train.epoch_size or math.inf, self.options.epochs, self.is_in_loop)


@dataclass(frozen=True, eq=False)
class ScriptBatch:
    inputs: list[Array]
    """The arguments of the model call."""
    targets: dict[str, Array]
    """The tensors that the script combined with the model's outputs, by source location."""
    sampler: str = ""
    """A description of the sampler of the `DataLoader` that supplied the batch, if one did."""

    def estimate_loading_cost(self) -> float:
        sample_count = max(map(len, self.inputs), default=1)
        return estimate_loading_cost(sample_count, sum(array.nbytes for array in self.inputs))


@dataclass(frozen=True, eq=False)
class ScriptStep:
    batch: ScriptBatch
    loss: float
    ends_epoch: bool
    generator_state: int
    is_in_eval_mode: bool
    backward_value: float = 0.0
    """`loss` times the factor that the script applies to it for the backward pass."""


class ScalarKey(NamedTuple):
    """Identifies a scalar that the torch script computes in each epoch."""

    site: int | str
    stack: tuple[int, ...] = ()
    after: tuple[int, ...] = ()
    """The key of the latest evaluation pass that precedes the scalar in its epoch, if any."""


ScalarValues = dict[ScalarKey, list[float]]
"""All values of each scalar in one epoch. Keys are in order of first occurrence."""


@dataclass(eq=False)
class EvaluationPass:
    """Calls of the model between two epochs, from one loop or line."""

    key: tuple[int, ...]
    callers: list[SourceLocation]
    """The user's call stack, outermost frame first."""
    sizes: list[int] = field(default_factory=list)
    batches: list[ScriptBatch] = field(default_factory=list)
    lacks_batch_axis: bool = False
    can_skip_batches: bool = False
    """Whether a `for` loop of the script supplies the batches."""
    near_tie_count: int = 0
    """The number of outputs at which rounding could change the predicted class."""


@dataclass(frozen=True, eq=False)
class ScriptEpoch:
    numbers: ScalarValues
    passes: dict[tuple[int, ...], EvaluationPass]
    is_last: bool


@dataclass(eq=False)
class SampleCollection:
    """The steps, batches and evaluations of epoch 1 and early epoch 2, with the model stubbed."""

    steps: list[ScriptStep] = field(default_factory=list)
    second_epoch: list[ScriptBatch] = field(default_factory=list)
    passes: list[EvaluationPass] = field(default_factory=list)
    """The evaluation passes of the first epoch that has any."""
    numbers: ScalarValues = field(default_factory=dict)
    validation_numbers: ScalarValues = field(default_factory=dict)
    """The scalars of the epoch that contains `passes`. `numbers` holds the scalars of epoch 1."""
    step_size: ForwardSize = field(default_factory=ForwardSize)
    evaluation_size: ForwardSize = field(default_factory=ForwardSize)
    """The largest forward pass of a step, and of an evaluation batch."""
    parameter_count: int = 0
    output_width: int = 0
    """The length of the longest axis of a model output, apart from the first."""
    rates: list[float] = field(default_factory=list)
    """The learning rate of each update."""
    is_complete: bool = True
    is_validation_complete: bool = True
    can_be_shortened: bool = False
    steps_per_epoch: int | None = None
    planned_epochs: int | None = None
    """The length of the script's outermost loop."""
    clears_gradients: bool = True
    """Whether the script clears the gradients between an update and the next backward pass."""
    steps_scheduler: bool = False
    """Whether the script steps a torch scheduler after each update."""
    evaluates_within_epochs: bool = False
    copy_evaluation_location: SourceLocation | None = None
    conditions: ConditionTraces = field(default_factory=dict)
    has_epoch_loop: bool = False
    """Whether a loop or a trainer repeats whole epochs."""
    is_followed: bool = False
    """Whether the training ended within the collection, and another training followed it."""
    augmentations: PortAugmentations = field(default_factory=PortAugmentations)

    @property
    def steps_per_update(self) -> int:
        return max(round(len(self.steps) / max(len(self.rates), 1)), 1) if self.rates else 1


@dataclass(frozen=True, eq=False)
class ScriptLocations:
    """The locations that findings refer to, and the script's activity before its first step."""

    locations: dict[str, SourceLocation]
    arrays: list[tuple[SourceLocation, bool, list[Shape]]]
    """Each line that created arrays, whether it used arithmetic, and the arrays' shapes."""
    loaders: list[tuple[SourceLocation, int]]
    """The location and sample count of each data loader."""
    initialized: dict[SourceLocation, SourceLocation]
    """Maps the line that created a module to the line that reinitialized its weights."""
    numpy_random_usage: NumpyRandomUsage
    max_random_row_count: int
    """The number of rows of the largest random tensor."""
    may_set_rates: bool
    step_reads_values: bool
    """Whether the step converts tensors to Python numbers before it completes."""
    names: ScriptNames
