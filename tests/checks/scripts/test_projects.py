"""Realistic scripts: with arguments, several `fit` calls, trackers, output and errors."""

import json
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

import parity
from tests.helpers.scripts import check_scripts, write_scripts

SECOND_FIT = {"model.fit(": "model.fit(x_val, y_val, epochs=3)\nmodel.fit("}


def test_multiple_fit_calls_are_listed_and_one_can_be_selected(preloaded):
    check_scripts(SECOND_FIT, fit=2).assert_passed()
    with pytest.raises(parity.InputError, match=r"(?s)train_keras.py:14.*train_keras.py:15.*--fit"):
        check_scripts(SECOND_FIT, fit=3)


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        (
            {"torch": {"loss.backward()": "loss.backwards()"}},
            "train_torch.py:37, `loss.backwards()`",
        ),
        ({"keras": {"callbacks = [": "callbacks = 1 / 0 + ["}}, "train_keras.py:13"),
        ({"torch": {"": "def"}}, "SyntaxError"),
        ({"torch": {"import copy,": "raise SystemExit(2)\nimport copy,"}}, "--torch-args"),
        ({"torch": {"import copy,": "import os; os._exit(7)\nimport copy,"}}, "exit status 7"),
    ],
)
def test_script_error_exits_with_code_2(preloaded, cli, edits, message):
    result = cli("check", *write_scripts(**edits))
    assert result.code == 2
    assert message in " ".join(result.err.split())
    assert "Traceback" not in result.err


def test_command_forwards_arguments_and_writes_json_and_html(preloaded, cli):
    print_edits = {"": "print('the script says this')\nprint('and this', file=sys.stderr)"}
    torch = print_edits | {
        "import copy,": "import mlflow, sys, copy,",
        "criterion = ": "mlflow.log_param('a', 1)\ncriterion = ",
        "wait >= 2:": "wait >= int(sys.argv[2]):  # <b>",
    }
    scripts = write_scripts(torch=torch)

    result = cli("check", *scripts, "--torch-args", "--patience 3", "--json", "--html", "a.html")

    assert result.code == 1
    assert "the script says" not in result.out + result.err
    report = json.loads(result.out)
    assert report["verdict"] == "different"
    assert [stage for stage, status in report["stages"].items() if status != "same"] == ["stopping"]
    [finding] = report["findings"]
    assert {"stage", "name", "cause", "fix", "file", "line"} <= finding.keys()
    assert (Path(finding["file"]).name, finding["line"]) == ("train_torch.py", 46)
    page = Path("a.html").read_text()
    assert "# &lt;b&gt;" in page
    assert "image/svg+xml" in page


def test_keras_python_does_not_need_stop_parity_installed(tmp_path):
    """The environment has our site-packages on its path, but not stop-parity's `.pth` file."""
    venv.create(tmp_path / "old")
    packages = next((tmp_path / "old").glob("lib/*/site-packages"))
    (packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    (packages / "only_there.py").write_text("import sys\nassert sys.prefix.endswith('old')")
    keras = {"import keras": "import keras, only_there"}
    check_scripts(keras, keras_python=tmp_path / "old/bin/python").assert_passed()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keras_python": "no-such-python"}, "is no program"),
        ({"torch_args": "'open"}, "Cannot read --torch-args"),
        ({"fit": 0}, "fit"),
        ({"accept": ["shufle"]}, "neither a stage nor a finding"),
        ({"keras_python": sys.executable, "torch_script": "missing.py"}, "no file missing.py"),
    ],
)
def test_invalid_arguments_are_rejected_before_the_scripts_run(options, message):
    keras, torch = write_scripts()
    with pytest.raises(parity.InputError, match=message):
        parity.check(**{"keras_script": keras, "torch_script": torch} | options)


def test_keras_2_script_passes():
    edits = {
        "import keras": "import tf_keras as keras",
        "callbacks=callbacks": "callbacks=[*callbacks, keras.callbacks.ModelCheckpoint('a.h5')]",
    }
    report = check_scripts(edits)
    report.assert_passed()
    assert not report.notes
