import gc
import math
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import parity
from torch_side import EarlyStopping
from torch_side._checks.stopper_probe import Probe

RESTORE = {"patience": 2, "restore_best_weights": True}


def fill_weights(model, epoch):
    for tensor in [*model.parameters(), *model.buffers()]:
        if not nn.parameter.is_lazy(tensor):
            tensor.detach().fill_(epoch)


def get_weight_values(model):
    return {
        int(value)
        for tensor in [*model.parameters(), *model.buffers()]
        if not nn.parameter.is_lazy(tensor)
        for value in tensor.flatten().tolist()
    }


def run_epochs(stopper, model, values):
    with stopper:
        for epoch, value in enumerate(values, 1):
            fill_weights(model, epoch)
            if stopper.step({"val_loss": value, "epoch": epoch}):
                break
    return stopper.outcome


@pytest.mark.parametrize("like", [None, "keras-2.15", "keras-3.12", "lightning", "transformers"])
def test_early_stopping_passes_check_stopper(like):
    def train(model, epochs, settings):
        with EarlyStopping(model, **settings, like=like) as stopper:
            for logs in epochs:
                if stopper.step(logs):
                    break

    supports = ["monitor", "mode", "patience", "min_delta", "restore_best_weights"]
    supports += ["baseline", "start_from_epoch"] * (like not in ("lightning", "transformers"))
    assert parity.check_stopper(train, supports, like=like).verdict == "same"


class EdgeCaseModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(4, 3), nn.Linear(3, 4)
        self.head.weight = self.embedding.weight
        self.half_precision, self.norm = nn.Linear(2, 2).bfloat16(), nn.BatchNorm1d(2)
        self.lazy, self.never_run = nn.LazyLinear(2), nn.LazyLinear(2)
        self.notes = {"seen": []}

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, state):
        self.notes = state


def test_snapshot_is_complete_and_restore_is_in_place():
    model = EdgeCaseModel()
    with EarlyStopping(model, **RESTORE) as stopper:
        model.lazy(torch.ones(1, 5))
        addresses = [
            (id(parameter), parameter.data_ptr())
            for parameter in model.parameters()
            if not nn.parameter.is_lazy(parameter)
        ]
        for epoch, value in enumerate([3, 1, 2, 2], 1):
            fill_weights(model, epoch)
            model.notes["seen"].append(epoch)
            stopper.step({"val_loss": value})
    assert (get_weight_values(model), model.notes) == ({2}, {"seen": [1, 2]})
    assert addresses == [
        (id(parameter), parameter.data_ptr())
        for parameter in model.parameters()
        if not nn.parameter.is_lazy(parameter)
    ]
    best = stopper.best_weights
    assert best["head.weight"] is best["embedding.weight"]
    assert best["half_precision.weight"].dtype == torch.bfloat16


def test_buffers_are_reused_until_exported():
    model = Probe()
    with EarlyStopping(model, **RESTORE) as stopper:
        addresses = []
        for epoch in (1, 2):
            fill_weights(model, epoch)
            stopper.step({"val_loss": -epoch})
            addresses.append(stopper._snapshot._saved["weight"].data_ptr())
        exported = stopper.state_dict()
        fill_weights(model, 3)
        stopper.step({"val_loss": -3})
    assert addresses[0] == addresses[1]
    assert exported["weights"]["weight"].unique().tolist() == [2]


@pytest.mark.third_party_warnings
def test_restores_dict_of_compiled_modules():
    inner = nn.Sequential(torch.compile(nn.Linear(2, 2), backend="eager"))
    both = nn.ModuleList([Probe(), inner])
    stopper = EarlyStopping(
        {"critic": torch.compile(both[0], backend="eager"), "actor": inner}, **RESTORE
    )
    run_epochs(stopper, both, [2, 1, 3, 3])
    assert get_weight_values(both) == {2}
    assert set(stopper.best_weights) == {
        "critic.weight",
        "critic.bias",
        "critic.running_mean",
        "actor.0.weight",
        "actor.0.bias",
    }


