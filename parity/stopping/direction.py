"""Infer from a metric's name whether it is minimized or maximized."""

import difflib
import re
from typing import Literal

from parity.core.errors import InputError

Direction = Literal["min", "max"]

_WORDS: dict[Direction, frozenset[str]] = {
    "min": frozenset({
        "loss", "error", "err", "mae", "mse", "rmse", "mape", "smape", "msle", "rmsle",
        "crossentropy", "nll", "logloss", "perplexity", "ppl", "wer", "cer", "bce", "ctc",
        "divergence", "kld", "hinge", "huber", "cosh", "logcosh", "poisson", "circle",
    }),
    "max": frozenset({
        "accuracy", "acc", "auc", "auroc", "auprc", "f1", "fbeta", "precision", "recall", "iou",
        "miou", "map", "r2", "bleu", "rouge", "mcc", "psnr", "ssim", "correlation", "sensitivity",
        "specificity",
    }),
}  # fmt: skip

_AMBIGUOUS_WORDS = frozenset({"dice", "tversky"})
"""The metric names that denote a loss in Keras and a score in most other code."""
_SCORE_WORDS = frozenset({"coef", "coeff", "coefficient", "score", "index", "metric"})
_REVERSING_WORDS = frozenset({"neg", "negative", "minus", "gap"})
_ONE_MINUS = re.compile(r"(?<![a-z\d])1 ?-")
_CAMEL_CASE_BREAK = re.compile(r"(?<=[A-Za-z][a-z]{2})(?=[A-Z][a-z])")


def split_words(name: str) -> list[str]:
    """Split `name` into lowercase words: `val_loss`, `Val/Loss` and `valLoss` are equivalent."""
    return re.findall(r"[^\W_]+", _CAMEL_CASE_BREAK.sub(" ", name).lower())


def infer_monitor_direction(monitor: str, as_in_keras: bool = False) -> Direction:
    """Return the direction of `monitor`, such as `val/loss` or `eval_f1`, or raise `InputError`.

    With `as_in_keras`, an ambiguous name refers to Keras's builtin metric.
    """
    # `split_words` splits `MeanIoU` and `CrossEntropy` too finely.
    text = " ".join(split_words(monitor))
    words = text.replace("io u", "iou").replace("cross entropy", "crossentropy").split()
    # Ignore trailing digits, as in `map50` and `rouge1`.
    names = {*words, *(word.rstrip("0123456789") for word in words)}
    if words[-1:] == ["loss"]:  # A `dice_loss` is a loss.
        names = {"loss"}
    directions = {direction for direction, known in _WORDS.items() if names & known}
    if {"cosine", "similarity"} <= names and not directions:
        raise InputError(
            f"{monitor!r} rises as Keras's metric, and falls as its loss. Set mode to 'max' or "
            "'min'."
        )
    if names & _AMBIGUOUS_WORDS and names & _SCORE_WORDS:
        directions.add("max")
    elif names & _AMBIGUOUS_WORDS and not directions:
        if as_in_keras and monitor.removeprefix("val_") in _AMBIGUOUS_WORDS:
            return "min"
        raise InputError(
            f"{monitor!r} is a loss in Keras, and a score in most other code. Set mode to 'min' "
            "for the loss, or to 'max' for the score."
        )
    if not directions:
        _reject_misspelling(monitor)
    is_reversed = _REVERSING_WORDS.intersection(words) or _ONE_MINUS.search(monitor)
    if len(directions) != 1 or is_reversed:
        raise InputError(
            f"Cannot tell whether {monitor!r} should rise or fall. Set mode to 'min' or 'max'."
        )
    return directions.pop()


def _reject_misspelling(monitor: str) -> None:
    known = sorted(_WORDS["min"] | _WORDS["max"])
    for word in split_words(monitor):
        if matches := difflib.get_close_matches(word, known, 1, cutoff=0.75):
            name = re.sub(word, matches[0], monitor, count=1, flags=re.IGNORECASE)
            raise InputError(
                f"The monitor {monitor!r} looks like a misspelling of {name!r}. If it is right, "
                "set mode to 'min' or 'max'."
            )
