"""Code generators that approximate Keras's rule in each library, and their behaviour overrides.

Users' strings enter the code only through `repr`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from parity.stopping.phases import is_training_metric
from parity.stopping.settings import Settings


@dataclass(frozen=True)
class Target:
    generate_code: Callable[[Settings], str]
    """A function that returns the library's code for settings whose `mode` is `min` or `max`."""
    overrides: dict[str, Any] = field(default_factory=dict)
    """The `Behaviour` fields that the generated code changes from the library's defaults."""


def _rename_monitor(monitor: str, validation_prefix: str) -> str:
    if monitor.startswith("val_"):
        return validation_prefix + monitor.removeprefix("val_")
    return monitor


def _generate_epoch_code(settings: Settings, indent: str) -> str:
    if is_training_metric(settings.monitor):
        return f"{indent}value = train_one_epoch()"
    return f"{indent}train_one_epoch()\n{indent}value = validate()"


def generate_exact_code(library: str, settings: Settings, like: str | None) -> str:
    """Return code that uses the `torch_side` stopper for `library` with `settings`."""
    arguments = settings.get_changed_names()
    if like:
        arguments["like"] = like
    if library == "transformers":
        arguments["monitor"] = _rename_monitor(settings.monitor, "eval_")
    keywords = [f"{name}={value!r}" for name, value in arguments.items()]
    if library in ("lightning", "transformers"):
        setup = ""
        if library == "transformers" and is_training_metric(settings.monitor):
            setup = """\
# The Trainer's own stopper sees only evaluation metrics. Add these to your TrainingArguments.
arguments = dict(eval_strategy="epoch", logging_strategy="epoch")
"""
        return f"""\
from torch_side.{library} import KerasEarlyStopping

{setup}stopper = KerasEarlyStopping({", ".join(keywords)})
callbacks = [stopper]  # Pass these to the Trainer."""
    return f"""\
from torch_side import EarlyStopping

with EarlyStopping({", ".join(["model", *keywords])}) as stopper:
    for epoch in stopper.epochs(max_epochs):
{_generate_epoch_code(settings, "        ")}
        stopper.step({{{settings.monitor!r}: value}})"""


def _generate_lightning_code(settings: Settings) -> str:
    metric_args = f"monitor={settings.monitor!r}, mode={settings.mode!r}"
    stopper = f"""\
stopper = EarlyStopping(
    {metric_args}, min_delta={settings.min_delta}, patience={settings.patience}, check_finite=False
)"""
    if not settings.restore_best_weights:
        return f"""\
from lightning.pytorch.callbacks import EarlyStopping

{stopper}
callbacks = [stopper]  # Pass these to the Trainer."""
    return f"""\
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

{stopper}
checkpoint = ModelCheckpoint({metric_args})
callbacks = [stopper, checkpoint]  # Pass these to the Trainer, and call restore(model) after fit.


def restore(model):
    # It is your own file, and holds the module's hyperparameters too.
    best = torch.load(checkpoint.best_model_path, weights_only=False)
    model.load_state_dict(best["state_dict"])"""


def _generate_ignite_code(settings: Settings) -> str:
    if is_training_metric(settings.monitor):
        engine = "trainer"
        event = "Events.EPOCH_COMPLETED"
    else:
        engine = "evaluator"
        event = "Events.COMPLETED"
    handlers = "EarlyStopping"
    if settings.restore_best_weights:
        handlers = "Checkpoint, DiskSaver, EarlyStopping"
    sign = "-" if settings.mode == "min" else ""
    code = f"""\
from ignite.engine import Events
from ignite.handlers import {handlers}


def score(engine):  # Attach the metric to the {engine} under this name.
    return {sign}engine.state.metrics[{settings.monitor!r}]


stopper = EarlyStopping(
    {settings.patience}, score, trainer, threshold={settings.min_delta}, cumulative=True
)
{engine}.add_event_handler({event}, stopper)"""
    if not settings.restore_best_weights:
        return code
    return f"""{code}
saver = DiskSaver("checkpoints", require_empty=False)
checkpoint = Checkpoint({{"model": model}}, saver, score_function=score, n_saved=1)
{engine}.add_event_handler({event}, checkpoint)


@trainer.on(Events.COMPLETED)
def restore():
    Checkpoint.load_objects({{"model": model}}, checkpoint.last_checkpoint)"""


_SKORCH_NAMES = {"loss": "train_loss", "val_loss": "valid_loss"}
_SCORERS = {
    "acc": "accuracy", "accuracy": "accuracy", "auc": "roc_auc", "precision": "precision",
    "recall": "recall",
}  # fmt: skip
"""scikit-learn's scorer for each of Keras's metrics."""


def _generate_skorch_code(settings: Settings) -> str:
    """Return skorch code for `settings`, with an `EpochScoring` if `monitor` is a known scorer.

    By default, skorch logs only the losses and a classifier's `valid_acc`.
    """
    on_train = is_training_metric(settings.monitor)
    monitor = _SKORCH_NAMES.get(settings.monitor) or _rename_monitor(settings.monitor, "valid_")
    scorer = _SCORERS.get(settings.monitor.removeprefix("val_"))
    scoring = ""
    callbacks = "[stopper]  # Pass these to the net."
    if scorer:
        scoring = f"scoring = EpochScoring({scorer!r}, lower_is_better=False, on_train={on_train}, "
        scoring += f"name={monitor!r})\n"
        callbacks = "[scoring, stopper]  # Pass these to the net."
    elif monitor not in _SKORCH_NAMES.values():
        callbacks = "[stopper]  # Pass these to the net, after an EpochScoring of that name."
    return f"""\
from skorch.callbacks import EarlyStopping{", EpochScoring" if scorer else ""}

{scoring}stopper = EarlyStopping(
    monitor={monitor!r},
    lower_is_better={settings.mode == "min"},
    patience={settings.patience},
    threshold={settings.min_delta},
    threshold_mode="abs",
    load_best={settings.restore_best_weights},
)
callbacks = {callbacks}"""


def _generate_transformers_code(settings: Settings) -> str:
    return f"""\
from transformers import EarlyStoppingCallback

arguments = dict(  # Add these to your TrainingArguments.
    eval_strategy="epoch",
    save_strategy="epoch",
    metric_for_best_model={_rename_monitor(settings.monitor, "eval_")!r},
    greater_is_better={settings.mode == "max"},
    load_best_model_at_end={settings.restore_best_weights},
)
stopper = EarlyStoppingCallback({settings.patience}, {settings.min_delta})
callbacks = [stopper]  # Pass these to the Trainer."""


def _generate_early_stopping_pytorch_code(settings: Settings) -> str:
    sign = "-" if settings.mode == "max" else ""
    code = f"""\
from early_stopping_pytorch import EarlyStopping

stopper = EarlyStopping(patience={settings.patience}, delta={settings.min_delta})
for epoch in range(max_epochs):
{_generate_epoch_code(settings, "    ")}
    stopper({sign}value, model)
    if stopper.early_stop:
        break"""
    if not settings.restore_best_weights:
        return code
    return f"""\
import torch
{code}
if stopper.best_val_loss is not None:
    model.load_state_dict(torch.load("checkpoint.pt", weights_only=True))"""


TARGETS = {
    "lightning": Target(_generate_lightning_code, {"nan": "no improvement"}),
    "ignite": Target(_generate_ignite_code, {"small_gain_moves_best": False}),
    "skorch": Target(_generate_skorch_code),
    "transformers": Target(_generate_transformers_code),
    "early-stopping-pytorch": Target(_generate_early_stopping_pytorch_code, {"can_maximise": True}),
}
