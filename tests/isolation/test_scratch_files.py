import bz2
import importlib
import io
import logging
import logging.handlers
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from io import FileIO
from os import remove
from pathlib import Path

import numpy as np
import pytest

from parity.core.files import atomic_write
from parity.isolation.scratch_files import isolate_files

# The ways of reaching a file are what is being tested.
# ruff: noqa: PTH101, PTH102, PTH103, PTH104, PTH105, PTH106, PTH107, PTH110, PTH115, PTH123
# ruff: noqa: PTH208, PTH211


def create_fixture_files(directory):
    (directory / "runs" / "old").mkdir(parents=True)
    (directory / "empty").mkdir()
    (directory / "log.txt").write_text("first\n")
    (directory / "runs" / "best.pt").write_text("best")
    (directory / "runs" / "old" / "a.txt").write_text("a")
    (directory / "latest").symlink_to("runs/best.pt")
    (directory / "linked").symlink_to("runs")


def read_tree(directory):
    entries = {}
    for parent, subdirectories, files in os.walk(directory):
        for name in subdirectories + files:
            path = Path(parent, name)
            content = path.read_bytes() if path.is_file() else None
            link = os.readlink(path) if path.is_symlink() else None
            entries[str(path.relative_to(directory))] = (content, link, path.lstat().st_mode)
    return entries


def read_inode_stamps(directory):
    files = [path for path in directory.rglob("*") if not path.is_dir()]
    return {path: (path.lstat().st_ino, path.lstat().st_ctime_ns) for path in files}


@pytest.fixture
def directory(tmp_path, monkeypatch):
    directory = tmp_path / "work"
    create_fixture_files(directory)
    monkeypatch.chdir(directory)
    return directory


def write_text(path, text="new", mode="w"):
    with open(path, mode) as file:
        file.write(text)
        return file.name


def write_atomically():
    with atomic_write("runs/best.pt") as file:
        file.write(b"better")


def write_by_tempfile():
    with tempfile.NamedTemporaryFile(dir="runs", delete=False) as file:
        file.write(b"better")
    os.replace(file.name, "runs/best.pt")


def write_by_descriptor():
    descriptor = os.open("log.txt", os.O_RDWR)
    os.write(descriptor, b"F")
    os.close(descriptor)


def write_raw():
    class Subclass(io.FileIO):
        pass

    with (
        FileIO("log.txt", "a") as old,
        Subclass("new.txt", "w") as new,
        open("log.txt", "rb") as read,
    ):
        old.write(b"more")
        new.write(b"new")
        return (
            old.name,
            isinstance(read.raw, io.FileIO),
            isinstance(read.raw, Subclass),
            read.read(),
        )


def list_after_changes():
    os.remove("runs/best.pt")
    write_text("runs/new.pt")
    return (
        sorted(os.listdir("runs")),
        sorted(os.listdir(b"runs")),
        sorted(Path().glob("*/*.pt")),
        sorted(importlib.import_module("glob").glob("runs/**", recursive=True)),
        os.path.exists("latest"),
    )


