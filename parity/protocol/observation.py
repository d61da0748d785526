"""The externally observable result of a training loop with early stopping."""

from typing import NamedTuple


class Observation(NamedTuple):
    epochs: int
    """The number of epochs that the loop ran."""
    parameters: int | None
    buffers: int | None
    """The epoch of the final buffers, as for `parameters`: 0 if initial, `None` if mixed."""
    error: str | None = None

    def __str__(self) -> str:
        if self.error:
            return f"raises {self.error} in epoch {self.epochs}"
        parameters = _describe_epoch(self.parameters)
        buffers = _describe_epoch(self.buffers)
        kept = f"the weights of {parameters}"
        if parameters != buffers:
            kept = f"the parameters of {parameters} and the buffers of {buffers}"
        return f"ends after epoch {self.epochs} with {kept}"


def _describe_epoch(epoch: int | None) -> str:
    return "several epochs, or of none" if epoch is None else f"epoch {epoch}"
