"""The result of applying a stopper to one training run."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Outcome:
    """The result of an early-stopping run. All epoch numbers are 1-based."""

    stop_epoch: int
    """The last epoch that ran."""
    stopped_early: bool
    """Whether the stopper ended the training."""
    best_epoch: int | None
    best_value: float | None
    """The stopper's `best`. With `min_delta`, the curve may contain a better value."""
    kept_epoch: int | None
    """The epoch whose weights the model holds after training, or `None` if no epoch matches."""
    kept_logs: Mapping[str, float] = field(default_factory=dict, compare=False)
    """The logged metrics of `kept_epoch`, or an empty mapping if they are unknown."""

    @property
    def decision(self) -> tuple[int, bool, int | None, int | None]:
        """The fields that must be equal in two runs, regardless of rounding."""
        return self.stop_epoch, self.stopped_early, self.best_epoch, self.kept_epoch

    def as_dict(self) -> dict[str, Any]:
        return {**vars(self), "kept_logs": dict(self.kept_logs)}

    def __str__(self) -> str:
        end = "stops at" if self.stopped_early else "runs to"
        best = "no best epoch"
        if self.best_epoch is not None:
            best = f"best epoch {self.best_epoch} ({self.best_value:.4g})"
        kept = "no epoch's weights" if self.kept_epoch is None else f"epoch {self.kept_epoch}"
        return f"{end} epoch {self.stop_epoch}, {best}, keeps {kept}"
