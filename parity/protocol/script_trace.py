"""What a run of the Keras script shows about its expressions, for `parity convert`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from parity.equivalents.observed import LiveShape, Site, Value


class Objective(NamedTuple):
    """A loss or a metric of a compiled model."""

    kind: str
    """The class or function name in lowercase without underscores, or `user`."""
    name: str
    """The key in the logs, or the name of the user's function."""
    options: Mapping[str, Any]
    origin: Site | None = None


class ModelInput(NamedTuple):
    name: str
    shape: LiveShape
    holds_indices: bool
    """Whether only embeddings read the input."""


class ModelOutput(NamedTuple):
    name: str
    shape: LiveShape
    activation: str | None
    """`softmax` or `sigmoid`, if the last layer ends with one."""
    has_logits: bool = True
    """Whether Keras's cross-entropies can read the input of `activation`."""


class ModelRecord(NamedTuple):
    origin: Site | None
    inputs: tuple[ModelInput, ...]
    outputs: tuple[ModelOutput, ...]

    @property
    def shapes(self) -> tuple[LiveShape, ...]:
        """The shapes of the inputs, then those of the outputs."""
        return (*(end.shape for end in self.inputs), *(end.shape for end in self.outputs))


class Supervision(NamedTuple):
    """How `compile` treats one output."""

    loss: Objective | None
    weight: float
    metrics: tuple[Objective, ...]
    target_shape: LiveShape | None


class Compilation(NamedTuple):
    site: Site | None
    model: ModelRecord
    outputs: tuple[Supervision, ...]


class ModelUse(NamedTuple):
    """A call of `fit`, `evaluate` or `predict`."""

    model: ModelRecord
    compilation: Compilation | None
    is_latest: bool
    """Whether no other model has been compiled at `compilation.site` since."""


class Binding(NamedTuple):
    """The variable that holds the model of an optimizer or a callback, where that is created."""

    variable: str | None
    is_compiled: bool = False
    """Whether the model already has the optimizer of all trainings that use the callback."""
    use_count: int = 1


@dataclass
class ScriptTrace:
    release: str = ""
    files: list[str] = field(default_factory=list)
    """The user's source files that ran."""
    values: dict[Site, list[Value]] = field(default_factory=dict)
    """The distinct values of each expression, with the latest one last."""
    methods: dict[str, Value] = field(default_factory=dict)
    """The `api` of each method of `Model`."""
    models: list[ModelRecord] = field(default_factory=list)
    layer_shapes: dict[Site, tuple[LiveShape, LiveShape]] = field(default_factory=dict)
    """The input and output shape of a layer, by its origin."""
    compilations: list[Compilation] = field(default_factory=list)
    uses: dict[Site, list[ModelUse]] = field(default_factory=dict)
    bindings: dict[Site, list[Binding]] = field(default_factory=dict)
    directions: dict[Site, str | None] = field(default_factory=dict)
    """`min` or `max` for each callback with a `monitor`, or `None` if the logs lack that."""
    loaded_models: dict[Site, str | None] = field(default_factory=dict)
    """For each call of `load_model`, a variable with a model of the saved architecture."""
    passes_dicts: bool = False
    """Whether a model got its inputs or its targets in a dict."""
    saved_paths: list[str] = field(default_factory=list)
    """The files that the script or its checkpoints save a model to."""
    foreign_loads: list[Site] = field(default_factory=list)
    """The calls that load a file which the script has not saved."""
    mask_dropping_layers: tuple[str, ...] = ()
    """The layers that drop their input's mask in this release, such as `LSTM` in Keras 3.16."""
    error: str | None = None
    """The error that ended the script after its first training."""

    @property
    def is_keras_2(self) -> bool:
        return not self.release.startswith("keras-3")
