"""Build the diagnostic notes of a replay report."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from parity.replays import rounding
from parity.replays.logs import Curve, names
from parity.replays.logs.log_table import PLAIN
from parity.replays.result import Result
from parity.stopping.rule import Rule

_MAX_CHECKED_RESULTS = 50
_MAX_ROUNDING_NOTES = 3


def build_notes(curve: Curve, results: Sequence[Result]) -> list[str]:
    checked_results = results[:_MAX_CHECKED_RESULTS]
    notes = [*curve.notes, *_check_completion(curve, results)]
    for result in checked_results:
        notes += _check_direction(curve, result)
        notes += _check_setting_ranges(curve, result)
    notes += rounding.build_notes(curve, checked_results)[:_MAX_ROUNDING_NOTES]
    notes += _suggest_minimum_patience(curve, results)
    notes += _compare_best_epochs(curve)
    for result in results:
        assumption = result.rule.behaviour.assumes
        if assumption and result.settings.restore_best_weights:
            notes.append(f"For {result.like}, the kept epoch assumes that {assumption}.")
    return list(dict.fromkeys(notes))


def _check_completion(curve: Curve, results: Sequence[Result]) -> Iterator[str]:
    if not all(result.outcome.stopped_early for result in results):
        yield (
            f"Where no stop is shown, the log ends at epoch {len(curve.values):,} before the "
            "stopper fires. The kept epoch then assumes that this was the epoch limit."
        )
    for result in results:
        if result.outcome.kept_epoch is None:
            yield (
                f"{result.like} raises at the stop: no epoch improved, so it has no weights to "
                "restore."
            )


def _check_direction(curve: Curve, result: Result) -> Iterator[str]:
    settings = result.settings
    expected = names.infer_direction(settings.monitor)
    if expected in (None, result.rule.direction) or curve.run.table.format == PLAIN:
        return
    cause = f"mode={settings.mode!r}"
    if settings.mode == "auto":
        cause += f" in {result.like}"
    yield (
        f"{cause} looks for the {result.rule.direction} of {settings.monitor}. You probably want "
        f"mode={expected!r}."
    )


def _check_setting_ranges(curve: Curve, result: Result) -> Iterator[str]:
    """Yield a note if `start_from_epoch`, `baseline` or `min_delta` is out of `curve`'s range."""
    rule = result.rule
    settings = result.settings
    baseline = settings.baseline
    if settings.start_from_epoch >= len(curve.values):
        yield f"start_from_epoch={settings.start_from_epoch} ignores every epoch of this log."
    if baseline is None and not settings.min_delta:
        return
    finite = [value for value in curve.values if value is not None and math.isfinite(value)]
    low = min(finite, default=0.0)
    high = max(finite, default=0.0)
    best = low if rule.direction == "min" else high
    if baseline is not None and not rule.is_improvement(best, baseline):
        note = f"{curve.column} never beats baseline={baseline:g}, so the wait never resets."
        if rule.direction == "max" and high <= 1 < baseline <= 100:
            note += f" It is a fraction here: for {baseline:g}%, write {baseline / 100:g}."
        yield note
    if rule.min_delta >= high - low > 0:
        yield (
            f"min_delta={settings.min_delta:g} is more than the whole curve moves "
            f"({high - low:.3g}), so nothing improves on the first value. It is absolute, not a "
            "percentage."
        )


def _suggest_minimum_patience(curve: Curve, results: Sequence[Result]) -> Iterator[str]:
    if len({result.settings.patience for result in results}) < 2:
        return
    max_patience_result = max(results, key=lambda result: result.settings.patience)
    rule = max_patience_result.rule
    best = max_patience_result.outcome.best_epoch
    if best is None:
        return
    # To reach `best`, patience must exceed the longest sequence of epochs without improvement.
    states = rule.iterate_states(curve.values[:best])
    patience = 1 + max((state.wait for state in states if state.event == "missed"), default=0)
    outcome = Rule(replace(rule.settings, patience=patience), rule.behaviour).apply(curve.values)
    if outcome.best_epoch == best and patience < rule.settings.patience:
        yield (
            f"Patience {patience} is the smallest that reaches the best epoch of patience "
            f"{rule.settings.patience}, epoch {best}. It ends the run at epoch "
            f"{outcome.stop_epoch}."
        )


def _compare_best_epochs(curve: Curve) -> Iterator[str]:
    names_by_key = {names.normalize(name): name for name in reversed(curve.get_metric_names())}
    loss = names_by_key.get(names.normalize("val_loss"))
    accuracy = names_by_key.get(names.normalize("val_accuracy"))
    if loss is None or accuracy is None:
        return
    best_loss = _find_best_value(curve, loss, sign=1)
    best_accuracy = _find_best_value(curve, accuracy, sign=-1)
    if best_loss and best_accuracy and best_loss.epoch != best_accuracy.epoch:
        yield f"Over the whole log, {best_loss} and {best_accuracy}."


class _BestValue(NamedTuple):
    name: str
    epoch: int
    value: float

    def __str__(self) -> str:
        return f"the best {self.name} ({self.value:.4g}) is at epoch {self.epoch}"


def _find_best_value(curve: Curve, name: str, sign: int) -> _BestValue | None:
    """Return the minimum of column `name` if `sign` is 1, or its maximum if `sign` is -1."""
    column = curve.run.table.columns[name]
    best = None
    for epoch, row in enumerate(curve.rows, 1):
        value = None if row is None else column[row]
        if value is None or math.isnan(value):
            continue
        if best is None or sign * value < sign * best.value:
            best = _BestValue(name, epoch, value)
    return best
