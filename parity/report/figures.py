"""Dataclasses that hold the data of each figure type."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from parity.core.errors import InputError
from parity.core.files import FilePath
from parity.stopping.outcome import Outcome
from parity.stopping.settings import Settings


@dataclass(frozen=True)
class Curves:
    """A plot of monitored values by epoch, marking each outcome, baseline and patience window.

    The relative error of two curves is also plotted, on a log scale. The keys of `curves` and
    `outcomes` are legend labels.
    """

    title: str
    settings: Settings
    curves: Mapping[str, Sequence[float | None]]
    outcomes: Mapping[str, Outcome]


@dataclass(frozen=True)
class StopCell:
    settings: Settings
    stop_epoch: int
    agreed: bool = True


@dataclass(frozen=True)
class StopMap:
    """A heat map of stop epochs by `patience` and `min_delta`, with disagreements marked."""

    title: str
    cells: Sequence[StopCell]


@dataclass(frozen=True)
class StepErrors:
    """A log-scale plot of relative errors by step. The keys of `errors` are legend labels."""

    title: str
    errors: Mapping[str, Sequence[float]]


@dataclass(frozen=True)
class SeedCurves:
    """A plot of `monitor` by epoch in several runs, above a plot of their stop epochs.

    The keys of `curves` are legend labels. The length of a curve is its stop epoch.
    """

    title: str
    monitor: str
    curves: Mapping[str, Sequence[Sequence[float | None]]]


Figure = Curves | StopMap | StepErrors | SeedCurves


def get_plot_format(path: FilePath) -> str:
    suffix = Path(path).suffix.lower()
    if suffix not in (".png", ".svg"):
        raise InputError(f"Plot path {path} has the suffix {suffix!r}, expected .png or .svg.")
    return suffix[1:]
