"""A check leaves the user's objects and files unchanged, however the code references them."""

import copy
import functools
import os
import random
import warnings

import keras
import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler, swa_utils

import parity
import torch_side
from tests.helpers import ports
from tests.helpers.small import Port, X, Y, assert_passes, build_keras_model, run_check


def capture_state(model, port, optimizer, callbacks):
    return (
        [variable.numpy().tolist() for variable in (*model.variables, *model.optimizer.variables)],
        (model.optimizer, model.train_function, model.test_function, model.history),
        [sorted(vars(instance)) for instance in (model, model.optimizer, *model.layers)],
        [dict(vars(callback)) for callback in callbacks],
        str(port.state_dict()),
        str(optimizer.state_dict()),
        [str(parameter.grad) for parameter in port.parameters()],
        [(module.training, sorted(vars(module))) for module in port.modules()],
        (
            torch.nn.Module.__call__,
            torch.autograd.backward,
            len(optimizer._optimizer_step_pre_hooks),
        ),
        (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
    )


@pytest.mark.parametrize("failing_call", [None, 3, 25])
def test_models_optimizers_and_random_state_are_restored(failing_call, tmp_path, monkeypatch):
    keras_original = ports.build_original("cnn")
    port = ports.build_port("cnn")
    training_code = port.get_training_code()
    arguments = keras_original.get_arguments(epochs=3) | {"accept": "trained-port"}
    keras_original.model.fit(*keras_original.validation, verbose=0)
    training_code["train_step"](*map(torch.tensor, keras_original.validation))
    port.norm.eval()
    arguments["callbacks"].append(keras.callbacks.CSVLogger(tmp_path / "log.csv"))
    get_state = functools.partial(
        capture_state,
        keras_original.model,
        port,
        training_code["optimizer"],
        arguments["callbacks"],
    )
    initial_state = get_state()
    # Count in the environment, because the check restores any reachable Python counter.
    monkeypatch.setenv("CALLS", "")

    def train_step(x, y):
        os.environ["CALLS"] += "."
        if len(os.environ["CALLS"]) == failing_call:
            raise KeyboardInterrupt
        return training_code["train_step"](x, y)

    run_check_port = functools.partial(
        parity.check_port,
        keras_original.model,
        port,
        **training_code | {"train_step": train_step},
        **arguments,
    )
    if failing_call:
        with pytest.raises(KeyboardInterrupt):
            run_check_port()
    else:
        assert (
            "These callbacks were not run, as they only log or save: CSVLogger."
            in run_check_port().notes
        )
    assert get_state() == initial_state
    assert not (tmp_path / "log.csv").exists()


def step_with_scheduler(port, scheduler, x, y):
    loss = Port.train_step(port, x, y)
    scheduler.step()
    return loss


class Trainer:
    def __init__(self, port, scheduler):
        self.parts = {"scheduler": [scheduler], "port": port}

    def step(self, x, y):
        return step_with_scheduler(self.parts["port"], self.parts["scheduler"][0], x, y)


def wrap_in_lambda(port, scheduler):
    trainer = Trainer(port, scheduler)
    return lambda x, y: trainer.step(x, y)


@pytest.mark.parametrize(
    "wrap", [wrap_in_lambda, lambda *parts: functools.partial(step_with_scheduler, *parts)]
)
def test_scheduler_with_a_tensor_learning_rate_is_restored(wrap):
    port = Port(optimizer=lambda parameters: torch_side.SGD(parameters, torch.tensor(0.1)))
    scheduler = lr_scheduler.CosineAnnealingLR(port.optimizer, 12)
    port.train_step = wrap(port, scheduler)
    initial_state = str(scheduler.state_dict()), str(port.optimizer.state_dict())
    keras_model = build_keras_model(
        optimizer=keras.optimizers.SGD(keras.optimizers.schedules.CosineDecay(0.1, 12))
    )
    assert_passes(run_check(keras_model, port))
    assert (str(scheduler.state_dict()), str(port.optimizer.state_dict())) == initial_state


def test_ema_model_plateau_scheduler_and_checkpoints_are_unchanged(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    port = Port()
    ema = swa_utils.AveragedModel(port.model)
    plateau = torch_side.ReduceLROnPlateau(port.optimizer, factor=0.5, patience=1, min_delta=9)
    checkpoint = torch_side.ModelCheckpoint(port.model, "best.pt")
    (tmp_path / "best.pt").write_bytes(b"from a real run")
    (tmp_path / "last.pt").write_bytes(b"from a real run")

    def after_validation(self, logs):
        plateau.step(logs)
        checkpoint.step(logs)
        torch.save(self.model, "last.pt")
        torch.save(copy.deepcopy(self.model).state_dict(), tmp_path / f"step-{self.steps}.pt")

    port.override(after_step=lambda self: ema.update_parameters(self.model))
    port.override(after_validation=after_validation)
    initial_state = str(ema.state_dict()), plateau.state_dict(), checkpoint.state_dict()
    callback = keras.callbacks.ReduceLROnPlateau(factor=0.5, patience=1, min_delta=9)
    report = assert_passes(run_check(build_keras_model(), port, callbacks=[callback]))
    assert (report.stages["update"], report.runs["keras"].rates[-1]) == ("same", np.float32(0.05))
    assert (str(ema.state_dict()), plateau.state_dict(), checkpoint.state_dict()) == initial_state
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {
        "best.pt": b"from a real run",
        "last.pt": b"from a real run",
    }


def test_custom_keras_callbacks_have_no_side_effects(tmp_path, capsys):
    class LossLogger(keras.callbacks.Callback):
        def __init__(self):
            super().__init__()
            self.losses = []

        def on_train_batch_end(self, batch, logs=None):
            self.losses.append(logs["loss"])

        def on_epoch_end(self, epoch, logs=None):
            print(self.model.evaluate(X, Y, verbose=0), self.model.predict(X, verbose=0).shape)
            self.model.save_weights(tmp_path / "kept.weights.h5")
            self.model.save(tmp_path / f"{epoch}.keras")

    (tmp_path / "kept.weights.h5").write_bytes(b"from a real run")
    loss_logger = LossLogger()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        assert_passes(run_check(build_keras_model(), Port(), callbacks=[loss_logger]))
    assert (loss_logger.losses, capsys.readouterr().out) == ([], "")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"from a real run"]


def test_check_does_not_affect_later_keras_training():
    checked_model = build_keras_model(keras.layers.Dropout(0.2), optimizer="adam", metrics=["mae"])
    run_check(checked_model, Port(torch.nn.Dropout(0.2), optimizer=torch_side.Adam))
    unchecked_model = build_keras_model(
        keras.layers.Dropout(0.2), optimizer="adam", metrics=["mae"]
    )
    unchecked_model.layers[1].seed_generator.state.assign(
        checked_model.layers[1].seed_generator.state
    )
    histories = [
        model.fit(X, Y, epochs=2, shuffle=False, verbose=0).history
        for model in (checked_model, unchecked_model)
    ]
    assert histories[0] == histories[1]
