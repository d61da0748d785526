"""Label each number of a printed line from the surrounding words.

A segment is the text before, between or after the numbers. Segment `n` precedes number `n`.
A phase is `train`, `val` or `test`.
"""

import functools
import re
from typing import NamedTuple

from parity.replays.logs import names
from parity.stopping.direction import split_words
from parity.stopping.phases import find_phase

_SEPARATOR = re.compile(r"[,;|:=\t{}\[\]>!*#]|\s-+\s|--+|\.\.+")
_UNIT = re.compile(r"(?:%|m?s|sec\w*|m|min\w*|it/s|s/it)(?![\w/])|\s*\((?!\d)[^()]*\)")
_NOT_CURRENT = frozenset({
    "best", "better", "change", "decreased", "delta", "from", "highest", "improve", "improved",
    "improvement", "increased", "last", "loaded", "loading", "lowest", "max", "min", "minimum",
    "old", "prev", "previous", "restored", "restoring", "running", "std", "was",
    "ema", "swa", "start", "stopped", "stopping",
})  # fmt: skip
"""The words that mark a value or an epoch number as not belonging to the current epoch."""
_COUNTERS = dict.fromkeys(("epoch", "ep"), "epoch")
_COUNTERS |= dict.fromkeys(("step", "iteration", "iter", "batch"), "step")
_PER_EPOCH = re.compile(r"(?:\bper |/)epoch\W*$|(?:num|n|total)_epoch", re.IGNORECASE)
_VALUE_FOLLOWS = re.compile(
    r"(?: (?:steps|iterations|batches|samples|epochs))?[)\]]? *(?::|=|is|-+>) *"
    r"|\s*\(\s*(?:avg|average)\W*",
    re.IGNORECASE,
)
"""Matches the text before the value `x` in `loss 3: x`, `loss: old -> x` or `loss: y (avg: x)`."""
_BEST_TAG = re.compile(r"\[best\]", re.IGNORECASE)
_PROGRESS_BAR = re.compile(r"it/s|s/it")
_PHASELESS_WORDS = frozenset({"lr", "rate", "time", "took", "eta", "patience", "counter"})


class Label(NamedTuple):
    position: int
    name: str
    has_phase: bool
    inherits_phase: bool
    """Whether the phase is inherited from an earlier metric, as in `Val Acc: 0.6 | Loss: 0.9`."""
    layout: str
    """The words before the number, which distinguish line formats with the same metric name."""


class Line(NamedTuple):
    labels: list[Label]
    counters: dict[str, int]
    """The indices of the `epoch`, `step` and unlabeled `fraction` among the line's numbers."""
    phase: str | None
    """The phase of subsequent lines: "" for no phase, or `None` if the phase is unchanged."""


class _Match(NamedTuple):
    phase: str
    metric: str
    is_qualified: bool
    inherits_phase: bool


@functools.lru_cache(maxsize=4096)
def parse_line(segments: tuple[str, ...]) -> Line:
    """Return the labeled `Line` for `segments`. Cached, since a log has few line formats."""
    parser = _LineParser(segments)
    for position in range(len(segments) - 1):
        parser.label_number(position)
    matches = {} if _has_values_first(segments) else parser.matches
    if any(map(_PROGRESS_BAR.search, segments)):  # An unqualified `loss` is per batch.
        matches = {position: match for position, match in matches.items() if match.is_qualified}
    phase = _infer_next_phase(" ".join(segments), bool(matches), "epoch" in parser.counters)
    return Line(_build_labels(matches, segments), parser.counters, phase)


