"""The `KerasEarlyStopping` callbacks in the Lightning and transformers Trainers."""

import time
from datetime import timedelta

import lightning
import pytest
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint, WeightAveraging

import parity
import torch_side.lightning
import torch_side.transformers
from tests.helpers import trainers

pytestmark = pytest.mark.third_party_warnings

# Both libraries' own checkpoints would keep epoch 5, and neither has a baseline.
VALUES = [1.0, 0.9375, 0.75, 0.875, 0.6875, 0.75, 0.25, 0.25]
SETTINGS = {"patience": 3, "min_delta": 0.125, "baseline": 0.9, "restore_best_weights": True}


@pytest.mark.parametrize("values", [VALUES, VALUES[:4]], ids=["stop", "limit"])
def test_lightning_outcome_matches_replay(values, tmp_path):
    model, callback = (
        trainers.LightningCounter(values),
        torch_side.lightning.KerasEarlyStopping(**SETTINGS),
    )
    stop = trainers.fit_lightning(model, [callback], tmp_path)
    assert callback.outcome == parity.replay(values, **SETTINGS)
    assert (stop, model.counter.get_epoch()) == (min(6, len(values)), 3)


@pytest.mark.parametrize("epochs", [7, 8])
def test_lightning_supports_check_val_every_n_epoch(epochs, tmp_path):
    values = [9, 2.0, 9, 1.0, 9, 1.5, 9, 1.5]
    model, callback = (
        trainers.LightningCounter(values),
        torch_side.lightning.KerasEarlyStopping(patience=2, restore_best_weights=True),
    )
    trainers.fit_lightning(model, [callback], tmp_path, epochs, check_val_every_n_epoch=2)
    assert (callback.outcome.decision, model.counter.get_epoch()) == (
        (epochs, epochs == 8, 4, 4),
        4,
    )


def test_lightning_accepts_monitor_missing_from_first_validation(tmp_path):
    class EverySecond(trainers.LightningCounter):
        def validation_step(self, batch, index):
            if self.counter.get_epoch() % 2 == 0:
                super().validation_step(batch, index)

    model = EverySecond([9, 1.0, 9, 2.0])
    callback = torch_side.lightning.KerasEarlyStopping(restore_best_weights=True, validation_freq=2)
    trainers.fit_lightning(model, [callback], tmp_path)
    assert (callback.outcome.kept_epoch, model.counter.get_epoch()) == (2, 2)


def test_lightning_supports_validation_within_an_epoch(tmp_path):
    model, callback = (
        trainers.LightningCounter(VALUES),
        torch_side.lightning.KerasEarlyStopping(**SETTINGS),
    )
    assert (
        trainers.fit_lightning(model, [callback], tmp_path, 2, batches=4, val_check_interval=1) == 6
    )
    assert (callback.outcome.decision, model.counter.get_epoch()) == ((6, True, 3, 3), 3)


@pytest.fixture
def timed_model(monkeypatch):
    """A model whose steps take one simulated second each. Its metric changes every third step."""
    model = trainers.LightningCounter([value for value in VALUES for _ in range(3)])
    monkeypatch.setattr(time, "monotonic", lambda: float(model.counter.get_epoch()))
    return model


@pytest.mark.parametrize("interval", [timedelta(seconds=3), "00:00:00:03", {"seconds": 3}], ids=str)
@pytest.mark.parametrize("batch_count", [1, 2, 7])
def test_lightning_supports_a_time_interval(timed_model, interval, batch_count, tmp_path):
    callback = torch_side.lightning.KerasEarlyStopping(**SETTINGS)
    step_count = trainers.fit_lightning(
        timed_model, [callback], tmp_path, batches=batch_count, val_check_interval=interval
    )
    assert callback.outcome == parity.replay(VALUES, **SETTINGS)
    assert (step_count, timed_model.counter.get_epoch()) == (18, 9)


def test_lightning_restores_nothing_if_time_interval_exceeds_training(timed_model, tmp_path):
    callback = torch_side.lightning.KerasEarlyStopping(**SETTINGS)
    trainers.fit_lightning(timed_model, [callback], tmp_path, 4, val_check_interval={"days": 1})
    assert (callback.outcome.kept_epoch, timed_model.counter.get_epoch()) == (None, 4)


