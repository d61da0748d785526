"""Trace the loops and metrics that a library's trainer runs on behalf of the script."""

from functools import partial

from parity.core.import_hooks import call_on_import
from torch_side._checks.script.tracer import ScriptTracer
from torch_side._checks.script.trainers import lightning, skorch, transformers
from torch_side._checks.script.trainers.events import TrainerEvents

_PATCHES = {
    "lightning.pytorch": lightning.patch_trainer,
    "pytorch_lightning": lightning.patch_trainer,
    "skorch": skorch.patch_net,
    "transformers.trainer": transformers.patch_trainer,
    "transformers.training_args": transformers.patch_arguments,
}


def trace_trainers(tracer: ScriptTracer) -> None:
    """Patch each supported library when the script imports it."""
    events = TrainerEvents(tracer)
    for module_name, patch in _PATCHES.items():
        call_on_import(module_name, partial(patch, events))
