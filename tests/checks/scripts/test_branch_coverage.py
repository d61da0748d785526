"""Each branch that can affect the training must have been taken beside Keras."""

import pytest

from tests.helpers.scripts import check_scripts, get_finding_ids

pytestmark = [pytest.mark.usefixtures("preloaded"), pytest.mark.slow]

# On this data the loss falls in each epoch, so the real training has no plateau.
DATA_EDITS = {"X[70:], Y[70:]": "X[:70], Y[:70]", " + X[:, 1] * X[:, 2] + rng.normal(size=100)": ""}
KERAS_EDITS = DATA_EDITS | {"epochs=10": "epochs=12"}
TORCH_EDITS = DATA_EDITS | {
    "range(10)": "range(12)",
    "import copy,": "import time\nstart = time.time()\nstalls, history = 0, []\nimport copy, math,",
}
STEP = "        optimizer.step()\n"
BACKWARD = "        loss.backward()\n"
VALIDATION = "    val_loss, val_accuracy = evaluate(model)\n"
STALL = "        wait += 1\n"
OUTPUT = "            logits = model(x)\n"


def check_edits(edits):
    return check_scripts(KERAS_EDITS, TORCH_EDITS | edits)


def test_each_uncovered_branch_is_reported_at_its_line():
    lines = {
        BACKWARD: [
            "if loss.item() > 50: continue",
            "if (x.abs() > 90).any(): optimizer.zero_grad()",
        ],
        OUTPUT: ["if logits.abs().max() > 80: logits = logits / 2"],
        VALIDATION: [
            "if time.time() - start > 6000: break",
            "optimizer.param_groups[0]['lr'] = min(0.1, 30000 / (time.time() - start))",
        ],
    }
    edits = {
        old: old + "".join(f"{old[: -len(old.lstrip())]}{line}\n" for line in new)
        for old, new in lines.items()
    }
    report = check_edits(edits | {'float("inf")': "100.0"})
    assert report.verdict == "inconclusive", str(report)
    assert set(get_finding_ids(report)) == {"stopping/uncovered-branch"}, str(report)
    expected = {line for new in lines.values() for line in new}
    assert {finding.source for finding in report.findings} == expected


def test_harmless_branches_pass():
    in_step = """\
        if loss.item() > 50: print("large loss")
        if not math.isfinite(loss.item()) or loss > 1e9: raise RuntimeError("diverged")
        if len(x) == 1: continue
        assert loss >= 0
"""
    after_epoch = """\
    history.append(val_loss)
    if len(history) > 100 or epoch in (30, 60) or wait >= 13: break
    if time.time() - start > 6000: torch.save(model.state_dict(), "periodic.pt")
    if 1e-12 < val_loss < 1e-11: history.clear()
    optimizer.param_groups[0]["lr"] = max(optimizer.param_groups[0]["lr"], 1e-6)
"""
    edits = {
        BACKWARD: BACKWARD + in_step,
        VALIDATION: VALIDATION + after_epoch,
        "total / len(validation.dataset)": "total / max(len(validation.dataset), 1)",
        "model.load_state_dict(kept)": "if kept is not None: model.load_state_dict(kept)",
    }
    report = check_edits(edits)
    assert report.verdict == "same", str(report)


@pytest.mark.parametrize(
    ("edits", "expected"),
    [
        pytest.param(
            {VALIDATION: VALIDATION + "    if val_loss < 1e-7: break\n"},
            "stopping/unknown",
            id="steered to a threshold",
        ),
        pytest.param(
            {STALL: STALL + "        stalls += 1\n        if stalls > 4 and wait < 2: break\n"},
            "stopping/unknown",
            id="steered to a count",
        ),
        pytest.param(
            {STALL: STALL + "        model[0].weight.data *= 0.9\n"},
            "update/between-epochs",
            id="weights change on a plateau",
        ),
        pytest.param(
            {"train:\n": "train:\n        if wait and len(x) < 16: x = x + 1\n"},
            "data/changes",
            id="a late batch changes on a plateau",
        ),
        pytest.param(
            {STEP: "        if not wait or len(x) == 16: optimizer.step()\n"},
            "stopping/uncompared-step",
            id="a late step is skipped on a plateau",
        ),
        pytest.param(
            {BACKWARD: "        if torch.isnan(loss): continue\n" + BACKWARD},
            "stopping/uncovered-branch",
            id="NaN steps are skipped",
        ),
        pytest.param(
            {OUTPUT: OUTPUT + "            if wait: logits = logits * 2\n"},
            "stopping/uncovered-branch",
            id="the metric changes on a plateau",
        ),
    ],
)
def test_branch_that_the_real_training_does_not_take_is_found(edits, expected):
    report = check_edits(edits)
    assert get_finding_ids(report) == [expected], str(report)


def test_rate_that_only_the_stubbed_gradients_trigger_is_inconclusive():
    line = "if model[0].weight.grad.count_nonzero() < 2: optimizer.param_groups[0]['lr'] = 0.02"
    report = check_edits({BACKWARD: f"{BACKWARD}        {line}\n"})
    assert get_finding_ids(report) == ["stopping/script-shape"], str(report)
    assert "learning rate depends" in report.findings[0].cause


def test_epoch_that_is_longer_than_the_first_is_compared():
    report = check_edits({STEP: STEP + "        if epoch == 0: break\n"})
    assert report.verdict == "different", str(report)
    assert report.steps == 1 + 11 * 5


def test_optimizer_reset_on_a_plateau_is_inconclusive():
    keras = KERAS_EDITS | {"SGD(0.1)": "SGD(0.02, momentum=0.5)"}
    torch = {
        "lr=0.1": "lr=0.02, momentum=0.5",
        STALL: STALL + "        if wait == 1: optimizer.state.clear()\n",
    }
    report = check_scripts(keras, TORCH_EDITS | torch)
    assert get_finding_ids(report) == ["stopping/uncompared-step"], str(report)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        # The real training and one improving curve take these branches, without a plateau.
        ("if val_loss < 0.3: wait = 0", "different"),
        ("if loss < 0.4: wait = 0", "inconclusive"),
    ],
)
def test_threshold_that_acts_only_on_a_plateau_does_not_pass(line, expected):
    report = check_edits({VALIDATION: f"{VALIDATION}    {line}\n"})
    assert report.verdict == expected, str(report)
