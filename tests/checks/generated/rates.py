"""Per-step and per-epoch learning rate schedules, and early stopping."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from keras import callbacks
from keras.optimizers import schedules
from torch.optim import lr_scheduler

import torch_side


@dataclass
class RateConfig:
    keras_rate: object
    constant: bool = False
    callback: callbacks.Callback | None = None
    callback_overwrites: bool = False  # If true, the optimizer's initial rate is unused.
    step_scheduler: Callable | None = None  # Maps the optimizer to a torch scheduler.
    after_epoch: Callable | None = None  # Maps the optimizer to a callback that takes the logs.


def choose_rate_config(context, rate, by_step):
    kinds = (
        [_build_constant_rate] * 3
        + [_build_plateau_schedule, _build_epoch_schedule]
        + [_build_step_schedule] * (2 if by_step else 0)
    )
    return context.choose(*kinds)(context, rate)


def build_early_stopping(context, metric_name):
    monitor = f"val_{metric_name}" if metric_name and context.sample_bool(0.4) else "val_loss"
    context.add_label(f"EarlyStopping({monitor})")
    return callbacks.EarlyStopping(
        monitor,
        min_delta=context.choose(0, 0, 0.02),
        patience=context.choose(1, 2),
        mode="max" if monitor == "val_accuracy" else "min",
        restore_best_weights=context.sample_bool(0.6),
    )


def _build_constant_rate(context, rate):
    return RateConfig(rate, constant=True)


def _build_step_schedule(context, rate):
    steps_per_epoch = context.faults.steps_per_epoch

    def compute_cosine_factor(step):
        return 0.1 + 0.9 * (1 + math.cos(math.pi * min(step / (3 * steps_per_epoch), 1))) / 2

    schedule, scheduler = context.choose(
        (
            schedules.ExponentialDecay(rate, steps_per_epoch, 0.6),
            lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.6 ** (1 / steps_per_epoch)),
        ),
        (
            schedules.ExponentialDecay(rate, 3, 0.9, staircase=True),
            lambda optimizer: lr_scheduler.StepLR(optimizer, 3, 0.9),
        ),
        (
            schedules.CosineDecay(rate, 3 * steps_per_epoch, alpha=0.1),
            lambda optimizer: lr_scheduler.LambdaLR(optimizer, compute_cosine_factor),
        ),
        (
            schedules.InverseTimeDecay(rate, steps_per_epoch, 0.5),
            lambda optimizer: lr_scheduler.LambdaLR(
                optimizer, lambda n: 1 / (1 + n / steps_per_epoch / 2)
            ),
        ),
        (
            # Keras's boundary is the last step of the old rate, and torch's the first of the new.
            schedules.PiecewiseConstantDecay([2, steps_per_epoch + 1], [rate, rate / 2, rate / 4]),
            lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [3, steps_per_epoch + 2], 0.5),
        ),
    )
    context.add_label(type(schedule).__name__)
    return RateConfig(schedule, step_scheduler=scheduler)


def _build_epoch_schedule(context, rate):
    overwrites, in_port = context.sample_bool(0.5), context.sample_bool(0.5)

    def compute_rate(epoch, current):
        if overwrites:
            return rate * 0.7**epoch
        return current * 0.7 if epoch else current

    def create_epoch_callback(optimizer):
        scheduler = lr_scheduler.ExponentialLR(optimizer, 0.7)
        return lambda logs: scheduler.step()

    context.add_label(f"LearningRateScheduler{'(also in the port)' * in_port}")
    return RateConfig(
        rate,
        callback=callbacks.LearningRateScheduler(compute_rate),
        callback_overwrites=overwrites,
        after_epoch=create_epoch_callback if in_port else None,
    )


def _build_plateau_schedule(context, rate):
    # A large min_delta makes a plateau likely within so few epochs.
    options = {"factor": 0.5, "patience": 1, "min_delta": context.choose(1e-4, 0.05, 0.3)}
    in_port = context.sample_bool(0.5)

    def create_epoch_callback(optimizer):
        return torch_side.ReduceLROnPlateau(optimizer, **options).step

    context.add_label(f"ReduceLROnPlateau{'(also in the port)' * in_port}")
    callback = callbacks.ReduceLROnPlateau(**options)
    return RateConfig(
        rate, callback=callback, after_epoch=create_epoch_callback if in_port else None
    )
