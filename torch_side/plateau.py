"""A port of `keras.callbacks.ReduceLROnPlateau` for a custom training loop."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.distributed import ProcessGroup
from torch.optim import Optimizer

from parity.core.errors import InputError
from parity.stopping.rule import Rule, float32
from parity.stopping.settings import Mode, Settings, validate_finite, validate_integer
from torch_side import saved_state
from torch_side.clipping import get_parameters
from torch_side.monitor import Logs, Monitor
from torch_side.ranks import TIMEOUT, Fingerprint, Ranks, compute_fingerprint


class ReduceLROnPlateau:
    """Multiply the learning rate by `factor` after `patience` epochs without improvement.

    `torch.optim.lr_scheduler.ReduceLROnPlateau` waits one epoch longer, and its `threshold` is
    relative where Keras's `min_delta` is absolute. Either difference can change the stop epoch.

    Call `step(logs)` once per epoch. See `EarlyStopping` for the keyword-only arguments.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        monitor: str = "val_loss",
        factor: float = 0.1,
        patience: int = 10,
        verbose: int = 0,
        mode: Mode = "auto",
        min_delta: float = 1e-4,
        cooldown: int = 0,
        min_lr: float = 0.0,
        *,
        validation_freq: int = 1,
        distributed: "bool | ProcessGroup" = True,
        timeout: float = TIMEOUT,
    ) -> None:
        self.optimizer = optimizer
        self.factor = validate_finite("factor", factor)
        if not 0 <= factor < 1:
            raise InputError(f"factor must be at least 0 and below 1, not {factor}.")
        self.cooldown = validate_integer("cooldown", cooldown)
        self.min_lr = validate_finite("min_lr", min_lr)
        self.verbose = verbose
        self._rule = Rule(Settings(monitor, min_delta, patience, mode))
        self._ranks = Ranks(distributed, timeout, self._fingerprint)
        self._monitor = Monitor(monitor, validation_freq, self._ranks)
        self._epoch = 0
        self._wait = 0
        self._cooldown_left = 0
        self._best: float | None = None

    def step(self, logs: Logs | None, *, weight: float = 1.0) -> None:
        value, _ = self._monitor.read(logs, self._epoch + 1, weight)
        self._epoch += 1
        if value is None:
            return
        if self._cooldown_left:
            self._cooldown_left -= 1
            self._wait = 0
        if self._rule.is_improvement(value, self._best):
            self._best = value
            self._wait = 0
        elif not self._cooldown_left:
            self._wait += 1
            if self._wait >= self._rule.settings.patience and self._reduce():
                self._cooldown_left = self.cooldown
                self._wait = 0

    def state_dict(self) -> dict[str, Any]:
        """Return the callback's state. The learning rate is in the optimizer's state."""
        state = [self._epoch, self._wait, self._cooldown_left, self._best]
        return saved_state.pack("ReduceLROnPlateau", self._get_arguments(), state=state)

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        with saved_state.validate_state("ReduceLROnPlateau", self._get_arguments(), saved):
            self._epoch, self._wait, self._cooldown_left, self._best = saved["state"]

    def _reduce(self) -> bool:
        """Reduce the learning rates, and return whether any was still above `min_lr`."""
        groups = [
            group
            for group in self.optimizer.param_groups
            if float32(float(group["lr"])) > float32(self.min_lr)
        ]
        # Groups may share one tensor, so all are read before any is written.
        rates = [max(float(group["lr"]) * self.factor, self.min_lr) for group in groups]
        for group, lr in zip(groups, rates, strict=True):
            if isinstance(group["lr"], Tensor):  # A compiled or captured step references it.
                group["lr"].fill_(lr)
            else:
                group["lr"] = lr
            if self.verbose and self._ranks.is_first():
                print(f"Epoch {self._epoch}: reducing the learning rate to {lr:.6g}.")
        return bool(groups)

    def _fingerprint(self) -> Fingerprint:
        return compute_fingerprint(get_parameters(self.optimizer.param_groups))

    def _get_arguments(self) -> dict[str, Any]:
        options = {"factor": self.factor, "cooldown": self.cooldown, "min_lr": self.min_lr}
        return self._rule.settings.as_dict() | options