ACTIONS = {
    "overwrite": lambda: write_text("log.txt"),
    "append": lambda: write_text("log.txt", mode="a"),
    "absolute": lambda: Path("log.txt").absolute().write_text("new"),
    "dots": lambda: write_text("linked/old/../../log.txt"),
    "exclusive": lambda: write_text("log.txt", mode="x"),
    "no directory": lambda: write_text("absent/log.txt"),
    "device": lambda: write_text(os.devnull),
    "descriptor": write_by_descriptor,
    "FileIO": write_raw,
    "through links": lambda: (write_text("latest"), write_text("linked/old/a.txt", mode="a")),
    "move a link": lambda: (
        os.remove("latest"),
        os.symlink("log.txt", "latest"),
        write_text("latest"),
    ),
    "hard link": lambda: os.link("log.txt", "copy.txt"),
    "atomic": write_atomically,
    "tempfile": write_by_tempfile,
    "new directories": lambda: (os.makedirs("a/b"), write_text("a/b/c"), os.rename("a", "d")),
    "existing directory": lambda: (os.makedirs("runs", exist_ok=True), os.mkdir("runs")),
    "remove": lambda: (Path("log.txt").unlink(), os.remove("log.txt")),
    "imported name": lambda: remove("log.txt"),
    "rename": lambda: (os.rename("log.txt", "log.1"), write_text("log.1", mode="a")),
    "rename over": lambda: Path("log.txt").replace("runs/best.pt"),
    "rename over a link": lambda: os.replace("log.txt", "latest"),
    "rename over a directory": lambda: os.replace("log.txt", "empty"),
    "rename into nothing": lambda: os.replace("log.txt", "absent/log.txt"),
    "rename a directory": lambda: os.rename("runs", "empty"),
    "rmdir": lambda: (os.rmdir("empty"), os.rmdir("runs")),
    "rmtree": lambda: (shutil.rmtree("runs"), write_text("runs/best.pt")),
    "start afresh": lambda: (shutil.rmtree("runs"), os.makedirs("runs/old"), write_text("latest")),
    "rmtree twice": lambda: [(shutil.rmtree("runs"), os.makedirs("runs/x")) for _ in range(2)],
    "copy": lambda: (shutil.copy2("log.txt", "runs/best.pt"), shutil.move("log.txt", "runs")),
    "copytree": lambda: (write_text("latest"), shutil.copytree(".", "../copy", symlinks=True)),
    "mode and size": lambda: (os.chmod("log.txt", 0o600), os.truncate("log.txt", 2)),
    "touch": lambda: Path("log.txt").touch(),
    "bz2": lambda: bz2.open("log.txt", "wb").close(),
    "numpy": lambda: (np.save("a.npy", np.ones(2)), np.ones(2).tofile("log.txt")),
    "numpy's text": lambda: (np.savetxt("log.txt", [1, 2]), np.loadtxt("log.txt").tolist()),
    "listings": list_after_changes,
}


def get_result_or_errno(action):
    try:
        return action()
    except OSError as error:
        return error.errno


@pytest.mark.parametrize("name", ACTIONS)
def test_overlay_matches_real_file_system_and_is_discarded(name, directory, tmp_path):
    real = tmp_path / "real" / "work"
    create_fixture_files(real)
    os.chdir(real)
    expected = get_result_or_errno(ACTIONS[name])
    os.chdir(directory)
    before = read_tree(tmp_path)
    stamps = read_inode_stamps(directory)

    with isolate_files() as scratch:
        with scratch.active():
            assert get_result_or_errno(ACTIONS[name]) == expected
            assert read_tree(directory) == read_tree(real)
        assert read_inode_stamps(directory).items() >= stamps.items()

    assert read_tree(tmp_path) == before


def test_an_interrupt_cleans_up_and_restores_the_functions(directory):
    before = read_tree(directory)
    functions = [open, os.stat, remove, FileIO]
    with pytest.raises(KeyboardInterrupt), isolate_files() as scratch, scratch.active():
        write_text("new.txt")
        write_text("log.txt")
        shadow = Path(scratch.map_path("log.txt", writing=False))
        raise KeyboardInterrupt
    assert read_tree(directory) == before
    assert not shadow.parent.parent.exists()
    assert list(map(id, functions)) == [id(open), id(os.stat), id(remove), id(io.FileIO)]


def test_a_killed_process_leaves_real_files_unchanged(directory, tmp_path):
    before = read_tree(directory)
    script = (
        "import os, shutil; from parity.isolation.scratch_files import isolate_files\n"
        "with isolate_files() as scratch, scratch.active():\n"
        "    open('log.txt', 'w').close(); shutil.rmtree('runs'); os._exit(9)"
    )
    root = str(Path(__file__).parents[2])
    environment = {**os.environ, "TMPDIR": str(tmp_path), "PYTHONPATH": root}
    assert subprocess.run([sys.executable, "-c", script], env=environment).returncode == 9
    assert read_tree(directory) == before


def test_only_active_code_is_redirected(directory):
    with isolate_files() as scratch:
        with scratch.active():
            with scratch.active():
                write_text("log.txt", "inner")
            write_text("log.txt", " outer", "a")
            assert Path(scratch.map_path("log.txt", False)).read_text() == "inner outer"
        assert scratch.map_path("log.txt", True) == "log.txt"
        write_text("report.txt")
    assert Path("log.txt").read_text() == "first\n"
    assert Path("report.txt").exists()


