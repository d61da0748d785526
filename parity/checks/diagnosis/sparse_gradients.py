"""Diagnose updates that differ because only one side sums the rows of a repeated token first."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from parity.checks import causes
from parity.checks.context import CheckContext
from parity.checks.diagnosis.optimizer import build_optimizer_fix
from parity.checks.findings import Cause, Finding, Snippet, Terms
from parity.checks.lockstep.records import Training
from parity.equivalents.optimizers import clip_gradients, get_clipping_options
from parity.protocol.keras_records import KerasStep

_EMBEDDINGS = ("Embedding", "EmbeddingBag")


class RowOperations(NamedTuple):
    """The operations that an optimizer applies to each row of a sparse gradient before summing."""

    clips: bool = False
    squares: bool = False

    def describe(self) -> str:
        verbs = " and ".join(name for name, is_applied in self._asdict().items() if is_applied)
        return f"{verbs} the gradient of each occurrence" if verbs else "sums the gradients first"


class RowDifference(NamedTuple):
    keras: RowOperations
    torch: RowOperations
    can_repeat: bool

    @property
    def is_only_clipping(self) -> bool:
        return not (self.keras.squares or self.torch.squares)


def exclude_row_errors(
    context: CheckContext, step: KerasStep, errors: Mapping[str, float]
) -> dict[str, float]:
    """Return the update `errors` of `step`, and record those that a `RowDifference` explains."""
    tracker = context.steps.rows
    if candidates := errors.keys() & tracker.repeated - tracker.mismatched:
        for name, difference in _find_differences(context).items():
            is_active = not difference.is_only_clipping or _is_clipped(context, step)
            if name in candidates and is_active:
                tracker.mismatched.add(name)
    return {name: error for name, error in errors.items() if name not in tracker.mismatched}


def diagnose_rows(context: CheckContext, training: Training | None) -> Iterator[Finding]:
    """Report each `RowDifference` that changed an update, or may change one in another step."""
    tracker = context.steps.rows
    is_measured = training is not None and _are_updates_compared(training)
    is_whole = training is not None and _is_whole(context, training)
    groups: dict[tuple[Cause, RowOperations, RowOperations], list[str]] = {}
    for name, difference in _find_differences(context).items():
        is_repeated = name in tracker.repeated
        has_effect = is_repeated and not difference.is_only_clipping
        is_harmless = is_measured and (has_effect or is_whole)
        is_unreachable = not is_repeated and (is_whole or not difference.can_repeat)
        if name in tracker.mismatched or (has_effect and not is_measured):
            is_regrouped = difference.keras == difference.torch
            cause = causes.EMBEDDING_LOOKUPS if is_regrouped else causes.SPARSE_GRADIENT
        elif is_harmless or is_unreachable:
            continue
        else:
            cause = causes.UNCOMPARED_TOKENS
        groups.setdefault((cause, difference.keras, difference.torch), []).append(name)
    for (cause, keras, torch), names in groups.items():
        snippet = "" if keras == torch else _format_fix(context, names, keras)
        finding = cause.report(snippet=snippet, keras=keras.describe(), torch=torch.describe())
        yield finding.with_tensors(names).with_optimizer(is_replaced=any(keras))


def _find_differences(context: CheckContext) -> dict[str, RowDifference]:
    """Return a difference for each trained tensor whose rows the two optimizers treat unequally."""
    update = context.keras.update
    tracker = context.steps.rows
    if update is None or not (context.keras.sparse_weights or tracker.uncoalesced):
        return {}
    # Other clipping options in the port have their own cause, so Keras's are assumed for both.
    clipping = get_clipping_options(update.config)
    clips = bool(clipping) and update.accumulation == 1  # Keras accumulates into dense variables.
    weight_indices = context.pairing.get_weight_indices()
    differences = {}
    for group in context.port.list_parameter_groups():
        is_coalesced = group.options["coalesce"] or "global_clipnorm" in clipping
        of_group = RowOperations(bool(clipping), group.optimizer != "SGD" and not is_coalesced)
        for name in filter(context.steps.trained.__contains__, group.parameters):
            weights = [w for w in context.keras.sparse_weights if w.index in weight_indices[name]]
            keras = RowOperations(clips and bool(weights), any(w.squares_rows for w in weights))
            has_rows = name in tracker.uncoalesced and group.source == "torch_side"
            torch = of_group if has_rows else RowOperations()
            if keras != torch or (any(keras) and name in tracker.regrouped):
                can_repeat = not weights or any(weight.can_repeat for weight in weights)
                differences[name] = RowDifference(keras, torch, can_repeat)
    return differences


def _is_clipped(context: CheckContext, step: KerasStep) -> bool:
    """Return whether Keras's clipping changes the gradients of `step`, as rows or as sums."""
    assert context.keras.update
    assert step.gradients is not None
    sums = context.split_weights(step.gradients)
    rows = [step.rows[i].values if i in step.rows else array for i, array in enumerate(sums)]
    for arrays in (sums, rows):
        clipped = clip_gradients(arrays, context.keras.update.config)
        if any((before != after).any() for before, after in zip(arrays, clipped, strict=True)):
            return True
    return False


def _are_updates_compared(training: Training) -> bool:
    """Return whether the steps compared every entry of the port's update with Keras's."""
    is_known = training.known.updates or training.known.optimizer_options
    return training.steps > 0 and not (is_known or training.update_only_steps)


def _is_whole(context: CheckContext, training: Training) -> bool:
    """Return whether the lockstep saw the tokens of every batch of Keras's training."""
    epoch_count = len(training.history)
    has_all_epochs = epoch_count >= context.setup.epochs or training.keras.outcome.stopped_early
    has_all_steps = training.steps >= epoch_count * (context.setup.steps_per_epoch or 1)
    return has_all_epochs and has_all_steps and not training.update_only_steps


def _format_fix(context: CheckContext, names: list[str], keras: RowOperations) -> Snippet:
    modules = [
        module.name
        for module in context.port.list_modules()
        if module.kind in _EMBEDDINGS and module.get_tensor_name("weight") in names
    ]
    optimizer_fixes = [build_optimizer_fix(context)] if any(keras) else []

    def format_code(terms: Terms) -> str:
        model = terms["optimized_model"]
        lines = [f"{model}.get_submodule({name!r}).sparse = {any(keras)}" for name in modules]
        return "\n".join([*lines, *(format_fix(terms) for format_fix in optimizer_fixes)])

    return format_code
