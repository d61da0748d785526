"""Test that printed logs and notebook outputs are either parsed exactly or rejected."""

import io
import json
import math
import random

import pytest

import parity
from tests.replays.logs.assertions import CURVE, assert_curve, read_curve
from tests.replays.logs.print_styles import STYLES

MONITOR_BY_STYLE = {
    "end of epoch with loss slash error name": "val loss mse",
    "validation loss named as squared error": "val_mse",
    "train and val without the word loss": "val",
}
KERAS_LAYOUT = "Epoch {e}/6\n9/9 [======] - 4s - loss: 1.5000 - val_loss: {v:.4f}"


def format_log(layout, values=CURVE):
    return "".join(layout.format(e=e, v=v) + "\n" for e, v in enumerate(values, 1))


@pytest.mark.parametrize("name", STYLES)
def test_parses_styles_from_public_code(name):
    values = [0.812, 0.653, 0.594, 0.611, 0.628, 0.587]
    text = "".join(STYLES[name](e, 1 / e, v).rstrip("\n") + "\n" for e, v in enumerate(values, 1))
    if name in MONITOR_BY_STYLE or name.startswith("table with one header"):
        with pytest.raises(parity.InputError, match=r"Monitor one of|spaces do not show"):
            read_curve(io.StringIO(text))
    if not name.startswith("table with one header"):
        assert_curve(io.StringIO(text), values, monitor=MONITOR_BY_STYLE.get(name, "val_loss"))


@pytest.mark.parametrize(
    "layout",
    [
        "Epoch {e} loss: tensor(1.5, device='cuda:0') val_loss: tensor({v}, device='cuda:0')",
        "Epoch {e} train loss 1.5 val loss {v} took: 31s",
        "Epoch {e}\n  Train Loss: 1.5\n  Val. Loss: {v}",
        "Epoch {e} | train | Loss: 1.5\nEpoch {e} | val | Loss: {v}",
        "[{e}/40] train_loss: 1.5 val_loss: {v}",
        "Ep {e}, Train Loss: 1.5 Vali Loss: {v}",
        "Iteration {e}00 avg_train_loss: 1.5 avg_val_loss: {v}",
        "2026-01-02 10:0{e}:07,123 INFO val loss {v} at epoch {e}",
        "Validation set: Average loss: {v}, Accuracy: 95/100 (95%)\nEpoch {e} done",
        "Epoch {e}: loss (train/val) = 1.5/{v}",
        "Epoch {e}: loss 1.5 (train), {v} (val)",
        "Epoch {e} val_acc: 0.9 loss: 1.5 val_loss: {v}",
        "val loss: {v}",
        "[BEST] Epoch {e} val loss: {v}",
        "Validation loss for epoch {e}: {v}",
        "Epoch {e} val loss (1000 samples): {v}",
        "Epoch {e} Validation loss after {e}00 steps: {v}",
        "Epoch {e} val loss: 0.99 -> {v}",
        "Epoch {e} Val Loss: 0.99 (avg: {v})",
        "[{e}/6] val loss {v} time/epoch: 1{e}s",
        "Epoch {e}\nValidation: 100%|#####| 9/9 [00:01<00:00, 9.1it/s, loss=0.9{e}]\nVal Loss: {v}",
        "Epoch {e} Val Loss: {v}\nEMA Val Loss: 0.1{e}",
        "Go\n{{'loss': 1.5, 'epoch': {e}.0}}\n{{'eval_loss': {v}, 'epoch': {e}.0}}",
        "{{'eval_loss': {v}, 'epoch': {e}.0}}\nSaving the model",
        "Epoch 1/1\n9/9 [======] - 4s - loss: 1.5000 - val_loss: {v:.4f}",
        KERAS_LAYOUT + "oss: 0.55",
        KERAS_LAYOUT + " - loss: 0.5",
    ],
)
def test_parses_line_layout(layout):
    assert_curve(io.StringIO(format_log(layout)))


