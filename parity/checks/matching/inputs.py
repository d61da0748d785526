"""Detect whether the port takes `x` raw or after Keras's lookup and scaling layers."""

from collections.abc import Iterable
from typing import NamedTuple

from parity.checks.matching.replayer import StepReplayer
from parity.checks.matching.search import SearchResult, find_pairing
from parity.protocol.keras_records import Preprocessing


class PreprocessingInData(NamedTuple):
    """The Keras preprocessing layers that the port lacks, which the check applies to each batch."""

    layers: list[str]
    is_certain: bool
    """Whether the port raises without `layers`, which rules out an accidental omission."""


class _Attempt(NamedTuple):
    search: SearchResult
    preprocessing: Preprocessing | None


def find_pairing_and_preprocessing(
    replayer: StepReplayer, preprocessings: Iterable[Preprocessing]
) -> tuple[SearchResult, PreprocessingInData | None]:
    """Find the pairing on raw `x` or after one of `preprocessings`; set the best on the port."""
    candidates = list(preprocessings)
    if not candidates:
        return find_pairing(replayer), None
    attempts: list[_Attempt] = []
    errors = []
    for preprocessing in (None, *candidates):
        replayer.port.preprocess = preprocessing.apply if preprocessing else None
        try:
            search = find_pairing(replayer)
        except Exception as error:  # The user's code may raise anything on the wrong input.
            errors.append(error)
            continue
        attempts.append(_Attempt(search, preprocessing))
        if search.comparison.agrees:
            break
    if not attempts:
        raise errors[0]
    best = max(attempts, key=lambda attempt: attempt.search.comparison.match_count)
    replayer.port.preprocess = best.preprocessing.apply if best.preprocessing else None
    if best.preprocessing is None:
        return best.search, None
    is_required = best is attempts[0]
    return best.search, PreprocessingInData(best.preprocessing.layers, is_required)
