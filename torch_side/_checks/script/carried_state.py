"""Detect the weights and the optimizer state that a training inherits from an earlier one."""

from collections.abc import Collection, Hashable, Mapping

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from parity.protocol.scripts import CarriedState
from torch_side._checks.port.state import has_stepped
from torch_side._checks.script.tape import hash_tensor


class CarriedStateTracker:
    """Identifies trained weights by value, which also follows them through copies and files."""

    def __init__(self) -> None:
        self._initial_digests: set[Hashable] = set()
        self._trained_digests: set[Hashable] = set()

    def begin_training(self, model: nn.Module) -> None:
        self._initial_digests = _hash_weights(model)

    def record_weights(self, model: nn.Module) -> None:
        self._trained_digests |= _hash_weights(model) - self._initial_digests

    def describe_state(
        self, tensors: Mapping[str, Tensor], optimizer: Optimizer, loaded: Collection[Optimizer]
    ) -> CarriedState:
        """Describe the start of a training. `loaded` has the optimizers that loaded a state."""
        digests = self._trained_digests
        names = frozenset(name for name in tensors if hash_tensor(tensors[name]) in digests)
        if not has_stepped(optimizer):
            return CarriedState(names, "new")
        return CarriedState(names, "other" if optimizer in loaded else "continued")


def _hash_weights(model: nn.Module) -> set[Hashable]:
    tensors = (*model.parameters(), *model.buffers())
    return {hash_tensor(tensor) for tensor in tensors if not is_lazy(tensor)}
