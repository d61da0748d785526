"""The reference of `parity check` is the script's real `fit`, or the check is inconclusive."""

import os

import pytest

from keras_side.scripts.backend import select_tensorflow
from parity.checks.scripts import workers
from parity.checks.scripts.workers import start_process
from tests.helpers.scripts import check_scripts, get_finding_ids

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("preloaded")]

UNSHUFFLED = {"shuffle=True": "shuffle=False"}
CYCLED_BATCHES = {"best, wait, kept =": "batches = itertools.cycle(train)\nbest, wait, kept ="}


def add_fit_arguments(arguments):
    return {"epochs=10": f"epochs=10, {arguments}"}


def test_batch_dependent_loss_is_validated_in_batches_of_validation_batch_size():
    loss = "lambda *pair: keras.ops.mean(keras.losses.sparse_categorical_crossentropy(*pair)) ** 2"
    keras = add_fit_arguments("validation_batch_size=4")
    keras['"sparse_categorical_crossentropy"'] = loss
    torch = {"nn.CrossEntropyLoss()": "lambda *pair: nn.functional.cross_entropy(*pair) ** 2"}
    assert get_finding_ids(check_scripts(keras, torch)) == ["validation/unknown"]
    check_scripts(keras, torch | {"y_val, batch_size=16": "y_val, batch_size=4"}).assert_passed()


def test_validation_steps_selects_the_first_samples():
    keras = add_fit_arguments("validation_steps=30 // 16")
    assert get_finding_ids(check_scripts(keras)) == ["data/samples"]
    check_scripts(keras, {"loader(x_val, y_val": "loader(x_val[:16], y_val[:16]"}).assert_passed()


def test_shuffle_batch_keeps_the_batches_and_their_order():
    keras = add_fit_arguments("shuffle='batch'")
    assert get_finding_ids(check_scripts(keras)) == ["data/shuffle"]
    check_scripts(keras, UNSHUFFLED).assert_passed()


def test_port_with_the_same_uneven_epochs_is_not_blamed():
    torch = CYCLED_BATCHES | {
        "import copy,": "import itertools, copy,",
        "in train:": "in itertools.islice(batches, 1 if epoch % 2 else 4):",
    }
    keras = add_fit_arguments("steps_per_epoch=4, shuffle=False")
    report = check_scripts(keras, torch | UNSHUFFLED)
    assert (report.verdict, get_finding_ids(report)) == ("inconclusive", ["data/uneven-epochs"])
    assert report.findings[0].source == "model.fit("


def test_port_that_resumes_the_pass_passes():
    torch = CYCLED_BATCHES | {
        "import copy,": "import itertools, copy,",
        "in train:": "in itertools.islice(batches, 2):",
        "batch_size=16, shuffle=True": "batch_size=18",
    }
    keras = add_fit_arguments("steps_per_epoch=2, shuffle=False") | {"size=16": "size=18"}
    check_scripts(keras, torch).assert_passed()


@pytest.mark.parametrize(
    ("optimizer", "verdict"),
    [("SGD(0.1, momentum=0.9)", "different"), ("SGD(decay(0.1, 1, 0.9))", "inconclusive")],
)
def test_optimizer_state_of_an_earlier_fit_does_not_pass(optimizer, verdict):
    keras = {
        "SGD(0.1)": optimizer,
        "model.compile(": "decay = keras.optimizers.schedules.ExponentialDecay\nmodel.compile(",
        "model.fit(": "model.fit(x_train, y_train, epochs=3)\nmodel.fit(",
    }
    report = check_scripts(keras, fit=2)
    assert (report.verdict, get_finding_ids(report)) == (verdict, ["update/optimizer-state"])
    if "momentum" in optimizer:
        assert check_scripts(keras, fit=2, accept=["optimizer-state"]).verdict == "different"


def test_port_must_start_from_the_weights_of_a_loaded_model():
    keras = {
        "callbacks = [": "model.train_on_batch(x_train, y_train)\nmodel.save('trained.keras')\n"
        "model = keras.models.load_model('trained.keras')\ncallbacks = ["
    }
    assert get_finding_ids(check_scripts(keras)) == ["initialization/loaded-weights"]


def test_late_batch_hook_is_simulated():
    hook = """class Decay(keras.callbacks.Callback):
    def on_train_batch_begin(self, batch, logs=None):
        self.model.optimizer.learning_rate = 0.1 if self.model.optimizer.iterations < 47 else 0.05
"""
    # The real training stops in epoch 3, so only the synthetic curves reach the decay.
    keras = {"model.fit(": f"{hook}callbacks.append(Decay())\nmodel.fit(", "=1e-3": "=0.5"}
    torch = {"best - 1e-3": "best - 0.5"}
    assert get_finding_ids(check_scripts(keras, torch)) == ["update/schedule"]
    torch["best, wait, kept ="] = (
        "scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [47], 0.5)\nbest, wait, kept ="
    )
    torch["optimizer.step()"] = "optimizer.step(); scheduler.step()"
    check_scripts(keras, torch).assert_passed()


def test_script_may_pass_a_bare_callback():
    check_scripts({"callbacks=callbacks": "callbacks=callbacks[0]"}).assert_passed()


@pytest.mark.parametrize(
    ("variable", "expected"),
    [("", "jax in keras.json"), ("torch", "torch in KERAS_BACKEND"), ("tensorflow", None)],
)
def test_backend_variable_overrides_the_file(tmp_path, monkeypatch, variable, expected):
    (tmp_path / "keras.json").write_text('{"backend": "jax"}')
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    monkeypatch.setenv("KERAS_BACKEND", variable)
    assert select_tensorflow() == expected
    assert os.environ["KERAS_BACKEND"] == "tensorflow"


def test_report_names_another_configured_backend(tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "start_process", start_process)  # To inherit the environment.
    (tmp_path / ".keras").mkdir()
    (tmp_path / ".keras" / "keras.json").write_text('{"backend": "jax"}')
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("KERAS_BACKEND", "KERAS_HOME"):
        monkeypatch.delenv(name, raising=False)
    report = check_scripts()
    report.assert_passed()
    assert ["jax in keras.json" in note for note in report.notes] == [True]
