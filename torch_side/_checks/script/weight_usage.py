"""Record which epoch's weights a simulated script loads, evaluates and saves."""

import os
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd

from parity.protocol.simulations import SavedFile, TorchSimulation
from parity.protocol.torch_records import SourceLocation
from parity.runner.script import get_current_location
from torch_side._checks.script.stamps import Epochs, WeightStamps
from torch_side._checks.script.training import Training

_UsedEpochs = dict[int | None, Epochs]
"""The epochs of each called or loaded module, by `id`, or by `None` for the trained one."""


class _Boundary(NamedTuple):
    """The usage before the first event that may belong to the next training."""

    used_epochs: _UsedEpochs
    evaluated: dict[int | None, SourceLocation]
    evaluates_in_eval_mode: bool
    model_epochs: Epochs | None


class WeightUsage:
    """Writes the usage into `result`."""

    def __init__(self, training: Training, stamps: WeightStamps, result: TorchSimulation) -> None:
        self._training = training
        self._stamps = stamps
        self._result = result
        self._used_epochs: _UsedEpochs = {}
        self._held_epochs: dict[str, Epochs] = {}
        self._final_epochs: Epochs | None = None
        self._boundary: _Boundary | None = None

    def begin_epoch(self) -> None:
        self._used_epochs.clear()
        self._result.evaluated.clear()

    def end_training(self) -> None:
        self._final_epochs = self._read_model_epochs()

    def record_call(self, module: nn.Module) -> None:
        """Record a call of `module` after the training."""
        epochs = self._stamps.read_epochs(module)
        self._update_boundary(epochs, is_step=torch.is_grad_enabled() and module.training)
        if not epochs:
            return
        result = self._result
        result.evaluated.pop(epochs[0], None)
        result.evaluated[epochs[0]] = get_current_location()
        result.evaluates_in_eval_mode |= not any(map(_has_training_behavior, module.modules()))
        if epochs[0] is not None:
            self._used_epochs[self._get_module_key(module)] = epochs
        elif self._training.trained.is_trained(module):  # Modified since it was loaded.
            self._used_epochs.setdefault(None, epochs)

    def record_load(self, module: nn.Module) -> None:
        self._result.locations["load"] = get_current_location()
        if epochs := self._stamps.read_epochs(module):
            if self._training.has_ended:
                self._update_boundary(epochs)
            self._used_epochs[self._get_module_key(module)] = epochs

    def record_state_dict(self, module: nn.Module) -> None:
        if not self._training.has_ended:
            self._result.locations["save"] = get_current_location()
        elif epochs := self._stamps.read_epochs(module):
            self._result.last_state_dict_epoch = epochs[0]

    def record_copy(self, module: nn.Module) -> None:
        if epochs := self._stamps.read_epochs(module):
            self._held_epochs["copy"] = epochs

    def record_save(self, content: Any, file: Any) -> None:
        result = self._result
        if not (epochs := self._stamps.read_epochs(content)):
            return
        name = os.fspath(file) if isinstance(file, str | os.PathLike) else len(result.files)
        result.files[name] = SavedFile(epochs[0], self._training.has_ended)
        result.locations["file"] = get_current_location()
        if result.last_state_dict_epoch == epochs[0]:  # The file accounts for that call.
            result.last_state_dict_epoch = None
        if self._training.has_ended:
            self._held_epochs["save"] = epochs

    def record_file_copy(self, source: Any, target: Any) -> None:
        files = self._result.files
        if saved := files.get(os.fspath(source)):
            files[os.fspath(target)] = SavedFile(saved.epoch, self._training.has_ended)

    def finish(self, is_followed: bool) -> None:
        """Set `kept_epochs`. If `is_followed`, omit the events that prepared the next training."""
        result = self._result
        epochs = self._read_model_epochs()
        if is_followed and self._boundary:
            self._used_epochs, result.evaluated, result.evaluates_in_eval_mode, epochs = (
                self._boundary
            )
        if is_followed and not _is_stamped(epochs):  # The model was initialized again.
            epochs = self._final_epochs
        # Half precision destroys the stamps. The weights are then those of the last epoch.
        held = [epochs or (result.epochs, result.epochs), *self._held_epochs.values()]
        result.kept_epochs = list(self._used_epochs.values()) or held

    def _update_boundary(self, epochs: Epochs | None, is_step: bool = False) -> None:
        """Move the boundary past an event that only uses this training's weights, `epochs`."""
        result = self._result
        if _is_stamped(epochs) and not is_step:
            self._boundary = None
        elif self._boundary is None:
            self._boundary = _Boundary(
                dict(self._used_epochs),
                dict(result.evaluated),
                result.evaluates_in_eval_mode,
                self._read_model_epochs(),
            )

    def _read_model_epochs(self) -> Epochs | None:
        return self._stamps.read_epochs(self._training.trained.model)

    def _get_module_key(self, module: nn.Module) -> int | None:
        return None if self._training.trained.is_trained(module) else id(module)


def _is_stamped(epochs: Epochs | None) -> bool:
    return epochs is not None and epochs[0] is not None


def _has_training_behavior(module: nn.Module) -> bool:
    if isinstance(module, _DropoutNd):
        return module.training and module.p > 0
    return module.training and isinstance(module, _BatchNorm)
