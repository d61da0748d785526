"""Call the user's `train_step` and `validate`, and convert their results to floats."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from parity.core.errors import InputError
from parity.protocol.batches import Batch
from parity.protocol.torch_records import SourceLocation
from parity.protocol.trace import Logs
from torch_side.monitor import to_number


class UserCode:
    def __init__(self, train_step: Callable[..., Any], validate: Callable[..., Any] | None) -> None:
        if not callable(train_step) or not (validate is None or callable(validate)):
            raise InputError("train_step(x, y) and validate(batches) must be functions.")
        self.functions: dict[str, Any] = {"train_step": train_step, "validate": validate}

    def train_step(self, batch: Batch) -> float:
        result = self.functions["train_step"](*batch)
        loss = to_number(result)
        if loss is None:
            actual = type(result).__name__
            raise InputError(f"train_step must return the loss as one number, not a {actual}.")
        return loss

    def validate(self, batches: Sequence[Batch]) -> Logs:
        logs = self.functions["validate"](batches)
        if not isinstance(logs, Mapping):
            expected, actual = "a dict such as {'val_loss': 0.3}", type(logs).__name__
            raise InputError(f"validate must return {expected}, not a {actual}.")
        numbers = {name: to_number(value) for name, value in logs.items()}
        return {name: number for name, number in numbers.items() if number is not None}

    def locate_definition(self, name: str) -> SourceLocation:
        function = self.functions[name]
        while isinstance(function, functools.partial):
            function = function.func
        code = getattr(inspect.unwrap(function), "__code__", None)
        if not code:
            return SourceLocation(None, None)
        return SourceLocation(code.co_filename, code.co_firstlineno)