@pytest.mark.parametrize(
    "text",
    [
        format_log("Epoch {e} train loss, val loss: 1.5, {v}"),
        format_log("Epoch {e} Val Loss 0.99 ({v})"),
        format_log("epoch={e}-val_loss={v}.ckpt"),
        format_log("Fold {e}: val loss {v}"),
        format_log("E{e} | val loss {v}"),
        format_log("Epoch {e} val loss {v}").replace("val loss 0.5", "new best val loss 0.5"),
        "val_loss = 0\nval_loss += 1\nval_loss = 0\nval_loss = 2\n",
    ],
)
def test_ambiguous_log_is_rejected(text):
    with pytest.raises(parity.InputError):
        read_curve(io.StringIO(text))


def test_parses_decimal_commas_and_thousands_separators():
    assert_curve(io.StringIO(format_log("Epoch {e} val loss {v:,}", [1134.5, 2.5])), [1134.5, 2.5])
    assert_curve(io.StringIO(format_log("Epoch {e}; val loss: {v}").replace(".", ",")))


def test_progress_bar_residue_is_ignored():
    assert_curve(io.StringIO(format_log(KERAS_LAYOUT).replace("0.5400", "0.54007")))
    text = format_log("Epoch {e}/6\n9/9 [======] - 4s - loss: {v:.4f}   - ETA:")
    assert_curve(io.StringIO(text), monitor="loss")


def test_final_test_or_evaluation_is_excluded():
    text = format_log("Epoch {e} on the validation set\nloss: {v}")
    for monitor in ("loss", "val_loss"):
        assert_curve(io.StringIO(text + "Now on the test set\nloss: 0.7\n"), monitor=monitor)
    for suffix in (
        "val loss: 0.1",
        "Best epoch: 4, val loss: 0.48",
        "Early stopping at epoch 7, val loss: 0.48",
    ):
        assert_curve(io.StringIO(format_log("Epoch {e}, val loss: {v}") + suffix + "\n"))


@pytest.mark.parametrize(
    "layout",
    [
        "train loss: 1.5\nval loss: {v}",
        "loss: 1.5\nloss: 1.4\nval loss: {v}",
        "val loss: {v}, train loss: 1.5",
    ],
)
def test_unnumbered_value_without_preceding_training_is_excluded(layout):
    assert "Left out" not in assert_curve(io.StringIO(format_log(layout))).notes[0]
    curve = assert_curve(io.StringIO(format_log(layout) + "Training finished\nval loss: 0.1\n"))
    assert "Left out the last 1 value of val loss" in curve.notes[0]


@pytest.mark.parametrize(
    ("layout", "suffix", "message"),
    [
        ("val loss: {v}", "Early stopping!\n", "again after 'Early stopping!' in line 7"),
        ("Training done\nval loss: {v}\ntrain loss: 1.5", "", "line 2 may be from before"),
    ],
)
def test_ambiguous_unnumbered_value_is_rejected(layout, suffix, message):
    assert_curve(io.StringIO(format_log(layout) + suffix))
    with pytest.raises(parity.InputError, match=message):
        read_curve(io.StringIO(format_log(layout) + suffix + "val loss: 0.1\n"))


@pytest.mark.parametrize("heading", ["Epoch {e}\n", ""])
def test_unqualified_loss_is_assigned_to_the_phase_without_a_loss(heading):
    def open_log(layout):
        return io.StringIO(format_log(heading + layout))

    assert_curve(open_log("Train Acc: 0.7 | Loss: 1.5\nVal Acc: 0.6 | Loss: {v}"))
    assert_curve(open_log("Validation: Acc: 0.6 | Loss: {v}"))
    assert_curve(open_log("Val Acc: 0.6 | Loss: 1.5\nVal Loss: {v}"))
    assert_curve(open_log("Val Acc: 0.6 | Loss: {v}\nVal Loss: 1.5"), monitor="loss")
    assert_curve(open_log("Val Acc: 0.6 | Loss: {v}"), monitor="loss")
    for batches in ("", "Loss: 1.5\nLoss: 1.4\n"):
        with pytest.raises(parity.InputError, match="is the val loss or the training loss"):
            read_curve(open_log(batches + "Val Acc: 0.6 | Loss: {v}"))