def test_a_first_snapshot_under_inference_mode_can_be_reused_outside():
    model = Probe()
    with EarlyStopping(model, **RESTORE) as stopper:
        with torch.inference_mode():
            stopper.step({"val_loss": 2})
        fill_weights(model, 2)
        stopper.step({"val_loss": 1})
    assert get_weight_values(model) == {2}


def test_keyboard_interrupt_during_snapshot_leaves_consistent_weights(monkeypatch):
    model, original_copy, interrupted = Probe(), torch._foreach_copy_, []

    def copy_with_interrupt(buffers, sources):
        buffers[0].copy_(sources[0])
        if len(interrupted) < 2:
            interrupted.append(True)
            raise KeyboardInterrupt
        original_copy(buffers, sources)

    with (
        pytest.raises(KeyboardInterrupt),
        EarlyStopping(model, **RESTORE) as stopper,
    ):
        fill_weights(model, 1)
        stopper.step({"val_loss": 2})
        monkeypatch.setattr(torch, "_foreach_copy_", copy_with_interrupt)
        fill_weights(model, 2)
        stopper.step({"val_loss": 1})
    fill_weights(model, 9)
    assert stopper.outcome.kept_epoch is None
    stopper.restore()
    assert (get_weight_values(model), stopper.outcome.best_epoch, stopper.outcome.kept_epoch) == (
        {2},
        2,
        2,
    )


def test_exception_skips_restore_and_keeps_best_weights_available():
    model = Probe()
    stopper = EarlyStopping(model, **RESTORE)
    with pytest.raises(ZeroDivisionError):
        run_epochs(stopper, model, (1 / divisor for divisor in (2, 1, 0)))
    assert get_weight_values(model) == {2}
    assert stopper.best_weights["bias"].tolist() == [1, 1]


def test_step_accepts_all_scalar_types_and_releases_the_graph():
    loss = torch.ones(1, requires_grad=True) * 0.25
    reference = weakref.ref(loss)
    with EarlyStopping(patience=9) as stopper:
        for value in (1, np.float32(0.5), np.array([0.4]), torch.tensor(0.375).bfloat16(), loss):
            stopper.step({"val_loss": value, "note": "text", "matrix": torch.ones(2, 2)})
    del loss, value
    gc.collect()
    assert reference() is None
    assert stopper.outcome.kept_logs == {"val_loss": 0.25}


def test_outcome_has_kept_logs_and_verbose_prints_stop_and_restore(capsys):
    model = Probe()
    outcome = run_epochs(EarlyStopping(model, verbose=1, **RESTORE), model, [math.nan, 1, 2, 3, 0])
    assert outcome.decision == (4, True, 2, 2)
    assert outcome.kept_logs == {"val_loss": 1, "epoch": 2}
    assert (
        capsys.readouterr().out
        == "Epoch 4: early stopping\nRestoring model weights from the end of the best epoch: 2.\n"
    )


def test_validation_freq_none_logs_and_epoch_argument_are_equivalent():
    values = {3: 2.0, 6: 1.0, 9: 1.5, 12: 1.5}
    with (
        EarlyStopping(patience=2, validation_freq=3) as by_frequency,
        EarlyStopping(patience=2) as by_none,
        EarlyStopping(patience=2) as by_number,
    ):
        for epoch in range(1, 13):
            logs = {"val_loss": values[epoch]} if epoch in values else None
            by_frequency.step({"loss": 0.0} | (logs or {}))
            by_none.step(logs)
            if logs:
                by_number.step(logs, epoch=epoch)
    assert {stopper.outcome.decision for stopper in (by_frequency, by_none, by_number)} == {
        (12, True, 6, 12)
    }


