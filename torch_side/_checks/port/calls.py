"""Intercepted calls of torch functions and modules."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from torch_side._checks.port.containers import iterate_tensors

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


class FunctionCall(NamedTuple):
    name: str  # Without the underscore of an in-place variant.
    function: Any
    args: Args
    kwargs: Kwargs

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def bind_arguments(self, *names: str) -> Kwargs:
        """Return all arguments by name, assigning `names` to the positional arguments in order."""
        return dict(zip(names, self.args, strict=False)) | self.kwargs


class ModuleCall(NamedTuple):
    module: nn.Module
    args: Args
    kwargs: Kwargs
    original_call: Callable[..., Any]

    def run(self) -> Any:
        return self.original_call(self.module, *self.args, **self.kwargs)

    def iterate_tensors(self) -> Iterator[Tensor]:
        return iterate_tensors((self.args, self.kwargs))