@pytest.mark.parametrize("batch_count", [1, 2, 7])
@pytest.mark.parametrize("step", [9, 18])  # At the best validation, and at the last.
@pytest.mark.parametrize("every_n_train_steps", [9, None], ids=["before", "after"])
def test_lightning_resumes_at_a_timed_validation(
    timed_model, batch_count, step, every_n_train_steps, tmp_path
):
    options = {"batches": batch_count, "val_check_interval": {"seconds": 3}}
    checkpoint = ModelCheckpoint(
        tmp_path, "{step}", every_n_train_steps=every_n_train_steps, save_top_k=-1
    )
    callback = torch_side.lightning.KerasEarlyStopping(**SETTINGS)
    trainers.fit_lightning(timed_model, [callback, checkpoint], tmp_path, **options)
    path = tmp_path / f"step={step}.ckpt"
    step_count = trainers.fit_lightning(
        timed_model, [callback], tmp_path, ckpt_path=path, **options
    )
    assert callback.outcome == parity.replay(VALUES, **SETTINGS)
    assert (step_count, timed_model.counter.get_epoch()) == (18, 9)


@pytest.mark.parametrize("interrupted_after", [4, 6])
@pytest.mark.parametrize("at_epoch_end", [None, False])
def test_lightning_resumes(interrupted_after, at_epoch_end, tmp_path):
    checkpoint = ModelCheckpoint(tmp_path, save_on_train_epoch_end=at_epoch_end)
    trainers.fit_lightning(
        trainers.LightningCounter(VALUES),
        [torch_side.lightning.KerasEarlyStopping(**SETTINGS), checkpoint],
        tmp_path,
        interrupted_after,
    )
    model, callback = (
        trainers.LightningCounter(VALUES),
        torch_side.lightning.KerasEarlyStopping(**SETTINGS),
    )
    assert (
        trainers.fit_lightning(model, [callback], tmp_path, ckpt_path=checkpoint.best_model_path)
        == 6
    )
    assert (callback.outcome.decision, model.counter.get_epoch()) == ((6, True, 3, 3), 3)


@pytest.mark.parametrize("options", [{}, {"batches": 4, "val_check_interval": 1}], ids=str)
def test_lightning_resumes_with_the_validation_that_was_due(options, tmp_path):
    checkpoint = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=3, save_top_k=-1)
    callback = torch_side.lightning.KerasEarlyStopping(**SETTINGS)
    model = trainers.LightningCounter(VALUES)
    trainers.fit_lightning(model, [callback, checkpoint], tmp_path, **options)
    for step in (3, 6):  # Just before the best validation, and just before the last.
        model = trainers.LightningCounter(VALUES)
        path = tmp_path / f"step={step}.ckpt"
        assert trainers.fit_lightning(model, [callback], tmp_path, ckpt_path=path, **options) == 6
        assert (callback.outcome.decision, model.counter.get_epoch()) == ((6, True, 3, 3), 3)


def test_lightning_resumes_with_all_of_an_interrupted_validation(tmp_path):
    class Interrupted(trainers.LightningCounter):
        def validation_step(self, batch, index):
            if self.counter.get_epoch() == 3 and batch == 1 and not self.trainer.ckpt_path:
                raise ConnectionError
            self.log("val_loss", VALUES[self.counter.get_epoch() - 1] + batch.item(), batch_size=1)

    def fit(ckpt_path=None):
        callback = torch_side.lightning.KerasEarlyStopping(patience=1)
        callbacks = [callback, OnExceptionCheckpoint(tmp_path, "last")]
        trainer = lightning.Trainer(callbacks=callbacks, default_root_dir=tmp_path, logger=False)
        loaders = map(torch.utils.data.DataLoader, (torch.zeros(1), torch.tensor([-1.0, 1.0])))
        trainer.fit(Interrupted(VALUES), *loaders, ckpt_path=ckpt_path)
        return callback.outcome

    with pytest.raises(ConnectionError):
        fit()
    assert fit(tmp_path / "last.ckpt") == parity.replay(VALUES, patience=1)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"check_val_every_n_epoch": 2},
        {"val_check_interval": 1},
        {"val_check_interval": "00:00:00:00"},
        {"val_check_interval": "01:00:00:00"},
        {"limit_val_batches": 0, "check_val_every_n_epoch": 2},
    ],
    ids=str,
)
def test_lightning_monitors_a_training_metric(options, tmp_path):
    class Training(trainers.LightningCounter):
        def training_step(self, batch, index):
            self.log(
                "train_loss", VALUES[self.current_epoch], on_step=False, on_epoch=True, batch_size=1
            )
            return super().training_step(batch, index)

    model, callback = (
        Training([0.0] * 8),
        torch_side.lightning.KerasEarlyStopping("train_loss", **SETTINGS),
    )
    trainers.fit_lightning(model, [callback], tmp_path, **options)
    assert (callback.outcome, model.counter.get_epoch()) == (parity.replay(VALUES, **SETTINGS), 3)


