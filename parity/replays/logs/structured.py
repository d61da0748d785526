"""Read structured logs: a History, JSON in pandas's layouts, or `trainer_state.json`."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from parity.core.errors import InputError
from parity.replays.logs import grouping, names, numerals
from parity.replays.logs.log_table import INDEX, PLAIN, UNNAMED, Column, LogTable, build_columns

_NO_CURVE = "The data is not a training log. Pass numbers, or a dict of lists by metric name."
_JSON_TOKENS = {"'": '"', "nan": "NaN", "inf": "Infinity", "None": "null"}


def parse_json(text: str) -> Any:
    """Parse `text` as JSON or JSON Lines. A Python dict repr is converted, never evaluated."""
    if re.match(r"[\[\s]*\{\s*'", text):
        text = numerals.SCALAR_REPR.sub(r"\1", text)
        text = re.sub(r"'|\b(?:nan|inf|None)\b(?=\s*[,\]}])", lambda m: _JSON_TOKENS[m[0]], text)
    try:
        try:
            document = json.loads(text)
        except json.JSONDecodeError as error:
            if error.msg != "Extra data":
                raise
            document = [json.loads(line) for line in text.splitlines() if line.strip()]
    except RecursionError:
        raise InputError("The JSON is nested beyond the recursion limit. Pass a log.") from None
    except ValueError as error:
        raise InputError(f"The JSON is malformed or truncated: {error}. Save it again.") from error
    return document


def read_data(data: Any) -> list[LogTable]:
    if hasattr(data, "history") and hasattr(data, "epoch"):
        epochs = {"epoch": data.epoch} if data.epoch else {}
        return [_read_history(epochs | data.history, first_epoch=0)]
    if hasattr(data, "columns"):
        return _read_frame(data)
    if isinstance(data, Mapping):
        return _read_mapping(data)
    if not isinstance(data, Iterable):
        raise InputError(_NO_CURVE)
    items = list(data)
    if items and all(isinstance(item, list) and len(item) == 3 for item in items):
        # The JSON export format of TensorBoard's web interface.
        return _read_records(
            [dict(zip(("time", "step", UNNAMED), item, strict=True)) for item in items]
        )
    if not items or not isinstance(items[0], Mapping):
        return [_read_history({UNNAMED: items}, PLAIN)]
    if any(map(_is_series, items[0].values())) and not names.find_role(map(str, items[0]), "epoch"):
        return [_read_history(item) for item in items if isinstance(item, Mapping)]
    return _read_records(items)


def _read_frame(frame: Any) -> list[LogTable]:
    """Read a DataFrame. Each NaN becomes `None`, since pandas also uses NaN for missing values."""
    index = frame.index.names[0] or INDEX
    cells = frame.astype(object).where(frame.notna(), None)
    rows = zip(frame.index, cells.to_dict("records"), strict=True)
    return _read_records([{index: label, **row} for label, row in rows], "DataFrame")


def _read_mapping(data: Mapping[Any, Any]) -> list[LogTable]:
    if isinstance(data.get("log_history"), list):
        return _read_records(data["log_history"], "transformers trainer state")
    if isinstance(data.get("history"), Mapping):
        return [_read_history(data["history"])]
    if isinstance(data.get("data"), list):
        return _read_records(_extract_records(data))
    if not data or not all(isinstance(value, Mapping) for value in data.values()):
        return [_read_history(data)]
    if any(_is_series(item) for value in data.values() for item in value.values()):
        return [_read_history(history, label=str(name)) for name, history in data.items()]
    if _is_index(data):  # pandas: "index"
        return _read_records([{INDEX: int(key), **data[key]} for key in sorted(data, key=int)])
    if all(map(_is_index, data.values())):  # pandas: "columns"
        keys = sorted({key for column in data.values() for key in column}, key=int)
        return _read_mapping({key: {name: data[name].get(key) for name in data} for key in keys})
    raise InputError(_NO_CURVE)


def _extract_records(data: Mapping[Any, Any]) -> list[Any]:
    """Return `data["data"]` as records, for pandas's "table" and "split" layouts."""
    rows: list[Any] = data["data"]
    if not isinstance(data.get("columns"), list) or not all(isinstance(row, list) for row in rows):
        return rows
    records = [dict(zip(map(str, data["columns"]), row, strict=False)) for row in rows]
    if not isinstance(data.get("index"), list):
        return records
    return [{INDEX: label, **row} for label, row in zip(data["index"], records, strict=False)]


def _read_history(data: Mapping[Any, Any], format: str = "History", **fields: Any) -> LogTable:
    table = LogTable(format, {}, blank_is_nan=format == "History", **fields)
    for name, values in data.items():
        if isinstance(values, Iterable) and not isinstance(values, str | Mapping):
            table.columns[str(name)] = [
                _to_float(value, str(name), table.errors) for value in values
            ]
    length = max(map(len, table.columns.values()), default=0)
    if not length or (format == "History" and table.errors.keys() == table.columns.keys()):
        raise InputError(_NO_CURVE)
    table.columns = {name: _expand(column, length) for name, column in table.columns.items()}
    return table


def _expand(column: Column, length: int) -> Column:
    """Expand `column` to `length` values if exactly one `validation_freq` fits its length."""
    if not column or len(column) == length:
        return column
    frequency = length // len(column)
    lowest_frequency = length // (len(column) + 1) + 1
    if frequency != lowest_frequency or frequency == 1:
        return column
    expanded: Column = [None] * length
    expanded[frequency - 1 :: frequency] = column
    return expanded


def _read_records(records: Sequence[Any], format: str = "records") -> list[LogTable]:
    if not all(isinstance(record, Mapping) for record in records):
        raise InputError(_NO_CURVE)
    table = LogTable(format, {})
    table.columns = build_columns(
        {str(name): _to_float(value, str(name), table.errors) for name, value in record.items()}
        for record in records
    )
    table.blank_is_nan = any(value is None for record in records for value in record.values())
    run_names = [name for name in table.columns if names.get_role(name) == "run"]
    labels = (", ".join(f"{name} {record.get(name)}" for name in run_names) for record in records)
    return grouping.split_runs(table, [(0, label) for label in labels])


def _to_float(value: Any, name: str, errors: dict[str, str]) -> float | None:
    try:
        if value is None or type(value) is float:
            return value
        if isinstance(value, str):
            return numerals.parse_number(value)
        return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        actual = repr(value[:40]) if isinstance(value, str) else f"a {type(value).__name__}"
        errors.setdefault(name, f"{name} has {actual}, which is not a number. Fix or remove it.")
        return None


def _is_series(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], int | float)


def _is_index(mapping: Mapping[Any, Any]) -> bool:
    return all(str(key).isdecimal() and len(str(key)) < 12 for key in mapping)
