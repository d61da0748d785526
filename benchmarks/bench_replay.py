import json
import random
import sys
import tempfile
from pathlib import Path

import parity
from benchmarks.harness import PARITY, Row, time_call, time_command

# The baseline: read the log with pandas, and pass each value to Keras's callback.
BASELINE_SCRIPT = """
import sys, keras, pandas
stopper = keras.callbacks.EarlyStopping(patience=10**9)
stopper.set_model(keras.Sequential())
for epoch, value in enumerate(pandas.read_csv(sys.argv[1])["val_loss"].tolist()):
    stopper.on_epoch_end(epoch, {"val_loss": value})
"""
FORMATS = {"csv": "CSV", "json": "History JSON", "txt": "console text", "log": "printed lines"}
METRICS = ("accuracy", "loss", "val_accuracy", "val_loss")


def write_log(directory, rows, format):
    rng, path = random.Random(rows), Path(directory, f"{rows}.{format}")
    logs = ([rng.random() + 1 / (epoch + 1) for _ in METRICS] for epoch in range(rows))
    with path.open("w") as file:
        if format == "csv":
            file.write(f"epoch,{','.join(METRICS)}\n")
            file.writelines(
                f"{epoch},{','.join(map(repr, row))}\n" for epoch, row in enumerate(logs)
            )
        elif format == "json":
            json.dump(dict(zip(METRICS, zip(*logs, strict=True), strict=True)), file)
        elif format == "log":
            for epoch, row in enumerate(logs, 1):
                pairs = (f"{name}: {value:.4f}" for name, value in zip(METRICS, row, strict=True))
                file.write(f"Epoch [{epoch}/{rows}], {', '.join(pairs)}\n")
        else:
            for epoch, row in enumerate(logs, 1):
                metrics = "".join(
                    f" - {name}: {value:.4f}" for name, value in zip(METRICS, row, strict=True)
                )
                file.write(f"Epoch {epoch}/{rows}\n9/9 - 0s - 5ms/step{metrics}\n")
    return path


def measure_rows():
    import_time = time_command(sys.executable, "-c", "import keras")
    no_stop = "--patience", "1000000000"
    with tempfile.TemporaryDirectory() as directory:
        small_log = write_log(directory, 100, "csv")
        yield Row(
            "`parity replay`, 100 epochs",
            time_command(PARITY, "replay", small_log, "--patience=5"),
            "`import keras`",
            import_time,
        )
        yield Row(
            "the same, `--like all`",
            time_command(PARITY, "replay", small_log, "--patience=5", "--like=all"),
            "`import keras`",
            import_time,
        )
        yield Row(
            "`parity translate`",
            time_command(PARITY, "translate", "--to=lightning", "--patience=5"),
            "`import keras`",
            import_time,
        )
        large_log = write_log(directory, 100_000, "csv")
        baseline_time = time_command(sys.executable, "-c", BASELINE_SCRIPT, large_log, repeats=1)
        yield Row(
            "`parity replay`, 100,000 rows, no stop",
            time_command(PARITY, "replay", large_log, *no_stop),
            "pandas and Keras's callback",
            baseline_time,
        )
        yield Row(
            "`parity.replay`, the same",
            time_call(lambda: parity.replay(large_log, patience=10**9)),
            "pandas and Keras's callback",
            baseline_time,
        )
        for format, label in FORMATS.items():
            time_100k, time_1m = (
                time_command(
                    PARITY, "replay", write_log(directory, rows, format), *no_stop, repeats=1
                )
                for rows in (10**5, 10**6)
            )
            yield Row(
                f"`parity replay`, a million rows of {label}, no stop",
                time_1m,
                "itself on a tenth",
                time_100k,
            )
