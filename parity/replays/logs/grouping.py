"""Split a table into runs by a run column, repeated headers or column name prefixes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from parity.replays.logs.log_table import Column, LogTable

RunKey = tuple[int, str]
"""A row's run key: the number of preceding repeated headers, and a label such as `fold 2`."""


def split_runs(table: LogTable, keys: Sequence[RunKey]) -> list[LogTable]:
    runs: list[LogTable] = []
    for subset in _split_by_key(table, keys):
        runs += _split_by_prefix(subset)
    return runs


def _split_by_key(table: LogTable, keys: Sequence[RunKey]) -> Iterator[LogTable]:
    if len(set(keys)) <= 1:
        yield table
        return
    rows: dict[RunKey, list[int]] = {}
    for row, key in enumerate(keys):
        rows.setdefault(key, []).append(row)
    for (_, label), indices in rows.items():
        columns = {name: [column[row] for row in indices] for name, column in table.columns.items()}
        yield replace(table, columns=columns, label=label)


def _split_by_prefix(table: LogTable) -> Iterator[LogTable]:
    """Yield one table per run, for W&B column names of the form `<run> - <metric>`."""
    shared = {name: column for name, column in table.columns.items() if " - " not in name}
    runs: dict[str, dict[str, Column]] = {}
    for name, column in table.columns.items():
        run, _, metric = name.rpartition(" - ")
        if run and not metric.endswith(("__MIN", "__MAX")):
            runs.setdefault(run, {})[metric] = column
    if not runs:
        yield table
    for run, run_columns in runs.items():
        # The shared columns have the length of the longest run.
        end = max(map(_get_trimmed_length, run_columns.values()))
        columns = {name: column[:end] for name, column in (shared | run_columns).items()}
        errors = {name.removeprefix(f"{run} - "): text for name, text in table.errors.items()}
        yield replace(table, columns=columns, label=run, errors=errors)


def _get_trimmed_length(column: Column) -> int:
    return next((row + 1 for row in reversed(range(len(column))) if column[row] is not None), 0)
