"""The records of branch coverage: the conditions in a script, and their outcomes in one run."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from parity.protocol.torch_records import SourceLocation


class Condition(NamedTuple):
    """A comparison, a truth test, or a call of `min` or `max` in the user's code."""

    location: SourceLocation
    column: int
    text: str
    is_selection: bool = False
    """Whether it is `min` or `max`, whose outcome is true if it returns its second argument."""
    sources: tuple["Condition", ...] = ()
    """The conditions from which a truth test's value is computed."""


class Branch(NamedTuple):
    condition: Condition
    outcome: bool

    @property
    def opposite(self) -> "Branch":
        return Branch(self.condition, not self.outcome)


class Approach(NamedTuple):
    """The evaluation in one epoch at which a condition was closest to its other outcome."""

    distance: float
    learning_rate: float


OperandKind = Literal["flag", "integer", "float", "array"]
"""`array` is a predicate on array values. Only `integer` and `float` have an `Approach`."""


@dataclass
class ConditionTrace:
    """The evaluations of one condition in one run, up to its first change of outcome."""

    kind: OperandKind = "flag"
    outcomes: set[bool] = field(default_factory=set)
    approaches: dict[int, Approach] = field(default_factory=dict)
    """The closest approach by epoch."""
    operands: tuple[float, ...] = ()
    """The latest numeric operands."""
    is_in_step: bool = False
    """Whether any evaluation was during a training step."""


ConditionTraces = dict[Condition, ConditionTrace]
