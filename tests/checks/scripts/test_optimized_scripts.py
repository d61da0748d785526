"""`torch.compile`, `GradScaler`, loader workers and accumulation keep their effect on a port."""

import pytest

import parity
from tests.helpers.scripts import check_scripts, get_finding_ids

pytestmark = [pytest.mark.usefixtures("preloaded"), pytest.mark.slow]

SETUP = "criterion = "
RESTORE = "model.load_state_dict(kept)"
FEW_EPOCHS = {"epochs=10": "epochs=5"}, {"range(10)": "range(5)"}
SCALER = {
    SETUP: f"scaler = torch.amp.GradScaler('cuda', growth_interval=3)\n{SETUP}",
    "loss.backward()": "scaler.scale(loss).backward()",
    "optimizer.step()": "scaler.step(optimizer); scaler.update()",
}
MICROBATCHES = {
    "batch_size=16, shuffle": "batch_size=8, shuffle",
    "x, y in train:\n        optimizer.zero_grad()": "index, (x, y) in enumerate(train, 1):",
    "loss.backward()": "(loss * len(x) / (16 if index < 9 else 6)).backward()",
    "optimizer.step()": "if index in (2, 4, 6, 8, 9):\n"
    "            optimizer.step(); optimizer.zero_grad()",
}
PERSISTENT_LOADER = """
class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 70
    def __getitem__(self, index):
        return x_train[self.order[index]], y_train[self.order[index]]
train = DataLoader(Rows(), 16, num_workers=1, persistent_workers=True)
"""


def check_briefly(keras=None, torch=None):
    return check_scripts(FEW_EPOCHS[0] | (keras or {}), FEW_EPOCHS[1] | torch)


def test_compiled_port_with_a_scaler_clipping_and_a_schedule_passes():
    edits = SCALER | {
        "torch_side.init": "model = torch.compile(model, fullgraph=True, mode='max-autotune')\n"
        "assert not isinstance(model, nn.Sequential) and len(model._orig_mod) == 3\n"
        "torch_side.init",
        "lr=0.1": "lr=0.1, fused=True",
        "optimizer.step()": "scaler.unscale_(optimizer)\n"
        "        nn.utils.clip_grad_norm_(model.parameters(), 0.3)\n"
        "        scale = scaler.get_scale(); scaler.step(optimizer); scaler.update()\n"
        "        if scaler.get_scale() >= scale:\n"
        "            scheduler.step()",
        "def evaluate": "scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.97)\n"
        "def evaluate",
        RESTORE: f"{RESTORE}\ntorch.save(model.state_dict(), 'best.pt')\n"
        "evaluate(copy.deepcopy(model))",
    }
    schedule = "keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.97)"
    keras = {"SGD(0.1)": f"SGD({schedule}, global_clipnorm=0.3)", "": "model.save('best.keras')"}
    check_briefly(keras, edits).assert_passed()


def test_compiled_keys_that_load_nothing_are_found():
    edits = {"model.state_dict()": "torch.compile(model).state_dict()", "(kept)": "(kept, False)"}
    assert get_finding_ids(check_briefly(torch=edits)) == ["stopping/weights-by-reference"]


def test_nan_curve_is_compared_although_the_scaler_skips_its_updates():
    edits = SCALER | {"val_loss < best - 1e-3": "not val_loss >= best - 1e-3"}
    [finding] = check_briefly(torch=edits).findings
    assert finding.stage == "stopping"
    assert "nan" in str(finding.evidence).lower()


def test_update_that_bypasses_the_overflow_check_is_inconclusive():
    step = "scaler.unscale_(optimizer); optimizer.step(); scaler.update()"
    [finding] = check_scripts(torch=SCALER | {"optimizer.step()": step}).findings
    assert (finding.name, finding.source) == ("script-shape", step)


def test_missing_scaler_update_raises_as_on_a_gpu():
    with pytest.raises(parity.InputError, match=r"step\(\) has already been called"):
        check_scripts(torch=SCALER | {"optimizer.step()": "scaler.step(optimizer)"})


def test_persistent_worker_keeps_its_first_order():
    edits = {
        SETUP: PERSISTENT_LOADER + SETUP,
        "model.train()": "model.train(); train.dataset.order = rng.permutation(70)",
    }
    assert get_finding_ids(check_briefly(torch=edits)) == ["data/shuffle"]


def test_weighted_microbatches_with_dropout_and_a_short_last_group_pass():
    keras = {'Dense(8, "tanh"),': 'Dense(8, "tanh"), keras.layers.Dropout(0.3),'}
    edits = MICROBATCHES | {"nn.Tanh(),": "nn.Tanh(), nn.Dropout(0.3),"}
    check_briefly(keras, edits).assert_passed()


def test_short_last_group_with_the_weight_of_a_full_one_is_found():
    edits = MICROBATCHES | {"loss.backward()": "(loss / 2).backward()"}
    assert get_finding_ids(check_briefly(torch=edits)) == ["loss/accumulated-loss"]
