"""Snapshots of a model on CUDA: exact values, ordering with other work, and pinned memory."""

import copy
import io

import pytest
import torch
from torch import nn

import torch_side
from torch_side import tensor_copy

pytestmark = pytest.mark.gpu

DELAY_CYCLES = 200_000_000
"""The GPU cycles that block a stream for about 0.1 s, so that the host runs ahead of the device."""


def make_stopper(model, **options):
    stopper = torch_side.EarlyStopping(model, patience=9, restore_best_weights=True, **options)
    stopper.begin()
    return stopper


def make_large_model():
    """Return a CUDA `nn.Linear` whose weight is larger than two staging buffers."""
    return nn.Linear(tensor_copy.STAGING_BYTES // 1024 + 1, 600, device="cuda")


def make_mixed_model():
    model = nn.Sequential(nn.Conv2d(3, 40, 3), nn.BatchNorm2d(40), nn.Linear(9, 9), nn.Linear(9, 9))
    model.to("cuda", memory_format=torch.channels_last)
    model[3].weight = model[2].weight
    values = torch.randn(50, 31, device="cuda")
    buffers = {
        "transposed": values.clone().t(),
        "strided": values.clone()[:, ::2],
        "offset": values.clone()[3:],
        "empty": values[:0].clone(),
        "bool": values > 0,
        "bf16": values.bfloat16(),
        "complex": values * (1 + 2j),
        "int64": values.long() + 2**60,
        "on_cpu": values.cpu(),
    }
    for name, buffer in buffers.items():
        model.register_buffer(f"{name}_buffer", buffer)
    return model


def fill_state(model, value):
    for tensor in model.state_dict().values():
        tensor.fill_(value)


def assert_equal_states(actual, expected):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("staging_bytes", [256, tensor_copy.STAGING_BYTES])
@pytest.mark.parametrize("snapshot_device", ["cpu", "model"])
def test_snapshot_and_restore_are_exact(snapshot_device, staging_bytes, monkeypatch):
    monkeypatch.setattr(tensor_copy, "STAGING_BYTES", staging_bytes)
    model = make_mixed_model()
    expected = copy.deepcopy(model.state_dict())
    stopper = make_stopper(model, snapshot_device=snapshot_device)
    fill_state(model, 1)
    stopper.step({"val_loss": 2.0})
    model.load_state_dict(expected)
    stopper.step({"val_loss": torch.ones((), device="cuda")})
    fill_state(model, 0)
    assert stopper.best_weights["0.weight"].is_cuda == (snapshot_device == "model")
    assert_equal_states(stopper.best_weights, expected)
    stopper.finish()
    assert_equal_states(model.state_dict(), expected)


def test_snapshot_is_exact_after_a_change_of_memory_format():
    model = nn.Conv2d(3, 8, 3, device="cuda")
    stopper = make_stopper(model)
    stopper.step({"val_loss": 2.0})
    model.to(memory_format=torch.channels_last).reset_parameters()
    stopper.step({"val_loss": 1.0})
    assert_equal_states(stopper.best_weights, model.state_dict())


@pytest.mark.parametrize("use_side_stream", [False, True])
@pytest.mark.parametrize("snapshot_device", ["cpu", "model"])
def test_snapshot_is_ordered_between_queued_updates(snapshot_device, use_side_stream):
    model = make_large_model()
    stopper = make_stopper(model, snapshot_device=snapshot_device)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream() if use_side_stream else None):
        for epoch in (1, 2, 3):
            torch.cuda._sleep(DELAY_CYCLES)
            fill_state(model, epoch)
            stopper.step({"val_loss": -epoch})
            fill_state(model, -1)
            assert all((tensor == epoch).all() for tensor in stopper._snapshot.view().values())


def test_snapshot_makes_no_blocking_copy(forbid_synchronization):
    model = nn.Sequential(*(nn.BatchNorm1d(7) for _ in range(20))).cuda()
    stopper = make_stopper(model)
    with forbid_synchronization():  # Waiting for an event does not count.
        stopper.step({"val_loss": 1.0})
    assert_equal_states(stopper.best_weights, model.state_dict())


def test_pinned_memory_does_not_grow_with_exported_snapshots():
    model = make_large_model()
    stopper = make_stopper(model)
    initial_bytes = torch.cuda.host_memory_stats().get("allocated_bytes.current", 0)
    exports = []
    for epoch in range(8):
        fill_state(model, epoch)
        stopper.step({"val_loss": -epoch})
        exports.append(stopper.best_weights["weight"])
    growth = torch.cuda.host_memory_stats()["allocated_bytes.current"] - initial_bytes
    assert growth <= 2 * tensor_copy.STAGING_BYTES
    for epoch, weight in enumerate(exports):
        assert not weight.is_pinned()
        assert (weight == epoch).all()


def test_snapshot_is_exact_if_pinning_fails(monkeypatch):
    original_empty = torch.empty
    failures = []

    def allocate_without_pinning(*args, pin_memory=False, **kwargs):
        if pin_memory:
            failures.append(args)
            raise RuntimeError("CUDA error: out of memory")
        return original_empty(*args, **kwargs)

    model = make_mixed_model()
    stopper = make_stopper(model)
    monkeypatch.setattr(torch, "empty", allocate_without_pinning)
    stopper.step({"val_loss": 1.0})
    assert failures
    assert_equal_states(stopper.best_weights, model.state_dict())


def test_keyboard_interrupt_during_a_transfer_leaves_a_complete_snapshot(monkeypatch):
    def interrupt_once(transfer):
        monkeypatch.undo()
        raise KeyboardInterrupt

    model = make_large_model()
    stopper = make_stopper(model)
    stopper.step({"val_loss": 2.0})
    model.reset_parameters()
    monkeypatch.setattr(tensor_copy, "_finish_transfer", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        stopper.step({"val_loss": 1.0})
    assert_equal_states(stopper.best_weights, model.state_dict())


def test_saved_state_resumes_on_cuda(model):
    expected = copy.deepcopy(model.state_dict())
    stopper = make_stopper(model)
    with torch.inference_mode():
        stopper.step({"val_loss": 1.0})
    file = io.BytesIO()
    torch.save(stopper.state_dict(), file)
    file.seek(0)
    fill_state(model, 0)
    resumed = make_stopper(model)
    resumed.load_state_dict(torch.load(file, weights_only=True))
    resumed.finish()
    assert_equal_states(model.state_dict(), expected)


def test_restore_puts_cleared_buffers_and_extra_state_on_the_gpu():
    class StatefulLinear(nn.Linear):
        def get_extra_state(self):
            return self.extra

        def set_extra_state(self, state):
            self.extra = state

    expected = torch.arange(3, device="cuda")
    model = StatefulLinear(2, 2, device="cuda")
    model.extra = expected.clone()
    model.register_buffer("cache", expected.clone())
    stopper = make_stopper(model)
    stopper.step({"val_loss": 1.0})
    model.cache = None
    model.extra = expected + 1
    stopper.finish()
    torch.testing.assert_close([model.cache, model.extra], [expected, expected])