def test_repeated_epoch_starts_a_run_or_replaces_the_value():
    lines = format_log("Epoch {e}, val loss: {v}").splitlines(keepends=True)
    assert_curve(io.StringIO("Epoch 1, val loss: 0.9\n" + "".join(lines)), run=2)
    lines.insert(2, "Epoch 3, val loss: 0.9\n")
    assert "The last is used" in assert_curve(io.StringIO("".join(lines))).notes[0]


def test_parses_log_printed_every_tenth_epoch():
    values = [item for value in CURVE for item in [*[None] * 9, value]]
    assert_curve(io.StringIO(format_log("Epoch {e}0, val loss: {v}")), values)


@pytest.mark.parametrize(
    "text",
    [
        format_log("Epoch {e}, val loss: {v}") + "Epoch 7, val loss: 0.",
        format_log("Epoch {e}, val loss: {v}") + "Epoch 7, val loss: 0",
        format_log("Epoch {e}, val loss: {v}") + "Epoch 7, val loss:",
        "epoch,val_loss\n" + format_log("{e},{v}") + "7,0.",
        "epoch,loss,val_loss\n" + format_log("{e},1.5,{v}") + "7,1.",
        format_log("{v}") + "0.",
        format_log(KERAS_LAYOUT) + "Epoch 7/9\n9/9 [======] - 4s - loss: 1.5000 - val_loss: 0.",
        format_log('{{"epoch": {e}, "val_loss": {v}}}') + '{"epoch": 7, "val_loss": 0.',
    ],
)
def test_truncated_last_record_is_excluded(text):
    values = read_curve(io.StringIO(text)).values
    assert values[:6] == CURVE
    assert values[6:] in ([], [None])


def test_a_resumed_table_that_repeats_its_header_is_one_run():
    rows = [f"{epoch},{value}\n" for epoch, value in enumerate(CURVE)]
    header = "epoch,eval_loss\n"
    assert_curve(io.StringIO("".join([header, *rows[:2], header.upper(), *rows[2:]])))


def test_text_after_a_table_is_skipped():
    assert_curve(
        io.StringIO("epoch  loss  valid_loss\n" + format_log("{e}  1  {v}") + "~~~~\ndone\n")
    )


def test_reads_notebook_outputs():
    def build_notebook(*outputs):
        other = {"outputs": [{"text": ["(60000, 28)\n", "0.5 0.4 0.3\n"]}]}
        cells = [{"cell_type": "markdown"}, other, *({"outputs": [output]} for output in outputs)]
        return io.StringIO(json.dumps({"cells": cells}))

    stream = {"text": format_log(KERAS_LAYOUT).splitlines(keepends=True)}
    rows = format_log("<tr><td>{e}</td><td>No log</td><td>{v}</td></tr>")
    header = "<tr><th>Epoch</th><th>Training Loss</th><th>Validation Loss</th></tr>"
    table = {"data": {"text/html": [f"<div><table>{header}", rows, "</table></div>"]}}
    assert_curve(build_notebook(stream))
    assert_curve(build_notebook(table))
    with pytest.raises(parity.InputError, match=r"1: cell 3, 6 values.*\n  2: cell 4"):
        read_curve(build_notebook(stream, table))


def test_reads_mlflow_directories(tmp_path):
    for run, offset in (("a1", 0), ("b2", 1)):
        (tmp_path / run / "metrics/val").mkdir(parents=True)
        lines = (
            f"{1_700_000_000_000 + n} {v + offset} {n * offset}\n" for n, v in enumerate(CURVE)
        )
        (tmp_path / run / "metrics/val/loss").write_text("".join(lines))
        (tmp_path / run / "metrics/lr").write_text("1700000000003 0.1 0\r\n\r\n")
    for path in ("a1", "a1/metrics", "a1/metrics/val/loss"):
        assert_curve(tmp_path / path)
    assert_curve(tmp_path, [value + 1 for value in CURVE], run=2)


