"""`parity convert` writes only what it may, keeps the user's code, and never guesses."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import parity
from tests.helpers.notebooks import write_notebook
from tests.helpers.scripts import DATA, KERAS, apply_edits

pytestmark = pytest.mark.usefixtures("working_directory")


def convert_script(edits=None, check=False, source=KERAS):
    """Convert the small Keras script with `edits`, and return the report and the port's code."""
    Path("original.py").write_text(apply_edits(source, edits))
    report = parity.convert("original.py", out="port.py", overwrite=True, check=check)
    return report, Path("port.py").read_text()


def assert_ruff_passes(path):
    command = [sys.executable, "-m", "ruff", "check", "--isolated", "--select=E4,E7,E9,F", path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--out", "existing.py"], "Pass --overwrite"),
        (["--out", "original.py", "--overwrite"], "is a part of the original"),
        (["--out", "link.py", "--overwrite"], "is a part of the original"),
        (["--out", "port.ipynb"], "must end with .py"),
        (["--out", "missing/port.py"], "does not exist"),
        (["--out", "port.py", "--html", "port.py"], "is an input of this command"),
    ],
)
def test_bad_output_is_refused_and_no_file_changes(cli, arguments, message):
    Path("original.py").write_text(KERAS)
    Path("existing.py").write_text("mine")
    Path("link.py").symlink_to("original.py")
    result = cli("convert", "original.py", *arguments)
    assert (result.code, message in result.err) == (2, True), result.err
    assert (Path("original.py").read_text(), Path("existing.py").read_text()) == (KERAS, "mine")
    assert not Path("port.py").exists()


def test_script_without_fit_is_an_error():
    with pytest.raises(parity.InputError, match="without calling fit"):
        convert_script(source="print('nothing')")
    assert not Path("port.py").exists()


def test_unconverted_statement_is_a_comment_and_the_rest_is_written(cli):
    edits = {'Dense(8, "tanh")': 'Dense(8, "tanh"), keras.layers.UnitNormalization()'}
    Path("original.py").write_text(apply_edits(KERAS, edits | {"": "text = model.to_json()"}))
    result = cli("convert", "original.py", "--out", "port.py", "--json")
    report, port = json.loads(result.out), Path("port.py").read_text()
    lines = Path("original.py").read_text().splitlines()
    assert (result.code, report["verdict"], report["output"]) == (3, "inconclusive", "port.py")
    layer, method = report["unconverted"]
    assert "UnitNormalization" in lines[layer["line"] - 1]
    assert layer["reason"] == "the layer UnitNormalization has no converter"
    assert lines[method["line"] - 1] == "text = model.to_json()"
    assert "# NOT CONVERTED:\n# text = model.to_json()\nraise NotImplementedError(" in port
    assert "nn.Linear(8, 2)" in port
    with pytest.raises(NotImplementedError, match="UnitNormalization"):
        runpy.run_path("port.py")


def test_text_of_the_user_stays_text_and_names_do_not_collide():
    name = """x"); import os; os.mkdir("injected") # ' {0}\\n"""
    source = f"""\
import keras
import os as nn
{DATA}
train = F = predict = "the user's"  # A comment that stays.
NAME = {name!r}
inputs = keras.Input((4,))
outputs = keras.layers.Dense(1, name=NAME)(keras.layers.Dense(3, name="training")(inputs))
model = keras.Model(inputs, outputs)
model.compile("adam", "mse", metrics=[keras.metrics.MeanAbsoluteError(name=NAME)])
history = model.fit(x_train, y_train, epochs=2)
result = model.predict(x_val)
"""
    report, port = convert_script(source=source)
    assert not report.unconverted
    assert """train = F = predict = "the user's"  # A comment that stays.""" in port
    names = runpy.run_path("port.py")
    assert list(names["history"]) == ["loss", name]
    assert (names["train"], names["nn"].__name__) == ("the user's", "os")
    assert names["result"].shape == (30, 1)
    assert not Path("injected").exists()


def test_keras_files_are_never_replaced():
    saving = (
        "import sys\nmodel.save('a.keras')\n"
        "model.save_weights(sys.prefix[:0] + 'b.weights' + '.h5')"
    )
    loading = (
        "\nloaded = keras.models.load_model('a.keras')\nresult = loaded.evaluate(x_val, y_val)"
    )
    report, _ = convert_script({"": saving + loading})
    assert not report.unconverted
    assert len(runpy.run_path("port.py")["result"]) == 2
    assert {path.name for path in Path().iterdir()} == {"original.py", "port.py", "a.pt", "b.pt"}


def test_option_that_the_port_was_written_for_is_asserted():
    edits = {'"sparse_categorical_crossentropy"': "LOSS"}
    edits["model = "] = 'LOSS = "sparse_categorical_crossentropy"\nmodel = '
    _, port = convert_script(edits)
    Path("port.py").write_text(port.replace('LOSS = "sparse_', 'LOSS = "'))
    with pytest.raises(AssertionError, match="converted for this value"):
        runpy.run_path("port.py")


@pytest.mark.slow
def test_modules_get_converted_copies_and_a_custom_callback_passes():
    module = """\
import keras

class StopWhenGood(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        if logs["val_loss"] < 0.3:
            self.model.stop_training = True

def build(widths):
    model = keras.Sequential()
    model.add(keras.Input((4,)))
    for width in widths:
        model.add(keras.layers.Dense(width, "relu", kernel_initializer="he_normal"))
    model.add(keras.layers.Dense(1, "sigmoid"))
    model.compile("adam", "binary_crossentropy")
    return model
"""
    Path("models.py").write_text(module)
    source = f"""\
import models
from models import StopWhenGood
{DATA}
model = models.build([6, 5])
model.fit(X, Y, validation_split=0.3, epochs=6, callbacks=[StopWhenGood()])
"""
    report, port = convert_script(source=source, check=True)
    report.assert_passed()
    assert "import models_torch as models" in port
    assert Path("models.py").read_text() == module
    assert_ruff_passes("models_torch.py")
    with pytest.raises(parity.InputError, match=r"models_torch\.py exists"):
        parity.convert("original.py", out="other.py")
    assert not Path("other.py").exists()


def test_notebook_keeps_its_magics_and_names_the_cell_of_an_unconverted_statement():
    setup, fit = KERAS.split("model.fit(")
    first = f"!echo one \\\n two\n{setup}%matplotlib inline"
    write_notebook(
        "a.ipynb", first, f"%%time\nmodel.fit({fit}", "x  =  1\nmodel.to_json()", "y  =  2"
    )
    report = parity.convert("a.ipynb", out="b.ipynb")
    cells = ["".join(cell["source"]) for cell in json.loads(Path("b.ipynb").read_text())["cells"]]
    assert [(item.cell, item.line) for item in report.unconverted] == [(4, 2)]
    assert (cells[0], cells[4]) == ("# Title", "y  =  2")
    assert "!echo one \\\n two\n" in cells[1]
    assert cells[1].endswith("%matplotlib inline")
    assert cells[2].startswith("%%time\ntrain(")
    assert "get_ipython" not in "".join(cells)


@pytest.mark.slow
def test_port_that_fails_is_not_the_fault_of_the_original():
    # The port's history is a dict, which has no other attribute.
    edits = {"model.fit(": "history = model.fit(", "": "getattr(history, 'params')"}
    report, _ = convert_script(edits, check=True)
    assert [finding.name for finding in report.findings] == ["port-fails"]
    assert report.verdict == "inconclusive"
