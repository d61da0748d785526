"""Normalize and match column names across the naming conventions of libraries."""

import functools
from collections.abc import Iterable

from parity.core.errors import InputError
from parity.replays.logs.log_table import UNNAMED
from parity.stopping.direction import Direction, infer_monitor_direction, split_words
from parity.stopping.phases import PHASE_OF_WORD

_SYNONYMS = PHASE_OF_WORD | {"acc": "accuracy", "losses": "loss"}
_IGNORED_WORDS = {"train", "trainer", "metrics", "global", "number", "no", "avg", "average"}
_STOP_WORDS = {
    "after", "and", "at", "current", "data", "dataset", "epoch", "for", "in", "is", "of", "on",
    "set", "the", "this", "with",
}  # fmt: skip
_ROLES = {
    "epoch": {"epoch", "epochs", "ep"},
    "step": {"step", "steps", "iteration", "iter", "batch"},
    "run": {"run", "id run", "name run", "name", "seed", "fold", "trial", "model", "experiment",
            "phase", "split", "stage"},
    "index": {"index"},
    "time": {"time", "time wall", "timestamp", "date", "runtime", "elapsed"},
}  # fmt: skip


def _normalize_words(name: str) -> list[str]:
    canonical = (_SYNONYMS.get(word, word) for word in split_words(name))
    return sorted(word for word in canonical if word not in _IGNORED_WORDS)


def get_role(name: str) -> str | None:
    """Return `epoch`, `step`, `run`, `index` or `time` for a key column, or `None` for a metric."""
    text = " ".join(dict.fromkeys(_normalize_words(name)))  # W&B has `epoch/epoch`.
    return next((role for role, spellings in _ROLES.items() if text in spellings), None)


def find_role(names: Iterable[str], expected_role: str) -> str | None:
    return next((name for name in names if get_role(name) == expected_role), None)


def normalize(name: str) -> tuple[str, ...]:
    """Return a key for `name` that is equal for `val_loss`, `Loss/validation` and `eval_loss`."""
    return tuple(word for word in _normalize_words(name) if word != "epoch")


def find_training_metric(name: str, names: Iterable[str]) -> str | None:
    """Return the training counterpart in `names` of the validation metric `name`, or `None`."""
    key = normalize(name)
    training_key = tuple(word for word in key if word != "val")
    if training_key == key:
        return None
    return next((other for other in names if normalize(other) == training_key), None)


@functools.lru_cache(maxsize=4096)
def infer_direction(name: str) -> Direction | None:
    try:
        return infer_monitor_direction(name, as_in_keras=True)
    except InputError:
        return None


def find_column(monitor: str, names: Iterable[str]) -> str | None:
    """Return the column in `names` that is `monitor` or has the same normalized name."""
    metrics = [name for name in names if get_role(name) is None]
    if monitor in metrics:
        return monitor
    matches = [name for name in metrics if normalize(name) == normalize(monitor)]
    if len(matches) > 1:
        raise InputError(
            f"monitor={monitor!r} could be {' or '.join(map(repr, matches))}. Pass the exact name."
        )
    if matches:
        return matches[0]
    is_unnamed = len(metrics) == 1 and metrics[0].lower() in (UNNAMED, "value")
    return metrics[0] if is_unnamed else None


def strip_phase(label: str) -> str:
    """Return the metric name in `label`: `loss` for `Now the validation loss is`."""
    terms = [word for word in split_words(label) if word not in _STOP_WORDS]
    # The words before the phase belong to a sentence, unless underscores join them to the name.
    start = max(
        (index for index, word in enumerate(terms[:-1]) if word in PHASE_OF_WORD), default=0
    )
    last_name = "".join(label.split()[-1:])
    if "_" in last_name:
        start_of_last_name = max(len(terms) - len(split_words(last_name)), 0)
        start = min(start, start_of_last_name)
    metric = [word for word in terms[start:] if word not in PHASE_OF_WORD]
    if metric[:2] == ["mean", "loss"]:
        del metric[0]
    return " ".join(metric)
