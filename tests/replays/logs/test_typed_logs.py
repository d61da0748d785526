"""Parse text and spreadsheet exports, and reject files that are not logs."""

import gzip
import io
import json
import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

import parity
from parity.replays.logs import log_table, sources
from tests.replays.logs.assertions import CURVE, assert_curve, read_curve

ROWS = [
    ["epoch", "loss", "val_loss"],
    *([str(epoch), f"{value + 1:.4f}", str(value)] for epoch, value in enumerate(CURVE)),
]


def format_table(rows=ROWS, separator=",", end="\n"):
    return end.join(separator.join(row) for row in rows) + end


@given(
    separator=st.sampled_from([",", ";", "\t", ", ", " | ", "   "]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    end=st.sampled_from(["\n", "\r\n", "\r", "\r\r\n", "\n\n"]),
    title=st.sampled_from(["", "Résultats, essai 3", "sep=;", "# run of 2026-01-02"]),
    decimal_comma=st.booleans(),
    quoted=st.booleans(),
    upper=st.booleans(),
    first_epoch=st.sampled_from([0, 1]),
)
def test_reads_table_with_any_separator_and_encoding(
    separator, encoding, end, title, decimal_comma, quoted, upper, first_epoch
):
    rows = [[name.upper() if upper else name for name in ROWS[0]]]
    rows += [[str(int(row[0]) + first_epoch), *row[1:]] for row in ROWS[1:]]
    if decimal_comma:
        rows = [[cell.replace(".", ",") for cell in row] for row in rows]
    if quoted or (decimal_comma and "," in separator):
        rows = [[f'"{cell}"' for cell in row] for row in rows]
    text = (title + end * 2 if title else "") + format_table(rows, separator, end)
    assert_curve(io.BytesIO(text.encode(encoding)))


@pytest.mark.parametrize(
    "text",
    [
        "0.59 0.51 0.54 0.48 0.495 0.4925",
        "[0.59, 0.51, 0.54,\n 0.48, 0.495, 0.4925]",
        "0.59,0.51,0.54,0.48,0.495,0.4925",
        "0,59; 0,51; 0,54; 0,48; 0,495; 0,4925",
        "0,59\n0,51\n\n0,54\n0,48\n0,495\n0,4925\n",
        "val_loss\n0,59\n0,51\n0,54\n0,48\n0,495\n0,4925\n",
        "My curve\n\n0.59\n0.51\n0.54\n0.48\n0.495\n0.4925",
        "".join(f"{epoch},{value}\n" for epoch, value in enumerate(CURVE, 1)),
        "Wall time,Step,Value\n"
        + "".join(f"17e8,{50 * n},{value}\n" for n, value in enumerate(CURVE)),
        str({"loss": [float("nan")] * 6, "val_loss": CURVE}),
        f"```json\n// the first run\n{json.dumps({'val_loss': CURVE})}\n```",
        "".join(f"Epoch {n}/5 - loss: 1.5 - val_loss: {v}\n" for n, v in enumerate(CURVE)),
        "".join(f"Epoch [{n}/6], Train Loss: 1.5, Val Loss: {v}\n" for n, v in enumerate(CURVE, 1)),
        "".join(f"epoch={n} best_val_loss=0.1 val_loss={v}\n" for n, v in enumerate(CURVE)),
        "".join(
            f"Epoch {n}/6\ntrain Loss: 1 Acc: 0.5\nval Loss: {v} Acc: 0.4\n"
            for n, v in enumerate(CURVE, 1)
        ),
        "epoch  valid_loss\n"
        + "".join(
            f"{n}  \x1b[32m{v}\x1b[0m\nBetter model found at epoch {n} with value: {v}.\n"
            for n, v in enumerate(CURVE)
        ),
        "Epoch   Train Loss   Val Loss\n"
        + "".join(f"{n}   1.5   {v}\n" for n, v in enumerate(CURVE)),
        str(pd.DataFrame({"loss": 1.0, "val_loss": CURVE})),
        repr(np.array(CURVE)),
        str({"val_loss": list(np.array(CURVE))}),
        json.dumps([[17e8, 10 * n, v] for n, v in enumerate(CURVE)]),
        pd.DataFrame([row for v in CURVE for row in ({"loss": 1}, {"val_loss": v})]).to_csv(),
        pytest.param(
            pd.DataFrame({"val_loss": CURVE} | {f"{n:20}m": 1 for n in range(7500)}).to_csv(),
            id="wide",
        ),
        # Ultralytics
        "      epoch,  train/loss,    val/loss,      lr/pg0\n"
        + "".join(f"{n:>11},{1:>12},{v:>12},{1e-3:>12}\n" for n, v in enumerate(CURVE, 1)),
        # fastai
        "epoch     train_loss  valid_loss  time\n"
        + "".join(f"{n}         1.000000    {v:f}    00:0{n}\n" for n, v in enumerate(CURVE)),
        "| epoch | Validation Loss |\n|---|---|\n"
        + "".join(f"| {n} | {v} |\n" for n, v in enumerate(CURVE, 1)),
        "epoch,val_loss\n" + "".join(f"{n},tensor({v})\n" for n, v in enumerate(CURVE)),
    ],
)
def test_reads_other_text_formats(text):
    assert_curve(io.StringIO(text))


def test_dataframe_index_numbers_the_epochs():
    frame = pd.DataFrame({"val_loss": CURVE})
    for convert in (lambda data: data, lambda data: io.StringIO(data.to_csv())):
        assert_curve(convert(frame.tail(2)), [None] * 4 + CURVE[4:])
        assert_curve(convert(frame.set_axis(range(1, 7))))
        assert_curve(convert(pd.concat([frame.head(2), frame])), run=2)
        with pytest.raises(parity.InputError, match="runs"):
            read_curve(convert(frame.sort_values("val_loss")))


def test_resumed_lightning_log_is_zero_based():
    text = "epoch,step,val_loss\n" + "".join(f"{n},{5 * n + 4},{CURVE[n]}\n" for n in (3, 4, 5))
    [note] = assert_curve(io.StringIO(text), [None] * 3 + CURVE[3:]).notes
    assert "taken to count from 0" in note


def test_reads_wandb_history_with_validation_freq():
    rows = [{"_step": n, "epoch/epoch": n, "epoch/loss": 1.0} for n in range(4)]
    rows[1]["epoch/val_loss"], rows[3]["epoch/val_loss"] = CURVE[:2]
    assert_curve(pd.DataFrame(rows), [None, CURVE[0], None, CURVE[1]])


def test_reads_wandb_exports():
    header = (
        '"Step","a-1 - val_loss","a-1 - val_loss__MIN","a-1 - val_loss__MAX","b-2 - val_loss"\n'
    )
    text = header + "".join(
        f'"{n}","{v}","0","9","{"" if n > 1 else n + 5}"\n' for n, v in enumerate(CURVE)
    )
    with pytest.raises(parity.InputError, match=r"1: a-1, 6 values.*\n  2: b-2, 2 values"):
        read_curve(io.StringIO(text))
    assert_curve(io.StringIO(text), run=1)
    assert_curve(io.StringIO(text), [5, 6], run=2)


def test_interleaved_folds_and_repeated_headers_are_separate_runs():
    folds = "fold,epoch,val_loss\n" + "".join(
        f"{fold},{n},{v + fold}\n" for n, v in enumerate(CURVE) for fold in (0, 1)
    )
    assert_curve(io.StringIO(folds), run=1)
    assert_curve(io.StringIO(format_table(ROWS[:3]) + format_table()), run=2)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"hello\nworld\n", "no curve"),
        (pd.Series(CURVE).to_csv(index=False).encode(), "header that pandas gives"),
        (f"{CURVE}\n{CURVE}".encode(), "several columns"),
        (b"round,val_loss\n1,0.5\n2,0.4\n1,0.6\n2,0.5\n", "contains 2 runs"),
        (
            b"".join(b"Epoch %d val_loss: 0.5\nthen, val_loss: 0.3\n" % n for n in (1, 2, 3)),
            "Epoch 1 has several values",
        ),
        (
            b"Epoch 1/2\n5/5 - 0s - loss: 0.5000 - val_loss: 0.51\n23\nEpoch 2/2\n",
            "wrapped or truncated",
        ),
        (
            b"".join(b"Epoch %d/9\n5/5 - 0s - val_loss: 0.5000\n" % n for n in (1, 2, 7)),
            "no val_loss for epoch 3",
        ),
        (
            b"Name,State,epoch,val_loss\na,finished,3,0.5\nb,crashed,9,0.4\nc,finished,12,0.6\n",
            "one row for each run",
        ),
        (format_table([ROWS[0], *ROWS[:0:-1]]).encode(), "epochs count down"),
        (b"optimizer,val_loss\nadam,0.5\nsgd,0.4\n", "does not look like a curve"),
        (format_table().replace(",0.54", "").encode(), "Line 4 has fewer cells"),
        (b"epoch  loss  val_loss\n1  0.9\n1        0.8\n2  0.7\n", "spaces do not show"),
        (b"epoch,seconds\n1,31\n2,32\n", "has no 'val_loss'"),
        (b"Epoch 1 took: 31s\nEpoch 2 took: 32s\n", "has no 'val_loss'"),
        (b"epochs: 20\nlr: 0.001\nval_loss_weight: 0.5\nloss: mse\n", "no curve"),
        (b"[train]\nepoch = 3\nval_loss = 0.5\nbatch_size = 32\n", "error"),
        (json.dumps({"cells": [{"outputs": [{"text": ["1 2 3"]}]}]}).encode(), "No cell"),
        (json.dumps({"cells": [3]}).encode(), "notebook is malformed"),
        (format_table().replace(".", ",").encode(), "save the table with semicolons"),
        (format_table().replace("0.54", "oops").encode(), "Line 4 has 'oops' for val_loss"),
        (b"epoch;val_loss\n1;1,234\n2;1,100\n", "decimals or thousands"),
        (
            b"epoch,val_loss,val/loss,eval_loss\n".replace(b"val_loss,", b"") + b"1,2,3\n",
            "could be 'val/loss' or 'eval_loss'",
        ),
        (b"epoch,loss\n1,0.5\n", "has no 'val_loss'. Monitor one of: loss"),
        (b"epoch,val_loss\n1,0.5\n99999999999,0.4\n", "needs an epoch from 0"),
        (b"1,59\n2,51\n3,54\n", "one number or an epoch and a value"),
        (b"0.5 0.4 0.3\n0.6 0.5 0.4\n", "several columns"),
        (b"0.5 0.4 0.3 0.2 0.1 oops 3", "Value 6 is 'oops'"),
        (json.dumps({"val_loss": CURVE}).encode()[:-9], "malformed or truncated"),
        (b'{"name": "a model"}', "not a training log"),
        (b"[" * 100_000, "nested"),
        (pickle.dumps({"val_loss": CURVE}), "binary file"),
        (gzip.compress(format_table().encode(), mtime=0), "binary file"),
    ],
    ids=lambda value: repr(value[:25]),
)
def test_invalid_log_is_rejected(cli, tmp_path, content, message):
    (tmp_path / "log").write_bytes(content)
    result = cli("replay", tmp_path / "log")
    assert (result.code, result.out) == (2, "")
    assert message in result.err


