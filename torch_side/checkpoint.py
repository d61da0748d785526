"""A port of `keras.callbacks.ModelCheckpoint(save_best_only=True, save_weights_only=True)`."""

import functools
import os
import platform
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from parity.core.errors import InputError, ParityError
from parity.core.files import FilePath, atomic_write
from parity.stopping.rule import Rule
from parity.stopping.settings import Mode, Settings
from torch_side import saved_state
from torch_side.monitor import Logs, Monitor
from torch_side.ranks import TIMEOUT, Ranks, fingerprint_of
from torch_side.weights import Modules, StateDict, Weights, drop_lazy_weights, is_sharded


class ModelCheckpoint:
    """Write the weights to `filepath` atomically whenever `monitor` has its best value so far.

    As in Keras, any improvement counts, so the file can hold a later epoch than an `EarlyStopping`
    with `min_delta` restores. `filepath` may use `{epoch}` and the keys of `logs`. The file is a
    state dict for the unwrapped, unsharded model, and is written by the first rank.

    Call `step(logs)` once per epoch. See `EarlyStopping` for the keyword-only arguments.
    """

    def __init__(
        self,
        model: Modules,
        filepath: FilePath,
        monitor: str = "val_loss",
        mode: Mode = "auto",
        initial_value_threshold: float | None = None,
        *,
        validation_freq: int = 1,
        distributed: "bool | ProcessGroup" = True,
        timeout: float = TIMEOUT,
    ) -> None:
        self.filepath = os.fspath(filepath)
        self._weights = Weights(model)
        self._rule = Rule(Settings(monitor, mode=mode, baseline=initial_value_threshold))
        self._ranks = Ranks(distributed, timeout, functools.partial(fingerprint_of, self._weights))
        self._ranks.file = f"{Path(filepath).absolute()} on {platform.node()}"
        self._monitor = Monitor(monitor, validation_freq, self._ranks)
        self._epoch = 0
        self._best = self._rule.settings.baseline

    def step(self, logs: Logs | None, *, weight: float = 1.0) -> bool:
        """Return whether the weights were saved for `logs`. If so, every rank can read the file."""
        value, metrics = self._monitor.read(logs, self._epoch + 1, weight)
        self._epoch += 1
        if value is None or not self._rule.is_improvement(value, self._best):
            return False
        try:
            path = self.filepath.format_map({**metrics, "epoch": self._epoch})
        except (KeyError, ValueError) as error:
            raise InputError(
                f"Cannot format filepath={self.filepath!r} ({error!r}). "
                f"Use epoch or {', '.join(metrics)}."
            ) from error
        self._write(self._gather_state(), path)
        self._best = value
        return True

    def state_dict(self) -> dict[str, Any]:
        arguments = self._rule.settings.as_dict()
        return saved_state.pack("ModelCheckpoint", arguments, state=[self._epoch, self._best])

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        with saved_state.validate_state("ModelCheckpoint", self._rule.settings.as_dict(), saved):
            self._epoch, self._best = saved["state"]

    def _write(self, state: StateDict, path: str) -> None:
        """Write `state` to `path` on the first rank. All ranks wait, and raise if writing fails."""
        failure = None
        try:
            if self._ranks.is_first():
                with atomic_write(path, series=Path(self.filepath).name) as file:
                    torch.save(state, file)
        except Exception as error:
            failure = f"{type(error).__name__}: {error}"
            raise
        finally:
            failures = self._ranks.exchange(failure)
        for reason in failures.values():
            if reason:
                raise ParityError(f"The first rank could not write {path}: {reason}")

    def _gather_state(self) -> StateDict:
        """Return the unsharded state dict. Every rank must call this collective operation."""
        state = drop_lazy_weights(self._weights.read())
        for name, value in state.items():
            if isinstance(value, Tensor):
                tensor: Any = value.detach()
                state[name] = tensor.full_tensor().cpu() if is_sharded(tensor) else tensor
        return state
