"""Notebooks, packages, Keras 2 scripts and custom Keras loops, checked end to end."""

import json
import shlex
import socket
from pathlib import Path

import pytest

import parity
from parity.checks.scripts.workers import start_process
from tests.helpers.notebooks import write_notebook
from tests.helpers.preloaded import PreloadedProcess
from tests.helpers.scripts import (
    DATA,
    KERAS,
    TORCH,
    apply_edits,
    check_scripts,
    get_finding_ids,
    write_scripts,
)

pytestmark = pytest.mark.slow


def write_notebooks(torch_edits=None):
    """Write the pair as notebooks. The port's training loop is in cell 4, under `%%time`."""
    keras_setup, fit = KERAS.split("model.fit(")
    fit = " ".join(fit.split()).replace("=callbacks", "=[[callbacks]]")
    setup, loop = apply_edits(TORCH, torch_edits).split("best, wait, kept =")
    return (
        write_notebook("keras.ipynb", "%pip install a", keras_setup, f"h = %time model.fit({fit}"),
        write_notebook(
            "torch.ipynb", "%matplotlib inline", setup, f"%%time\nbest, wait, kept ={loop}"
        ),
    )


def get_suggested_command(result):
    assert result.code == 2
    return shlex.split(result.err.partition(" Run: ")[2])


def test_notebooks_pass(preloaded):
    edits = {"criterion = ": "assert torch.cuda.is_available()\ndisplay(model)\ncriterion = "}
    parity.check(*write_notebooks(edits)).assert_passed()


def test_finding_and_blocked_operation_name_the_cell(preloaded):
    with socket.create_server(("127.0.0.1", 0)) as server:
        upload = f"!echo done > /dev/tcp/127.0.0.1/{server.getsockname()[1]}"
        edits = {"copy.deepcopy(model.state_dict())": "model.state_dict()", "": upload}
        report = parity.check(*write_notebooks(edits))
    assert get_finding_ids(report) == ["stopping/weights-by-reference"]
    document = json.loads(report.to_json())
    [finding] = document["findings"]
    assert (finding["cell"], finding["line"]) == (4, 13)
    assert finding["source"] == "kept = model.state_dict()"
    assert document["trainings"][0]["findings"] == [finding]
    assert "torch.ipynb:cell 4:13" in str(report)
    assert [operation.location for operation in report.blocked] == ["torch.ipynb:cell 4:19"]


def test_notebook_error_and_unknown_magic_name_the_cell(preloaded):
    keras, _ = write_scripts()
    with pytest.raises(parity.InputError, match=r"a.ipynb:cell 3:2, `%time 1 / 0`, with Zero"):
        parity.check(keras, write_notebook("a.ipynb", "a = 1", "\n%time 1 / 0"))
    report = parity.check(keras, write_notebook("a.ipynb", "a = 1", "\n%store -r data"))
    assert (report.verdict, get_finding_ids(report)) == (
        "inconclusive",
        ["update/notebook-feature"],
    )
    assert (report.findings[0].cell, report.findings[0].line) == (3, 2)


def test_relative_import_suggests_a_module_command_that_passes(preloaded, cli):
    Path("shop/port").mkdir(parents=True)
    Path("shop/__init__.py").touch()
    Path("shop/data.py").write_text(DATA)
    keras = apply_edits(KERAS, {DATA: "from .data import *", "=callbacks": "=callbacks[0]"})
    Path("shop/original.py").write_text(keras)
    Path("shop/port/__main__.py").write_text(TORCH.replace(DATA, "from ..data import *\n"))
    command = get_suggested_command(cli("check", "shop/original.py", "shop/port/__main__.py"))
    assert command == ["parity", "check", "--module", "shop.original", "shop.port"]
    assert cli(*command[1:]).code == 0


ENDLESS_LOOP = """
import tensorflow as tf
@tf.function
def train_step(x):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(model(x) ** 2)
    model.optimizer.apply(tape.gradient(loss, model.weights), model.weights)
while True:
    train_step(x_train)
"""


