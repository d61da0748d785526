"""The description of a value that an expression had when the Keras script ran."""

from typing import Any, Literal, NamedTuple

ObjectKind = Literal[
    "model", "layer", "optimizer", "schedule", "callback", "history", "loss", "metric",
    "regularizer", "initializer", "tensor", "object",
]  # fmt: skip
"""The kinds of Keras's and TensorFlow's objects. A `tensor` is symbolic."""
Kind = ObjectKind | Literal[
    "constant", "sequence", "mapping", "array", "eager", "module", "api", "user", "library", "other"
]  # fmt: skip
LiveShape = tuple[int | None, ...]
"""A shape without the batch axis."""


class Site(NamedTuple):
    """The span of an expression. The columns count UTF-8 bytes, as in `ast`."""

    file: str
    line: int
    column: int
    end_line: int
    end_column: int


class Value(NamedTuple):
    """The description of a value of an expression."""

    kind: Kind
    name: str = ""
    """The name of an `api`, or of an object's class, such as `layers.Dense`."""
    data: Any = None
    """A `constant` itself, the `Value`s in a container, a shape, or the parameters of an `api`."""
    origin: Site | None = None
    """The call that first returned the object."""


class DatasetState(NamedTuple):
    """The `Value.data` of a `tf.data.Dataset`."""

    length: int
    """The number of elements, which is negative if that is infinite or unknown."""
    is_batched: bool
    is_shuffled: bool
    has_full_buffer: bool
    """Whether the last operation is a `shuffle` whose buffer holds all elements."""
