"""The fixes for a port whose loop is run by Lightning, skorch or transformers."""

from dataclasses import replace

from parity.checks import causes
from parity.checks.findings import Finding
from parity.stopping.phases import is_training_metric
from parity.stopping.settings import Settings

_OPTIMIZER_CAUSES = (
    causes.OPTIMIZER, causes.EPSILON_PLACEMENT, causes.MOMENTUM_FORM, causes.EQUATION,
    causes.L2_FOR_DECOUPLED_DECAY,
)  # fmt: skip
_LIGHTNING_FIXES = {
    **dict.fromkeys(
        _OPTIMIZER_CAUSES,
        "In configure_optimizers, use the optimizer that follows Keras's equations.",
    ),
    **dict.fromkeys(
        [causes.SPARSE_GRADIENT, causes.UNCOMPARED_TOKENS],
        "Run this in configure_optimizers, and pass no gradient_clip_val to the Trainer.",
    ),
    **dict.fromkeys(
        [causes.SCHEDULE, causes.SCRIPT_SCHEDULE],
        "Return Keras's schedule from configure_optimizers, with 'interval': 'step' if Keras "
        "changes the rate at each update, and 'epoch' otherwise.",
    ),
    **dict.fromkeys(
        [causes.MEAN_OF_BATCH_MEANS, causes.LAST_BATCH_ONLY],
        "Log each batch's mean in validation_step, with self.log(name, value, on_epoch=True, "
        "batch_size=len(x)).",
    ),
    causes.INITIALIZER: "Run this at the end of the LightningModule's __init__.",
    causes.FROZEN_NORMALIZATION: "Call eval() on this module in on_train_epoch_start.",
    causes.ACCUMULATION: "Pass accumulate_grad_batches={steps} to the Trainer.",
    causes.MISSING_CLIPPING: "In configure_optimizers, pass {code} to a torch_side optimizer.",
    causes.CLIPPING: "In configure_optimizers, pass {code} to a torch_side optimizer. Remove "
    "gradient_clip_val from the Trainer, and any other clipping.",
    causes.CLIPPING_EXTRA: "Remove gradient_clip_val from the Trainer, and any hook that changes "
    "the gradients.",
    causes.PLATEAU: "In configure_optimizers, create this scheduler, and return only the "
    "optimizer. In on_train_epoch_end, call `{scheduler}.step({{'{metric}': value}})` with the "
    "value from self.trainer.callback_metrics.",
    causes.FREQUENCY: "Pass Keras's validation_freq to the Trainer as check_val_every_n_epoch.",
    causes.EPOCH_SIZE: "Pass limit_train_batches={steps} to the Trainer.",
    causes.EPOCH_LIMIT: "Pass max_epochs={keras} to the Trainer.",
    causes.EXTRA_STOPPER: "Remove the EarlyStopping from the Trainer's callbacks.",
}
_SKORCH_FIXES = {
    **dict.fromkeys(
        _OPTIMIZER_CAUSES,
        "Pass these arguments to the net, in place of its optimizer's. They follow Keras's "
        "equations.",
    ),
    **dict.fromkeys(
        [causes.SCHEDULE, causes.SCRIPT_SCHEDULE],
        "Give an LRScheduler callback Keras's schedule, with step_every='batch' if Keras changes "
        "the rate at each update. Remove the callback if Keras has no schedule.",
    ),
    causes.INITIALIZER: "Run this once the module is built. If skorch builds it, run it at the end "
    "of its __init__.",
    causes.MISSING_SHUFFLE: "Pass iterator_train__shuffle=True to the net.",
    causes.EXTRA_SHUFFLE: "Pass iterator_train__shuffle=False to the net.",
    causes.DROP_LAST: "Pass iterator_train__drop_last={drop_last} to the net.",
    causes.SPLIT: "Train on Keras's training samples, and pass its validation samples as "
    "train_split=predefined_split(Dataset(x, y)). Keras's validation_split takes the last rows.",
    causes.CLIPPING_EXTRA: "Remove GradientNormClipping, and any other callback that changes the "
    "gradients.",
    causes.EPOCH_LIMIT: "Pass max_epochs={keras} to the net.",
    causes.EXTRA_STOPPER: "Remove the EarlyStopping from the net's callbacks.",
    causes.NO_RESTORE: "Pass load_best=True to the Checkpoint.",
}
_TRANSFORMERS_FIXES = {
    **dict.fromkeys(
        _OPTIMIZER_CAUSES,
        "Create the optimizer that follows Keras's equations, and pass "
        "optimizers=({optimizer}, None) to the Trainer.",
    ),
    **dict.fromkeys(
        [causes.SCHEDULE, causes.SCRIPT_SCHEDULE],
        "If Keras has no schedule, set lr_scheduler_type='constant' in the TrainingArguments. "
        "Otherwise pass its schedule as the second of the Trainer's optimizers.",
    ),
    **dict.fromkeys(
        [causes.MISSING_CLIPPING, causes.CLIPPING],
        "Set max_grad_norm=0 in the TrainingArguments. Pass {code} to a torch_side optimizer, and "
        "that as the first of the Trainer's optimizers.",
    ),
    causes.CLIPPING_EXTRA: "Set max_grad_norm=0 in the TrainingArguments.",
    causes.LEARNING_RATE: "Set learning_rate={keras} in the TrainingArguments, or in the optimizer "
    "that the Trainer is given.",
    causes.BATCH_SIZE: "Set per_device_train_batch_size={keras} in the TrainingArguments.",
    causes.DROP_LAST: "Set dataloader_drop_last={drop_last} in the TrainingArguments.",
    causes.ACCUMULATION: "Set gradient_accumulation_steps={steps} in the TrainingArguments.",
    causes.NO_VALIDATION: "Set eval_strategy='epoch' in the TrainingArguments.",
    causes.EPOCH_LIMIT: "Set num_train_epochs={keras} in the TrainingArguments.",
    causes.EXTRA_STOPPER: "Remove the EarlyStoppingCallback from the Trainer's callbacks.",
    causes.NO_RESTORE: "Set load_best_model_at_end=True in the TrainingArguments.",
}
_FIXES = {
    "lightning": _LIGHTNING_FIXES,
    "pytorch_lightning": _LIGHTNING_FIXES,
    "skorch": _SKORCH_FIXES,
    "transformers": _TRANSFORMERS_FIXES,
}
_USE_CALLBACK = "Put this callback in the Trainer's callbacks, in place of any other EarlyStopping."
_USE_ARGUMENTS = "Give the net's EarlyStopping these arguments."


