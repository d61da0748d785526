"""Count the computation in a model call, as the input of the cost estimates."""

import math
from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from parity.core.budget import ForwardSize
from torch_side._checks.port.containers import iterate_tensors

_RECURRENT_FUNCTIONS = ("lstm", "gru", "rnn_tanh", "rnn_relu")


class ForwardSizeCounter(TorchFunctionMode):
    """Adds each torch function that is called in its `with` block to `size`."""

    size = ForwardSize()

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        output = next(iterate_tensors(result), None)
        if output is None or is_lazy(output):
            return result
        weights = [
            tensor
            for tensor in iterate_tensors((args, kwargs))
            if isinstance(tensor, nn.Parameter) and not is_lazy(tensor) and tensor.ndim > 1
        ]
        fan_in = sum(math.prod(weight.shape[1:]) for weight in weights)
        operation_count = 1
        if getattr(function, "__name__", "") in _RECURRENT_FUNCTIONS:  # One for each time step.
            operation_count = max(output.shape[:2])
            fan_in *= 4  # The gates.
        count = output.numel()
        self.size = self.size.add(ForwardSize(operation_count, count, count * fan_in))
        return result
