"""Scripts with several trainings, and with steps that precede their training."""

import pytest

import parity
from parity.checks.findings import SCRIPT_TERMS
from tests.checks.scripts.trainings import (
    FOLDS,
    LEAK_CASES,
    NEW_OPTIMIZER,
    RECOMPILE,
    RESET,
    WITH_CHECKPOINT,
    WITH_MOMENTUM,
    Pair,
)
from tests.helpers.scripts import get_finding_ids

pytestmark = pytest.mark.usefixtures("preloaded")

FROZEN_PHASE = Pair().edit(
    {
        "model.compile(": "model.layers[0].trainable = False\n"
        "model.compile(keras.optimizers.SGD(0.2), 'sparse_categorical_crossentropy')\n"
        "history = model.fit(x_train, y_train, batch_size=16, epochs=3)\n"
        "model.layers[0].trainable = True\nmodel.compile(",
        "epochs=10": "epochs=13, initial_epoch=len(history.epoch)",
    },
    {
        RESET: "model[0].requires_grad_(False)\n"
        "head = torch.optim.SGD(model[2].parameters(), lr=0.2)\n"
        "for _ in range(3):\n    for x, y in train:\n        head.zero_grad()\n"
        "        criterion(model(x), y).backward()\n        head.step()\n"
        f"model[0].requires_grad_(True)\n{RESET}"
    },
)
WITH_WORKERS = WITH_CHECKPOINT.edit(torch={"shuffle=True": "shuffle=True, num_workers=1"})
CORRECT_PAIRS = {
    "frozen phase and fine-tuning": FROZEN_PHASE,
    "phases that share the optimizer": WITH_MOMENTUM.add_phase(),
    "phases with checkpoint files and workers": WITH_WORKERS.add_phase(
        f"{RECOMPILE}\ncheckpoint.best = np.inf", NEW_OPTIMIZER
    ),
}


def add_finder(model):
    return {
        RESET: f"probe = {model}\nsweep = torch.optim.SGD(probe.parameters())\n"
        "for rate, (x, y) in zip([0.001, 0.01, 0.1], train):\n"
        "    sweep.param_groups[0]['lr'] = rate\n    sweep.zero_grad()\n"
        f"    criterion(probe(x), y).backward()\n    sweep.step()\n{RESET}"
    }


@pytest.mark.parametrize("name", CORRECT_PAIRS)
def test_correct_trainings_pass(name):
    report = CORRECT_PAIRS[name].check()
    report.assert_passed()
    assert [training["verdict"] for training in report.as_dict()["trainings"]] == ["same"] * 2


@pytest.mark.parametrize("name", LEAK_CASES)
def test_state_between_trainings_is_reported(name):
    cause, pair = LEAK_CASES[name]
    [finding] = pair.check().findings
    assert (finding.stage, finding.name) == (cause.stage, cause.name)
    assert finding.fix == cause.fix.format_map(SCRIPT_TERMS)


def test_new_optimizer_where_keras_continues_is_different():
    report = WITH_MOMENTUM.add_phase(torch=NEW_OPTIMIZER).check()
    assert (report.verdict, get_finding_ids(report)) == ("different", ["update/optimizer-state"])


def test_fault_is_listed_once_with_each_of_its_trainings():
    edits = {"wait >= 2": "wait >= (3 if fold == 2 else 2)", "shuffle=True": "shuffle=False"}
    shuffle, patience = Pair().repeat_for_folds(3).edit(torch=edits).check().findings
    assert (shuffle.name, shuffle.training) == ("shuffle", 1)
    assert shuffle.evidence["also in training"] == "2, 3"
    assert (patience.name, patience.training) == ("patience-off-by-one", 3)


def test_correct_folds_pass_and_a_repeat_needs_fewer_curves():
    trial = "criterion(model(torch.rand(2, 4)), torch.arange(2)).backward()"
    finder = add_finder("copy.deepcopy(model)")[RESET]
    report = Pair().edit(torch={RESET: f"{trial}\n{finder}"}).repeat_for_folds().check()
    report.assert_passed()
    first, second = (training.extent for training in report.trainings)
    assert 0 < second.curves < first.curves / 2


def test_one_pair_can_be_selected():
    faulty_first = FOLDS.edit(torch={"lr=0.1": "lr=0.1 if fold else 0.2"})
    faulty_first.check(fit=2).assert_passed()
    one_fit = Pair(torch=Pair().add_phase(torch="torch_side.init_like_keras(model)").torch)
    one_fit.check(fit=1, torch_training=2).assert_passed()
    with pytest.raises(parity.InputError, match="has only 2 trainings"):
        one_fit.check(fit=1, torch_training=3)


@pytest.mark.parametrize(
    ("edits", "expected"),
    [
        ({RESET: f"criterion(model(torch.rand(2, 4)), torch.arange(2)).backward()\n{RESET}"}, []),
        (add_finder("copy.deepcopy(model)"), []),
        (add_finder("model"), ["initialization/leaked-state"]),
    ],
)
def test_preliminary_steps_matter_only_if_they_change_the_model(edits, expected):
    assert get_finding_ids(Pair().edit(torch=edits).check()) == expected


def test_first_step_of_the_next_fold_is_no_step_of_a_detailed_simulation():
    # The real training stops in epoch 3, so a later improvement needs a detailed simulation.
    pair = Pair().edit({"=1e-3": "=0.5"}, {"best - 1e-3": "best - 0.5"})
    guard = {"        wait += 1\n": "        wait += 1\n        if epoch > 2: print(epoch)\n"}
    pair.edit(torch=guard).repeat_for_folds().check().assert_passed()
