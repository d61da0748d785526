"""Benchmark `parity check` on unmodified scripts."""

import sys
from pathlib import Path

from benchmarks.harness import PARITY, Cost, Row, time_command

SMALL_PAIR_DIRECTORY = Path(__file__).parents[1] / "tests/checks/scripts/pairs/reference"
FASHION_SCRIPTS = [
    Path(__file__).parent / f"scripts/fashion_{side}.py" for side in ("keras", "torch")
]
FOLD_SCRIPTS = [Path(__file__).parent / f"scripts/folds_{side}.py" for side in ("keras", "torch")]


def measure_rows():
    import_cost = time_command(sys.executable, "-c", "import tensorflow")
    small_cost = time_command(
        PARITY,
        "check",
        SMALL_PAIR_DIRECTORY / "train_keras.py",
        SMALL_PAIR_DIRECTORY / "train_torch.py",
    )
    yield Row("a small pair, 300 epochs at most", small_cost, "`import tensorflow`", import_cost)

    one_fold, five_folds = (
        time_command(PARITY, "check", *FOLD_SCRIPTS, "--keras-args", count, "--torch-args", count)
        for count in "15"
    )
    yield Row("five folds", five_folds, "the first of them", one_fold)

    scripts_seconds = sum(
        time_command(sys.executable, script, repeats=1).seconds for script in FASHION_SCRIPTS
    )
    large_cost = time_command(PARITY, "check", *FASHION_SCRIPTS, repeats=2)
    yield Row(
        "all of Fashion-MNIST for 50 epochs",
        large_cost,
        "running the two scripts",
        Cost(scripts_seconds),
    )
