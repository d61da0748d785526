"""The expressions by which a torch script refers to its model and its optimizer."""

from typing import NamedTuple


class ScriptNames(NamedTuple):
    """Each name is `None` if no variable of that scope holds the object."""

    model: str | None = None
    """The model's name in the outermost scope that holds it when the optimizer is built."""
    optimized_model: str | None = None
    """The model's name in the scope that builds the optimizer."""
    step_model: str | None = None
    step_optimizer: str | None = None
    optimizer_class: str = ""
    trainer: str | None = None
    """The package whose trainer runs the loop, such as `pytorch_lightning` or `skorch`."""
