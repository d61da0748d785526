"""Compare `Rule` with five libraries: their stoppers on many curves, their trainers on a few."""

import math

import ignite.handlers
import lightning.pytorch.callbacks
import pytest
import skorch.callbacks
import torch
import transformers
from ignite.engine import Events

import parity
from parity.stopping.settings import Settings
from tests.helpers import peers, trainers
from tests.releases import cases
from torch_side._checks.stopper_probe import observe

pytestmark = pytest.mark.third_party_warnings


@pytest.mark.parametrize("library", peers.LOOPS)
def test_no_mismatch_on_generated_cases(library):
    compared_count, rejected_count = 0, 0
    for case in cases.generate_cases():
        settings = {name: case["settings"][name] for name in peers.SUPPORTED_SETTINGS}
        for values in (case["values"], case["second_values"]):
            returned = []
            observation = observe(
                lambda *arguments: returned.extend(peers.LOOPS[library](*arguments)),  # noqa: B023
                [{settings["monitor"]: value} for value in values],
                Settings(**settings),
            )
            if observation.error:
                with pytest.raises(parity.InputError, match=library):
                    parity.replay(values, like=library, **settings)
                rejected_count += 1
                continue
            outcome = parity.replay(values, like=library, **settings)
            assert outcome.decision == (observation.epochs, *returned, observation.parameters), (
                settings,
                values,
            )
            compared_count += 1
    assert compared_count >= 1000
    assert (rejected_count > 0) == (library in ("ignite", "early-stopping-pytorch"))


def train_with_lightning(values, patience, min_delta, directory):
    model, callbacks = trainers.LightningCounter(values), lightning.pytorch.callbacks
    checkpoint = callbacks.ModelCheckpoint(monitor="val_loss")
    stop = trainers.fit_lightning(
        model, [callbacks.EarlyStopping("val_loss", min_delta, patience), checkpoint], directory
    )
    return stop, int(
        torch.load(checkpoint.best_model_path, weights_only=True)["state_dict"]["counter.epoch"]
    )


def train_with_ignite(values, patience, min_delta, directory):
    model = trainers.Counter()
    trainer, evaluator = trainers.build_ignite_engines(model, values, "val_loss")

    def compute_score(engine):
        return -engine.state.metrics["val_loss"]

    checkpoint = ignite.handlers.Checkpoint(
        {"model": model}, str(directory), score_function=compute_score
    )
    evaluator.add_event_handler(
        Events.COMPLETED, ignite.handlers.EarlyStopping(patience, compute_score, trainer, min_delta)
    )
    evaluator.add_event_handler(Events.COMPLETED, checkpoint)
    stop = trainer.run([0], len(values)).epoch
    return stop, int(torch.load(checkpoint.last_checkpoint, weights_only=True)["epoch"])


def train_with_skorch(values, patience, min_delta, directory):
    model, stopper = (
        trainers.Counter(),
        skorch.callbacks.EarlyStopping("score", patience, min_delta, "abs", load_best=True),
    )
    return trainers.fit_skorch(model, values, [stopper], "score"), model.get_epoch()


def train_with_transformers(values, patience, min_delta, directory):
    model = trainers.Counter()
    trainer = trainers.build_transformers_trainer(
        model,
        values,
        [transformers.EarlyStoppingCallback(patience, min_delta)],
        directory,
        save_strategy="epoch",
        metric_for_best_model="score",
        greater_is_better=False,
        load_best_model_at_end=True,
    )
    return trainer.train().global_step, model.get_epoch()


@pytest.mark.parametrize(
    ("values", "patience", "min_delta"),
    [
        ([1.0, 0.94, 0.88, 0.82, 0.76, 0.9, 0.9], 2, 0.1),
        ([1.0, 0.5, math.nan, 0.7, 0.4, 0.6, 0.6], 2, 0.0),
        ([1.0, 1.0 - 1e-9, 1.0 - 2e-9, 0.5, 0.6], 2, 0.0),
        ([1.0, 0.5, 0.6], 3, 0.0),
    ],
)
@pytest.mark.parametrize(
    "train",
    [train_with_lightning, train_with_ignite, train_with_skorch, train_with_transformers],
    ids=["through_lightning", "through_ignite", "through_skorch", "through_transformers"],
)
def test_replay_matches_real_trainer(train, values, patience, min_delta, tmp_path):
    like = train.__name__.removeprefix("train_with_")
    outcome = parity.replay(
        values, like=like, patience=patience, min_delta=min_delta, restore_best_weights=True
    )
    assert train(values, patience, min_delta, tmp_path) == (outcome.stop_epoch, outcome.kept_epoch)