def test_lightning_reports_missing_monitor_and_keeps_best_weights_after_exception(tmp_path):
    with pytest.raises(parity.InputError, match="'val_mae' is not in the logs of epoch 1"):
        trainers.fit_lightning(
            trainers.LightningCounter(VALUES),
            [torch_side.lightning.KerasEarlyStopping("val_mae")],
            tmp_path,
        )
    model, callback = (
        trainers.LightningCounter(VALUES[:4]),
        torch_side.lightning.KerasEarlyStopping(**SETTINGS),
    )
    with pytest.raises(IndexError):
        trainers.fit_lightning(model, [callback], tmp_path, epochs=9)
    assert callback.outcome.kept_epoch is None
    callback.stopper.restore()
    assert model.counter.get_epoch() == 3


def make_transformers_callback(monitor="eval_score"):
    return torch_side.transformers.KerasEarlyStopping(monitor, mode="min", **SETTINGS)


@pytest.mark.parametrize("values", [VALUES, VALUES[:4]], ids=["stop", "limit"])
def test_transformers_outcome_matches_replay(values, tmp_path):
    model, callback = trainers.Counter(), make_transformers_callback()
    trainer = trainers.build_transformers_trainer(
        model, values, [callback], tmp_path, eval_on_start=True
    )
    assert (trainer.train().global_step, model.get_epoch()) == (min(6, len(values)), 3)
    assert trainer.evaluate()["eval_score"] == callback.outcome.best_value
    assert callback.outcome == parity.replay(values, **SETTINGS)


@pytest.mark.parametrize(
    ("checkpoint", "save_strategy"), [(4, "epoch"), (6, "epoch"), (3, "steps")]
)
def test_transformers_resumes(checkpoint, save_strategy, tmp_path):
    trainers.build_transformers_trainer(
        trainers.Counter(),
        VALUES,
        [make_transformers_callback()],
        tmp_path,
        save_strategy=save_strategy,
        save_steps=3,
    ).train()
    model, callback = trainers.Counter(), make_transformers_callback()
    trainers.build_transformers_trainer(model, VALUES, [callback], tmp_path).train(
        str(tmp_path / f"checkpoint-{checkpoint}")
    )
    assert (callback.outcome.decision, model.get_epoch()) == ((6, True, 3, 3), 3)


def test_transformers_reports_missing_monitor(tmp_path):
    trainer = trainers.build_transformers_trainer(
        trainers.Counter(), VALUES, [make_transformers_callback("eval_f1")], tmp_path
    )
    with pytest.raises(parity.InputError, match=r"'eval_f1' is not in the logs.*eval_score"):
        trainer.train()


class EvaluableCounter(trainers.LightningCounter):
    def test_step(self, batch, index):
        self.log("epoch held", self.counter.get_epoch(), batch_size=1)

    def predict_step(self, batch, index):
        return self.counter.get_epoch()