def test_gradient_tape_loop_is_inconclusive_at_its_first_step(preloaded):
    report = check_scripts({KERAS[KERAS.index("model.fit(") :]: ENDLESS_LOOP})
    assert (report.verdict, get_finding_ids(report)) == ("inconclusive", ["update/custom-loop"])
    assert report.findings[0].source == "train_step(x_train)"


def test_internal_error_is_inconclusive_with_its_traceback(preloaded):
    fault = "import keras_side.scripts.serving as s\ns.KerasFit = None\n"
    tape = "with __import__('tensorflow').GradientTape(): pass\n"  # A `fit` follows it.
    report = check_scripts({"callbacks = [": f"{fault}{tape}callbacks = ["})
    assert (report.verdict, get_finding_ids(report)) == ("inconclusive", ["update/internal-error"])
    assert "in _describe_fit" in report.findings[0].snippet


def test_error_in_fit_is_the_scripts_if_it_also_occurs_without_the_check(preloaded):
    with pytest.raises(parity.InputError, match=r"train_keras.py:14.*Make it run by itself"):
        check_scripts({"y_train, validation_data": "y_train.astype(str), validation_data"})


def test_keras_2_script_gets_a_command_that_passes(cli, monkeypatch):
    def start_worker_process(python, module, *arguments):  # The server has imported Keras 3.
        start = start_process if module.startswith("keras_side") else PreloadedProcess
        return start(python, module, *arguments)

    monkeypatch.setattr("parity.checks.scripts.workers.start_process", start_worker_process)
    edits = {
        "import keras": "import keras\nfrom keras.preprocessing.text import Tokenizer\n"
        "from keras.utils import np_utils\nfrom tensorflow.keras.layers import Dense",
        "keras.layers.Dense(8": "Dense(8",
        "SGD(0.1)": "SGD(0.1, lr=0.5)",
        "callbacks = [": "callbacks = [keras.callbacks.ModelCheckpoint('a.hdf5'), ",
    }
    result = cli("check", *write_scripts(edits))
    assert "tf-keras ignores an optimizer's lr=" in result.err
    assignment, _, *arguments = get_suggested_command(result)
    monkeypatch.setenv(*assignment.split("="))
    result = cli(*arguments, "--json")
    assert result.code == 0, result.out + result.err
    assert "tf-keras" in json.loads(result.out)["versions"]
    report = check_scripts({"optimizers.SGD": "optimizers.legacy.SGD"})
    assert get_finding_ids(report) == ["update/script-shape"], report


def test_one_file_with_both_trainings_passes(preloaded):
    Path("both.py").write_text(KERAS + TORCH)
    parity.check("both.py", "both.py").assert_passed()


def test_each_layer_of_another_width_is_reported_and_the_history_has_all_keys(preloaded):
    keras = {'Dense(2, "softmax")': 'Dense(6), keras.layers.Dense(2, "softmax")'}
    keras[""] = "print(model.history.history['val_accuracy'], model.history.history['accuracy'])"
    layers = "nn.Linear(4, 9), nn.Tanh(), nn.Linear(9, 5), nn.Linear(5, 2)"
    report = check_scripts(keras, {"nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)": layers})
    assert get_finding_ids(report) == ["weights/shape"], report
    assert "in_features=9" in report.findings[0].evidence["also in"]
    assert "in_features=5" not in str(report)
    assert "did not run to its end" not in str(report)


def test_checkpoint_of_the_best_epoch_does_not_stand_for_a_file_of_the_last(preloaded):
    keras = {", restore_best_weights=True": "", "": "model.save('model.keras')"}
    torch = {
        "kept = copy.deepcopy(model.state_dict())": "torch.save(model.state_dict(), 'best.pt')",
        "model.load_state_dict(kept)\n": "",
    }
    assert get_finding_ids(check_scripts(keras, torch)) == ["stopping/saved-weights"]
