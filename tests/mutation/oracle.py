"""Run a script without the check, and compare its outcome with that of the unmutated script.

A mutant that only consumes random numbers differently is not faulty, so it must not change the
outcome. Seeds are never mutated. Keras has a separate generator for each layer, and its shuffling
is stateless. torch has one global generator, so `_run_torch` seeds each permutation and each
dropout mask from the number of updates so far.
"""

import os
import resource
import runpy
import sys
import tempfile
from dataclasses import dataclass
from unittest import mock

import msgspec
import numpy as np

from tests.helpers.preloaded import start_preloaded

CPU_LIMIT_SECONDS = 60
ROUNDING_TOLERANCE = 1e-5
"""The largest weight error, relative to the largest weight, that float32 rounding explains."""


@dataclass(frozen=True)
class Outcome:
    stop_epoch: int
    """The number of passes over the training data that made an update."""
    retained_epoch: int | None
    """The first epoch, counted from 1, that ended with `weights`."""
    weights: list[float]
    """The model's parameters and buffers at the end of the script."""


def compare_outcomes(expected, actual):
    """Return `crashed` if `actual` is `None`, else `changed`, `rounding` or `unchanged`."""
    if actual is None:
        return "crashed"
    if actual == expected:
        return "unchanged"
    is_close = (
        actual.stop_epoch == expected.stop_epoch
        and actual.retained_epoch == expected.retained_epoch
        and len(actual.weights) == len(expected.weights)
        and np.abs(np.subtract(actual.weights, expected.weights)).max()
        <= ROUNDING_TOLERANCE * np.abs(expected.weights).max()
    )
    return "rounding" if is_close else "changed"


def run_script(mutant):
    """Run the mutated script in a new process. Return its `Outcome`, or `None` if it fails."""
    with tempfile.TemporaryDirectory() as directory:
        script_path = mutant.write_scripts(directory)[mutant.side]
        outcome_path = script_path.with_name("outcome.msgpack")
        start_preloaded(mutant.side, _write_outcome, mutant.side, script_path, outcome_path).join()
        if not outcome_path.exists():
            return None
        return msgspec.msgpack.decode(outcome_path.read_bytes(), type=Outcome)


def _write_outcome(side, script_path, outcome_path):
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_LIMIT_SECONDS, CPU_LIMIT_SECONDS))
    os.chdir(script_path.parent)
    sys.path.insert(0, str(script_path.parent))
    with script_path.with_suffix(".log").open("wb") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    run = _run_keras if side == "keras" else _run_torch
    snapshots, weights = run(str(script_path))
    retained_epoch = snapshots.index(weights) + 1 if weights in snapshots else None
    outcome = Outcome(len(snapshots), retained_epoch, weights)
    outcome_path.write_bytes(msgspec.msgpack.encode(outcome))


def _flatten_arrays(arrays):
    return [value for array in arrays for value in np.ravel(array).astype(float).tolist()]


def _run_keras(script_path):
    """Return the weights after each epoch of `script_path`, and those at its end."""
    import keras

    snapshots = []

    class Recorder(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            snapshots.append(_flatten_arrays(self.model.get_weights()))

    recorder, original_fit = Recorder(), keras.Model.fit

    def fit(model, *arguments, callbacks=(), **options):
        return original_fit(model, *arguments, callbacks=[recorder, *callbacks], **options)

    with mock.patch.object(keras.Model, "fit", fit):
        runpy.run_path(script_path, run_name="__main__")
    return snapshots, _flatten_arrays(recorder.model.get_weights())


def _run_torch(script_path):
    """Return the weights after each epoch's last update in `script_path`, and those at its end."""
    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook
    from torch.utils.data import DataLoader

    snapshots, model, update_count, is_new_pass = [], None, 0, True
    original_randperm, original_iter = torch.randperm, DataLoader.__iter__

    def read_weights():
        return _flatten_arrays(tensor.numpy() for tensor in model.state_dict().values())

    def prepare_forward(module, inputs):
        nonlocal model
        model = module if model is None else model
        if isinstance(module, torch.nn.Dropout):
            torch.manual_seed(2 * update_count)

    def record_update(optimizer, arguments, options):
        nonlocal update_count, is_new_pass
        if not is_new_pass:
            snapshots.pop()
        snapshots.append(read_weights())
        update_count, is_new_pass = update_count + 1, False

    def create_permutation(size, generator=None):
        nonlocal is_new_pass
        is_new_pass |= generator is None  # A loader's sampler passes its own generator.
        generator = torch.Generator().manual_seed(2 * update_count + 1)
        return original_randperm(size, generator=generator)

    def iterate_loader(loader):
        nonlocal is_new_pass
        is_new_pass = True
        return original_iter(loader)

    torch.nn.modules.module.register_module_forward_pre_hook(prepare_forward)
    register_optimizer_step_post_hook(record_update)
    with (
        mock.patch.object(torch, "randperm", create_permutation),
        mock.patch.object(DataLoader, "__iter__", iterate_loader),
    ):
        runpy.run_path(script_path, run_name="__main__")
    return snapshots, read_weights()
