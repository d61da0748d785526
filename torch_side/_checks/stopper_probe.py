"""Drive the user's stopping loop with scripted metrics, and read the result from the weights."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn

from parity.protocol.observation import Observation
from parity.protocol.trace import Logs
from parity.stopping.settings import Settings


class Probe(nn.Module):
    """A model whose parameters and buffer `observe` fills with the current epoch number."""

    running_mean: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(2, 2))
        self.bias = nn.Parameter(torch.zeros(2))
        self.register_buffer("running_mean", torch.zeros(2))

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x - self.running_mean, self.weight, self.bias)


def observe(
    loop: Callable[[nn.Module, Iterator[Logs], Settings], object],
    history: Sequence[Logs],
    settings: Settings,
) -> Observation:
    model = Probe()
    taken = 0

    def epochs() -> Iterator[Logs]:
        nonlocal taken
        for logs in history:
            taken += 1
            # In place, as an optimizer does it, so that a snapshot by reference changes too.
            for tensor in (model.weight, model.bias, model.running_mean):
                tensor.detach().fill_(taken)
            yield dict(logs)

    try:
        loop(model, epochs(), settings)
    except Exception as error:
        return Observation(taken, None, None, f"{type(error).__name__}({str(error)[:200]!r})")
    return Observation(taken, _epoch_of(model.parameters()), _epoch_of(model.buffers()))


def _epoch_of(tensors: Iterable[Tensor]) -> int | None:
    """Return the epoch number that all elements of `tensors` equal, or `None` if there is none."""
    values: set[float] = set()
    for tensor in tensors:
        values.update(map(float, tensor.flatten().tolist()))
    if len(values) != 1:
        return None
    [value] = values
    return int(value) if value.is_integer() else None
