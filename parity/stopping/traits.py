"""Descriptions of behaviours. A trait is one field of a `Behaviour`."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from parity.core.errors import InputError
from parity.stopping.behaviours import (
    LIBRARIES,
    RELEASES,
    Behaviour,
    get_first_release,
    get_newest_version,
)
from parity.stopping.rule import Rule

_DESCRIPTIONS: dict[str, dict[Any, str]] = {
    "negative_min_delta": {
        "absolute": "a negative min_delta counts as positive",
        "signed": "a negative min_delta lets a worse value count as an improvement",
        "zero": "a negative min_delta counts as 0",
        "refused": "a negative min_delta is refused",
    },
    "auto_mode": {
        "meaning": "mode='auto' goes by what the metric is, and raises if it cannot tell",
        "ending": "mode='auto' maximises only names that end in acc, accuracy or auc",
        "contains acc": "mode='auto' maximises only names that contain acc",
    },
    "first_best": {
        "first value": "the first value always becomes best, even a NaN or an infinity",
        "first number": "the first value that is not NaN becomes best",
        "infinity": "best starts at infinity, so a first NaN or infinity is no improvement",
    },
    "baseline_is_first_best": {
        True: "best starts at the baseline",
        False: "best does not start at the baseline, and a value must beat both to reset the wait",
    },
    "float32": {
        "never": "values are compared in float64",
        "comparison": "values are compared in float32",
        "throughout": "values and min_delta are rounded to float32",
    },
    "min_delta_shifts": {
        "value": "it tests value + min_delta < best, which rounds differently at a tie",
        "best": "it tests value < best - min_delta, which rounds differently at a tie",
        "neither": "it tests best - value > min_delta, which rounds differently at a tie",
    },
    "small_gain_moves_best": {
        True: "a gain below min_delta still moves best",
        False: "a gain below min_delta leaves best where it is",
    },
    "nan": {
        "no improvement": "a NaN counts as an epoch without improvement",
        "improvement": "a NaN is an improvement, and so is any value after it",
        "skipped": "an epoch with a NaN is skipped",
        "stops": "a NaN or an infinity stops training at once",
    },
    "first_epoch_never_counts": {
        True: "the first epoch never counts towards patience",
        False: "the first epoch can count towards patience",
    },
    "remembers_best": {
        True: "a second fit remembers the first fit's best",
        False: "a second fit forgets the first fit's best",
    },
    "stops_on_first_epoch": {
        True: "it can stop on the first epoch",
        False: "it never stops on the first epoch",
    },
    "stops_when_improving": {
        True: "it can stop on an improving epoch",
        False: "it never stops on an improving epoch",
    },
    "stops_past_patience": {
        True: "it stops once the wait reaches or passes patience",
        False: "it stops only when the wait equals patience",
    },
    "saves": {
        "best": "it keeps the weights of the stopper's best epoch",
        "any gain": "its checkpoint saves on any gain, even one below min_delta",
    },
    "saves_first_epoch": {
        True: "if nothing improves, the first epoch's weights are kept",
        False: "if nothing improves, no weights are saved",
    },
    "first_nan_stays_saved": {
        True: "its checkpoint keeps a NaN from the first epoch, since no value compares as better",
        False: "its checkpoint replaces a NaN from the first epoch",
    },
    "restores_at_limit": {
        True: "it restores also when the epoch limit ends the run",
        False: "it does not restore when the epoch limit ends the run",
    },
    "restore_needs_a_save": {
        True: "restoring raises an error if no epoch ever improved",
        False: "restoring never raises an error",
    },
}

# These two also act on a gain that only float64 can see. Where rounding explains the difference
# as well, it is the real cause, so they are ruled out first.
_SMALL_GAIN_TRAITS = ("small_gain_moves_best", "saves")


def describe_differences(behaviour: Behaviour, reference: Behaviour) -> dict[str, str]:
    """Return the description of each trait in which `behaviour` differs from `reference`."""
    return {
        field: descriptions[getattr(behaviour, field)]
        for field, descriptions in _DESCRIPTIONS.items()
        if getattr(behaviour, field) != getattr(reference, field)
    }


def explain_difference(rule: Rule, reference: Rule, values: Sequence[float | None]) -> list[str]:
    """Describe the traits that make `rule` differ from `reference` on `values`.

    Each trait in turn takes its value in `reference`, and is omitted if the outcome is unchanged.
    """
    decision = rule.apply(values).decision
    behaviour = rule.behaviour
    traits = describe_differences(behaviour, reference.behaviour)
    for field in sorted(traits, key=lambda field: field not in _SMALL_GAIN_TRAITS):
        candidate = replace(behaviour, **{field: getattr(reference.behaviour, field)})
        try:
            outcome = Rule(rule.settings, candidate).apply(values)
        except InputError:
            continue
        if outcome.decision == decision:
            behaviour = candidate
    needed = describe_differences(behaviour, reference.behaviour)
    if behaviour.first_nan_stays_saved and "first_nan_stays_saved" in needed:
        needed.pop("saves", None)  # Such a checkpoint never saves again, on any gain.
    return list(needed.values())


def list_behaviours() -> Iterator[tuple[str, Behaviour]]:
    """Yield each release and library, with a label such as `keras-2.7 to 2.10` or `skorch`."""
    for row, next_row in itertools.zip_longest(RELEASES, RELEASES[1:]):
        last = _get_last_version(row, next_row)
        is_one_version = row.name.endswith(f"-{last}")
        label = row.name if is_one_version else f"{row.name} to {last}"
        yield label, row
    for library in LIBRARIES:
        yield library.name, library


def _get_last_version(row: Behaviour, next_row: Behaviour | None) -> str:
    if next_row is None or get_first_release(next_row)[0] != get_first_release(row)[0]:
        family = row.name.rpartition("-")[0]
        return get_newest_version(family)
    *leading, last = get_first_release(next_row)
    return ".".join(map(str, [*leading, last - 1]))


def join_labels(labels: Sequence[str]) -> str:
    """Join `labels` with commas, merging adjacent release ranges of the same major version."""
    adjacent = set(itertools.pairwise(label for label, _ in list_behaviours()))
    listed: list[str] = []
    for previous, label in itertools.pairwise(["", *labels]):
        major, dot, _ = label.partition(".")
        if dot and previous.startswith(major) and (previous, label) in adjacent:
            first = listed[-1].split()[0]
            last = label.split()[-1].removeprefix("tf-").removeprefix("keras-")
            listed[-1] = f"{first} to {last}"
        else:
            listed.append(label)
    return ", ".join(listed)
