"""Parse logs written by Keras, pandas, TensorBoard, Lightning and transformers."""

import json
import math

import keras
import pandas as pd
import pytest
import torch.utils.tensorboard
from lightning import Trainer
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

import parity
from tests.helpers import trainers
from tests.replays.logs.assertions import CURVE, assert_curve, read_curve

pytestmark = pytest.mark.third_party_warnings
SPARSE = [None, CURVE[1], None, CURVE[3], None, CURVE[5]]


@pytest.mark.parametrize("separator", [",", ";", "\t", " ", "#"])
def test_reads_csv_logger(library, fit, tmp_path, separator):
    fit(library, [library.callbacks.CSVLogger(str(tmp_path / "log"), separator)])
    curve = assert_curve(tmp_path / "log")
    assert curve.get_logs(2, ["loss"]) == {"loss": pytest.approx(1.51)}


def test_reads_csv_logger_with_appended_runs_nan_and_validation_freq(library, fit, tmp_path):
    runs = [([0.7], {}), ([0.5, 0.4, math.nan], {}), (CURVE, {"validation_freq": 2})]
    for values, options in runs:
        fit(
            library,
            [library.callbacks.CSVLogger(str(tmp_path / "log"), append=True)],
            values,
            **options,
        )
    with pytest.raises(parity.InputError, match=r"3 runs. Choose with --run N.*\n  1: 1 value"):
        read_curve(tmp_path / "log")
    for number, values in enumerate([[0.7], [0.5, 0.4, math.nan], SPARSE], 1):
        assert_curve(tmp_path / "log", values, run=number)


@pytest.mark.parametrize("verbose", [1, 2])
def test_reads_console_output(library, fit, tmp_path, capsys, verbose):
    print_callback = library.callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, _: print(
            f"\nEpoch {epoch + 1}: val_loss did not improve from 0.12345"
        )
    )
    model, _ = fit(library, [print_callback], verbose=verbose)
    model.evaluate(*[keras.ops.ones((3, 1))] * 2, batch_size=1, verbose=verbose)
    fit(library, values=[2e-4, 123.4, math.nan], verbose=verbose)
    text = capsys.readouterr().out
    for variant in (text, "".join(f"    {line}\r\n" for line in text.split("\n"))):
        (tmp_path / "log").write_bytes(variant.encode())
        curve = assert_curve(tmp_path / "log", run=1)
        assert curve.get_logs(6, ["loss"]) == {"loss": 1.4925}
        assert_curve(tmp_path / "log", [2e-4, 123.4, math.nan], run=2)


def test_reads_history_in_every_layout(fit, tmp_path):
    values = [*CURVE, math.nan, *CURVE]  # Past ten epochs, JSON's keys no longer sort as numbers.
    _, history = fit(keras, values=values)
    frame, path = pd.DataFrame(history.history), tmp_path / "log"
    for source in (
        history,
        history.history,
        frame,
        frame["val_loss"],
        frame["val_loss"].to_numpy(),
    ):
        assert_curve(source, values)
    texts = [
        frame.to_json(orient=orient) for orient in ("columns", "index", "records", "split", "table")
    ]
    texts += [
        frame.to_json(orient="records", lines=True),
        json.dumps(history.history),
        frame.to_csv(),
    ]
    for text in texts:
        path.write_text(text)
        assert_curve(path, values)


def test_reads_history_with_validation_freq(fit):
    assert_curve(fit(keras, validation_freq=2)[1], SPARSE)


def test_reads_keras_tensorboard_events(library, fit, tmp_path):
    fit(library, [library.callbacks.TensorBoard(str(tmp_path / "a"))])
    assert assert_curve(tmp_path).get_logs(1, ["loss"]) == {"loss": pytest.approx(1.59)}
    [file] = (tmp_path / "a" / "validation").iterdir()
    assert_curve(file)
    with pytest.raises(parity.InputError, match="has no 'val_loss'"):
        read_curve(tmp_path / "a" / "train")
    fit(library, [library.callbacks.TensorBoard(str(tmp_path / "b"))], [3, 2])
    assert_curve(tmp_path, [3, 2], run=2)

    content = file.read_bytes()
    file.write_bytes(content + content[:30])  # The partial record of a killed process.
    assert_curve(file)
    for corrupted in (content[:-9] + b"\xff" + content[-8:], content + b"\xff" * 20):
        file.write_bytes(corrupted)
        with pytest.raises(parity.InputError, match="event file is corrupt"):
            read_curve(file)


