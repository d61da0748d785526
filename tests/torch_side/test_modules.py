"""Test that the stopper and checkpoints restore every module that torch can save and load."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.ao.quantization import quantize_dynamic
from torch.nn.utils import parametrizations

import parity
import torch_side

pytestmark = pytest.mark.third_party_warnings


def make_linear():
    return nn.Linear(4, 4)


def make_buffer_model_factory(make):
    def build():
        model = make_linear()
        model.register_buffer("table", make(torch.rand(4, 4).round()))
        return model

    return build


class CustomStateMethods(nn.Sequential):
    def state_dict(self):
        return {name: value for name, value in super().state_dict().items() if name != "mean"}

    def load_state_dict(self, state):
        super().load_state_dict(state, strict=False)


def make_model_with_unsaved_buffer():
    model = CustomStateMethods(make_linear())
    model.register_buffer("mean", torch.ones(2))
    return model


MODELS = {
    "scripted": lambda: torch.jit.script(nn.Sequential(make_linear(), nn.BatchNorm1d(4))),
    "traced": lambda: torch.jit.trace(make_linear(), torch.ones(1, 4)),
    "a scripted part": lambda: nn.Sequential(torch.jit.script(nn.ReLU()), make_linear()),
    "sparse": make_buffer_model_factory(torch.Tensor.to_sparse),
    "sparse rows": make_buffer_model_factory(torch.Tensor.to_sparse_csr),
    "custom state methods": make_model_with_unsaved_buffer,
    "quantized": lambda: quantize_dynamic(nn.Sequential(make_linear()), {nn.Linear}),
    "parametrized": lambda: parametrizations.spectral_norm(make_linear()).eval(),
    "a part on meta": lambda: nn.ModuleList([make_linear(), nn.Linear(2, 2, device="meta")]),
}


def get_contents(value):
    if isinstance(value, nn.Module):
        return get_contents([*value.state_dict().values(), *value.buffers()])
    if isinstance(value, list | tuple):
        return list(map(get_contents, value))
    if not isinstance(value, torch.Tensor):
        return value
    if value.is_meta:
        return value.shape
    return (value.dequantize() if value.is_quantized else value.to_dense()).tolist()


def save_and_load(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@pytest.mark.parametrize("build", MODELS.values(), ids=MODELS)
def test_model_is_restored_resumed_and_loaded(build, tmp_path):
    torch.manual_seed(0)
    model = build()
    best = get_contents(model)
    with torch_side.EarlyStopping(model, patience=5, restore_best_weights=True) as stopper:
        stopper.step({"val_loss": 1})
        torch_side.ModelCheckpoint(model, tmp_path / "best.pt").step({"val_loss": 1})
        other = build()
        if hasattr(model, "table"):
            model.table = other.table
        model.load_state_dict(other.state_dict())
        assert get_contents(model) != best
        stopper.step({"val_loss": 2})
    assert get_contents(model) == best

    resumed = torch_side.EarlyStopping(other, patience=5, restore_best_weights=True)
    resumed.load_state_dict(save_and_load(stopper.state_dict()))
    resumed.restore()
    assert get_contents(other) == best

    for weights in (stopper.best_weights, resumed.best_weights, torch.load(tmp_path / "best.pt")):
        fresh = build()
        if hasattr(fresh, "table"):  # torch loads sparse rows only over as many entries.
            fresh.table = model.table.clone()
        fresh.load_state_dict(save_and_load(weights))
        assert get_contents(fresh) == best


def test_a_stopper_can_be_copied():
    with torch_side.EarlyStopping(make_linear(), restore_best_weights=True) as stopper:
        stopper.step({"val_loss": 1})
    assert copy.deepcopy(stopper).outcome == stopper.outcome


def test_state_saved_after_restore_records_kept_epoch():
    model = make_linear()
    with torch_side.EarlyStopping(model, patience=5, restore_best_weights=True) as stopper:
        for value in (3, 1, 2):
            stopper.step({"val_loss": value})
    resumed = torch_side.EarlyStopping(model, patience=5, restore_best_weights=True)
    resumed.load_state_dict(stopper.state_dict())
    assert (resumed.outcome.kept_epoch, resumed.outcome.kept_logs) == (2, {"val_loss": 1})


def make_lora_model(seed=0):
    import peft

    torch.manual_seed(seed)
    base = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
    return peft.get_peft_model(base, peft.LoraConfig(r=1, target_modules=["0"]))


def test_peft_state_excludes_unchanged_frozen_weights():
    model = make_lora_model()
    best = get_contents(model)
    with torch_side.EarlyStopping(model, patience=5, restore_best_weights=True) as stopper:
        stopper.step({"val_loss": 1})
        model.base_model.model[1].bias.detach().add_(1)
        state = save_and_load(stopper.state_dict())
    assert sum(tensor.numel() for tensor in state["weights"].values()) == 3 * 64

    resumed_model = make_lora_model()
    resumed = torch_side.EarlyStopping(resumed_model, patience=5, restore_best_weights=True)
    resumed.load_state_dict(state)
    for tensor in resumed_model.parameters():  # As after unfreezing them.
        tensor.detach().add_(1)
    resumed.restore()
    assert get_contents(resumed_model) == best

    other = torch_side.EarlyStopping(make_lora_model(1), patience=5, restore_best_weights=True)
    with pytest.raises(parity.InputError, match="same base model"):
        other.load_state_dict(state)


def test_step_saves_explicit_state_dict_instead_of_model_weights():
    model = make_linear()
    average = make_linear()
    with torch_side.EarlyStopping(model, patience=5, restore_best_weights=True) as stopper:
        with pytest.raises(parity.InputError, match="missing"):
            stopper.step({"val_loss": 1}, state_dict=nn.Sequential(average).state_dict())
        stopper.step({"val_loss": 1}, state_dict=average.state_dict())
        assert stopper.outcome.kept_epoch is None
    assert (get_contents(model), stopper.outcome.kept_epoch) == (get_contents(average), 1)