@pytest.mark.parametrize(
    ("like", "second"), [(None, (4, True, 2, 2)), ("keras-3.12", (2, True, None, 1))]
)
def test_reuse_resets_state_unless_the_emulated_release_keeps_it(like, second):
    model = Probe()
    stopper = EarlyStopping(model, like=like, **RESTORE)
    run_epochs(stopper, model, [0.1, 0.2, 0.3])
    assert run_epochs(stopper, model, [3, 2, 4, 4]).decision == second
    assert get_weight_values(model) == {second[3]}


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (
            lambda s: s.step({"loss": 1, "val_acc": 1}),
            "'val_loss' is not in the logs of epoch 1, which hold: loss, val_acc",
        ),
        (lambda s: s.step(0.5), "takes the metrics by name"),
        (
            lambda s: s.step({"val_loss": torch.ones(3)}),
            r"one number, not a Tensor of shape \(3,\)",
        ),
        (lambda s: s.step({"val_loss": 1}, epoch=0), "counted from 1"),
        (
            lambda s: [s.step({"val_loss": 1}) for _ in range(3)],
            "stopped at epoch 2, but training continued",
        ),
        (lambda s: s.best_weights, "Pass restore_best_weights=True"),
        (lambda s: (s.finish(), s.step({"val_loss": 1})), "outside a run"),
        (lambda s: EarlyStopping().step({"val_loss": 1}), "outside a run"),
        (lambda s: EarlyStopping(monitor="score"), "Set mode"),
        (lambda s: EarlyStopping(restore_best_weights=True), "needs the model"),
        (lambda s: EarlyStopping("val_loss"), "must be an nn.Module"),
        (lambda s: EarlyStopping(baseline=1, like="lightning"), "lightning has no baseline"),
    ],
)
def test_misuse_raises_input_error(misuse, message):
    with pytest.raises(parity.InputError, match=message), EarlyStopping() as stopper:
        misuse(stopper)


def test_keras_2_4_raises_when_the_baseline_was_never_beaten():
    model = Probe()
    with pytest.raises(parity.InputError, match="no weights to restore"):
        run_epochs(
            EarlyStopping(model, baseline=0.1, like="keras-2.4", **RESTORE), model, [1, 1, 1]
        )


def test_import_loads_neither_tensorflow_nor_the_commands():
    code = (
        "import sys, torch_side; print([m for m in ('tensorflow', 'keras', 'rich', 'parity.suite') "
        "if m in sys.modules])"
    )
    assert (
        subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
        == "[]\n"
    )


def test_buffers_that_were_reassigned_are_restored():
    model = nn.Module()
    start = {
        "grows": torch.ones(1),
        "dtype": torch.ones(2),
        "expanded": torch.arange(2.0),
        "twin": torch.zeros(2),
        "later": None,
    }
    for name, value in start.items():
        model.register_buffer(name, value)
    expected = {name: value.clone() for name, value in model.state_dict().items()}
    with EarlyStopping(model, **RESTORE) as stopper:
        stopper.step({"val_loss": 1})
        model.grows, model.later, model.expanded = (
            torch.zeros(5),
            torch.ones(1),
            torch.ones(1).expand(2),
        )
        with torch.inference_mode():
            model.dtype = model.twin = torch.full((2,), 7)
        stopper.step({"val_loss": 2})
    torch.testing.assert_close(dict(model.state_dict()), expected)


def test_model_with_renamed_weights_is_not_partially_restored():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    with (
        pytest.raises(parity.InputError, match=r"0\.weight is missing in the model"),
        EarlyStopping(model, **RESTORE) as stopper,
    ):
        stopper.step({"val_loss": 1})
        prune.identity(model[0], "weight")
        fill_weights(model, 2)
        stopper.step({"val_loss": 2})
    assert (get_weight_values(model), stopper.outcome.kept_epoch) == ({2}, 2)
    assert "0.weight" in stopper.best_weights


def test_validation_freq_needs_a_step_in_every_epoch():
    with (
        pytest.raises(parity.InputError, match="every epoch"),
        EarlyStopping(validation_freq=3) as stopper,
    ):
        stopper.step({"val_loss": 1})
