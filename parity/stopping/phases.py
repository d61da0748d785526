"""Infer the phase of a metric name: training, validation or test."""

from parity.stopping.direction import split_words

_SPELLINGS = {
    "train": ("train", "training", "trn", "tr"),
    "val": ("val", "vali", "valid", "validation", "validate", "validating", "eval", "evaluation",
            "evaluating", "dev"),
    "test": ("test", "testing"),
}  # fmt: skip
PHASE_OF_WORD = {word: phase for phase, spellings in _SPELLINGS.items() for word in spellings}


def find_phase(text: str) -> str:
    """Return the last phase in `text` (`train`, `val` or `test`), or "" if there is none."""
    for word in reversed(split_words(text)):
        if word in PHASE_OF_WORD:
            return PHASE_OF_WORD[word]
    return ""


def is_training_metric(name: str) -> bool:
    """Return whether `name` has the phase `train` or, like Keras's `loss`, no phase."""
    return find_phase(name) in ("", "train")
