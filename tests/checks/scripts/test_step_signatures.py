"""Each kind of step on a synthetic curve must have been compared with Keras."""

import pytest

from tests.helpers.scripts import check_scripts, get_finding_ids

pytestmark = pytest.mark.usefixtures("preloaded")

STEP = "        optimizer.step()\n"
# On its own data the loss falls in each epoch, so the real training has no plateau.
KERAS_EDITS = {"X[70:], Y[70:]": "X[:70], Y[:70]", "epochs=10": "epochs=4"}
TORCH_EDITS = {"X[70:], Y[70:]": "X[:70], Y[:70]", "range(10)": "range(4)"}


def test_tensor_constant_that_changes_on_a_plateau_is_inconclusive():
    loss = "nn.functional.cross_entropy(model(x), y, torch.tensor([1.0, 1.0 + wait]))"
    report = check_scripts(KERAS_EDITS, TORCH_EDITS | {"criterion(model(x), y)": loss})
    assert get_finding_ids(report) == ["stopping/uncompared-step"], str(report)
    assert report.verdict == "inconclusive"
    assert report.findings[0].source == f"loss = {loss}"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("edits", "description"),
    [
        (
            {
                "criterion(model(x), y)": "(nn.functional.cross_entropy(model(x), y, "
                "reduction='none') * weights[y]).mean()",
                "best, wait, kept =": "weights = torch.tensor([1.0, 3.0])\nbest, wait, kept =",
                "    model.train()\n": "    model.train()\n    weights[1] *= 1 + (epoch == 8)\n",
            },
            "other per-sample values",
        ),
        (
            {"in train:": "in DataLoader(train.dataset, 16, shuffle=epoch < 8):"},
            "another sampler",
        ),
        (
            {
                "for x, y in train:": "for rows in torch.tensor(rng.choice(70, 70, epoch == 1))"
                ".split(16):\n        x, y = train.dataset[rows]"
            },
            "with replacement",
        ),
        ({"model(x), y)": "model(x[epoch // 8 :]), y[epoch // 8 :])"}, "no longer 16"),
    ],
)
def test_late_change_in_sampling_or_weighting_is_different(edits, description):
    keras = {"=1e-3": "=0.5"}  # The real training stops in epoch 3.
    if "criterion(model(x), y)" in edits:
        keras["epochs=10"] = "epochs=10, class_weight={0: 1, 1: 3}"
    [finding] = check_scripts(keras, edits | {"best - 1e-3": "best - 0.5"}).findings
    assert (finding.name, finding.verdict) == ("changes", "different")
    assert description in finding.cause


@pytest.mark.slow
def test_logging_on_a_plateau_passes():
    logging = (
        "        model.latest_best = best\n        if wait:\n"
        "            total = torch.zeros(())\n            total += loss.detach() * epoch\n"
    )
    report = check_scripts(KERAS_EDITS, TORCH_EDITS | {STEP: STEP + logging})
    assert report.verdict == "same", str(report)