def test_blocks_nest(directory):
    before = read_tree(directory)
    with isolate_files() as outer, outer.active():
        write_text("log.txt", "outer")
        with isolate_files() as inner, inner.active():
            write_text("log.txt", " inner", "a")
            assert Path("log.txt").read_text() == "outer inner"
        assert Path("log.txt").read_text() == "outer"
    assert read_tree(directory) == before


def test_new_threads_are_redirected_and_earlier_ones_are_not(directory):
    with ThreadPoolExecutor(1) as earlier:
        earlier.submit(int).result()
        with isolate_files() as scratch:
            start_event = threading.Event()
            with scratch.active():
                earlier.submit(write_text, "theirs.txt").result()
                saver = threading.Thread(target=lambda: (start_event.wait(), write_text("log.txt")))
                saver.start()
            start_event.set()
            saver.join()
            with scratch.active():
                assert Path("log.txt").read_text() == "new"
    assert Path("log.txt").read_text() == "first\n"
    assert Path("theirs.txt").exists()


@pytest.mark.parametrize("mode", ["a", "w", "r+"])
def test_an_open_file_keeps_its_content_and_position(directory, mode):
    with open("log.txt", mode) as log:
        log.write("before\n")
        with isolate_files([log]) as scratch, scratch.active():
            log.write("during\n")
            log.close()
            assert Path("log.txt").read_text().endswith("before\nduring\n")
        log.write("after\n")
    assert Path("log.txt").read_text().removeprefix("first\n") == "before\nafter\n"


def test_an_unnamed_open_file_is_restored():
    with tempfile.TemporaryFile() as file:
        file.write(b"before")
        with isolate_files([file]):
            file.write(b" during")
            file.seek(0)
            assert file.read(8) == b"before d"
        assert file.tell() == 6
        file.seek(0)
        assert file.read() == b"before"


@pytest.mark.parametrize("delay", [False, True])
def test_a_rotating_log_resumes_at_its_offset(directory, delay):
    before = read_tree(directory)
    handler = logging.handlers.RotatingFileHandler("log.txt", "a", 20, 2, delay=delay)
    with isolate_files([] if delay else [handler.stream]) as scratch, scratch.active():
        for _ in range(5):
            handler.emit(logging.makeLogRecord({"msg": "during the check"}))
        assert Path("log.txt.2").exists()
    assert read_tree(directory) == before
    handler.emit(logging.makeLogRecord({"msg": "after"}))
    handler.close()
    assert Path("log.txt").read_text() == "first\nafter\n"


def test_a_module_imported_in_the_block_works_in_it_and_after_it(directory, monkeypatch):
    write_text("late_module.py", "from os import remove\nclass Files:\n    opener = open\n")
    monkeypatch.syspath_prepend(directory)
    before = read_tree(directory)
    with isolate_files() as scratch, scratch.active():
        module = importlib.import_module("late_module")
        module.remove("log.txt")
    del sys.modules["late_module"]
    assert read_tree(directory) == before
    assert module.remove is os.remove
    with module.Files().opener("log.txt") as file:
        assert file.read() == "first\n"


@pytest.mark.third_party_warnings
def test_torch_and_safetensors_read_back_what_they_wrote(directory):
    import torch
    from safetensors.torch import load_file, save_file
    from torch import save

    from torch_side import ModelCheckpoint

    before = read_tree(directory)
    model = torch.nn.Linear(1, 1)
    with isolate_files() as scratch, scratch.active():
        for path in ["runs/best.pt", Path("new.pt")]:
            save({"w": torch.ones(2)}, path)
            assert torch.load(path)["w"].tolist() == [1, 1]
            save_file({"w": torch.zeros(2)}, path)
            assert load_file(path)["w"].tolist() == [0, 0]
        ModelCheckpoint(model, "runs/best.pt").step({"val_loss": 1.0})
        assert torch.load("runs/best.pt")["bias"] == model.bias
    assert read_tree(directory) == before
    save(1, "after.pt")
    assert torch.load("after.pt") == 1


