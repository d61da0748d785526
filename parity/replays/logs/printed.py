"""Parse the output of custom loops: `Epoch [3/20], Train Loss: 0.52, Val Loss: 0.61`.

Each line is split into its numbers and the text between them. `labels` names the numbers from that
text, this module groups them by name, and `printed_columns` selects one for each epoch.
"""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator

from parity.core.errors import InputError
from parity.replays.logs import final_evaluation, names, printed_columns
from parity.replays.logs.labels import Line, parse_line
from parity.replays.logs.log_table import PRINTED, LogTable, check_cell_count, iterate_lines
from parity.replays.logs.printed_columns import EpochIndex, Series
from parity.stopping.phases import find_phase

_NUMBER = re.compile(
    r"""
    (?=[-\d.nNi])                                       # Only for speed.
    (
        (?:(?<![\w.])-)?
        (?:(?<![\w.@])|(?<=poch)|(?<=POCH)|(?<=\b[Ee]p))  # Not in a name, except in Epoch3.
        (?:
            [1-9]\d{0,2}(?:,\d{3})+\.\d+                # 1,234.5
            | \d+(?:\.\d+|,\d+(?![\d.]))?(?:[eE][-+]?\d+)?  # 12, 0.5, 0,5 or 5e-3
            | \.\d+
            | (?:nan|NaN|inf)\b
        )
    )
    """,
    re.VERBOSE,
)
_NOISE = re.compile(
    r"""
    (?=[\d|tna,])                                       # Only for speed.
    (?:
        \d{4}[-/]\d\d[-/]\d\dT?                         # A date
        | (?<![\d.])\d{1,2}:\d\d(?::\d\d(?:[.,]\d+)?)?(?![\d.])  # A time
        | \|[#\d\u2588-\u258f ]{5,}\|                   # A progress bar
        | (?:tensor|np\.float\d+|array)\(\[?            # A torch or NumPy scalar wrapper
        | ,\ (?:device|grad_fn|dtype)=[^,)]+
    )
    """,
    re.VERBOSE,
)
_MAY_HAVE_NOISE = re.compile(r"[(|]|:\d\d(?<=\d:\d\d)|-\d\d-|/\d\d/")
_ANOTHER_RUN = re.compile(r"\b(?:fold|trial|seed|model|run|config)\W{0,3}[2-9]", re.IGNORECASE)
_SAMPLE_LENGTH = 50_000
_MAX_LINE_LENGTH = 2000

_Metrics = dict[str, list[Series]]
"""Maps a metric name to one series per line format."""


def is_printed_log(text: str) -> bool:
    """Return whether `text` prints a metric twice, with epoch numbers or a known metric name."""
    start = text[:_SAMPLE_LENGTH]
    end = text[max(_SAMPLE_LENGTH, len(text) - _SAMPLE_LENGTH) :]
    counts: Counter[str] = Counter()
    epoch_count = 0
    for line, _ in _parse_lines(f"{start}\n{end}"):
        if "epoch" in line.counters:
            epoch_count += 1
        for label in line.labels:
            counts[label.name] += 1
            if counts[label.name] > 1 and (epoch_count > 1 or names.infer_direction(label.name)):
                return True
    return False


def read_printed(text: str) -> LogTable:
    counter = _detect_epoch_counter(text)
    if not counter and (another_run := _ANOTHER_RUN.search(text)):
        raise InputError(
            f"The log has no epoch numbers, and {another_run[0]!r} shows that it has several "
            "runs. Pass one run's values, with their epochs."
        )
    metrics, epochs, printed_names = _collect_series(text, counter)
    check_cell_count(len(epochs.numbers) * len(metrics))

    table = LogTable(PRINTED, {})
    ambiguities = _resolve_inherited_phases(metrics, epochs if counter else None)
    if counter:
        for name, series in metrics.items():
            table.columns[name] = printed_columns.build_column(name, series, epochs, table)
    else:
        markers = printed_columns.find_end_markers(text)
        for name, series in metrics.items():
            training = _select_training_series(name, metrics)
            column = printed_columns.build_raw_column(name, series, training, markers, table)
            table.columns[name] = column
    table.errors |= ambiguities

    # A `loss` under the heading `Validation` may be monitored as `val_loss` or as `loss`.
    for name, printed_name in printed_names.items():
        if find_phase(name) == "val" and not names.find_column(printed_name, table.columns):
            table.columns[printed_name] = table.columns[name]
            for messages in (table.errors, table.notes):
                if name in messages:
                    messages[printed_name] = messages[name]
    if "val runtime" in table.columns:  # transformers logs the number of completed epochs.
        table.first_epoch = 1
    if counter:
        # Row 0 repeats the first epoch, so that a value in it forms a separate run.
        numbers = [epochs.numbers[1], *epochs.numbers[1:]]
        table.columns["step" if counter == "step" else "epoch"] = numbers
    return table


