"""The user's files are unchanged, however the check terminates."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import parity
from tests.helpers.scripts import check_scripts, write_scripts

WRITE_FILES_TEMPLATE = """
import os, pathlib, shutil
outside = pathlib.Path({outside!r})
pathlib.Path("results.csv").write_text("overwritten")
with open(outside / "log.txt", "a") as log:
    log.write(" and more")
assert (outside / "log.txt").read_text() == "old and more"
import numpy
numpy.savetxt("results.csv", [1])
assert numpy.loadtxt("results.csv") == 1
import sqlite3
sqlite3.connect("file:new.db?mode=rwc", uri=True).execute("create table a(b)")
import io
with io.FileIO("best.pt", "w") as raw:
    raw.write(b"raw")
assert pathlib.Path("best.pt").read_bytes() == b"raw"
shutil.rmtree("runs")
os.makedirs("runs/new")
"""
TENSORFLOW_WRITES = """
import tensorflow as tf
with tf.io.TFRecordWriter("results.csv") as writer:
    writer.write(b"a")
assert [each.numpy() for each in tf.data.TFRecordDataset(["results.csv"]).cache("cache")] == [b"a"]
tf.io.write_file("best.pt", "b")
assert tf.io.read_file("best.pt") == b"b"
for folder in (str(outside), "new", "new"):
    tf.data.Dataset.range(3).snapshot("snapshot").save(folder)
    assert list(tf.data.Dataset.load(folder).as_numpy_iterator()) == [0, 1, 2]
checkpoint = tf.train.Checkpoint(weight=tf.Variable(1.0))
checkpoint.restore(checkpoint.save(outside / "ckpt")).assert_consumed()
tf.io.gfile.remove("results.csv")
"""
TORCH_WRITES = """
torch.from_file("best.pt", shared=True, size=3, dtype=torch.uint8).fill_(ord("x"))
assert pathlib.Path("best.pt").read_bytes() == b"xxx"
"""
# A background process starts with SIGINT ignored.
MAIN_WITH_SIGINT_HANDLER = """
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)
import parity.__main__
"""


@pytest.fixture
def file_writing_code(tmp_path):
    """Yield code that modifies the user's files. On teardown, assert that they are unchanged."""

    def snapshot_files():
        directories = Path.cwd(), tmp_path / "outside"
        paths = (
            path
            for directory in directories
            for path in directory.rglob("*")
            if path.suffix != ".py"
        )
        return {path: path.is_file() and path.read_bytes() for path in paths}

    for name in ("results.csv", "best.pt", "runs/1/events", "../outside/log.txt"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("old")
    initial_files = snapshot_files()
    yield WRITE_FILES_TEMPLATE.format(outside=str(tmp_path / "outside"))
    assert snapshot_files() == initial_files


def test_script_writes_are_redirected_to_the_scratch_directory(preloaded, file_writing_code):
    keras = {
        "callbacks = [": f"{file_writing_code}\n"
        "callbacks = [keras.callbacks.CSVLogger('results.csv'), "
        "keras.callbacks.ModelCheckpoint(outside / 'm.keras'), "
        "keras.callbacks.TensorBoard('runs'),",
        "model.fit(": TENSORFLOW_WRITES + "model.fit(",
        "": "model.save('last.h5')",
    }
    torch = {
        "criterion = ": f"{file_writing_code}{TORCH_WRITES}criterion = ",
        "kept = copy.deepcopy(model.state_dict())": "torch.save(model.state_dict(), 'best.pt')",
        "load_state_dict(kept)": "load_state_dict(torch.load(os.path.abspath('best.pt')))",
        "": "import matplotlib.pyplot as plt\nplt.savefig(outside / 'curve.png')\nplt.show()",
    }
    check_scripts(keras, torch).assert_passed()


def test_crash_leaves_the_files_unchanged(preloaded, file_writing_code):
    with pytest.raises(parity.InputError, match="SIGKILL"):
        check_scripts(
            torch={"criterion = ": f"{file_writing_code}\nos.kill(os.getpid(), 9)\ncriterion = "}
        )


@pytest.mark.parametrize(
    "signal_number", [signal.SIGINT, signal.SIGKILL], ids=lambda member: member.name
)
def test_interrupted_check_leaves_no_file_and_no_process(
    file_writing_code, tmp_path, signal_number
):
    scratch_directory = tmp_path / "scratch"
    scratch_directory.mkdir()
    blocking_code = (
        f"{file_writing_code}\n"
        "print('waiting', os.getpid(), flush=True)\nimport time; time.sleep(99)\n"
    )
    scripts = write_scripts(torch={"import copy,": f"{blocking_code}import copy,"})
    command = [sys.executable, "-c", MAIN_WITH_SIGINT_HANDLER, "check", *scripts]
    environment = os.environ | {"TMPDIR": str(scratch_directory)}

    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        log = wait_until(
            lambda: "".join(map(Path.read_text, scratch_directory.glob("*/torch.log")))
        )
        process.send_signal(signal_number)
        assert "Traceback" not in process.stderr.read()

    assert process.returncode in (130, -signal.SIGKILL)
    wait_until(lambda: not any(scratch_directory.iterdir()))
    wait_until(lambda: not is_running(log.split()[-1]))


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return value


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True).stdout
    return bool(state) and not state.startswith("Z")
