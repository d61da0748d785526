"""Distinguish a final evaluation from an epoch, in a log without epoch numbers.

The training loss is logged in each epoch, but not for a final evaluation.
A position is a line index or a row index.
"""

import bisect
import itertools
from collections.abc import Iterable, Sequence

from parity.replays.logs import names
from parity.report.blocks import format_count
from parity.stopping.phases import is_training_metric


def select_training_metrics(monitored: str, metrics: Iterable[str]) -> list[str]:
    """Return the training losses in `metrics` and the training counterpart of `monitored`."""
    if is_training_metric(monitored):
        return []
    training = [name for name in metrics if is_training_metric(name)]
    paired = names.find_training_metric(monitored, training)
    return [name for name in training if name == paired or "loss" in names.normalize(name)]


def count_training_values(validations: Sequence[int], training: Sequence[int]) -> list[int]:
    """Count the `training` positions in each interval up to one of `validations`, both sorted."""
    totals = [bisect.bisect_right(training, position) for position in validations]
    return [total - previous for previous, total in itertools.pairwise([0, *totals])]


def count_evaluations(training_counts: Sequence[int]) -> int:
    """Return the number of trailing zeros in `training_counts`, or 0 if an earlier count is 0."""
    epoch_count = training_counts.index(0) if 0 in training_counts else len(training_counts)
    if epoch_count < 2 or any(training_counts[epoch_count:]):
        return 0
    return len(training_counts) - epoch_count


def format_note(name: str, excluded: int) -> str:
    return (
        f"Left out the last {format_count(excluded, 'value')} of {name}: no training leads up "
        "to it, so it is an evaluation after the last epoch."
    )
