"""Compare the time and memory of `torch_side.EarlyStopping` with other stoppers."""

import copy
import itertools
import logging
import multiprocessing
import statistics
import sys
import tempfile
import types
import warnings
from pathlib import Path

import torch
from torch import nn

from benchmarks.harness import Cost, Row, time_call, time_command
from torch_side import EarlyStopping

MODELS = {"small model": (4, 64, 2000), "400 MB model": (25, 2048, 10)}
"""The layer count, layer width and number of improving epochs to time, by model name."""

# Run with and without snapshots. The difference in peak memory is the cost of the snapshots.
MEMORY_SCRIPT = """
import sys, torch, torch_side
model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(25)))
with torch_side.EarlyStopping(model, restore_best_weights=sys.argv[1] == "yes") as stopper:
    for value in range(3):
        stopper.step({"val_loss": -value})
"""


def make_torch_side_step(model, directory):
    stopper = EarlyStopping(model, restore_best_weights=True)
    stopper.begin()
    return lambda value: stopper.step({"val_loss": value})


def make_skorch_step(model, directory):
    import skorch

    net = types.SimpleNamespace(
        history=skorch.history.History([{"epoch": 1, "batches": []}]), module_=model
    )
    stopper = skorch.callbacks.EarlyStopping(threshold=0, load_best=True)
    stopper.on_train_begin(net)
    return lambda value: (net.history.record("valid_loss", value), stopper.on_epoch_end(net))


def make_early_stopping_pytorch_step(model, directory):
    import early_stopping_pytorch

    stopper = early_stopping_pytorch.EarlyStopping(path=Path(directory, "best.pt"))
    return lambda value: stopper(value, model)


def make_lightning_step(model, directory):
    import lightning

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    module = lightning.LightningModule()
    module.model = model
    checkpoint = lightning.pytorch.callbacks.ModelCheckpoint(
        directory, "best", "val_loss", save_weights_only=True, enable_version_counter=False
    )
    trainer = lightning.Trainer(logger=False, accelerator="cpu")
    trainer.strategy.connect(module)
    return lambda value: checkpoint._save_topk_checkpoint(
        trainer, {"val_loss": torch.tensor(value)}
    )


PEERS = {
    "skorch": make_skorch_step,
    "early-stopping-pytorch": make_early_stopping_pytorch_step,
    "Lightning's checkpoint": make_lightning_step,
}


def measure_mean_call(step, values, call_count):
    step(next(values))
    return Cost(
        time_call(lambda: [step(next(values)) for _ in range(call_count)]).seconds / call_count
    )


def make_deepcopy_step(model, directory):
    kept = {}
    return lambda value: kept.update(best=copy.deepcopy(model.state_dict()))


def make_memcpy_step(model, directory):
    """Return a step that copies a tensor of `model`'s size: the lower bound for a snapshot."""
    source = torch.ones(sum(parameter.numel() for parameter in model.parameters()))
    target = torch.zeros_like(source)
    return lambda value: target.copy_(source)


def measure_steady_state(make_step, depth, width, epochs):
    warnings.simplefilter("ignore")
    model, values = (
        nn.Sequential(*(nn.Linear(width, width) for _ in range(depth))),
        itertools.count(0.0, -1.0),
    )
    with tempfile.TemporaryDirectory() as directory:
        step = make_step(model, directory)
        step(next(values))
        seconds = [time_call(lambda: step(next(values)), repeats=1).seconds for _ in range(epochs)]
    return Cost(statistics.mean(seconds))


def measure_in_subprocess(make_step, size):
    """Measure `make_step` in a new process, so that no stopper reuses another's freed memory."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(measure_steady_state, (make_step, *size))


def measure_rows():
    with_copy, without_copy = (
        time_command(sys.executable, "-c", MEMORY_SCRIPT, flag, repeats=1) for flag in ("yes", "no")
    )
    for name, size in MODELS.items():
        step_cost, deepcopy_cost = (
            measure_in_subprocess(make_step, size)
            for make_step in (make_torch_side_step, make_deepcopy_step)
        )
        peers = {peer: measure_in_subprocess(make_step, size) for peer, make_step in PEERS.items()}
        is_large = name.startswith("400")
        peer = min(peers, key=lambda peer: peers[peer].seconds)
        cost = Cost(
            step_cost.seconds, with_copy.peak_mb - without_copy.peak_mb if is_large else None
        )
        label = f"an improving epoch, {name}"
        if is_large:
            yield Row(
                label, cost, "a bare memory copy", measure_in_subprocess(make_memcpy_step, size)
            )
        yield Row(label, cost, f"{peer}, the best of three", peers[peer])
        yield Row(label, cost, "`deepcopy(state_dict())`", deepcopy_cost)

    import keras

    keras_stopper = keras.callbacks.EarlyStopping(patience=10**9)
    keras_stopper.set_model(keras.Sequential())
    with EarlyStopping(patience=10**9) as stopper:
        step_cost = measure_mean_call(
            lambda value: stopper.step({"val_loss": value}), itertools.count(0.0), 20_000
        )
    keras_cost = measure_mean_call(
        lambda value: keras_stopper.on_epoch_end(1, {"val_loss": value}), itertools.count(0.0), 1000
    )
    yield Row("a step without a snapshot", step_cost, "Keras's `on_epoch_end`", keras_cost)
