"""Map the rows of a run to epochs."""

import itertools
from collections.abc import Sequence

from parity.core.errors import InputError
from parity.replays.logs import final_evaluation, names
from parity.replays.logs.log_table import INDEX
from parity.replays.logs.runs import Run
from parity.report.blocks import format_count

MAX_EPOCHS = 5_000_000


def map_epochs_to_rows(run: Run, notes: list[str]) -> Sequence[int | None]:
    """Return each epoch's row index in `run` (`None` if absent). Append assumptions to `notes`."""
    value_rows = run.get_value_rows()
    note = f"{run.column} is not logged by epoch, so each of its values counts as an epoch."
    if run.steps and not run.epochs:
        if any(run.steps[a] == run.steps[b] for a, b in itertools.pairwise(value_rows)):
            raise InputError(f"One step has several values of {run.column}. Keep those of one run.")
        notes.append(note)
        return _drop_final_evaluations(run, value_rows, notes)
    if run.steps:
        value_rows = _select_rows_during_fit(run, value_rows, notes)
    elif not names.find_role(run.table.columns, "epoch") and _is_interleaved(run, value_rows):
        notes.append(note)
        return _drop_final_evaluations(run, value_rows, notes)
    if run.epochs is None:
        if any(len(column) > len(run.rows) for column in run.table.columns.values()):
            notes.append(note)
        return run.rows

    numbers = [run.epochs[row] for row in value_rows]
    if not all(number is not None and 0 <= number <= MAX_EPOCHS for number in numbers):
        raise InputError(
            f"Each value of {run.column} needs an epoch from 0 to {MAX_EPOCHS:,}. Fix or remove "
            "the rows that have none."
        )
    integers = [int(number) for number in numbers if number is not None]
    if integers == numbers and len(set(integers)) == len(integers):
        return _index_rows_by_epoch(run, value_rows, integers, notes)
    if integers == numbers and run.steps is None:
        duplicate = next(a for a, b in itertools.pairwise(integers) if a == b)
        raise InputError(
            f"Epoch {duplicate} has several values of {run.column}. Keep one for each epoch."
        )
    notes.append(note)
    return value_rows


def _index_rows_by_epoch(
    run: Run, value_rows: list[int], numbers: list[int], notes: list[str]
) -> list[int | None]:
    assert run.epochs
    base = 0 if _is_zero_based(run, value_rows, numbers) else 1
    start = run.get_first_epoch_number()
    if start > 1:
        notes.append(
            f"The log starts at its epoch {start:g}, taken to count from {base}. A stopper that "
            "saw the earlier epochs may act otherwise."
        )
    last = numbers[-1]
    # Include epochs after the last validation. With steps, such rows may be from a test phase.
    last_row_epoch = run.epochs[run.rows[-1]] or 0.0
    if not run.steps and last < last_row_epoch <= MAX_EPOCHS:
        last = int(last_row_epoch)
    rows: list[int | None] = [None] * (last + 1 - base)
    for row, number in zip(value_rows, numbers, strict=True):
        rows[number - base] = row
    return rows


def _is_zero_based(run: Run, value_rows: list[int], numbers: list[int]) -> bool:
    assert run.epochs
    if numbers[0] == 0:
        return True
    if run.table.first_epoch is not None:
        return run.table.first_epoch == 0
    if _is_from_transformers(run):
        return False
    if run.epochs is run.table.columns.get(INDEX):
        return min(number for number in run.epochs if number is not None) != 1
    if run.steps and len(value_rows) > 1:
        # Lightning counts both from 0, and logs a validation at the epoch's last step.
        steps = [run.steps[row] or 0 for row in value_rows[:3]]
        steps_per_epoch = {
            (step + 1) / (number + 1) for step, number in zip(steps, numbers, strict=False)
        }
        if len(steps_per_epoch) == 1 and steps != numbers[:3]:
            return True
    return 0 in run.epochs


def _is_from_transformers(run: Run) -> bool:
    return run.column.startswith(("eval_", "eval/")) and run.steps is not None


def _is_interleaved(run: Run, value_rows: list[int]) -> bool:
    """Return whether `run` logs training and validation metrics in separate rows."""
    other_row = next((row for row in run.rows if run.values[row] is None), None)
    if other_row is None:
        return False
    for column in run.get_aligned_columns().values():
        if column[other_row] is not None and all(column[row] is None for row in value_rows):
            return True
    return False


def _drop_final_evaluations(run: Run, value_rows: list[int], notes: list[str]) -> list[int]:
    """Return `value_rows` without final evaluations, for a log without epochs such as MLflow's."""
    columns = run.get_aligned_columns()
    training_rows: set[int] = set()
    for name in final_evaluation.select_training_metrics(run.column, columns):
        training_rows.update(row for row in run.rows if columns[name][row] is not None)
    if not training_rows or max(training_rows) >= value_rows[-1]:
        return value_rows
    training_counts = final_evaluation.count_training_values(value_rows, sorted(training_rows))
    excluded = final_evaluation.count_evaluations(training_counts)
    if not excluded:
        return value_rows
    kept = value_rows[:-excluded]
    if run.steps and 1 in training_counts:
        # A loss that is logged a little less often than the validation skips an epoch by chance.
        training_steps = {run.steps[row] for row in training_rows}
        if any(run.steps[row] not in training_steps for row in kept):
            return value_rows
    notes.append(final_evaluation.format_note(run.column, excluded))
    return kept


def _select_rows_during_fit(run: Run, value_rows: list[int], notes: list[str]) -> list[int]:
    """Return `value_rows` without validations outside the fit. `run` needs epochs and steps."""
    kept = list(value_rows)
    if len(kept) > 1 and _starts_before_training(run, kept):
        del kept[0]
    while len(kept) > 1 and _ends_after_training(run, kept):
        kept.pop()
    if dropped := len(value_rows) - len(kept):
        notes.append(
            f"Left out {format_count(dropped, 'validation')} from before or after the training."
        )
    return kept


def _starts_before_training(run: Run, value_rows: list[int]) -> bool:
    assert run.epochs
    if run.get_step(value_rows[0]) != 0:
        return False
    if _is_from_transformers(run):
        return True
    # The first epoch has two validations, and the next has one.
    epochs = [run.epochs[row] for row in value_rows[:3]]
    return len(epochs) == 3 and epochs[0] == epochs[1] != epochs[2]


def _ends_after_training(run: Run, value_rows: list[int]) -> bool:
    previous, last = value_rows[-2:]
    new_steps = run.get_step(last) - run.get_step(previous)
    if len(value_rows) > 2:
        typical_steps = run.get_step(value_rows[1]) - run.get_step(value_rows[0])
    else:
        typical_steps = run.get_step(previous) + 1
    if new_steps == 0:
        return typical_steps > 0
    # Lightning's `validate` adds one step. transformers may really end one step after evaluating.
    if new_steps != 1 or _is_from_transformers(run):
        return False
    return typical_steps > 1 or (_has_training(run, previous) and not _has_training(run, last))


def _has_training(run: Run, row: int) -> bool:
    """Return whether the epoch of `row` has a row without a monitored value."""
    epochs = run.epochs
    assert epochs
    return any(epochs[other] == epochs[row] and run.values[other] is None for other in run.rows)
