import gzip
import http.server
import shutil
import subprocess
import sys
import threading
from functools import partial

import numpy as np
import pytest

import parity
from parity import layers, sides
from parity.suite.problems import fashion
from tests.helpers.data import FASHION_MNIST


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run cubic", "Unknown problem 'cubic'. Choose from quadratic"),
        (
            "run quadratic --monitor val_acc",
            "does not log 'val_acc'. Set monitor to one of: val_loss, loss",
        ),
        ("run --monitor nothing", "No problem logs nothing"),
        ("run --patience -1", "patience must be a whole number, 0 or more"),
        ("run --patience 1.5", "--patience takes whole numbers"),
        ("run --min-delta 0,001", "Write decimals with a point"),
        ("run scripted --monitor ties", "Set mode to 'min' or 'max'"),
        ("run --dtype float16", "dtype must be float64 or float32"),
        ("run --seed -1", "seed must be"),
        ("run --plot figure.gif", ".png or .svg"),
        ("run fashion-mnist --data-dir no-such-directory", "has no train-images"),
    ],
)
def test_invalid_argument_exits_2_before_importing_a_framework(arguments, message):
    code = (
        "import atexit, sys; atexit.register(lambda: print({'torch', 'tensorflow'} & "
        "set(sys.modules))); import parity.__main__"
    )
    completed = subprocess.run(
        [sys.executable, "-c", code, *arguments.split()], capture_output=True, text=True
    )
    assert (completed.returncode, completed.stdout, completed.stderr.count("\n")) == (
        2,
        "set()\n",
        1,
    )
    assert message in completed.stderr


def test_error_names_the_missing_extra(cli, monkeypatch):
    monkeypatch.setitem(sides._LIBRARY, "keras", "not_installed")
    completed = cli("run")
    assert completed.code == 2
    assert "'keras' extra" in completed.err


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"layers": [layers.Conv2D(2, 3)]}, "Cannot apply Conv2D"),
        (
            {
                "layers": [layers.Dense(3)],
                "loss": "crossentropy",
                "train": (np.ones((4, 2)), [0, 1, 2, 3]),
            },
            "class numbers",
        ),
        ({"train": (np.ones((4, 2)), np.ones(3))}, "a target in y for each sample"),
        ({"train": (np.full((4, 2), np.nan), np.ones(4))}, "finite numbers"),
        ({"optimizer_options": {"lr": 1}}, "unknown optimizer option 'lr'"),
        ({"weights": [np.ones((3, 1)), np.ones(1)]}, "need weights of shapes"),
        ({"validation_freq": 3}, "never validate"),
        ({"optimizer_options": {"weight_decay": "a"}}, "weight_decay must be a finite number"),
        ({"layers": None}, "layers must be a sequence"),
        (
            {"layers": [layers.Dense(2), layers.Activation("sigmoid")], "loss": "crossentropy"},
            "last sigmoid",
        ),
        ({"plateau": {}}, "unknown plateau monitor 'val_loss'"),
    ],
)
def test_invalid_problem_is_rejected(overrides, message):
    valid_arguments = {
        "train": (np.ones((4, 2)), np.ones(4)),
        "validation": None,
        "layers": [layers.Dense(1)],
        "loss": "mse",
    }
    with pytest.raises(parity.InputError, match=message):
        parity.Problem("mine", epochs=2, **valid_arguments | overrides)


def test_empty_problems_or_settings_are_rejected():
    for arguments in ({"problems": []}, {"settings": []}, {"patience": []}):
        with pytest.raises(parity.InputError):
            parity.run(**arguments)


def test_fashion_mnist_is_downloaded_once_and_checked(tmp_path, monkeypatch):
    class QuietHandler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(QuietHandler, directory=FASHION_MNIST)
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr(fashion, "BASE_URL", f"http://127.0.0.1:{server.server_port}/")
        downloaded = parity.built_in("fashion-mnist")
        server.shutdown()
    np.testing.assert_array_equal(parity.built_in("fashion-mnist").train[1], downloaded.train[1])

    cache = tmp_path / "stop-parity"
    (cache / "train-labels-idx1-ubyte.gz").write_bytes(gzip.compress(b"other"))
    with pytest.raises(parity.InputError, match="damaged"):
        parity.built_in("fashion-mnist")
    shutil.rmtree(cache)
    with pytest.raises(parity.InputError, match=r"Cannot download.*--data-dir"):
        parity.built_in("fashion-mnist")
