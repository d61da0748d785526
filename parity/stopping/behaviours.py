"""The stopping behaviour of each Keras release and library, as options for `rule.Rule`."""

import re
from dataclasses import dataclass, replace
from typing import Literal

from parity.core.errors import InputError


@dataclass(frozen=True)
class Behaviour:
    """One release's or library's traits (see `traits`). The defaults match the newest Keras."""

    name: str

    # Accepted settings
    lacks: tuple[str, ...] = ()
    """The names of the unsupported settings."""
    min_patience: int = 0
    can_maximise: bool = True
    negative_min_delta: Literal["absolute", "signed", "zero", "refused"] = "absolute"
    auto_mode: Literal["meaning", "ending", "contains acc"] = "meaning"
    missing_monitor: Literal["skipped", "error"] = "skipped"

    # Improvement test
    first_best: Literal["first value", "first number", "infinity"] = "first value"
    baseline_is_first_best: bool = False
    float32: Literal["never", "comparison", "throughout"] = "comparison"
    min_delta_shifts: Literal["value", "best", "neither"] = "value"
    small_gain_moves_best: bool = False
    nan: Literal["no improvement", "improvement", "skipped", "stops"] = "no improvement"
    first_epoch_never_counts: bool = False
    remembers_best: bool = False

    # Stop condition
    stops_on_first_epoch: bool = False
    stops_when_improving: bool = False
    stops_past_patience: bool = True

    # Saving and restoring weights
    saves: Literal["best", "any gain"] = "best"
    saves_first_epoch: bool = True
    first_nan_stays_saved: bool = False
    restores_at_limit: bool = True
    restore_needs_a_save: bool = False
    assumes: str = ""
    """The checkpointing assumed for `restore_best_weights`, if the stopper saves no weights."""


_KERAS_2_2 = Behaviour(
    "keras-2.2.0",
    lacks=("restore_best_weights", "start_from_epoch"),
    negative_min_delta="signed",
    auto_mode="contains acc",
    first_best="infinity",
    baseline_is_first_best=True,
    float32="never",
    stops_on_first_epoch=True,
    saves_first_epoch=False,
    restores_at_limit=False,
    restore_needs_a_save=True,
)
_KERAS_2_2_3 = replace(_KERAS_2_2, name="keras-2.2.3", lacks=("start_from_epoch",))
_KERAS_2_4 = replace(_KERAS_2_2_3, name="keras-2.4", negative_min_delta="absolute")
_KERAS_2_5 = replace(
    _KERAS_2_4,
    name="keras-2.5",
    baseline_is_first_best=False,
    stops_when_improving=True,
    saves_first_epoch=True,
    restore_needs_a_save=False,
)
_KERAS_2_7 = replace(_KERAS_2_5, name="keras-2.7", auto_mode="ending", stops_on_first_epoch=False)
_KERAS_2_11 = replace(_KERAS_2_7, name="keras-2.11", lacks=())
_KERAS_2_12 = replace(_KERAS_2_11, name="keras-2.12", stops_when_improving=False)
_TF_KERAS_2_16 = replace(_KERAS_2_12, name="tf-keras-2.16", restores_at_limit=True)

RELEASES = (
    _KERAS_2_2,
    _KERAS_2_2_3,
    _KERAS_2_4,
    _KERAS_2_5,
    _KERAS_2_7,
    _KERAS_2_11,
    _KERAS_2_12,
    _TF_KERAS_2_16,
    Behaviour("keras-3.0", first_best="infinity", remembers_best=True),
    Behaviour("keras-3.7"),
    Behaviour("keras-3.11", remembers_best=True),
    Behaviour("keras-3.15"),
)
"""The Keras behaviours in release order, each named after the first release that has it."""

NEWEST = {"keras": (3, 16), "tf-keras": (2, 22)}


def get_newest_version(family: str) -> str:
    major, minor = NEWEST[family]
    return f"{major}.{minor}"


NEWEST_KERAS = f"keras-{get_newest_version('keras')}"

