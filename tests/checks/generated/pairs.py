"""Seeded pairs of a Keras model and its PyTorch port, correct or with one fault.

The generator imports none of the check's layer code, so that their bugs are independent.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass

import keras
import torch
from keras import tree

from tests.checks.generated import loops
from tests.checks.generated.chains import BuildContext
from tests.checks.generated.data import DataGenerator
from tests.checks.generated.faults import Fault, FaultInjector
from tests.checks.generated.models import build_models
from tests.checks.generated.rates import build_early_stopping
from tests.checks.generated.updates import build_updates


@dataclass
class Pair:
    arguments: dict  # For `parity.check_port`.
    description: str
    fault: Fault | None

    # The remaining fields are for `self_check`.
    weight_links: list  # (port tensor, getter of its Keras value)
    predict: Callable  # Returns the port's outputs for a batch, in Keras's representation.
    traits: set


def build_pair(seed, faulty=False):
    """Seed the global generators of Keras and torch with `seed`, and build that seed's `Pair`."""
    keras.utils.set_random_seed(seed)
    torch.manual_seed(seed)
    rng = random.Random(seed)
    batch_size, train_size, validation_size = _choose_sizes(rng)
    context = BuildContext(rng, FaultInjector(steps_per_epoch=train_size // batch_size + 1))
    models = build_models(context, DataGenerator(seed, train_size + validation_size))
    keras_optimizer, update, rates = build_updates(context, models.port)

    one_head = len(models.heads) == 1
    metric_name = models.heads[0].metric_name if one_head and context.sample_bool(0.6) else None
    loss_weights = None if one_head else context.choose(None, [1.0, 0.5], [0.3, 1.0])
    _compile_keras_model(context, models, keras_optimizer, loss_weights, metric_name)
    callbacks = [rates.callback] if rates.callback else []
    if context.sample_bool(0.6):
        callbacks.append(build_early_stopping(context, metric_name))

    bind_loop = context.choose(
        loops.bind_as_closures, loops.bind_as_methods, loops.bind_as_partials
    )
    context.add_label(bind_loop.__name__.removeprefix("bind_as_"))
    train_step, validate = bind_loop(
        models.port,
        loops.Objective(context, models, loss_weights, metric_name),
        update,
        rates.after_epoch(update.optimizer) if rates.after_epoch else None,
        loops.LoopOptions(context, metric_name),
    )
    data = (models.x, models.y)
    arguments = {
        "keras_model": models.original,
        "torch_model": models.port,
        "optimizer": update.optimizer,
        "train_step": train_step,
        "validate": validate,
        "train": tree.map_structure(lambda array: array[:train_size], data),
        "validation": tree.map_structure(lambda array: array[train_size:], data),
        "batch_size": batch_size,
        "epochs": context.choose(3, 4),
        "callbacks": callbacks,
    }

    def predict(x):
        return [h.convert_output(o) for h, o in zip(models.heads, models.forward(x), strict=True)]

    fault = context.faults.inject_random_fault(seed) if faulty else None
    context.faults.candidates.clear()
    description = f"seed {seed}: {', '.join(context.labels)}"
    return Pair(arguments, description, fault, context.weight_links, predict, context.traits)


def _choose_sizes(rng):
    """Return the batch, training and validation sizes. Each last batch is partial, of size >= 3."""
    batch_size = rng.choice([8, 12, 16, 20, 24, 32])

    def choose_size(sizes):
        return rng.choice([n for n in sizes if 3 <= n % batch_size <= 0.7 * batch_size])

    return batch_size, choose_size(range(100, 201)), choose_size(range(40, 81))


def _compile_keras_model(context, models, optimizer, loss_weights, metric_name):
    losses = [head.keras_loss for head in models.heads]
    steps_per_execution = context.choose(2, 4) if context.sample_bool(0.12) else 1
    if steps_per_execution > 1:
        context.add_label("steps_per_execution")
    if metric_name:
        context.add_label(f"val_{metric_name}")
    models.original.compile(
        optimizer,
        losses if len(losses) > 1 else losses[0],
        loss_weights=loss_weights,
        metrics=[metric_name] if metric_name else None,
        steps_per_execution=steps_per_execution,
    )
