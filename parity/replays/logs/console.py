"""Parse the console output of `fit` in Keras 2 and 3, at verbose 1 and 2."""

import itertools
import re
from collections.abc import Iterator

from parity.core.errors import InputError
from parity.replays.logs.log_table import TRUNCATION_NOTE, LogTable, build_columns

# A pattern that starts with a literal matches three times as fast as one that starts with [Ee].
_EPOCH = re.compile(r"poch(?<=[Ee]poch) +(\d{1,9})/\d+")
_PROGRESS = re.compile(r"(?<![\d/])(\d+)/(\d+|Unknown) ")
_TIMING = re.compile(r" \d+s(?: \d+\w+/(?:step|sample))? - \S+ ?(?:- \S+)?: ")
_METRIC = r"- ([^\s:]+): +(-?\d+\.\d{}(?:e[-+]\d\d)?(?!e[-+]?\d?$)|-?nan|-?inf)"
# Keras prints four decimals. A fifth is progress bar residue, and fewer indicate truncation.
_KERAS_METRIC = re.compile(_METRIC.format("{4}"))
_ANY_METRIC = re.compile(_METRIC.format("+"))
_TRUNCATED_METRIC = re.compile(r" -(?: ([^\s:]+): *-?\d*(?:\.\d{0,3}|\.\d{4}e[-+]?\d?)?)? *$")


def looks_like_console(text: str) -> bool:
    return ": " in text and bool(_TIMING.search(text) and _EPOCH.search(text))


def read_console(text: str) -> LogTable:
    table = LogTable("Keras console output", {}, decimals=4, has_every_validation=True)
    table.columns = build_columns(_parse_epochs(text, table))
    epochs = table.columns.get("epoch", [])
    is_always_epoch_1 = len(epochs) > 1 and set(epochs) == {1}
    if is_always_epoch_1 and text.count("poch 1/1") >= len(epochs):  # `fit` is called in a loop.
        table.columns["epoch"] = list(range(1, len(epochs) + 1))
    return table


def _parse_epochs(text: str, table: LogTable) -> Iterator[dict[str, float | None]]:
    """Yield the metrics under each heading such as `Epoch 3/20` in `text`."""
    sample = [value for _, value in _ANY_METRIC.findall(text[:2000]) if "e" not in value]
    has_keras_digits = len(list(filter(_ends_in_four_decimals, sample))) >= len(sample) / 2
    has_progress_bars = "\r" in text or "\b" in text
    headings = itertools.chain(_EPOCH.finditer(text), [None])
    for heading, next_heading in itertools.pairwise(headings):
        assert heading
        end = next_heading.start() - len("E") if next_heading else None
        lines = text[heading.end() : end].split("\n")
        logs, truncated_line = _parse_epoch_lines(lines, has_keras_digits, has_progress_bars)
        if truncated_line and next_heading:
            raise InputError(
                f"A line of epoch {heading[1]} is wrapped or truncated: it ends in "
                f"{truncated_line[-25:]!r}. Join or remove it."
            )
        if truncated_line:
            table.notes[""] = TRUNCATION_NOTE
        elif logs:
            logs["epoch"] = int(heading[1])
            yield logs


def _parse_epoch_lines(
    lines: list[str], has_keras_digits: bool, has_progress_bars: bool
) -> tuple[dict[str, float | None], str | None]:
    """Return the metrics in one epoch's `lines`, and the truncated line or `None`."""
    pattern = _KERAS_METRIC if has_keras_digits else _ANY_METRIC
    logs: dict[str, float | None] = {}
    for line in lines:
        if ": " not in line:
            continue
        if has_progress_bars and ("\r" in line or "\b" in line):  # Use the last redraw.
            line = next(part for part in reversed(re.split("[\r\b]", line)) if ": " in part)
        has_validation = "- val_" in line
        # Once an epoch's line is complete, later lines come from validation or `evaluate`.
        if not has_validation and (logs or not _is_complete(line)):
            continue
        pairs = pattern.findall(line)
        for name, value in pairs:
            logs[name] = float(value)
        if len(pairs) != len(logs):  # Residue of an overwritten line may repeat a name.
            logs.update((name, float(value)) for name, value in reversed(pairs))
        if has_keras_digits and not _ends_in_four_decimals(line):
            truncation = _TRUNCATED_METRIC.search(line)
            if truncation and truncation[1] not in ("ETA", *logs):
                return logs, line
        if has_validation:
            break
    return logs, None


def _ends_in_four_decimals(text: str) -> bool:
    return text[-5:-4] == "."


def _is_complete(line: str) -> bool:
    progress = _PROGRESS.search(line)
    finished = progress is None or progress[1] == progress[2]
    return finished and not re.match(r"[^:]*ETA:", line) and bool(_TIMING.search(line))
