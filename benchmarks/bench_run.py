"""Benchmarks of `parity run`, `record` and `verify`."""

import sys
import tempfile
from pathlib import Path

import parity
from benchmarks.harness import PARITY, Cost, Row, time_call, time_command
from benchmarks.scripts.fashion_data import DATA_DIRECTORY

GRID = {
    "patience": range(1, 26),
    "min_delta": [0, *(10 ** (-power / 2) for power in range(4, 13))],
    "restore_best_weights": [False, True],
    "start_from_epoch": [0, 20],
}
SAMPLE_SIZE = 8


def train_separately(settings):
    """Run the baseline for one `settings`: a Keras `fit` on arrays, then a torch loop."""
    import keras

    from torch_side._checks.trainer import Trainer

    problem = parity.built_in("quadratic")
    dense = keras.layers.Dense
    model = keras.Sequential([keras.Input((1,)), dense(32, "relu"), dense(32, "relu"), dense(1)])
    model.set_weights(problem.initial_weights)
    model.compile(keras.optimizers.Adam(0.01), "mse")
    stopper = keras.callbacks.EarlyStopping(**settings.as_dict())
    model.fit(
        *problem.train,
        validation_data=problem.validation,
        epochs=300,
        callbacks=[stopper],
        verbose=0,
    )
    Trainer(problem, "float32", "keras").train_directly(settings)


def measure_rows():
    tf_import = time_command(sys.executable, "-c", "import tensorflow")
    run_cost = time_command(PARITY, "run", repeats=2)
    yield Row("`parity run`, the default grids", run_cost, "`import tensorflow`", tf_import)

    patience_flags = "--patience=1,3,5,10", "--restore-best-weights"
    fashion = time_command(
        PARITY, "run", "fashion-mnist", "--data-dir", DATA_DIRECTORY, *patience_flags, repeats=1
    )
    yield Row(
        "`parity run`, Fashion-MNIST at four patiences", fashion, "`import tensorflow`", tf_import
    )

    with tempfile.TemporaryDirectory() as directory:
        file = Path(directory, "keras.json")
        yield Row(
            "`parity record`",
            time_command(PARITY, "record", "--out", file, repeats=1),
            "`parity run`",
            run_cost,
        )
        yield Row("`parity verify`", time_command(PARITY, "verify", file), "`parity run`", run_cost)
        yield Row(
            "`parity verify --html`",
            time_command(PARITY, "verify", file, "--html", Path(directory, "page.html"), repeats=1),
            "`parity run`",
            run_cost,
        )

    settings = parity.grid(**GRID)
    parity.run("quadratic", patience=0)  # Warm up, to exclude imports from both timings.
    sample = settings[60 :: len(settings) // SAMPLE_SIZE]
    unit_seconds = time_call(
        lambda: [train_separately(case) for case in sample], repeats=1
    ).seconds / len(sample)
    baseline = f"a `fit` and a loop for each; {len(sample)} timed"
    for name, grid in (
        ("1,000", settings),
        ("10,000", parity.grid(**GRID, baseline=[None, *(n / 100 for n in range(3, 12))])),
    ):
        cost = time_call(lambda grid=grid: parity.run("quadratic", settings=grid), repeats=1)
        yield Row(
            f"`parity.run`, {name} settings on quadratic",
            cost,
            baseline,
            Cost(unit_seconds * len(grid)),
        )
    flags = [
        f"--{name.replace('_', '-')}={','.join(map(str, GRID[name]))}"
        for name in ("patience", "min_delta")
    ]
    cost = time_command(
        PARITY,
        "run",
        "quadratic",
        *flags,
        "--start-from-epoch=0,5,10,20",
        "--restore-best-weights",
        repeats=1,
    )
    yield Row(
        "`parity run`, 1,000 settings on quadratic", cost, baseline, Cost(unit_seconds * 1000)
    )