def test_lightning_tests_the_restored_weights_unless_it_is_given_a_checkpoint(tmp_path):
    def make_trainer(callback):
        return lightning.Trainer(
            max_epochs=8, callbacks=[callback], default_root_dir=tmp_path, logger=False
        )

    loader = torch.utils.data.DataLoader(torch.zeros(1))
    model = EvaluableCounter(VALUES)
    callback = torch_side.lightning.KerasEarlyStopping(**SETTINGS)
    trainer = make_trainer(callback)
    trainer.fit(model, loader, loader)
    last = trainer.checkpoint_callback.best_model_path

    assert trainer.test(dataloaders=loader) == [{"epoch held": 3}]
    assert trainer.predict(dataloaders=loader) == [3]
    assert trainer.validate(dataloaders=loader) == [{"val_loss": VALUES[2]}]
    assert callback.outcome.kept_epoch == 3

    assert trainer.predict(dataloaders=loader, ckpt_path=last) == [6]
    assert (callback.outcome.kept_epoch, callback.outcome.kept_logs) == (6, {"val_loss": 0.75})

    for settings, kept in ((SETTINGS, 6), ({"patience": 1}, None)):
        new = torch_side.lightning.KerasEarlyStopping(**settings)
        assert make_trainer(new).test(EvaluableCounter(VALUES), loader, last) == [{"epoch held": 6}]
        assert new.outcome.kept_epoch == kept


def test_lightning_restores_the_averaged_weights_that_were_validated(tmp_path):
    class Averaged(trainers.LightningCounter):
        def validation_step(self, batch, index):
            validated_epochs.append(self.counter.epoch.item())
            self.log("val_loss", VALUES[self.current_epoch], batch_size=1)

    validated_epochs = []
    model = Averaged(VALUES)
    callback = torch_side.lightning.KerasEarlyStopping(**SETTINGS)
    averaging = WeightAveraging()
    trainers.fit_lightning(model, [averaging, callback], tmp_path, num_sanity_val_steps=0)
    model.trainer.save_checkpoint(tmp_path / "final.ckpt")
    assert torch.load(tmp_path / "final.ckpt")["state_dict"]["counter.epoch"] == 2
    assert callback.outcome.kept_epoch == 3
    assert model.counter.epoch.item() == validated_epochs[2] == 2


def test_kept_epoch_is_none_if_training_continues_after_last_validation(tmp_path):
    callback = torch_side.lightning.KerasEarlyStopping(patience=9)
    options = {"batches": 4, "val_check_interval": 3}
    trainers.fit_lightning(trainers.LightningCounter(VALUES), [callback], tmp_path, 1, **options)
    assert (callback.outcome.stop_epoch, callback.outcome.kept_epoch) == (1, None)


def test_kept_epoch_is_none_if_weights_are_replaced_at_train_end(tmp_path):
    class Replacing(lightning.Callback):
        def on_train_end(self, trainer, module):
            module.counter.epoch.fill_(0.5)

    callback = torch_side.lightning.KerasEarlyStopping(patience=9)
    trainers.fit_lightning(trainers.LightningCounter(VALUES), [callback, Replacing()], tmp_path, 2)
    assert callback.outcome.kept_epoch is None

    callback = torch_side.transformers.KerasEarlyStopping("eval_score", mode="min", patience=9)
    load_best_options = {"load_best_model_at_end": True, "metric_for_best_model": "score"}
    trainers.build_transformers_trainer(
        trainers.Counter(),
        VALUES[:2],
        [callback],
        tmp_path,
        save_strategy="epoch",
        **load_best_options,
    ).train()
    assert callback.outcome.kept_epoch is None


def test_transformers_resumes_interrupted_save_in_another_output_directory(tmp_path):
    class Killed(transformers.TrainerCallback):
        def on_save(self, args, state, control, **_):
            if state.global_step == 4:
                raise KeyboardInterrupt

    save_options = {"save_strategy": "epoch", "save_total_limit": 1}
    callbacks = [Killed(), make_transformers_callback()]
    with pytest.raises(KeyboardInterrupt):
        trainers.build_transformers_trainer(
            trainers.Counter(), VALUES, callbacks, tmp_path, **save_options
        ).train()
    model = trainers.Counter()
    callback = make_transformers_callback()
    trainer = trainers.build_transformers_trainer(model, VALUES, [callback], tmp_path / "other")
    trainer.train(str(tmp_path / "checkpoint-4"))
    assert (callback.outcome.decision, model.get_epoch()) == ((6, True, 3, 3), 3)
