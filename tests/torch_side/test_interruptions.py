"""Test that signals, threads and process kills never expose a partial snapshot or file."""

import itertools
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress

import pytest
import torch
from torch import nn

import torch_side
from parity.core.files import atomic_write


class PreemptedError(Exception):
    pass


def fill_weights(model, epoch):
    for parameter in model.parameters():
        parameter.detach().fill_(epoch)


def get_weight_values(weights):
    return {value for tensor in weights.values() for value in tensor.flatten().tolist()}


@contextmanager
def interrupt_at_event(event_index, handler):
    """Run `handler` at profile event `event_index` (a call or C return), like a signal handler."""
    events = itertools.count()
    called = []

    def handle_event(frame, event, _):
        is_library_code = (
            "/torch_side/" in frame.f_code.co_filename and frame.f_code.co_filename != __file__
        )
        if is_library_code and event in ("call", "c_return") and next(events) == event_index:
            called.append(True)
            handler()

    sys.setprofile(handle_event)
    try:
        yield called
    finally:
        sys.setprofile(None)


def iter_interrupted_snapshots(handler):
    """Yield the model and its stopper for each interruption point of an improving second epoch."""
    for event_index in itertools.count():
        model = nn.Linear(2, 2)
        stopper = torch_side.EarlyStopping(model, patience=9, restore_best_weights=True)
        stopper.begin()
        fill_weights(model, 1)
        stopper.step({"val_loss": 3.0})
        fill_weights(model, 2)
        with (
            suppress(PreemptedError),
            interrupt_at_event(event_index, lambda s=stopper: handler(s)) as called,
        ):
            stopper.step({"val_loss": 2.0})
        if not called:
            assert event_index > 30
            return
        yield model, stopper


def test_restore_is_consistent_if_signal_handler_raises_at_any_point():
    def preempt(_):
        raise PreemptedError

    for model, stopper in iter_interrupted_snapshots(preempt):
        fill_weights(model, 9)
        stopper.restore()
        assert get_weight_values(model.state_dict()) == {stopper.outcome.best_epoch}


def test_state_dict_is_consistent_in_signal_handler_at_any_point():
    saved = []
    for model, stopper in iter_interrupted_snapshots(
        lambda source: saved.append(source.state_dict())
    ):
        assert stopper.outcome.best_epoch == 2
        fill_weights(model, 3)
        stopper.step({"val_loss": 1.0})
        assert get_weight_values(saved[-1]["weights"]) == {saved[-1]["state"]["saved_epoch"]}
    assert {state["state"]["saved_epoch"] for state in saved} == {1, 2}


def test_reader_thread_blocks_until_copy_completes(monkeypatch):
    model = nn.Linear(2, 2)
    original_copy = torch._foreach_copy_
    results = []
    with torch_side.EarlyStopping(model, restore_best_weights=True) as stopper:
        reader = threading.Thread(target=lambda: results.append(stopper.best_weights))

        def copy_with_a_reader(buffers, sources):
            monkeypatch.undo()
            buffers[0].copy_(sources[0])
            reader.start()
            reader.join(0.2)
            original_copy(buffers, sources)

        for epoch in (1, 2, 3):
            fill_weights(model, epoch)
            if epoch == 2:
                monkeypatch.setattr(torch, "_foreach_copy_", copy_with_a_reader)
            stopper.step({"val_loss": -epoch})
            if epoch == 2:
                reader.join()
    assert get_weight_values(results[0]) == {2}


KILLED_WRITER = """
import os, sys
from parity.core.files import atomic_write
with atomic_write(sys.argv[1], *sys.argv[2:]) as file:
    file.write(b"half")
    file.flush()
    os.kill(os.getpid(), 9)
"""


def test_killed_writer_keeps_old_file_and_next_write_removes_temporary_files(tmp_path):
    def kill_while_writing(*arguments):
        assert subprocess.run([sys.executable, "-c", KILLED_WRITER, *arguments]).returncode == -9

    torch_side.save(1, tmp_path / "last.pt")
    for _ in range(2):
        kill_while_writing(tmp_path / "last.pt")
    kill_while_writing(tmp_path / "7.pt", "{epoch}.pt")
    assert torch.load(tmp_path / "last.pt") == 1
    assert len(list(tmp_path.iterdir())) == 3

    torch_side.save(2, tmp_path / "last.pt")
    torch_side.ModelCheckpoint(nn.Linear(1, 1), tmp_path / "{epoch}.pt").step({"val_loss": 1})
    assert sorted(path.name for path in tmp_path.iterdir()) == ["1.pt", "last.pt"]


@pytest.mark.parametrize("written", [b"", b"first"])
def test_active_writer_keeps_its_temporary_file(tmp_path, written):
    with atomic_write(tmp_path / "a") as file:
        file.write(written)
        file.flush()
        torch_side.save(1, tmp_path / "a")
    assert (tmp_path / "a").read_bytes() == written
