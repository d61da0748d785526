"""Read TensorBoard and MLflow directories, which have files per run or per metric."""

import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from parity.core.errors import InputError
from parity.replays.logs import events, names
from parity.replays.logs.log_table import LogTable, build_columns, check_byte_count
from parity.stopping.phases import find_phase


def is_tracker_file(file: Path) -> bool:
    with file.open("rb") as stream:
        prefix = stream.read(64)
    return events.looks_like_events(prefix) or _is_mlflow_metric(prefix)


def read_directory(path: Path) -> list[LogTable]:
    """Return one table per run under `path`, which is a directory or a single log file."""
    files = _find_log_files(path) if path.is_dir() else [path]
    if not files:
        raise InputError(
            f"The directory {path} contains no TensorBoard events or MLflow metrics. Pass the "
            "path of the log file."
        )
    check_byte_count(sum(file.stat().st_size for file in files))
    # TensorBoard scalars by run and writer directory, and timestamped MLflow scalars by run.
    writers: dict[Path, dict[Path, list[events.Scalar]]] = defaultdict(lambda: defaultdict(list))
    metrics: dict[Path, list[tuple[int, events.Scalar]]] = defaultdict(list)
    for file in map(Path.absolute, files):
        content = file.read_bytes()
        directory = file.parent
        if events.looks_like_events(content):
            scalars = list(events.read_scalars(content))
            run = directory.parent if _infer_phase(directory, scalars) else directory
            writers[run][directory] += scalars
        else:
            directory = next((p for p in file.parents if p.name == "metrics"), directory)
            metrics[directory.parent] += _parse_mlflow_metric(
                file.relative_to(directory).as_posix(), content
            )

    tables = {}
    for run, by_writer in writers.items():
        by_phase = [
            (_infer_phase(directory, scalars), scalars) for directory, scalars in by_writer.items()
        ]
        tables[run] = events.build_table(by_phase)
    for run, timestamped in metrics.items():
        timestamped.sort(key=lambda entry: (entry[0], entry[1].step))
        rows = events.group_rows(scalar for _, scalar in timestamped)
        tables[run] = LogTable("MLflow metrics", build_columns(rows))
    if len(tables) > 1:
        for run, table in tables.items():
            table.label = os.path.relpath(run, path)
    return list(tables.values())


def _find_log_files(directory: Path) -> list[Path]:
    resolved = directory.resolve()
    paths = {*directory.rglob("*tfevents*"), *resolved.glob("**/metrics/**/*")}
    if resolved.name == "metrics":
        paths.update(resolved.rglob("*"))
    return sorted(path for path in paths if path.is_file() and is_tracker_file(path))


def _infer_phase(directory: Path, scalars: list[events.Scalar]) -> str:
    """Return the phase in `directory`'s name: Keras's `validation` or `add_scalars`' `Loss_val`."""
    tag = scalars[0].tag.replace("/", "_") if scalars else ""
    name = directory.name.removeprefix(f"{tag}_")
    is_phase_name = name.isalpha() and not names.strip_phase(name)
    return find_phase(name) if is_phase_name else ""


def _is_mlflow_metric(prefix: bytes) -> bool:
    """Return whether `prefix` starts with a timestamp in milliseconds, a value and a step."""
    cells = prefix.partition(b"\n")[0].split()
    return len(cells) > 2 and len(cells[0]) == 13 and cells[0].isdigit() and cells[2].isdigit()


def _parse_mlflow_metric(name: str, content: bytes) -> Iterator[tuple[int, events.Scalar]]:
    lines = [line.split() for line in content.split(b"\n")[:-1] if line.strip()]
    has_steps = any(line[2:3] != [b"0"] for line in lines)
    for index, line in enumerate(lines):
        try:
            step = int(line[2]) if has_steps else index
            yield int(line[0]), events.Scalar(step, name, float(line[1]))
        except (ValueError, IndexError):
            raise InputError(
                f"Line {index + 1} of {name} is not `timestamp value step`. Fix or remove it."
            ) from None
