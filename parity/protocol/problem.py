"""A training problem as framework-independent data, from which both sides train identically."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from parity.core.arrays import Array, Shape
from parity.core.errors import InputError
from parity.equivalents.optimizers import CLIPPING, OPTIMIZERS
from parity.protocol.batches import slice_batches
from parity.protocol.layers import (
    Activation,
    Dropout,
    Flatten,
    Layer,
    compute_output_shape,
    pair_with_input_shapes,
    sample_initial_weights,
)
from parity.stopping.settings import Settings, validate_finite, validate_integer

Dtype = Literal["float64", "float32"]

_SHARED_OPTIONS = ("learning_rate", "weight_decay", *CLIPPING)
_PLATEAU_OPTIONS = ("monitor", "factor", "patience", "mode", "min_delta", "cooldown", "min_lr")


class Batch(NamedTuple):
    x: Array
    y: Array
    masks: tuple[Array, ...]
    """For each dropout layer, the mask of the retained units."""


@dataclass(frozen=True, eq=False, repr=False)
class Problem:
    """The data, model and training options that `parity.run` trains in both frameworks.

    For `mse`, each sample has one target, or one for each output. `crossentropy` takes class
    numbers, treats the outputs as logits, and also logs `accuracy`.
    """

    name: str
    train: tuple[Array, Array]
    validation: tuple[Array, Array] | None
    layers: Sequence[Layer]
    loss: Literal["mse", "crossentropy"]
    epochs: int
    batch_size: int = 32
    optimizer: str = "Adam"
    """The name of a Keras optimizer that `torch_side` also implements."""
    optimizer_options: Mapping[str, float] = field(default_factory=dict)
    """The Keras arguments of the optimizer, such as `learning_rate`."""
    plateau: Mapping[str, Any] | None = None
    """Keras's arguments for `ReduceLROnPlateau`, if the training uses it."""
    validation_freq: int = 1
    seed: int = 0
    """The seed of the batch order, the dropout masks and, by default, the weights."""
    weights: Sequence[Array] | None = None
    """Initial weights, as Keras's `get_weights()` lists them."""
    float32_only: bool = False
    script: Mapping[str, Sequence[float]] = field(default_factory=dict)
    """Synthetic metrics, a value for each epoch, that are added to the logs after validation."""
    grid: Sequence[Settings] = ()
    """The default stopper settings to test. If empty, they are derived from the curves."""

    def __post_init__(self) -> None:
        for name in ("epochs", "batch_size", "validation_freq"):
            validate_integer(name, getattr(self, name), least=1)
        check_seed(self.seed)
        self._check_types()
        self._check_choice("loss", [self.loss], ("mse", "crossentropy"))
        rules = {name: rule for rule in OPTIMIZERS for name in rule.names}
        self._check_choice("optimizer", [self.optimizer], rules)
        known_options = (*_SHARED_OPTIONS, *rules[self.optimizer].options)
        self._check_choice("optimizer option", self.optimizer_options, known_options)
        self._check_choice("plateau option", self.plateau or (), _PLATEAU_OPTIONS)
        object.__setattr__(self, "train", self._validate_data("train", self.train))
        if self.validation is not None:
            validation = self._validate_data("validation", self.validation)
            object.__setattr__(self, "validation", validation)
        if self.validation_freq > self.epochs:
            raise self._make_error(
                f"validation_freq={self.validation_freq} exceeds epochs={self.epochs}, so it "
                "would never validate. Lower validation_freq."
            )
        computing = [layer for layer in self.layers if not isinstance(layer, Dropout | Flatten)]
        if self.loss == "crossentropy" and computing[-1:] == [Activation("sigmoid")]:
            raise self._make_error(
                "crossentropy takes logits, and Keras would skip a last sigmoid. Remove it."
            )
        if self.plateau is not None:
            self._check_choice(
                "plateau monitor", [self.plateau.get("monitor", "val_loss")], self.monitors
            )
        if any(len(curve) != self.epochs for curve in self.script.values()):
            raise self._make_error(f"each scripted curve needs epochs={self.epochs} values.")
        if not self.initial_weights:
            raise self._make_error("there is nothing to train. Add a Dense or Conv2D layer.")

    def __repr__(self) -> str:
        return f"<Problem {self.name!r}>"

    @property
    def monitors(self) -> list[str]:
        """The names of the metrics in the epoch logs."""
        metrics = ["loss", "accuracy"] if self.loss == "crossentropy" else ["loss"]
        if self.validation is None:
            return metrics
        return [*(f"val_{name}" for name in metrics), *metrics, *self.script]

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.train[0]) / self.batch_size)

    @cached_property
    def shaped_layers(self) -> list[tuple[Layer, Shape]]:
        """Each layer, paired with the shape of one input sample."""
        return list(pair_with_input_shapes(self.layers, self.train[0].shape[1:]))

    @cached_property
    def mask_shapes(self) -> list[tuple[Shape, float]]:
        """The shape and rate of each dropout layer."""
        return [
            (shape, layer.rate) for layer, shape in self.shaped_layers if isinstance(layer, Dropout)
        ]

    @cached_property
    def initial_weights(self) -> list[Array]:
        random = self._create_random_state(0)
        sampled: list[Array] = []
        for layer, shape in self.shaped_layers:
            sampled += sample_initial_weights(layer, shape, random)
        given = sampled if self.weights is None else [np.asarray(array) for array in self.weights]
        expected = [array.shape for array in sampled]
        actual = [array.shape for array in given]
        if expected != actual:
            raise self._make_error(f"the layers need weights of shapes {expected}, not {actual}.")
        return given

    def iterate_train_batches(self, epoch: int, dtype: Dtype) -> Iterator[Batch]:
        """Yield the shuffled batches of `epoch`. The last batch may be smaller."""
        random = self._create_random_state(epoch)
        order = random.permutation(len(self.train[0]))
        for rows in slice_batches(len(order), self.batch_size):
            x, y = self._select_samples(self.train, order[rows], dtype)
            masks = [
                random.random_sample((len(x), *shape)) >= rate for shape, rate in self.mask_shapes
            ]
            yield Batch(x, y, tuple(masks))

    def iterate_validation_batches(self, dtype: Dtype) -> Iterator[Batch]:
        """Yield the batches in order. Their masks drop every unit, to expose a missing `eval()`."""
        if self.validation is None:
            return
        for rows in slice_batches(len(self.validation[0]), self.batch_size):
            x, y = self._select_samples(self.validation, rows, dtype)
            masks = [np.zeros((len(x), *shape), bool) for shape, _ in self.mask_shapes]
            yield Batch(x, y, tuple(masks))

    def validates(self, epoch: int) -> bool:
        return self.validation is not None and epoch % self.validation_freq == 0

    def get_scripted_logs(self, epoch: int) -> dict[str, float]:
        if not self.validates(epoch):
            return {}
        return {name: float(curve[epoch - 1]) for name, curve in self.script.items()}

    def _select_samples(
        self, data: tuple[Array, Array], rows: Array | slice, dtype: Dtype
    ) -> tuple[Array, Array]:
        x, y = data
        target_type = dtype if self.loss == "mse" else "int64"
        return x[rows].astype(dtype, order="C"), y[rows].astype(target_type, order="C")

    def _create_random_state(self, stream: int) -> np.random.RandomState:
        # NumPy keeps RandomState's streams fixed across releases, which recordings rely on.
        return np.random.RandomState([self.seed, stream])

    def _check_types(self) -> None:
        kinds: dict[str, type] = {"name": str, "layers": Sequence, "optimizer_options": Mapping}
        if self.plateau is not None:
            kinds["plateau"] = Mapping
        for name, kind in kinds.items():
            value = getattr(self, name)
            if not isinstance(value, kind):
                raise self._make_error(f"{name} must be a {kind.__name__.lower()}, not {value!r}.")
        # Keras rejects an int or a NumPy scalar where it expects a float.
        options = {
            name: value if isinstance(value, bool) else validate_finite(name, value)
            for name, value in self.optimizer_options.items()
        }
        object.__setattr__(self, "optimizer_options", options)

    def _validate_data(self, name: str, data: Any) -> tuple[Array, Array]:
        if not isinstance(data, tuple | list) or len(data) != 2:
            raise self._make_error(f"{name} must be a pair of arrays, (x, y).")
        x = np.asarray(data[0])
        y = np.asarray(data[1])
        if x.ndim not in (2, 4) or not len(x) or x.shape[:1] != y.shape[:1]:
            raise self._make_error(
                f"{name} has shapes {x.shape} and {y.shape}. x must be (samples, features) or "
                "(samples, height, width, channels), with a target in y for each sample."
            )
        if any(array.dtype.kind not in "biuf" or not np.isfinite(array).all() for array in (x, y)):
            raise self._make_error(f"{name} must hold finite numbers only.")
        if x.shape[1:] != np.shape(self.train[0])[1:]:
            raise self._make_error("train and validation samples must have the same shape.")
        outputs = x.shape[1:]
        for layer in self.layers:
            outputs = compute_output_shape(layer, outputs)
        if len(outputs) != 1:
            raise self._make_error("the layers must end in flat outputs. Add Flatten and Dense.")
        y = y.reshape(len(y), -1)
        if self.loss == "mse" and y.shape[1] in (1, outputs[0]):
            return x, y
        if self.loss == "crossentropy" and y.shape[1] == 1 and np.isin(y, range(outputs[0])).all():
            return x, y[:, 0]
        raise self._make_error(
            f"the {name} targets do not fit {outputs[0]} outputs. mse takes one target, or one for "
            "each output; crossentropy takes class numbers from 0."
        )

    def _check_choice(self, kind: str, given: Any, choices: Any) -> None:
        for name in given:
            if name not in choices:
                raise self._make_error(
                    f"unknown {kind} {name!r}. Choose from {', '.join(choices)}."
                )

    def _make_error(self, text: str) -> InputError:
        return InputError(f"Problem {self.name!r}: {text}")


def check_seed(seed: int) -> int:
    if validate_integer("seed", seed) >= 2**32:
        raise InputError(f"seed must be below 2**32, not {seed}.")
    return seed
