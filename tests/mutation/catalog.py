"""The correct pairs in `pairs/`, and the values that inserted code may compare against."""

import ast
import hashlib
import shutil
from dataclasses import dataclass
from pathlib import Path

PAIRS_DIRECTORY = Path(__file__).with_name("pairs")
SAMPLES_PATH = PAIRS_DIRECTORY / "samples.py"
SIDES = ("keras", "torch")


@dataclass(frozen=True)
class Pair:
    """A Keras script and its port. The ranges approximate the values of their unmutated runs."""

    name: str
    loss_range: tuple[float, float]
    gradient_norm_range: tuple[float, float]
    metric_range: tuple[float, float]
    metric: str = "val_loss"
    wait: str | None = "wait"
    """The port's expression for the wait counter, or `None` if the counter is private."""
    best: str | None = "best_loss"
    """The port's expression for the best metric so far, or `None` if it is private."""

    def read_source(self, side):
        """Return the script of `side`, formatted by `ast.unparse` as its mutants are."""
        path = PAIRS_DIRECTORY / self.name / f"train_{side}.py"
        return ast.unparse(ast.parse(path.read_text())) + "\n"


PAIRS = (
    Pair("sgd_classifier", (0.5, 1.1), (0.2, 0.7), (0.75, 1.1)),
    Pair("plateau_regression", (0.3, 2.0), (0.5, 3.0), (0.8, 1.5), wait=None, best=None),
    Pair(
        "checkpoint_accuracy",
        (0.6, 1.1),
        (0.2, 0.9),
        (0.3, 0.6),
        metric="val_accuracy",
        wait="stopper.counter",
        best="stopper.best_score",
    ),
    Pair("weighted_dropout", (0.4, 1.2), (0.3, 1.5), (0.2, 0.5)),
)


@dataclass(frozen=True)
class Mutant:
    """`pair` with the script of `side` replaced by `source`."""

    pair: Pair
    side: str
    operator: str
    source: str

    def read_source(self, side):
        return self.source if side == self.side else self.pair.read_source(side)

    def compute_digest(self):
        """Return a hash of `side` and of the content of all files that the mutant runs."""
        texts = [self.side, SAMPLES_PATH.read_text(), *map(self.read_source, SIDES)]
        return hashlib.sha256("\0".join(texts).encode()).hexdigest()[:16]

    def write_scripts(self, directory):
        """Write both scripts and their data set to `directory`. Return the paths by side."""
        shutil.copy(SAMPLES_PATH, directory)
        paths = {side: Path(directory, f"train_{side}.py") for side in SIDES}
        for side, path in paths.items():
            path.write_text(self.read_source(side))
        return paths


def create_baseline(pair, side):
    """Return the `Mutant` that leaves the script of `side` in `pair` unchanged."""
    return Mutant(pair, side, "baseline", pair.read_source(side))