class _LineParser:
    """Parse a line from left to right. A phase or metric applies until the next one is named."""

    def __init__(self, segments: tuple[str, ...]) -> None:
        self.matches: dict[int, _Match] = {}
        self.counters: dict[str, int] = {}
        self._segments = segments
        self._phase = ""
        self._is_metric_phase = False  # Set by `Val Acc: 0.6`, not by `Validation:`.
        self._metric = ""
        self._pending_label = ""  # A label whose value is the next number.
        self._is_message = False  # The rest of the line is free text without metrics.

    def label_number(self, position: int) -> None:
        *earlier, label = self._split_segment(position)
        label = self._pending_label or label
        self._pending_label = ""
        for part in earlier:
            if find_phase(part):
                self._set_phase(part)
            elif names.infer_direction(part):
                self._metric = part
        nearby_words = split_words(" ".join([*earlier[-1:], label]))
        is_current = _NOT_CURRENT.isdisjoint(nearby_words)
        counter = self._get_counter_type(position, label)
        if is_current and self._precedes_value(position) and names.infer_direction(label):
            label_words = split_words(label)[:-1] if counter else split_words(label)
            self._pending_label = " ".join(label_words)

        if counter:
            self._set_phase(label)
            if not is_current:
                self._is_message = True
            if not self._is_message:
                self.counters.setdefault(counter, position)
        elif not label and self._starts_fraction(position):
            self.counters.setdefault("fraction", position)
        elif self._pending_label:
            return
        elif is_current and not self._is_message:
            self._record_metric(position, label)
        elif len(split_words(self._segments[position])) > 3:
            self._is_message = True

    def _set_phase(self, text: str, is_metric_phase: bool = False) -> None:
        if phase := find_phase(text):
            self._phase = phase
            self._is_metric_phase = is_metric_phase

    def _get_counter_type(self, position: int, label: str) -> str | None:
        label_words = split_words(label)
        if not label_words or _PER_EPOCH.search(self._segments[position]):
            return None
        return _COUNTERS.get(label_words[-1])

    def _precedes_value(self, position: int) -> bool:
        is_last = position + 2 >= len(self._segments)
        return not is_last and bool(_VALUE_FOLLOWS.fullmatch(self._segments[position + 1]))

    def _split_segment(self, position: int) -> list[str]:
        """Split the segment before number `position` at punctuation. The last part is the label."""
        segment = _BEST_TAG.sub(" ", self._segments[position])
        if position and (unit := _UNIT.match(segment)):
            segment = segment[unit.end() :]
        parts = [part for part in _SEPARATOR.split(segment) if split_words(part)]
        ends_in_separator = bool(re.search(r"[,;|]\W*$", segment))
        if not parts or (ends_in_separator and not names.get_role(parts[-1])):
            parts.append("")  # The number has no label.
        return parts

    def _starts_fraction(self, position: int) -> bool:
        before, after = self._segments[position : position + 2]
        return "/" not in before and after.strip() in ("/", "of")

    def _record_metric(self, position: int, label: str) -> None:
        unit = _UNIT.match(self._segments[position + 1])
        phase_after = find_phase(unit[0]) if unit else ""
        if not label and not phase_after:
            return
        if re.match(r"\.[a-z]| ?\(0\)", "0".join(self._segments[position + 1 : position + 3])):
            return  # The number is in a filename, or ambiguous as in `loss 0.9 (0.8)`.
        is_last = position + 2 >= len(self._segments)
        is_list = not is_last and re.fullmatch(r"[\s,]+", self._segments[position + 1])
        if is_list and len(_find_phases(self._segments[position])) > 1:
            return  # As in `train loss, val loss: 0.9, 0.8`.
        parts = _expand_label(label, self._segments[position + 1 :])
        for offset, part in enumerate(parts):
            label_phase = phase_after or find_phase(part)
            metric = names.strip_phase(part)
            if label_phase and not metric:
                metric = names.strip_phase(self._metric)
            phase = label_phase
            if not phase and _PHASELESS_WORDS.isdisjoint(split_words(metric)):
                phase = self._phase
            inherits_phase = not label_phase and self._is_metric_phase
            self.matches[position + offset] = _Match(
                phase, metric, bool(label_phase), inherits_phase
            )
            self._metric = metric or self._metric
        # The phase of a joined name, such as `val_acc`, is not inherited by later metrics.
        if len(parts) == 1 and not re.search(r"\w[_/]\w", label):
            self._set_phase(label, is_metric_phase=bool(names.infer_direction(label)))


def _build_labels(matches: dict[int, _Match], segments: tuple[str, ...]) -> list[Label]:
    qualified = {(match.phase, match.metric) for match in matches.values() if match.is_qualified}
    labels = []
    for position, (phase, metric, is_qualified, inherits_phase) in matches.items():
        if not is_qualified and (phase, metric) in qualified:
            phase = ""  # In `val loss 0.9, loss 0.8`, the second does not inherit the phase.
        layout = " ".join(split_words(" 0 ".join(segments[: position + 1])))
        if name := f"{phase} {metric}".strip():
            labels.append(Label(position, name, bool(phase), inherits_phase, layout))
    return labels


def _expand_label(label: str, later_segments: tuple[str, ...]) -> list[str]:
    """Return one label per number: two for `train/val loss 0.9/0.8`, none for `loss 0.9/0.8`."""
    count = 1
    for segment in later_segments[:-1]:
        if not re.fullmatch(r"%?\s*/\s*", segment):
            break
        count += 1
    if count == 1:
        has_two_phases = "/" in label and len(_find_phases(label)) > 1
        return [] if has_two_phases else [label]
    choice = re.search(rf"[^\W_]+(?:\s*/\s*[^\W_]+){{{count - 1}}}", label)
    if choice is None:
        return []
    return [label.replace(choice[0], option) for option in choice[0].split("/")]


def _find_phases(text: str) -> set[str]:
    return set(map(find_phase, split_words(text))) - {""}


def _has_values_first(segments: tuple[str, ...]) -> bool:
    """Return whether values precede their labels, as in `0.93 train_loss 0.81 val_loss`."""
    last = segments[-1]
    is_name = bool(re.fullmatch(r" [\w /]+", last)) and len(split_words(last)) <= 3
    return (
        is_name and bool(names.infer_direction(last)) and not _NOT_CURRENT & set(split_words(last))
    )


def _infer_next_phase(text: str, has_values: bool, has_epoch: bool) -> str | None:
    """Return the phase that heading `text` sets, "" to clear the phase, or `None` to keep it."""
    phase = find_phase(text)
    if not phase:
        return "" if has_epoch else None
    return "" if has_values or names.infer_direction(text) else phase