def _collect_series(text: str, counter: str | None) -> tuple[_Metrics, EpochIndex, dict[str, str]]:
    """Return `text`'s series, epoch index, and the printed names of metrics phased by heading."""
    by_layout: dict[str, dict[str, Series]] = defaultdict(dict)
    epochs = EpochIndex()
    printed_names = {}
    phase = ""
    for line_number, (line, numbers) in enumerate(_parse_lines(text)):
        if counter in line.counters and _can_count_epochs(counter, line):
            epochs.heading_lines.append(line_number)
            epoch = float(numbers[line.counters[counter]].partition(",")[0])
            if epoch != epochs.numbers[-1]:
                epochs.numbers.append(epoch)
        epochs.row_of_line.append(len(epochs.numbers) - 1)
        if line.phase is not None:
            phase = line.phase
        for label in line.labels:
            position, name, has_phase, _, layout = label
            if phase and not has_phase:
                printed_names[f"{phase} {name}"] = name
                name = f"{phase} {name}"
            series = by_layout[name].get(layout)
            if series is None:
                series = by_layout[name][layout] = Series(label, numbers[position])
            series.lines.append(line_number)
            try:
                series.values.append(float(numbers[position]))
            except ValueError:
                series.append_comma_number(numbers[position])
    metrics = {name: list(layouts.values()) for name, layouts in by_layout.items()}
    return metrics, epochs, printed_names


def _resolve_inherited_phases(metrics: _Metrics, epochs: EpochIndex | None) -> dict[str, str]:
    """Resolve the phase of each unqualified loss in `metrics`, as in `Val Acc: 0.6 | Loss: 0.9`.

    The loss gets the phase that has no other loss. If neither has one, return an error by name.
    """
    ambiguities = {}
    for name in ("val loss", "test loss"):
        inherited = [series for series in metrics.get(name, ()) if series.label.inherits_phase]
        if not inherited:
            continue
        longest = max(inherited, key=len)
        training = [*metrics.get("loss", ()), *metrics.get("train loss", ())]
        if any(_has_same_frequency(series, longest, epochs) for series in training):
            continue
        explicit = [series for series in metrics[name] if not series.label.inherits_phase]
        if any(len(series) > len(longest) for series in explicit):
            continue  # For example, one final line in another format.
        metrics["loss"] = [*metrics.get("loss", ()), *inherited]
        if any(_has_same_frequency(series, longest, epochs) for series in explicit):
            metrics[name] = explicit
        else:
            ambiguities[name] = (
                f"Ambiguous phase: the loss in line {longest.lines[0] + 1} is the {name} or "
                "the training loss. Its label has no phase, and the log has no other per-epoch "
                "loss. To use it anyway, pass monitor='loss'."
            )
    return ambiguities


def _has_same_frequency(series: Series, other: Series, epochs: EpochIndex | None) -> bool:
    """Return whether `series` has about one value per epoch in which `other` has one."""
    if len(series) < len(other) - 1:
        return False
    if epochs is None:
        return len(series) <= len(other) + 1
    return not printed_columns.is_per_batch(series, epochs)


def _select_training_series(name: str, metrics: _Metrics) -> list[Series]:
    """Return the series in `metrics` that are the training losses or counterpart of `name`.

    Printed names are matched, since a heading such as `Validating...` may mislabel later lines.
    """
    training_names = final_evaluation.select_training_metrics(name, metrics)
    all_series = itertools.chain.from_iterable(metrics.values())
    return [series for series in all_series if series.label.name in training_names]


def _parse_lines(text: str) -> Iterator[tuple[Line, list[str]]]:
    """Yield the labels and the unparsed numbers of each line of `text`."""
    for line in iterate_lines(text):
        if len(line) > _MAX_LINE_LENGTH:
            line = ""
        elif _MAY_HAVE_NOISE.search(line):
            line = _NOISE.sub(" ", line)
        tokens = _NUMBER.split(line)
        yield parse_line(tuple(tokens[::2])), tokens[1::2]


def _can_count_epochs(counter: str, line: Line) -> bool:
    """Return whether `counter` is an epoch, or a step or fraction on a validation `line`."""
    return counter == "epoch" or any(label.name.startswith("val") for label in line.labels)


def _detect_epoch_counter(text: str) -> str | None:
    """Return the epoch counter of `text`: `epoch`, `step`, `fraction` (as in [3/40]) or `None`."""
    seen: dict[str, set[str]] = defaultdict(set)
    for line, numbers in _parse_lines(text):
        for counter, position in line.counters.items():
            if _can_count_epochs(counter, line):
                seen[counter].add(numbers[position])
        if len(seen["epoch"]) > 1:
            return "epoch"
    for counter in ("step", "fraction"):
        if len(seen[counter]) > 1:
            return counter
    return None