def test_reads_summary_writer_with_mixed_steps_and_epochs(tmp_path):
    with torch.utils.tensorboard.SummaryWriter(tmp_path) as writer:
        for epoch, value in enumerate(CURVE):
            for step in range(3):
                writer.add_scalar("Loss/train", epoch + step / 4, 3 * epoch + step)
            writer.add_scalar("Loss/valid", value, epoch)
            writer.add_histogram("weights", torch.ones(3), epoch)
    assert assert_curve(tmp_path).get_logs(3, ["Loss/train"]) == {"Loss/train": 2.5}


class LoggingCounter(trainers.LightningCounter):
    def training_step(self, batch, index):
        self.log("train_loss", 1.0 + self.current_epoch, on_step=True, on_epoch=True, batch_size=1)
        return super().training_step(batch, index)


@pytest.mark.parametrize("batches", [1, 3])
@pytest.mark.parametrize("logger_class", [CSVLogger, TensorBoardLogger])
def test_lightning_validation_after_fit_is_excluded(logger_class, batches, tmp_path):
    model, loader = (
        LoggingCounter([value for value in CURVE for _ in range(batches)]),
        torch.utils.data.DataLoader,
    )
    trainer = Trainer(
        max_epochs=6,
        logger=logger_class(tmp_path),
        log_every_n_steps=2,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(model, loader(torch.zeros(batches)), loader(torch.zeros(1)))
    for _ in range(2):
        trainer.validate(model, loader(torch.zeros(1)))
    curve = assert_curve(next(tmp_path.rglob("metrics.csv"), tmp_path))
    assert curve.get_logs(2, ["train_loss_epoch"]) == {"train_loss_epoch": 2.0}
    assert "Left out 2 validations" in curve.notes[0]
    for file in tmp_path.rglob("metrics.csv"):
        assert_curve(pd.read_csv(file))


def test_transformers_evaluations_outside_training_are_excluded(tmp_path):
    trainer = trainers.build_transformers_trainer(
        trainers.Counter(), CURVE, [], tmp_path, logging_steps=1, eval_on_start=True
    )
    trainer.train()
    trainer.evaluate()
    trainer.save_state()
    assert assert_curve(tmp_path / "trainer_state.json", monitor="val_score").column == "eval_score"
    assert read_curve(tmp_path / "trainer_state.json").column == "eval_loss"
    for source in (trainer.state.log_history, pd.DataFrame(trainer.state.log_history)):
        assert_curve(source, monitor="val_score")


def test_transformers_evaluation_at_last_step_is_kept(tmp_path):
    steps = {"eval_strategy": "steps", "eval_steps": 2, "max_steps": 5}
    trainer = trainers.build_transformers_trainer(trainers.Counter(), CURVE, [], tmp_path, **steps)
    trainer.train()
    values = read_curve(trainer.state.log_history, monitor="val_score").values
    assert values == [None, CURVE[1], None, CURVE[3], CURVE[4]]


@pytest.mark.parametrize(
    "destinations",
    [
        ["train:epoch_loss", "validation:epoch_loss"],
        ["train:loss", "val:loss"],
        ["Loss_train:Loss", "Loss_val:Loss"],
        [".:epoch_loss", ".:val_loss"],
    ],
    ids=["as Keras 2.4", "two writers", "as add_scalars", "one writer"],
)
def test_separates_training_and_validation_loss_in_tensorboard(destinations, tmp_path):
    training = [value + 1 for value in CURVE]
    for number, (destination, values) in enumerate(
        zip(destinations, (training, CURVE), strict=True)
    ):
        directory, tag = destination.split(":")
        options = {"log_dir": tmp_path / directory, "filename_suffix": str(number)}
        with torch.utils.tensorboard.SummaryWriter(**options) as writer:
            for epoch, value in enumerate(values):
                writer.add_scalar(tag, value, epoch)
    assert_curve(tmp_path)
    assert_curve(tmp_path, training, monitor="loss")