def test_torch_maps_the_copy_of_a_file_into_memory(directory):
    import torch

    before = read_tree(directory)
    with isolate_files() as scratch, scratch.active():
        torch.from_file("log.txt", shared=True, size=5, dtype=torch.uint8).fill_(ord("x"))
        assert Path("log.txt").read_text() == "xxxxx\n"
        torch.save(torch.ones(2), "runs/best.pt")
        assert torch.load("runs/best.pt", mmap=True).tolist() == [1, 1]
    assert read_tree(directory) == before


@pytest.mark.third_party_warnings
def test_a_saved_dataset_is_readable_and_the_original_unchanged(directory):
    import tensorflow as tf

    def load():
        return list(tf.data.Dataset.load("data").as_numpy_iterator())

    tf.data.Dataset.range(2).save("data")
    before = read_tree(directory)
    with isolate_files() as scratch, scratch.active():
        assert load() == [0, 1]
        tf.data.Dataset.range(3).save("data")
        assert load() == [0, 1, 2]
    assert read_tree(directory) == before
    assert load() == [0, 1]


@pytest.mark.third_party_warnings
def test_gfile_functions_are_redirected(directory):
    from tensorflow import errors
    from tensorflow.io import gfile

    before = read_tree(directory)
    with isolate_files() as scratch, scratch.active():
        gfile.copy("log.txt", "runs/best.pt", overwrite=True)
        with pytest.raises(errors.AlreadyExistsError):
            gfile.rename("log.txt", "runs/best.pt")
        gfile.rename("runs/best.pt", "runs/moved.pt")
        gfile.rmtree("runs/old")
        gfile.remove("log.txt")
        with pytest.raises(errors.NotFoundError):
            gfile.remove("log.txt")
        assert (gfile.listdir("runs"), gfile.glob("runs/*")) == (["moved.pt"], ["runs/moved.pt"])
        assert Path("runs/moved.pt").read_text() == "first\n"
    assert read_tree(directory) == before


@pytest.mark.third_party_warnings
def test_tensorflow_checkpoints_and_saved_models_are_redirected(directory):
    import tensorflow as tf

    saved = tf.train.Checkpoint(weight=tf.Variable(1.0))
    manager = tf.train.CheckpointManager(saved, "runs", max_to_keep=1)
    manager.save()
    tf.saved_model.save(saved, "model")
    before = read_tree(directory)
    with isolate_files() as scratch, scratch.active():
        saved.weight.assign(2.0)
        assert manager.save() == "runs/ckpt-2"
        tf.saved_model.save(saved, "model")
        saved.weight.assign(3.0)
        saved.restore(tf.train.latest_checkpoint("runs"))
        assert saved.weight == tf.saved_model.load("model").weight == 2
    assert read_tree(directory) == before


@pytest.mark.third_party_warnings
@pytest.mark.parametrize("name", ["m.weights.h5", "m.keras", "m.h5"])
def test_keras_reads_back_what_it_wrote(directory, name):
    import keras

    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    save = model.save_weights if "weights" in name else model.save
    save(name)
    before = read_tree(directory)
    with isolate_files() as scratch, scratch.active():
        model.layers[0].bias.assign([5.0])
        save(name)
        save(f"new.{name}")
        model.layers[0].bias.assign([0.0])
        model.load_weights(name)
    assert model.get_weights()[1] == [5.0]
    assert read_tree(directory) == before


@pytest.mark.third_party_warnings
def test_tensorboard_events_are_dropped(directory):
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter("board") as writer:
        with isolate_files() as scratch, scratch.active():
            writer.add_scalar("during", 1.0)
        writer.add_scalar("after", 1.0)
    events = next(Path("board").iterdir()).read_bytes()
    assert b"after" in events
    assert b"during" not in events


@pytest.mark.third_party_warnings
def test_tensorboard_writers_created_in_the_block_leave_no_files(directory):
    import keras
    from torch.utils.tensorboard import SummaryWriter

    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    before = read_tree(directory)
    with isolate_files() as scratch, scratch.active():
        SummaryWriter("runs").close()
        callbacks = [keras.callbacks.TensorBoard("runs")]
        model.fit(np.ones((2, 1)), np.ones((2, 1)), callbacks=callbacks, verbose=0)
    assert read_tree(directory) == before