def write_mlflow(directory, calls):
    """Write MLflow metric files for `calls`, the (name, value, step) of each `log_metric`."""
    (directory / "metrics").mkdir()
    for time, (name, value, step) in enumerate(calls, 1_700_000_000_000):
        with (directory / "metrics" / name).open("a") as file:
            file.write(f"{time} {value} {step}\n")


@pytest.mark.parametrize("has_steps", [True, False])
@pytest.mark.parametrize("batches", [1, 3])
def test_final_evaluation_in_mlflow_is_excluded(tmp_path, batches, has_steps):
    calls = []
    for epoch, value in enumerate(CURVE):
        calls += [("train_loss", 1.5, batches * epoch + batch) for batch in range(batches)]
        calls.append(("val_loss", value, epoch))
    calls.append(("val_loss", 0.1, len(CURVE)))
    write_mlflow(tmp_path, [(*metric, step if has_steps else 0) for *metric, step in calls])
    assert "Left out the last 1 value of val_loss" in assert_curve(tmp_path).notes[-1]


def test_epoch_is_kept_if_training_loss_is_logged_less_often(tmp_path):
    calls = [("loss", 1.5, step) for step in range(1, 300, 60)]
    calls += [("val_loss", value, 50 * epoch) for epoch, value in enumerate(CURVE, 1)]
    write_mlflow(tmp_path, sorted(calls, key=lambda call: call[2]))
    assert_curve(tmp_path)


HEADINGS = ["Epoch {e}", "Epoch [{e}/99]", "epoch={e}", "Ep {e}", "EPOCH: {e:03d}", "[{e}/99]", ""]
PHASES = [("train", "val"), ("Training", "Validation"), ("Train", "Valid."), ("", "eval")]
NAMES = ["{} loss", "{}_loss", "{} Loss", "loss ({})", "{}/loss", "avg {} loss", "{}: loss"]
NUMBERS = ["{}", "{:.4f}", "{:.5e}", "tensor({:.4f})", "np.float64({})", "{:9.4f}"]
NOISE = [
    "Saving the model to runs/exp3/best.pt", "lr: 0.001", "-" * 20, "", "Validating...",
    "Validation loss decreased (0.912 --> 0.811). Saving", "EarlyStopping counter: 2 out of 5",
    "best val loss: 0.123", "100%|##########| 50/50 [00:03<00:00, 15.2it/s]",
    "  batch 10/50 loss: 0.777", "UserWarning: step 3 is deprecated since 2.1", "took 31.5s",
]  # fmt: skip


def generate_random_log(rng):
    values = [round(rng.uniform(-0.5, 3), 4) for _ in range(rng.randint(3, 9))]
    values[rng.randrange(len(values))] = rng.choice([values[0], math.nan])
    heading, phases, name, number = map(rng.choice, (HEADINGS, PHASES, NAMES, NUMBERS))
    equals = rng.choice([": ", "=", " ", " = ", " is "])
    separator = rng.choice([", ", " | ", " ", "\n", " - ", "\t", "; "])
    prefix = rng.choice(["", "", "2026-01-02 10:11:12,345 - INFO - ", "[10:11:12] "])
    order = rng.sample(range(3), 3)
    lines = []
    for epoch, value in enumerate(values, 1):
        parts = [
            name.format(phases[0]).strip("_/ ") + equals + number.format(rng.random()),
            name.format(phases[1]) + equals + number.format(value),
            f"{phases[1]}_acc{equals}{rng.random():.1%}",
        ]
        line = separator.join([heading.format(e=epoch), *(parts[n] for n in order)])
        lines += [prefix + part for part in line.split("\n")]
        lines += rng.sample(NOISE, rng.randint(0, 3))
    return values, "\n".join(lines) + "\n"


def test_random_log_is_parsed_exactly_or_rejected():
    rng = random.Random(0)
    parsed_count = 0
    for _ in range(1000):
        values, text = generate_random_log(rng)
        try:
            actual = read_curve(io.StringIO(text)).values
        except parity.InputError:
            continue
        assert list(map(repr, actual)) == list(map(repr, values)), text
        parsed_count += 1
    assert parsed_count > 900
