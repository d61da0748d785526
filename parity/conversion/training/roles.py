"""`Role`: the parameter of the generated `train` that takes one callback."""

from typing import NamedTuple


class Role(NamedTuple):
    kind: str
    is_deferred: bool = False
    """Whether the argument is a function of the model or the optimizer that creates the object."""
    variable: str = ""

    @property
    def parameter(self) -> str:
        return f"create_{self.variable}" if self.is_deferred else self.variable
