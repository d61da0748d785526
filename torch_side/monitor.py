"""Extract the monitored value from the `logs` that a loop passes to a callback."""

import warnings
from collections.abc import Mapping
from typing import Any

from parity.core.errors import InputError
from parity.stopping.direction import split_words
from parity.stopping.settings import validate_integer
from torch_side.ranks import Ranks

Logs = Mapping[str, Any]


def to_number(value: Any) -> float | None:
    """Return a number, NumPy scalar or one-element tensor `value` as a float, otherwise `None`."""
    if hasattr(value, "full_tensor"):
        value = value.full_tensor()
    try:
        value = value.item() if hasattr(value, "item") else value
        return None if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, RuntimeError):
        return None


class Monitor:
    """Reads the metric `name` from each epoch's logs, validated and averaged over `ranks`."""

    def __init__(
        self,
        name: str,
        validation_freq: int,
        ranks: Ranks,
        strict: bool = True,
    ) -> None:
        self.name = name
        self.validation_freq = validate_integer("validation_freq", validation_freq, least=1)
        self._ranks = ranks
        self._strict = strict
        self._is_validation_metric = split_words(name)[:1] in (["val"], ["valid"], ["eval"])

    def read(
        self, logs: Logs | None, epoch: int, weight: float
    ) -> tuple[float | None, dict[str, float]]:
        """Return the monitored value, or `None` if `epoch` has none, and all metrics in `logs`."""
        try:
            metrics = {} if logs is None else {**logs}
        except TypeError:
            raise InputError(
                f"step() takes the metrics by name, as in step({{{self.name!r}: value}}), "
                f"but logs is a {type(logs).__name__}."
            ) from None
        for metric in metrics.values():  # Python floats, the usual case, need no conversion.
            if type(metric) is not float:
                metrics = self._convert_to_floats(metrics)
                break
        if len(self._ranks.members) > 1:
            metrics = self._ranks.average(metrics, weight, self.name, epoch)
        value = metrics.get(self.name)
        is_validation_epoch = epoch % self.validation_freq == 0
        if value is None and logs is not None and is_validation_epoch:
            self._report_missing(epoch, metrics)
        if value is not None and self._is_validation_metric and not is_validation_epoch:
            raise InputError(
                f"{self.name!r} is in the logs of epoch {epoch}, but validation_freq is "
                f"{self.validation_freq}. With validation_freq, call step() in every epoch. Or "
                "omit validation_freq, and call step(logs, epoch=...)."
            )
        return value, metrics

    def _report_missing(self, epoch: int, metrics: dict[str, float]) -> None:
        message = (
            f"The monitor {self.name!r} is not in the logs of epoch {epoch}, which hold: "
            f"{', '.join(map(str, metrics)) or 'nothing'}. Monitor one of those or, if you "
            "do not validate in every epoch, pass validation_freq."
        )
        if self._strict:
            raise InputError(message)
        warnings.warn(message, stacklevel=4)

    def _convert_to_floats(self, logs: Logs) -> dict[str, float]:
        """Return the scalars in `logs` as floats, which retain no autograd graph or GPU memory."""
        metrics = {}
        for name, value in logs.items():
            number = to_number(value)
            if number is not None:
                metrics[name] = number
            elif name == self.name and value is not None:
                shape = f" of shape {tuple(value.shape)}" if hasattr(value, "shape") else ""
                raise InputError(
                    f"{name!r} must be one number, not a {type(value).__name__}{shape}. "
                    "Average it over the validation samples first, as torch_side.Mean does."
                )
        return metrics