_LIBRARY = Behaviour(
    "",
    lacks=("baseline", "start_from_epoch"),
    negative_min_delta="signed",
    float32="never",
    min_delta_shifts="best",
    stops_on_first_epoch=True,
)

LIBRARIES = (
    replace(
        _LIBRARY,
        name="lightning",
        missing_monitor="error",
        first_best="infinity",
        float32="throughout",
        min_delta_shifts="value",
        nan="stops",
        saves="any gain",
        assumes="ModelCheckpoint watches the same metric, and you load its best_model_path",
    ),
    replace(
        _LIBRARY,
        name="ignite",
        min_patience=1,
        negative_min_delta="refused",
        missing_monitor="error",
        small_gain_moves_best=True,
        nan="improvement",
        saves="any gain",
        first_nan_stays_saved=True,
        assumes="Checkpoint(n_saved=1) scores the same metric, and you load its file",
    ),
    replace(
        _LIBRARY,
        name="skorch",
        missing_monitor="error",
        first_best="infinity",
        stops_when_improving=True,
        stops_past_patience=False,
        saves_first_epoch=False,
        assumes="load_best=True and threshold_mode='abs'",
    ),
    replace(
        _LIBRARY,
        name="transformers",
        negative_min_delta="zero",
        missing_monitor="error",
        first_best="infinity",
        min_delta_shifts="neither",
        small_gain_moves_best=True,
        first_epoch_never_counts=True,
        stops_when_improving=True,
        saves="any gain",
        saves_first_epoch=False,
        assumes="load_best_model_at_end=True, with a save at each evaluation",
    ),
    replace(
        _LIBRARY,
        name="early-stopping-pytorch",
        can_maximise=False,
        missing_monitor="error",
        nan="skipped",
        assumes="you load the checkpoint file that it writes",
    ),
)

DEFAULT = Behaviour("default", first_best="first number", missing_monitor="error")

_Release = tuple[int, ...]
_LAST_PATCH = 999
_RELEASE_NAME = re.compile(r"(keras|tf-keras)-(\d{1,3})\.(\d{1,3})(?:\.(\d{1,3})[a-z0-9.+-]*)?")


def get_behaviour(like: str | None) -> Behaviour:
    """Return the behaviour for `like`, renamed to the requested release."""
    if like is None or like == DEFAULT.name:
        return DEFAULT
    name = str(like).strip().lower().replace("_", "-")
    for library in LIBRARIES:
        if library.name == name:
            return library
    if name in NEWEST:
        name = f"{name}-{get_newest_version(name)}"
    match = _RELEASE_NAME.fullmatch(name)
    if match is None:
        raise InputError(
            f"Unknown like={like!r}. Name a release, such as keras-2.10 or tf-keras-2.22, or one "
            f"of {', '.join(library.name for library in LIBRARIES)}."
        )
    family = match[1]
    release = (int(match[2]), int(match[3]), int(match[4] or _LAST_PATCH))
    row = _find_release(family, release)
    if release[:2] > NEWEST[family]:
        name += f" (unknown, treated as {get_newest_version(family)})"
    return replace(row, name=name)


def _find_release(family: str, release: _Release) -> Behaviour:
    if release < (2, 2):
        raise InputError(f"{family} releases before 2.2 are not covered. Try {family}-2.2.")
    if family == "keras" and (2, 16) <= release < (3, 0):
        raise InputError(
            f"There is no keras-2.{release[1]}: from 2.16, TensorFlow uses Keras 3. Give "
            f"keras.__version__, or tf-keras-2.{release[1]} for the legacy package."
        )
    if family == "tf-keras":
        if release >= (3, 0):
            raise InputError(f"There is no tf-keras 3. Use keras-{release[0]}.{release[1]}.")
        # Up to 2.3, `tf.keras` was ahead of the stand-alone package with the same number.
        release = max(release, (2, 4))
    return [row for row in RELEASES if get_first_release(row) <= release][-1]


def get_first_release(row: Behaviour) -> _Release:
    return tuple(map(int, row.name.rpartition("-")[2].split(".")))