def adapt_fix(finding: Finding, trainer: str) -> Finding:
    """Return `finding` with the fix for the package `trainer`, if that has its own."""
    stopper: Settings | None = finding.parameters.get("stopper")
    # `pytorch_lightning` rejects the callbacks of `lightning`.
    if stopper and trainer in ("lightning", "transformers"):
        return replace(finding, fix=_USE_CALLBACK, snippet=_format_callback(stopper, trainer))
    has_equal = stopper and stopper.baseline is None and not stopper.start_from_epoch
    if stopper and has_equal and trainer == "skorch":
        return replace(finding, fix=_USE_ARGUMENTS, snippet=_format_skorch_arguments(stopper))
    return replace(finding, fix=_FIXES[trainer].get(finding.cause, finding.fix))


def _format_callback(settings: Settings, trainer: str) -> str:
    if trainer == "transformers" and not is_training_metric(settings.monitor):
        settings = replace(settings, monitor=settings.monitor.replace("val_", "eval_", 1))
    call = f"KerasEarlyStopping({settings})"
    return f"from torch_side.{trainer} import KerasEarlyStopping\nearly_stopping = {call}"


def _format_skorch_arguments(settings: Settings) -> str:
    return (
        f"patience={max(settings.patience, 1)}, threshold={abs(settings.min_delta):g}, "
        f"threshold_mode='abs', load_best={settings.restore_best_weights}"
    )