def test_size_limits_are_enforced(cli, tmp_path, monkeypatch):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(sources.MAX_BYTES + 1)
    assert "over the limit of 250 MB" in cli("replay", tmp_path / "huge").err
    monkeypatch.setattr(log_table, "MAX_CELLS", 10)
    with pytest.raises(parity.InputError, match="over 10 cells"):
        read_curve(io.StringIO(format_table()))


json_values = st.recursive(
    st.none() | st.floats() | st.integers() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(
                ["val_loss", "epoch", "step", "0", "data", "columns", "log_history", "history"]
            ),
            inner,
            max_size=3,
        )
    ),
)
tokens = [
    "epoch",
    "step",
    "val_loss",
    "Epoch 1/2",
    " - val_loss: 0.5000",
    "0",
    "1",
    "-1",
    "0.5",
    "1e999",
    "nan",
    "NA",
    ",",
    ";",
    " ",
    "\n",
    "\n",
    '"',
    "run",
]


@hypothesis_settings(max_examples=600)
@given(json_values.map(json.dumps) | st.lists(st.sampled_from(tokens), max_size=25).map("".join))
def test_arbitrary_text_returns_a_report_or_raises_input_error(text):
    try:
        report = parity.replay_report(io.StringIO(text), patience=1)
    except parity.InputError as error:
        assert str(error)  # noqa: PT017
    else:
        assert "epoch" in str(report)
        assert json.loads(report.to_json())["results"]
